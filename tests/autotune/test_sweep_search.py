"""The search inside a sweep, over a real device's candidates and made-up times."""

import statistics
from contextlib import nullcontext
from dataclasses import replace

import pytest

from cubek import MatmulProblem
from cubek.autotune.interfaces import Race
from cubek.autotune.search.blueprints import BATCH
from cubek.autotune.search.methods import Method
from cubek.autotune.sweep.run import sweep
from cubek.autotune.sweep.tuner import Options
from cubek.core.result import Finalist, Timing
from cubek.core.routine import routines_of
from cubek.core.trial import State, Trial
from cubek.db.store import Store
from cubek.kernels import selection
from tests.autotune.planted import HARDWARE, TOOLCHAIN, PlantedDevice
from tests.autotune.scripted import MemorySink, ScriptedExecutor, tune

CPU = replace(
    HARDWARE,
    features=("avx2",),
    workers=2,
    l1_bytes=2**15,
    l2_bytes=2**20,
    vector_tflops=0.2,
    memory_gb_per_s=20.0,
)
PROBLEM = MatmulProblem(256, 768, 768)


class Misjudged:
    """Times are the estimates, except that a shallower block of K is much faster."""

    def __init__(self):
        self.device = PlantedDevice()
        self.device.hardware, self.device.routines = CPU, lambda: routines_of("cpu").values()
        self.batches = []

    def time_us(self, problem, blueprint):
        estimate_us = selection.appraise(self.device, problem, blueprint).estimate_us
        return estimate_us * (blueprint.tiling.partition.k / 64) ** 0.5

    def regrets(self, problem, blueprints):
        offered = selection.offer(self.device, problem).candidates
        best_us = min(self.time_us(problem, each.blueprint) for each in offered)
        return [self.time_us(problem, each) / best_us for each in blueprints]

    turn = nullcontext

    def trials(self, problem, blueprints, leader, screen):
        self.batches.append(list(blueprints))
        for each in blueprints:
            yield Trial(each, State.OK, "", (self.time_us(problem, each),), (1e4,))

    def identities(self, problem, blueprints):
        return [""] * len(blueprints)

    def race(self, problem, entrants):
        finalists = (Finalist(t.blueprint, Timing(t.samples_us[0], 0.0)) for t in entrants)
        return Race(tuple(finalists), Timing(1e4, 0.0), False)

    def close(self):
        pass


def swept(sink, problem=PROBLEM, **options):
    executor = Misjudged()
    sweep([problem], [executor], sink, Options(**options))
    return executor


def least_regret(executor):
    return min(executor.regrets(PROBLEM, [each for batch in executor.batches for each in batch]))


def test_it_finds_what_the_estimate_misjudges_in_batches_that_a_seed_repeats():
    first = swept(MemorySink())
    assert list(map(len, first.batches)) == [BATCH] * 4
    assert least_regret(first) < 1.02
    assert least_regret(swept(MemorySink(), method=Method.EXHAUSTIVE)) > 3
    assert swept(MemorySink()).batches == first.batches
    draws = [swept(MemorySink(), method=Method.RANDOM, seed=seed).batches for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize("upgraded", [False, True])
def test_an_earlier_sweeps_trials_of_a_nearby_shape_steer_the_first_batch(tmp_path, upgraded):
    def opening_regret(store):
        executor = Misjudged()
        executor.device.toolchain = lambda: replace(TOOLCHAIN, torch="2" if upgraded else "1")
        sweep([PROBLEM], [executor], store, Options(trials=BATCH))
        return statistics.median(executor.regrets(PROBLEM, executor.batches[0]))

    near, far = Store(tmp_path / "near.db"), Store(tmp_path / "far.db")
    swept(near, replace(PROBLEM, m=400))
    swept(far, replace(PROBLEM, m=4000))
    assert opening_regret(near) < opening_regret(far) / 2


@pytest.mark.parametrize("method", [Method.RANDOM, Method.EXHAUSTIVE])
def test_the_other_searches_include_strategies_that_the_estimate_rules_out(method):
    executor = ScriptedExecutor({"x/a": 90.0, "x/b": 80.0, "y/a": 70.0})
    tune(executor, MemorySink(), method=method)
    assert sorted(executor.measured) == ["x/a", "x/b", "y/a"]
