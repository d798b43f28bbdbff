"""A sweep on a busy device, of a store that holds quiet results."""

import pytest

from cubek.autotune.tuning import Options, Tuner
from cubek.db.store import Store
from tests.autotune.planted import TOOLCHAIN, blueprint, name_of
from tests.autotune.scripted import PROBLEM, Notes, ScriptedExecutor, tune, winner

TIMES = {"a": 90.0, "b": 70.0, "c": 80.0, "d": 50.0}


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store.db")


@pytest.fixture
def quiet(store):
    return tune(ScriptedExecutor(TIMES), store, trials=2).result


def cross_time(executor, store, result):
    tuner = Tuner(executor, store, TOOLCHAIN, Options(), Notes())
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
