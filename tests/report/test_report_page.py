"""What the report says, read from its HTML."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from cubek.core.result import Timing
from cubek.core.trial import State, Trial
from cubek.core.usage import Usage
from cubek.kernels.discovery import device_for
from cubek.kernels.selection import offer
from cubek.lookup.table import Table
from cubek.ops.matmul.problem import MatmulProblem
from cubek.report import refusals, searches
from cubek.report.page import MAX_LISTED, Listing, render_listings, render_report
from cubek.report.standings import spread
from tests.lookup.made_up import CONV, GPU, blueprint, finalist, result
from tests.report.invented import CARD, HOST, Trials, on_host, timed, users_result
from tests.report.reading import keys, parse, part, rows, text, tiles, tips

X = "\N{MULTIPLICATION SIGN}"


def report(*entries, devices=(HOST,), trials=None, **options):
    return parse(render_report(Table(devices, entries), trials, **options))


@pytest.fixture(scope="module")
def mixed():
    """A win, a loss, a near tie, a barred vendor, a spoilt race and a race with none of ours."""
    return report(
        on_host(1, 25.0),
        on_host(2, 200.0),
        on_host(3, 99.0),
        on_host(4, 125.0, no_vendor=True),
        on_host(5, 1.0, contended=True),
        on_host(6, finalists=()),
        stale=lambda entry: "stale: torch" * (entry.problem.m == 2),
    )


def test_our_best_and_what_serves_are_summed_apart(mixed):
    assert tiles(mixed) == {
        "As served": f"{(4 * 0.8) ** (1 / 5):.2f}{X}",
        "Our best kernels": f"{(4 * 0.5 / 0.99 * 0.8) ** (1 / 4):.2f}{X}",
        "Ours serves": "2",
        "Vendor serves": "4",
    }


def test_each_problem_has_its_speedup_its_marks_and_what_serves(mixed):
    listed = [
        (row[0].partition("cpu_gemm")[0].strip(), row[2], row[5]) for row in rows(mixed, "speedups")
    ]
    assert listed == [
        ("5x64x64 fp32 contended", f"100.00{X}", "vendor"),
        ("1x64x64 fp32", f"4.00{X}", "ours"),
        ("3x64x64 fp32 within noise", f"1.01{X}", "vendor"),
        ("4x64x64 fp32 no-vendor", f"0.80{X}", "ours"),
        ("2x64x64 fp32 stale: torch", f"0.50{X}", "vendor"),
        ("6x64x64 fp32 no kernel of ours reached the race", "\N{EN DASH}", "vendor"),
    ]
    warnings = [text(each) for each in mixed.iterfind(".//div[@class='warning']//b")]
    assert warnings == ["1 stale:", "1 contended:", "1 no-vendor:"]


def test_the_charts_hold_every_fair_race(mixed):
    on_roofline = tips(part(mixed, "roofline"))
    assert {tip[0] for tip in on_roofline} == set("12346")
    assert f"1x64x64 fp32\nvendor: 8.19e-05 TFLOP/s\nour best: 0.000328 TFLOP/s, 4.00{X}" in (
        on_roofline
    )
    won = {tip[0]: tip.split()[2] for tip in tips(part(mixed, "map"))}
    assert won == {"1": "cpu_gemm", "2": "vendor", "3": "vendor", "4": "cpu_gemm", "6": "vendor"}
    assert [key[-3:] for key in keys(part(mixed, "map"))] == ["(2)", "(3)"]


def test_a_table_says_that_it_has_no_trials(mixed):
    assert "A table holds no calls" in text(mixed)
    assert "A table holds no trials" in text(part(mixed, "search"))


def test_the_page_leads_with_each_workloads_time_saved_by_its_calls():
    won, lost, barred = on_host(1, 25.0), on_host(2, 200.0), on_host(3, 150.0, no_vendor=True)
    calls = {won.problem: 40, lost.problem: 60, on_host(9).problem: 7}
    usages = [
        Usage.of("/home/me/bert/shapes.toml", calls, 30_000),
        Usage.of("never swept here", {on_host(9).problem: 1}),
        Usage.of("forced", {barred.problem: 2}),
    ]
    page = report(won, lost, barred, trials=Trials(usages=usages))
    first, second = page.find(".//main/section").iterfind("div[@class='gain']")
    assert text(first).startswith(
        "bert/shapes.toml 3.0 ms saved 30% of the 10.0 ms that torch takes for 100 calls "
        "That is 10% of the captured program's 30.0 ms. "
        "Not counted, for want of a fresh result: 7 calls."
    )
    assert rows(first, "listing") == [
        ["2x64x64 fp32", "60", "6.0 ms", "0.0 us"],
        ["1x64x64 fp32", "40", "4.0 ms", "3.0 ms"],
    ]
    assert text(second).startswith("forced 100.0 us lost 50% of")


@pytest.mark.parametrize("trials", [7, 8])
def test_a_search_is_drawn_from_eight_trials(trials):
    page = report(users_result("softmax", 512), trials=Trials(*[timed(1.5)] * trials))
    assert ("too few to draw" in text(part(page, "search"))) == (trials == 7)
    assert len(part(page, "search").findall(".//figure")) == (trials == 8)


def test_the_hosts_time_explains_a_winner_that_looks_wrong():
    slow_launch = replace(on_host(1), finalists=(finalist(blueprint(), 50.0, host_us=80.0),))
    quick_launch = on_host(2, 110.0, vendor=Timing(100.0, 0.0, 50.0))
    first, second = rows(report(slow_launch, quick_launch), "speedups")
    assert "ours in a CUDA graph" in first[0] and first[5] == "vendor"
    assert "cheaper launch" in second[0] and second[5] == "ours"


def test_a_lead_under_the_calls_cost_is_no_win_in_a_graph_where_nothing_is_launched():
    (row,) = rows(report(on_host(1, 8.0, vendor=Timing(10.0, 0.0))), "speedups")
    assert "within noise" in row[0] and "CUDA graph" not in row[0]


def test_searches_show_their_best_and_group_their_failures():
    trials = Trials(
        timed(0.5),
        Trial(blueprint(), State.REFUSED, "it spills 1,024 bytes"),
        timed(1.99),
        timed(9.0, contended=True),
        Trial(blueprint(strategy="other"), State.REFUSED, "it spills 96 bytes"),
        timed(2.0),
        Trial(blueprint(), State.DUPLICATE, "a twin"),
        Trial(blueprint(), State.WRONG_RESULT, "it wrote outside"),
        timed(1.0),
    )
    page = report(users_result("softmax", 512), trials=trials)
    assert f"2.00{X} at trial 6 of 9" in text(part(page, "search"))
    assert "within 2% of its best by trial 3." in text(part(page, "search"))
    assert [(row[0], row[1], row[3]) for row in rows(page, "reasons")] == [
        ("refused", "2", "matmul_pipelined, other"),
        ("wrong result", "1", "matmul_pipelined"),
    ]
    assert "not known" in text(part(page, "roofline"))


@pytest.mark.parametrize("problem", [MatmulProblem(2, 64, 64, "fp16"), replace(CONV, dtype="fp32")])
def test_planning_refusals_are_those_of_a_whole_offer(problem):
    reasons = refusals.plan_again(CARD, [result(problem)]).reasons
    refused = dict(offer(device_for(CARD), problem).refusals)
    assert sorted(case.strategy for cases in reasons for case in cases) == sorted(refused)
    assert all(refused[first.strategy].args == first[:2] for first, *_ in reasons)
    assert 1 < len(reasons) < len(refused)


def test_simulated_times_are_shown_nowhere():
    ran = result(MatmulProblem(8, 64, 64, "bf16"), finalist(blueprint(), 37.5))
    page = report(ran, devices=[GPU], trials=Trials(timed(2.0)))
    section = page.find(".//article")
    assert "Simulated." in text(section) and "8x64x64 bf16" in text(section)
    assert X not in text(section) and "37.5" not in text(section)
    assert page.find(".//svg") is None


def test_an_empty_store_says_what_to_run():
    assert "Nothing is tuned yet" in text(report(trials=Trials()))


def test_a_large_table_is_summed_whole_and_shown_in_a_stated_part():
    entries = [on_host(m, 50 + m / 20) for m in range(1, 3001)]
    entries += [on_host(m, dtype="fp16", finalists=()) for m in range(1, 301)]
    trials = Trials(*[timed(1.5)] * 8)
    html = render_report(Table([HOST], entries), trials)
    page = parse(html)
    listed = [row[2] for row in rows(page, "speedups")]
    assert len(html) < 500_000 and len(listed) == MAX_LISTED
    assert listed[0] == f"2.00{X}" and f"0.50{X}" in listed
    assert len(trials.asked) == searches.MAX_SEARCHES
    for stated in (
        "200 of 3,300",
        "All 3,000 races",
        "150 of 3,000",
        "400 of 3,000",
        "48 of 3,300",
    ):
        assert stated in text(page)
    assert "planning a sample of 12 of 3,300" in text(page)


def test_devices_past_the_limit_keep_their_line_in_the_overview(monkeypatch):
    monkeypatch.setattr("cubek.report.page.MAX_DEVICES", 1)
    entries = [result(), result(CONV), users_result("softmax", 512)]
    page = report(*entries, devices=[GPU, HOST, CARD])
    overview = rows(page.find(".//*[@id='devices']"), "listing")
    assert [(row[1], row[5]) for row in overview] == [("1", f"2.00{X}"), ("2", "\N{EN DASH}")]
    assert [text(title) for title in page.iterfind(".//article/h2")] == [HOST.name]


def test_the_oddest_figures_that_a_table_can_hold_are_drawn():
    idle = replace(HOST, memory_gb_per_s=0.0, vector_tflops=0.0)
    page = report(
        on_host(1, 1e-300, vendor=Timing(1e300, 0.0)),
        on_host(2**30, 1e300, vendor=Timing(1e-300, 0.0)),
        devices=[idle],
    )
    assert len(tips(part(page, "roofline"))) == 4
    assert "cannot plan for the device" in text(part(page, "refusals"))


def test_threads_get_the_same_page_and_leave_matplotlibs_settings_alone():
    import matplotlib

    table = Table([HOST], [on_host(1), on_host(64, 120.0)])
    alone = render_report(table, None)
    with matplotlib.rc_context({"text.usetex": True}), ThreadPoolExecutor(3) as threads:
        assert set(threads.map(lambda _: render_report(table, None), range(3))) == {alone}
        assert matplotlib.rcParams["text.usetex"]


def test_commands_load_no_plotting_library_and_a_report_loads_no_torch():
    program = """
