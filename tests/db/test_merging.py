"""A merge keeps the stronger evidence, whatever the times, the order or the repeats."""

import random
from dataclasses import replace
from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cubek.core.hardware import GIB
from cubek.core.result import Timing
from cubek.core.trial import State, Trial
from cubek.db.holdings import Dated, Holdings, Subject, combine, merge_into, read_store
from cubek.db.store import Store
from cubek.lookup.merge import merge_results
from cubek.lookup.table import Table
from tests.db.stocked import KEY, TRIAL, assert_stocked, run_sql, stocked_store
from tests.lookup.made_up import GPU, PROBLEM, TOOLCHAIN, blueprint, finalist, result

OTHER_GPU = replace(GPU, id="another")
OLD, NEW = replace(TOOLCHAIN, torch="2.9"), replace(TOOLCHAIN, torch="2.12")
SUBJECTS = [
    Subject(device.id, problem, toolchain)
    for device, problem in ((GPU, PROBLEM), (OTHER_GPU, PROBLEM), (GPU, replace(PROBLEM, m=8)))
    for toolchain in (TOOLCHAIN, OLD, NEW, replace(NEW, timing="another method"))
]
BLUEPRINTS = [blueprint(depth) for depth in (2, 3, 4)]
SEEDS = st.integers(0, 2**32)
# A wrong result strikes its finalist only from the results that it meets.
STEPWISE_STATES = (State.OK, State.CRASH, State.TIMEOUT)


def drawn_holdings(draws, states):
    """Few values for each field, so that two draws share most keys and tie on many."""
    held, from_a_table = Holdings(), draws.random() < 0.5
    for device in (GPU, OTHER_GPU):
        held.devices[device.id] = replace(device, memory_bytes=draws.choice([7, 8]) * GIB)
    for subject in draws.sample(SUBJECTS, 6):
        raced = draws.sample(BLUEPRINTS, draws.randint(1, 3))
        entry = result(
            subject.problem,
            *(finalist(each, draws.choice([40.0, 120.0])) for each in raced),
            device=subject.device,
            toolchain=subject.toolchain,
            trials=draws.choice([8, 32]),
            contended=draws.random() < 0.2,
            no_vendor=draws.random() < 0.2,
        )
        held.results[subject] = Dated(entry, 0.0 if from_a_table else draws.uniform(1e9, 2e9))
        for each in () if from_a_table else draws.sample(BLUEPRINTS, 2):
            trial = Trial(each, draws.choice(states), "", (draws.choice([1.0, 2.0]),), (3.0,))
            held.trials[subject, each] = Dated(trial, draws.uniform(1e9, 2e9))
    return held


def three(seed, states=(*STEPWISE_STATES, State.WRONG_RESULT)):
    draws = random.Random(seed)
    return [drawn_holdings(draws, states) for _ in range(3)]


def as_table(*parts):
    held = combine(parts)
    results = (row.value for row in held.results.values())
    return merge_results(
        held.devices.values(), results, lambda _, each: each.toolchain == TOOLCHAIN
    )


def merged(*entries):
    """The entries that are left, which must not depend on the order."""
    tables = [Holdings.of_table(Table([GPU, OTHER_GPU], [entry])) for entry in entries]
    (left,) = {as_table(*order).entries for order in permutations(tables)}
    return list(left)


@settings(max_examples=8)
@given(SEEDS)
def test_order_and_repeats_change_nothing_and_no_key_is_lost(seed):
    parts = three(seed)
    whole = combine(parts)
    for order in permutations(parts):
        assert combine(order) == whole
        assert as_table(*order).entries == as_table(whole).entries
    assert combine([whole, *parts, whole]) == whole
    assert whole.results.keys() == {key for part in parts for key in part.results}
    assert whole.trials.keys() == {key for part in parts for key in part.trials}


