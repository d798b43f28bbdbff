"""`cubek-tune report`, on stores and on tables."""

import sys
from dataclasses import replace

import pytest

from cubek.core.usage import Usage
from cubek.db.store import Store
from cubek.kernels.discovery import current_toolchain
from cubek.lookup.exporter import export
from cubek.lookup.table import Table
from tests.cli.commands import call
from tests.lookup.made_up import GPU, result
from tests.report.invented import HOST, on_host, timed
from tests.report.reading import parse, part, rows, text

pytestmark = pytest.mark.torch


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def table(tmp_path):
    export(Table([HOST, GPU], [on_host(1), result()]), file := tmp_path / "tuned.json")
    return file


def test_a_stores_report_has_its_searches_and_marks_what_is_stale(tmp_path):
    now = current_toolchain(HOST)
    fresh, old = on_host(1, toolchain=now), on_host(2, 200.0, toolchain=replace(now, torch="1.0"))
    store = Store()
    store.add_device(HOST)
    for depth in range(1, 9):
        store.add_trial(HOST.id, fresh.problem, now, timed(1.75, depth))
    store.put_usage(Usage.of("demo", {fresh.problem: 10, old.problem: 3}))
    store.put_result(fresh)
    store.put_result(old)
    document = call("cubek-tune report --json").json
    (device,), (saving,) = document["devices"], document["savings"]
    assert (saving["name"], saving["saved_us"], saving["untimed_calls"]) == ("demo", 500, 3)
    assert (device["own_winners"], device["vendor_winners"], device["stale"]) == (1, 1, 1)
    assert (device["own_speedup"], device["served_speedup"]) == pytest.approx((1, 2**0.5))
    page = parse((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert ["stale: torch" in row[0] for row in rows(page, "speedups")] == [False, True]
    assert "1.75\N{MULTIPLICATION SIGN} at trial 1 of 8" in text(part(page, "search"))


@pytest.mark.parametrize("name", ["stand-in", "gpu", "STAND"])
def test_a_device_is_chosen_by_its_id_its_kind_or_a_part(table, tmp_path, name):
    document = call(f"cubek-tune report -o one.html --json --device {name}", table).json
    assert [(d["device"], d["own_speedup"]) for d in document["devices"]] == [("stand-in", None)]
    assert HOST.name not in (tmp_path / "one.html").read_text(encoding="utf-8")


def test_with_no_store_it_writes_an_empty_page_and_makes_no_store(tmp_path):
    done = call("cubek-tune report")
    assert done.status == 0 and "nothing is tuned yet" in done.err
    assert [file.name for file in tmp_path.iterdir()] == ["report.html"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tuned.json --device h100", "use one of made-up-cpu, stand-in"),
        ("tuned.json -o tuned.json", "end it in .html"),
        ("-o absent/report.html", "cannot write absent/report.html"),
        ("--db absent.db", "there is no database"),
        ("absent.json", "cannot read absent.json"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(table, tmp_path, arguments, message):
    before = table.read_bytes()
    done = call(f"cubek-tune report {arguments}")
    assert done.status == 2 and message in done.err
    assert list(tmp_path.iterdir()) == [table] and table.read_bytes() == before


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    done = call("cubek-tune report")
    assert done.status == 1 and "need matplotlib" in done.err and ".[report]" in done.err