import sys, cubek.cli.tune, cubek.report.page
assert not {"jinja2", "matplotlib"} & set(sys.modules)
from tests.report.invented import *
cubek.report.page.render_report(Table([HOST, CARD], [on_host(1), on_host(1, device=CARD.id)]), None)
assert "matplotlib" in sys.modules
assert not {"torch", "triton", "matplotlib.pyplot"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_listings_align_numbers_and_refresh():
    jobs = Listing("Jobs", ["id", ">trials", ">share"], [[1234, 1234, 0.12345]])
    idle = Listing("Workers", ["name"], [], empty="No worker has called.")
    page = parse(render_listings("Jobs", [jobs, idle], links=[("Report", "/?a&b")], refresh_s=5))
    assert rows(page, "listing") == [["1234", "1,234", "0.123"]]
    assert [text(header) for header in page.iterfind(".//th[@class='n']")] == ["trials", "share"]
    assert "No worker has called." in text(page)
    assert page.find(".//nav/a").get("href") == "/?a&b"
    assert page.find(".//meta[@http-equiv='refresh']").get("content") == "5"


def test_a_sample_does_not_keep_step_with_the_tables_order():
    sample = spread(range(2400), 400)
    assert len(set(sample)) == 400 and {index % 6 for index in sample} == set(range(6))
