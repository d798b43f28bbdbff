"""The whole path from samples to a winner, under a clock that will not keep still."""

import math
import random
from collections import Counter
from itertools import islice

import pytest

from cubek.autotune.interfaces import Race
from cubek.autotune.measure import sampling
from cubek.autotune.search.methods import Method
from cubek.core.result import Finalist
from cubek.core.trial import State, Trial
from tests.autotune.planted import name_of
from tests.autotune.scripted import VENDOR_US, MemorySink, ScriptedExecutor, tune, winner

TRIAL_ROUNDS, RACE_ROUNDS = 3, 15

# How slow the clock runs at a given sample. A sweep here takes some 150.
DRIFTS = {
    "warming": lambda tick: 1.15 - 0.3 * min(1, tick / 150),
    "throttling": lambda tick: 0.85 + 0.3 * min(1, tick / 150),
    "wandering": lambda tick: 1 + 0.15 * math.sin(tick / 20),
    "stepping": lambda tick: 1.15 if tick // 37 % 2 else 0.85,
}


class DriftingExecutor(ScriptedExecutor):
    def __init__(self, times, drift, seed):
        self._random = random.Random(seed)
        super().__init__(dict(self._random.sample(sorted(times.items()), len(times))))
        self._drift, self._tick = DRIFTS[drift], 0

    def _sampler(self, true_us):
        def sample_us():
            self._tick += 1
            return true_us * self._drift(self._tick) * self._random.gauss(1, 0.002)

        return sample_us

    def trials(self, problem, blueprints, leader, screen):
        for blueprint in blueprints:
            samplers = [self._sampler(self.script[name_of(blueprint)]), self._sampler(VENDOR_US)]
            table = []
            for row in islice(sampling.rounds(samplers), TRIAL_ROUNDS):
                table.append(row)
                if sampling.is_clear_loser(table, leader()):
                    break
            yield Trial(blueprint, State.OK, "", *zip(*table, strict=True))

    def race(self, problem, entrants):
        blueprints = [trial.blueprint for trial in entrants]
        times = [VENDOR_US, *(self.script[name_of(blueprint)] for blueprint in blueprints)]
        table = list(islice(sampling.rounds([self._sampler(t) for t in times]), RACE_ROUNDS))
        vendor, *timings = sampling.summarize(table, [0.0] * len(times))
        return Race(tuple(map(Finalist, blueprints, timings)), vendor, contended=False)


def outcomes(times, drift):
    executors = (DriftingExecutor(times, drift, seed) for seed in range(20))
    return [tune(each, MemorySink(), method=Method.EXHAUSTIVE) for each in executors]


@pytest.mark.parametrize("drift", DRIFTS)
def test_the_true_winner_wins_under_a_drifting_clock_in_any_order(drift):
    times = {"best": 90.0} | {f"rival-{n}": 93.0 + 2 * n for n in range(9)} | {"poor": 400.0}
    assert {winner(outcome) for outcome in outcomes(times, drift)} == {"best"}


@pytest.mark.parametrize("drift", DRIFTS)
def test_two_identical_configs_tie_under_a_drifting_clock(drift):
    times = {"twin-a": 80.0, "twin-b": 80.0} | {f"rival-{n}": 90.0 + n for n in range(6)}
    for outcome in outcomes(times, drift):
        first, second = (finalist.timing for finalist in outcome.result.finalists[:2])
        assert not first.beats(second, captured=False)
        assert winner(outcome) == "twin-a"


@pytest.mark.parametrize("drift", DRIFTS)
def test_drift_never_promotes_a_kernel_that_only_equals_the_vendor(drift):
    times = {f"equal-{n}": VENDOR_US for n in range(8)}
    assert {winner(outcome) for outcome in outcomes(times, drift)} == {"vendor"}


@pytest.mark.parametrize("size", [2, 3, 5])
def test_every_rival_takes_every_place_equally_often(size):
    order = []
    samplers = [lambda index=index: order.append(index) or index for index in range(size)]
    table = list(islice(sampling.rounds(samplers), 2 * size))
    assert table == [list(range(size))] * 2 * size
    places = Counter((position % size, index) for position, index in enumerate(order))
    assert set(places.values()) == {2}


def test_a_timing_is_the_median_and_a_spread_that_one_outlier_leaves_alone():
    (timing,) = sampling.summarize([[9.0], [10.0], [11.0], [10.0], [900.0]], [4.0])
    assert (timing.time_us, timing.spread_us, timing.host_us) == (10.0, 1.4826, 4.0)
