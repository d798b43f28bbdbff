"""What stands when a problem is raced again on a device that something else is using."""

from dataclasses import replace

import pytest

from cubek.core.result import Timing
from cubek.core.trial import State, Trial
from cubek.db.store import Store
from tests.db.stocked import KEY
from tests.lookup.made_up import GPU, PROBLEM, TOOLCHAIN, blueprint, finalist, result

FIRST, SECOND = finalist(blueprint(2), 50.0), finalist(blueprint(3), 60.0)
QUIET = result(finalists=(FIRST, SECOND), trials=8)
NOISY = replace(QUIET, vendor=Timing(300.0, 0.0), trials=16, contended=True)


@pytest.fixture
def store(db_location):
    store = Store(db_location)
    store.add_device(GPU)
    return store


def stands_after(store, raced):
    stands = store.put_result(raced)
    assert store.results(GPU.id, PROBLEM)[0] == stands
    return stands


def test_a_contended_race_leaves_an_uncontended_result(store):
    store.put_result(QUIET)
    assert stands_after(store, NOISY) == QUIET


@pytest.mark.parametrize(
    ("earlier", "raced"),
    [
        (None, NOISY),
        (replace(QUIET, contended=True), NOISY),
        (replace(QUIET, toolchain=replace(TOOLCHAIN, torch="2.10")), NOISY),
        (NOISY, QUIET),
        (QUIET, replace(NOISY, contended=False)),
    ],
)
def test_any_other_race_is_stored(store, earlier, raced):
    if earlier:
        store.put_result(earlier)
    assert stands_after(store, raced) == raced


def test_its_flags_hold_all_the_same(store):
    flags = {"no_vendor": True, "allow_atomics": True}
    store.put_result(QUIET)
    assert stands_after(store, replace(NOISY, **flags)) == replace(QUIET, **flags)
    assert stands_after(store, NOISY) == QUIET


@pytest.mark.parametrize("state", [State.CRASH, State.COMPILE_ERROR])
def test_a_finalist_that_has_since_failed_is_dropped(store, state):
    store.put_result(QUIET)
    store.add_trial(*KEY, Trial(FIRST.blueprint, state))
    assert stands_after(store, NOISY) == replace(QUIET, finalists=(SECOND,), renewals=1)
    store.add_trial(*KEY, Trial(SECOND.blueprint, state))
    assert stands_after(store, NOISY) == replace(QUIET, finalists=(), renewals=2, trials=0)


def test_a_timeout_or_a_failure_before_the_quiet_race_drops_nobody(store):
    store.add_trial(*KEY, Trial(FIRST.blueprint, State.CRASH))
    store.put_result(QUIET)
    store.add_trial(*KEY, Trial(SECOND.blueprint, State.TIMEOUT))
    assert stands_after(store, NOISY) == QUIET
