"""Shards merged, an upgrade verified, and the tables compared, as a user would."""

import json
import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest

import cubek
from cubek.autotune.interfaces import Race
from cubek.core.result import Finalist, Timing
from cubek.core.trial import State, Trial
from cubek.db.store import Store
from cubek.lookup.exporter import export
from cubek.lookup.table import Table
from tests.cli.commands import call
from tests.db.stocked import snapshot, stocked_store
from tests.lookup.made_up import GPU, PROBLEM, TOOLCHAIN, blueprint, finalist, result

SWEEP = "cubek-tune sweep --matmul 8x24x16 --matmul 16x24x16 --device cpu --trials 1 --no-vendor"

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("single_threaded")]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    return Path.cwd()


@pytest.fixture(scope="module")
def shards(tmp_path_factory, single_threaded):
    paths = [tmp_path_factory.mktemp("shard") / "shard.db" for _ in range(2)]
    for number, path in enumerate(paths, 1):
        assert len(call(f"{SWEEP} --shard {number}/2 --json --db", path).json["results"]) == 1
    return paths


@pytest.fixture
def stale(shards):
    """The shards' entries from an older torch, with ours at 50 us and the vendor at 100."""
    assert call("cubek-tune merge -o old.json", *shards).status == 0
    table = cubek.load("old.json")
    entries = (
        replace(
            entry,
            toolchain=replace(entry.toolchain, torch="1.0"),
            finalists=(finalist(entry.finalists[0].blueprint),),
            vendor=Timing(100.0, 0.0),
            contended=False,
        )
        for entry in table.entries
    )
    export(Table(table.devices.values(), entries), Path("old.json"))


def script(monkeypatch, ours_us=50.0, state=State.OK):
    class Scripted:
        def __init__(self, device, builds, *_):
            self.device, self.turn, self.close = device, nullcontext, builds.close

        def trials(self, problem, blueprints, *_):
            yield from (Trial(each, state, "planted", (1.0,), (1.0,)) for each in blueprints)

        def race(self, problem, entrants):
            finalists = tuple(Finalist(each.blueprint, Timing(ours_us, 0.0)) for each in entrants)
            return Race(finalists, Timing(100.0, 0.0), False)

    monkeypatch.setattr("cubek.cli.sweep_devices.LocalExecutor", Scripted)


def column(command, key):
    return [row[key] for row in call(f"cubek-tune {command} --json").json["results"]]


def test_merged_shards_hold_the_whole_sweep(shards):
    first = call("cubek-tune merge --json", *shards).json
    assert (first["entries"], first["trials"], first["added"]) == (2, 2, 2)
    again = call("cubek-tune merge --json", *shards[::-1]).json
    assert (again["added"], again["replaced"], again["kept"]) == (0, 0, 2)
    assert column("show", "states") == [{"ok": 1}] * 2
    call("cubek-tune export exported.json")
    call("cubek-tune merge -o at-once.json", *shards)
    for shard in shards[::-1]:
        call("cubek-tune merge -o in-steps.json", shard)
    texts = {Path(f"{name}.json").read_text() for name in ("exported", "at-once", "in-steps")}
    assert len(texts) == 1


def test_a_stale_table_is_marked_then_renewed_by_real_races(stale):
    shown = call("cubek-tune show old.json")
    assert shown.out.count("stale: torch,") == 2
    assert "torch 1.0 is now" in shown.err and "cubek-tune verify" in shown.err
    before = Path("old.json").read_text()
    rows = call("cubek-tune verify old.json -o new.json --json").json["results"]
    assert [(row["failures"], len(row["renewed"])) for row in rows] == [([], 1)] * 2
    assert Path("old.json").read_text() == before
    assert column("show new.json", "stale") == [[], []]
    assert all(e.own().timing.error is not None for e in cubek.load("new.json").entries)
    assert call("cubek-tune diff old.json new.json").out.count("toolchain: torch") == 2


@pytest.mark.parametrize("naming", ["s.db", "--db s.db"])
def test_a_store_is_renewed_in_place_and_a_sweep_then_has_nothing_to_do(stale, monkeypatch, naming):
    call("cubek-tune merge old.json -o s.db")
    script(monkeypatch)
    assert call(f"cubek-tune verify {naming} --fail-slower 5%").out.count("ok, renewed") == 2
    assert column("show s.db", "stale") == [[], []]
    rows = call(f"{SWEEP} --db s.db --json").json["results"]
    assert [(row["new_trials"], row["time_us"]) for row in rows] == [(0, 50.0)] * 2
    old = cubek.load("old.json").entries[0]
    assert old in Store("s.db").results(old.device, old.problem)


@pytest.mark.parametrize(
    ("flag", "status"), [("--fail-slower 5%", 1), ("--fail-slower 60", 0), ("", 0)]
)
def test_a_slowdown_fails_only_past_the_limit_given(stale, monkeypatch, flag, status):
    script(monkeypatch, ours_us=80.0)
    done = call(f"cubek-tune verify old.json -o new.py {flag}")
    assert done.status == status
    assert done.err.count("is slower: it takes 1.60x") == 2 * status
    assert column("show new.py", "time_us") == [80.0, 80.0]


