"""The main job on the CPU, and what later commands make of its store."""

import csv
import json
import shutil
from dataclasses import replace

import pytest

import cubek
from cubek.db.store import Store
from cubek.ops.matmul.problem import MatmulProblem
from tests.cli.commands import call, spawn

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("single_threaded")]

SWEEP_FILE = """
version = 1
[[matmul]]
shape = "48x40x56"
[[matmul]]
shape = "8x8x8"
dtype = "int8"
"""
OURS = MatmulProblem(48, 40, 56)
SWEEP = "cubek-tune sweep --matmul 48x40x56 --json"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tuned")


@pytest.fixture(scope="module")
def swept(folder):
    (folder / "shapes.toml").write_text(SWEEP_FILE)
    line = "cubek-tune sweep --trials 8 --no-vendor --json"
    return spawn(line, folder / "shapes.toml", "--db", folder / "store.db")


@pytest.fixture
def store(swept, folder, tmp_path):
    """A copy of what was swept, as the default store. Its races count as quiet under any load."""
    copy = Store(shutil.copy(folder / "store.db", tmp_path / "default.db"))
    for result in copy.table().entries:
        copy.put_result(replace(result, contended=False))
    return copy


def shown(*arguments):
    results = call("cubek-tune show --json", *arguments).json["results"]
    return next(row for row in results if row["problem"] == OURS.to_json())


def test_a_sweep_reports_what_serves_beside_the_vendor(swept):
    ours = swept.json["results"][0]
    assert ours["problem"] == OURS.to_json()
    assert (ours["strategy"], ours["new_trials"]) == ("cpu_gemm", 8)
    assert ours["time_us"] == ours["own_us"] > 0
    assert ours["vendor_us"] > 0
    assert "\nnote: 1 of 2 tuned with --no-vendor" in swept.err


def test_int8_on_the_cpu_says_so_and_goes_on(swept):
    eight_bit = swept.json["results"][1]
    assert (eight_bit["strategy"], eight_bit["own_us"], eight_bit["new_trials"]) == (
        "vendor",
        None,
        0,
    )
    assert eight_bit["time_us"] == eight_bit["vendor_us"] > 0
    (note,) = (line for line in swept.err.splitlines() if "Only the vendor" in line)
    assert "int8" in note


def test_an_exported_table_serves_the_winner(swept, store, tmp_path):
    table, winner = tmp_path / "tuned.json", swept.json["results"][0]["blueprint"]
    counts = call("cubek-tune export --json", table).json
    assert (counts["entries"], counts["own_winners"]) == (2, 1)
    store.path.unlink()
    run = call("cubek-run matmul 48x40x56 --json --table", table).json
    assert (run["strategy"], run["blueprint"], run["match"]) == ("cpu_gemm", winner, "exact")
    assert min(run["time_us"], run["vendor_us"]) > 0
    assert 0 < run["error"] < 1e-6
    assert shown(table)["blueprint"] == winner


def test_every_export_format_holds_the_same_winners(store, tmp_path):
    for suffix in ("json", "py", "csv"):
        assert call("cubek-tune export", tmp_path / f"tuned.{suffix}").status == 0
    assert cubek.load(tmp_path / "tuned.py").entries == store.table().entries
    assert cubek.load(tmp_path / "tuned.json").entries == store.table().entries
    rows = csv.DictReader((tmp_path / "tuned.csv").read_text().splitlines())
    assert {row["dtype"]: row["strategy"] for row in rows} == {"fp32": "cpu_gemm", "int8": "vendor"}


def test_a_run_says_where_a_borrowed_blueprint_came_from(store):
    done = call("cubek-run matmul 50x40x56 --db", store.path)
    assert "match    nearest, from 48x40x56 fp32\nsources  48x40x56 fp32\n" in done.out


def test_with_no_evidence_the_vendor_serves():
    run = (done := call("cubek-run matmul 9x9x9 --json")).json
    assert "torch serves: the table is empty" in done.err
    assert (run["strategy"], run["match"]) == ("vendor", "default")
    assert run["time_us"] == run["vendor_us"]


def test_a_repeated_sweep_measures_nothing(store):
    before = store.table().entries, store.trial_states()
    assert call(f"{SWEEP} --trials 8 --no-vendor").json["results"][0]["new_trials"] == 0
    assert (store.table().entries, store.trial_states()) == before


def test_a_spent_budget_still_gives_a_result_and_says_so(store):
    done = call(f"{SWEEP} --trials 500 --budget 0.000001s")
    (result,) = done.json["results"]
    assert (result["new_trials"], result["trials"]) == (0, 8)
    assert "the budget cuts searches short" in done.err


def test_show_and_export_say_no_vendor_until_a_sweep_without_it(store, tmp_path):
    (result,) = (entry for entry in store.table().entries if entry.problem == OURS)
    store.put_result(replace(result, vendor=replace(result.vendor, time_us=0.001)))
    assert "cpu_gemm (no-vendor)" in call("cubek-tune show").out
    for said in (call("cubek-tune show"), call("cubek-tune export", tmp_path / "t.json")):
        assert "1 of 2 tuned with --no-vendor" in said.err

    again = call(f"{SWEEP} --trials 8").json["results"][0]
    assert (again["strategy"], again["new_trials"]) == ("vendor", 0)
    assert call("cubek-tune sweep --matmul 8x8x8 --dtype int8").status == 0
    for said in (call("cubek-tune show"), call("cubek-tune export", tmp_path / "t.json")):
        assert "no-vendor" not in said.out + said.err


def test_allowing_atomics_reaches_the_stored_result(store):
    assert call(f"{SWEEP} --trials 8 --allow-atomics").status == 0
    assert [entry.problem for entry in store.table().entries if entry.allow_atomics] == [OURS]


def test_a_contended_result_is_flagged_in_show(store, tmp_path):
    table, busy = store.table(), Store(tmp_path / "busy.db")
    busy.add_device(*table.devices.values())
    for result in table.entries:
        busy.put_result(replace(result, contended=True, no_vendor=False))
    done = call("cubek-tune show --db", busy.path)
    assert done.out.count("vendor (contended)") == 2
    assert "2 of 2 contended" in done.err


def test_after_an_upgrade_rows_read_as_stale_until_their_finalists_are_timed_again(store, tmp_path):
    table, old = store.table(), Store(tmp_path / "old.db")
    (result,) = (entry for entry in table.entries if entry.problem == OURS)
    earlier = replace(result.toolchain, torch="1.0")
    old.add_device(table.devices[result.device])
    old.put_result(replace(result, toolchain=earlier, finalists=result.finalists[:3]))

    assert shown("--db", old.path)["stale"] == [f"torch 1.0 is now {result.toolchain.torch}"]
    done = call("cubek-tune show --db", old.path)
    assert "(stale" in done.out
    assert "1 of 1 stale" in done.err

    assert call(f"{SWEEP} --trials 8 --db", old.path).json["results"][0]["new_trials"] == 3
    retimed = {trial.blueprint for trial in old.trials(result.device, OURS, result.toolchain)}
    assert retimed == {finalist.blueprint for finalist in result.finalists[:3]}
    assert shown("--db", old.path)["stale"] == []
    assert call(f"{SWEEP} --trials 8 --db", old.path).json["results"][0]["new_trials"] == 0


def test_show_with_nothing_tuned_says_what_to_try_and_makes_no_store(tmp_path):
    done = call("cubek-tune show --json")
    assert json.loads(done.out) == {"results": [], "unfinished": []}
    assert "cubek-tune sweep demo" in done.err
    assert not (tmp_path / "default.db").exists()
