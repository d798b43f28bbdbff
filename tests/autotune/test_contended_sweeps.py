"""Sweeps on a busy device, and the quiet ones before and after."""

from dataclasses import replace

import pytest

from cubek.autotune.sweep.tuner import Options, Tuner
from cubek.autotune.verify.run import verify
from cubek.db.store import Store
from tests.autotune.planted import TOOLCHAIN, blueprint, name_of
from tests.autotune.scripted import PROBLEM, Notes, ScriptedExecutor, tune, winner

TIMES = {"a": 90.0, "b": 70.0, "c": 80.0, "d": 50.0}
MANY = TIMES | {"e": 85.0, "f": 75.0}


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store.db")


@pytest.fixture
def quiet(store):
    return tune(ScriptedExecutor(TIMES), store, trials=2).result


def cross_time(executor, store, result):
    tuner = Tuner(PROBLEM, executor, store, TOOLCHAIN, Options(), Notes())
    return tuner.cross_time(result, [blueprint("d")])


def test_the_earlier_winner_serves_until_a_quiet_sweep_races_the_new_trials(store, quiet):
    notes = Notes()
    noisy = tune(ScriptedExecutor(TIMES, contended=True), store, notes, trials=4)
    assert (noisy.result, winner(noisy), noisy.new_trials) == (quiet, "b", 2)
    assert store.table().entries == (quiet,)
    assert sum("the earlier result stands" in note for note in notes.said) == 1

    later = ScriptedExecutor(TIMES)
    assert winner(tune(later, store, trials=4)) == "d"
    assert (later.measured, later.races) == ([], [list("dbca")])


def test_a_first_contended_race_is_stored_with_no_word_of_an_earlier_one(store):
    notes = Notes()
    outcome = tune(ScriptedExecutor(TIMES, contended=True), store, notes)
    assert [entry.contended for entry in store.table().entries] == [True]
    assert (winner(outcome), notes.said) == ("vendor", [])


def test_an_earlier_winner_that_crashes_in_the_contended_race_serves_no_more(store, quiet):
    busy = ScriptedExecutor(TIMES, contended=True, fails_in_race=["b"])
    assert winner(tune(busy, store, trials=4)) == "a"
    assert [name_of(each.blueprint) for each in store.table().entries[0].finalists] == ["a"]


def test_timing_a_neighbours_winner_comes_to_an_end_while_the_device_is_busy(store, quiet):
    busy = ScriptedExecutor(TIMES, contended=True)
    first = cross_time(busy, store, quiet)
    assert (first.result, first.new_trials) == (quiet, 1)
    assert cross_time(busy, store, quiet) is None
    assert store.results("planted", PROBLEM) == [quiet]
    assert winner(cross_time(ScriptedExecutor(TIMES), store, quiet)) == "d"


def misled(*, contended=True, **device):
    """Every trial is disturbed, and the best candidate looks the worst."""
    executor = ScriptedExecutor(MANY | {"d": 200.0}, contended=contended, **device)
    executor.is_busy = lambda name: True
    return executor


@pytest.mark.parametrize("upgrade", [{}, {"torch": "2"}, {"source": "2"}])
@pytest.mark.parametrize("contended", [False, True])
def test_a_quiet_sweep_times_contended_trials_again(store, upgrade, contended):
    code = {name: name for name in MANY}
    assert tune(misled(contended=contended, code=code), store).result.contended
    later = ScriptedExecutor(MANY, code=code, toolchain=replace(TOOLCHAIN, **upgrade))
    outcome = tune(later, store)
    assert (winner(outcome), outcome.new_trials) == ("d", len(MANY))
    assert sorted(later.measured) == sorted(MANY)


def test_while_it_stays_busy_only_one_is_tried(store):
    tune(misled(), store)
    assert tune(misled(), store).new_trials == 1


def test_a_passing_disturbance_is_made_good_in_the_same_sweep(store):
    executor = ScriptedExecutor(TIMES)
    executor.is_busy = lambda name: len(executor.measured) == 2
    outcome = tune(executor, store)
    assert (winner(outcome), outcome.new_trials, len(executor.measured)) == ("d", 4, 5)


def test_a_quiet_result_does_not_shield_them(store, quiet):
    tune(misled(), store)
    assert store.table().entries == (quiet,)
    assert winner(tune(ScriptedExecutor(MANY), store, trials=2)) == "d"


def test_a_quiet_race_alone_does_not_clear_the_finalists_that_they_chose(store):
    result = tune(misled(), store).result
    assert verify(store.table(), [[ScriptedExecutor(MANY)]]).verified[0].kept.contended
    assert cross_time(ScriptedExecutor(MANY), store, result).result.contended


def test_a_contended_trial_never_replaces_a_quiet_one(store, quiet):
    before = store.trials("planted", PROBLEM, TOOLCHAIN)
    store.add_trial("planted", PROBLEM, TOOLCHAIN, replace(before[0], contended=True))
    assert store.trials("planted", PROBLEM, TOOLCHAIN) == before