def test_a_winner_that_is_now_wrong_fails_and_leaves_the_store(stale, monkeypatch):
    call("cubek-tune merge old.json")
    script(monkeypatch, state=State.WRONG_RESULT)
    done = call("cubek-tune verify --json")
    assert done.status == 1
    assert [row["verdict"] for row in json.loads(done.out)["results"]] == ["broken"] * 2
    assert column("show", "strategy") == ["vendor"] * 2
    assert column("show", "states") == [{"wrong_result": 1}] * 2


def test_a_gate_with_nothing_to_compare_fails():
    export(Table([replace(GPU, id="absent")], [result(device="absent")]), Path("t.json"))
    done = call("cubek-tune verify t.json --fail-slower 5%")
    assert done.status == 1
    assert "the entries are for absent" in done.err and "nothing to compare" in done.err


def test_diff_names_each_kind_of_change():
    changes = {
        1: {},
        2: {"finalists": (finalist(blueprint(5)),)},
        3: {"finalists": (finalist(blueprint(), 75.0),)},
        4: {"finalists": (finalist(blueprint(), 25.0),), "trials": 64},
        5: {"finalists": (finalist(blueprint(), 50.5),)},
        6: {"finalists": (finalist(blueprint(), 5.0),), "toolchain": replace(TOOLCHAIN, timing="")},
    }
    old = [result(replace(PROBLEM, m=m)) for m in (*changes, 7)]
    new = [result(replace(PROBLEM, m=m), **fields) for m, fields in (changes | {8: {}}).items()]
    export(Table([GPU], old), Path("old.json"))
    export(Table([GPU], new), Path("new.json"))
    found = call("cubek-tune diff old.json new.json --json").json
    assert [(each["changes"], each["ratio"]) for each in found["changed"]] == [
        (["winner"], 1.0),
        (["slower"], 1.5),
        (["faster", "settings"], 0.5),
        (["evidence"], 1.01),
        (["toolchain"], None),
    ]
    assert [found[key][0]["problem"]["m"] for key in ("removed", "added")] == [7, 8]
    done = call("cubek-tune diff old.json new.json")
    assert all(word in done.out for word in ("added", "removed", "1.50x", "toolchain: timing"))
    assert "1 added, 1 removed, 5 changed, 1 unchanged" in done.err


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("merge t.json cut.db -o s.db", "cut.db is damaged"),
        ("merge s.db cut.json -o t.json", "cut.json is damaged"),
        ("merge t.json absent.db -o new.db", "no database at absent.db"),
        ("merge t.json -o cut.json", "would be lost"),
        ("merge t.json -o cut.db", "cut.db is damaged"),
        ("merge t.json -o new.csv", "end it in .json, .py or .db"),
        ("merge t.json -o absent/new.json", "cannot write"),
        ("merge t.json -o new.json --db s.db", "not both"),
        ("diff t.json absent.json", "cannot read absent.json"),
        ("verify cut.json -o t.json", "cut.json is damaged"),
        ("verify t.json -o s.db", "is a store"),
        ("verify t.json --db s.db", "not both"),
        ("verify t.json --fail-slower 0.05", "write it as 5%"),
        ("verify t.json --fail-slower fast", "write it as 5%"),
        ("verify t.json --device cpu", "name another --device"),
        ("verify absent.db", "no database at absent.db"),
    ],
)
def test_bad_input_is_named_and_changes_no_file(folder, command, said):
    export(stocked_store("s.db").table(), Path("t.json"))
    for whole, cut in (("s.db", "cut.db"), ("t.json", "cut.json")):
        Path(cut).write_bytes(Path(whole).read_bytes()[:600])
    before = snapshot(folder)
    done = call(f"cubek-tune {command}")
    assert (done.status, done.out) == (2, "")
    assert said in done.err
    assert snapshot(folder) == before


def test_an_output_that_is_a_pipe_is_refused_before_verifying(stale):
    os.mkfifo("pipe.json")
    done = call("cubek-tune verify old.json -o pipe.json")
    assert (done.status, done.out) == (2, "")
    assert "cannot write pipe.json" in done.err


def test_merging_an_unverified_copy_does_not_undo_a_verify(stale, monkeypatch):
    script(monkeypatch, ours_us=80.0)
    assert call("cubek-tune verify old.json -o once.json").status == 0
    once = cubek.load("once.json")
    more = (replace(e, finalists=(*e.finalists, finalist(blueprint()))) for e in once.entries)
    export(Table(once.devices.values(), more), Path("more.json"))
    assert call("cubek-tune verify once.json -o twice.json").status == 0
    assert call("cubek-tune merge more.json twice.json -o both.json").status == 0
    assert cubek.load("both.json").entries == cubek.load("twice.json").entries


def test_a_bundle_is_checked_for_damage_and_renewed_from_a_table(stale, monkeypatch):
    script(monkeypatch)
    assert call("cubek-tune verify old.json -o new.json").status == 0
    assert call("cubek-tune export --compiled tuned --from new.json").status == 0
    for binary in Path("tuned/binaries").iterdir():
        binary.write_text("junk")
    damaged = call("cubek-tune verify tuned")
    assert damaged.status == 1 and "is damaged" in damaged.err
    for command in ("verify tuned -o", "merge new.json -o", "export --from new.json"):
        assert "part of a bundle" in call(f"cubek-tune {command} tuned/table.json").err
    assert call("cubek-tune export --compiled tuned --from tuned").status == 0
    assert call("cubek-tune verify tuned").status == 0
