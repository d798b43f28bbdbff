"""What sweeps, verify, merge and diff make of evidence from before an edit to the source."""

from dataclasses import replace

import pytest

from cubek.autotune.verify.renewal import Verdict
from cubek.autotune.verify.run import verify
from cubek.cli import verify as verify_command
from cubek.core.trial import State
from cubek.db.holdings import combine, read_store
from cubek.db.store import Store
from cubek.lookup.difference import diff
from cubek.lookup.table import Table
from tests.autotune.planted import HARDWARE, TOOLCHAIN, name_of
from tests.autotune.scripted import PROBLEM, ScriptedExecutor, tune, winner
from tests.service.running import service, working

SCRIPT = {"best": 30.0, "second": 35.0, "wrong": State.WRONG_RESULT, "c": 40.0, "d": 45.0, "e": 90}
CODE = {name: f"code of {name}" for name in SCRIPT}
EDITED = replace(TOOLCHAIN, source="2")


def after_editing(*names, script=SCRIPT, toolchain=EDITED, **options):
    code = CODE | dict.fromkeys(names, "new code")
    return ScriptedExecutor(script, code=code, toolchain=toolchain, **options)


def fresh_for(executor):
    def is_fresh(hardware, result):
        fingerprint = lambda blueprint: executor.code[name_of(blueprint)]  # noqa: E731
        return result.toolchain == result.expected(executor.device.toolchain(), fingerprint)

    return is_fresh


@pytest.fixture
def store(tmp_path):
    tune(ScriptedExecutor(SCRIPT, code=CODE), store := Store(tmp_path / "tuning.db"))
    return store


@pytest.mark.parametrize(
    ("executor", "fresh"),
    [
        (after_editing(), True),
        (after_editing("second", "e"), True),
        (after_editing("best"), False),
        (after_editing(toolchain=replace(EDITED, torch="2")), False),
        (after_editing(toolchain=replace(EDITED, compiler="2")), False),
    ],
)
def test_a_result_is_fresh_while_its_best_kernel_is_unchanged(store, executor, fresh):
    (entry,) = Table.from_json(store.table().to_json()).entries
    assert fresh_for(executor)(HARDWARE, entry) == fresh


def test_the_winner_inside_a_graph_counts_too(store):
    (entry,) = store.table().entries
    best, *others = entry.finalists
    slow_to_launch = replace(best, timing=replace(best.timing, host_us=20.0))
    entry = replace(entry, finalists=(slow_to_launch, *others))
    stale = [name for name in SCRIPT if not fresh_for(after_editing(name))(HARDWARE, entry)]
    assert stale == ["best", "second"]


def test_a_sweep_measures_nothing_that_an_edit_did_not_reach(store):
    before, executor = store.table(), after_editing("e")
    outcome = tune(executor, store)
    assert (executor.measured, executor.races, outcome.new_trials) == ([], [], 0)
    assert outcome.result == replace(before.entries[0], toolchain=EDITED)
    store.table(lambda *_: pytest.fail("it and its copy need no judging"))
    carried = [name_of(each.blueprint) for each in store.trials(HARDWARE.id, PROBLEM, EDITED)]
    assert sorted(carried) == sorted(SCRIPT.keys() - {"e"})
    assert (diff(before, store.table()).unchanged, diff(before, store.table()).changed) == (1, ())


@pytest.mark.parametrize(("edited", "kinds"), [("best", ["toolchain"]), ("second", [])])
def test_an_edited_finalist_alone_is_tried_again_and_all_race(store, edited, kinds):
    before, executor = store.table(), after_editing(edited, script=SCRIPT | {edited: 10.0})
    assert winner(tune(executor, store)) == edited
    assert (executor.measured, len(executor.races[0])) == ([edited], 4)
    (change,) = diff(before, store.table()).changed
    assert [kind for kind in change.kinds if kind == "toolchain"] == kinds


def test_an_unfinished_sweep_resumes_across_an_edit(tmp_path):
    def interrupt(problem, name):
        if name == "c":
            raise RuntimeError("interrupted")

    store, first = Store(tmp_path / "tuning.db"), ScriptedExecutor(SCRIPT, code=CODE)
    first.before_trial = interrupt
    with pytest.raises(RuntimeError, match="interrupted"):
        tune(first, store)
    tune(second := after_editing("second"), store)
    assert sorted(second.measured) == sorted({*SCRIPT} - {*first.measured} | {"second"})


def test_nothing_is_carried_across_another_upgrade(store):
    tune(executor := after_editing(toolchain=replace(EDITED, torch="2")), store)
    assert sorted(executor.measured) == ["best", "c", "d", "second"]


def test_a_contended_race_does_not_displace_a_fresh_result(store):
    assert winner(tune(after_editing("second", contended=True), store)) == "best"
    (verified,) = verify(
        store.table(), [[after_editing(toolchain=replace(EDITED, source="3"), contended=True)]]
    ).verified
    assert (verified.kept, verified.raced.contended) == (verified.old, True)


def test_undoing_an_edit_brings_its_result_back_though_other_code_moved_on(store):
    (original,) = store.table().entries
    tune(after_editing("best", script=SCRIPT | {"best": 50.0}), store)
    undone = after_editing("second", toolchain=replace(EDITED, source="3"))
    assert store.table(fresh_for(undone)).entries == (original,)


def test_a_winner_that_verify_strikes_stays_out_after_later_edits(store, monkeypatch):
    monkeypatch.setattr(verify_command, "current_toolchain", lambda hardware: EDITED)
    table, broken = store.table(), after_editing(script=SCRIPT | {"best": State.WRONG_RESULT})
    (verified,) = verify(table, [[broken]]).verified
    verify_command._keep(store, table, verified)
    later = after_editing("second", toolchain=replace(EDITED, source="3"))
    (entry,) = store.table(fresh_for(later)).entries
    assert "best" not in [name_of(each.blueprint) for each in entry.finalists]
    assert winner(tune(later, store)) == "second"


@pytest.mark.parametrize(("edited", "verdict"), [((), Verdict.ERROR), (["best"], Verdict.BROKEN)])
def test_a_timeout_is_the_machines_fault_only_for_unchanged_code(store, edited, verdict):
    executor = after_editing(*edited, script=SCRIPT | {"best": State.TIMEOUT})
    assert [each.verdict for each in verify(store.table(), [[executor]]).verified] == [verdict]


@pytest.mark.parametrize(("edited", "struck"), [((), True), (["best"], False)])
def test_a_merge_strikes_wrong_code_under_every_source(store, tmp_path, edited, struck):
    other = Store(tmp_path / "other.db")
    tune(after_editing(*edited, script=SCRIPT | {"best": State.WRONG_RESULT}), other)
    merged = combine(read_store(each.location) for each in (store, other))
    result = merged.results[HARDWARE.id, PROBLEM, TOOLCHAIN].value
    assert name_of(result.winner().blueprint) == ("second" if struck else "best")


@pytest.mark.parametrize("edited", [[], ["second"]])
def test_a_services_worker_measures_only_what_was_edited(store, edited):
    executor = after_editing(*edited)
    with service(store.path, chores=True) as client, working(client, lambda: executor):
        (task,) = client.ended(client.submit(PROBLEM))["tasks"]
    assert (task["state"], task["new_trials"]) == ("done", len(edited))
    assert (executor.measured, len(executor.races)) == (edited, len(edited))
    assert store.table().entries[0].toolchain == EDITED