@settings(max_examples=8)
@given(SEEDS)
def test_merging_in_steps_equals_merging_at_once(seed):
    parts = three(seed, STEPWISE_STATES)
    whole = combine(parts)
    for first, second, third in permutations(parts):
        assert combine([combine([first, second]), third]) == whole
        table = as_table(Holdings.of_table(as_table(first, second)), third)
        assert table.entries == as_table(whole).entries


@pytest.mark.parametrize("seed", range(3))
def test_stores_filled_in_any_order_hold_and_export_the_same(tmp_path, db_location, seed):
    parts = three(seed, STEPWISE_STATES)
    forward, backward = tmp_path / "forward.db", db_location
    for path, order in ((forward, parts), (backward, parts[::-1])):
        for part in order:
            merge_into(path, part)
    assert read_store(forward) == read_store(backward) == combine(parts)
    assert Store(forward).table().to_json() == Store(backward).table().to_json()
    before = forward.read_bytes()
    merge_into(forward, combine(parts))
    assert forward.read_bytes() == before


@pytest.mark.parametrize("order", [(OLD, NEW), (NEW, OLD)])
def test_a_store_of_stale_tables_falls_back_on_the_newest_release(db_location, order):
    for toolchain in order:
        table = Table([GPU], [result(toolchain=toolchain)])
        merge_into(db_location, Holdings.of_table(table))
    (entry,) = Store(db_location).table(lambda _, each: each.toolchain == TOOLCHAIN).entries
    assert entry.toolchain == NEW


@pytest.mark.parametrize(
    "weakness",
    [
        {"contended": True, "trials": 99},
        {"trials": 4},
        {"unpruned_us": 1.0},
        {"no_vendor": True},
        {"allow_atomics": True},
        {"toolchain": NEW, "trials": 99},
        {"toolchain": replace(TOOLCHAIN, timing="another method")},
    ],
    ids=lambda weakness: next(iter(weakness)),
)
def test_a_lower_time_does_not_make_up_for_weaker_evidence(weakness):
    for time_us in (1.0, 2.0, 3.0, 4.0):  # or a hash might favour the right one by chance
        lucky = result(PROBLEM, finalist(blueprint(5), time_us), vendor=Timing(9, 0), **weakness)
        assert merged(result(), lucky) == [result()]


def test_each_device_keeps_its_own_entry():
    faster = result(PROBLEM, finalist(blueprint(5), 1.0), device=OTHER_GPU.id)
    assert merged(result(), faster) == [faster, result()]


def test_of_two_stale_entries_the_newer_release_is_kept():
    newer = result(toolchain=NEW, trials=4)
    assert merged(result(toolchain=OLD), newer) == [newer]


def test_a_model_keeps_the_least_memory_that_any_machine_had():
    small = replace(GPU, memory_bytes=GIB)
    assert combine(Holdings({GPU.id: each}) for each in (small, GPU)).devices == {GPU.id: small}


@pytest.mark.parametrize(("state", "wins"), [(State.WRONG_RESULT, False), (State.TIMEOUT, True)])
def test_only_a_wrong_result_elsewhere_unseats_a_winner(db_location, state, wins):
    store, failed = stocked_store(db_location), Trial(TRIAL.blueprint, state, "planted")
    trials = {(Subject(*KEY), failed.blueprint): Dated(failed, 1e9)}
    merge_into(db_location, Holdings({GPU.id: GPU}, {}, trials))
    assert store.trials(*KEY) == [TRIAL if wins else failed]
    assert (store.table().lookup(PROBLEM).blueprint == TRIAL.blueprint) == wins


def test_a_merge_that_fails_halfway_leaves_the_store_as_it_was(db_location):
    store = stocked_store(db_location)
    before = read_store(db_location)
    run_sql(db_location, "CREATE UNIQUE INDEX planted ON results ((length(problem_key)))")
    with pytest.raises(ValueError, match="planted"):
        merge_into(db_location, combine(three(0)))
    assert read_store(db_location) == before
    assert_stocked(store)
