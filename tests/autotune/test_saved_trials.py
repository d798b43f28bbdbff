"""No trial goes to a strategy that cannot win, a tile that spills or code that was timed."""

from collections import Counter
from dataclasses import replace
from itertools import product

import pytest

from cubek.autotune.search.blueprints import BATCH, FINALISTS, BlueprintSearch
from cubek.autotune.workers import local_executor
from cubek.autotune.workers.build_pool import BuildPool
from cubek.core.routine import Candidate
from cubek.core.tiling import Size
from cubek.core.trial import State
from tests.autotune.planted import TOOLCHAIN, PlantedDevice, blueprint, name_of
from tests.autotune.scripted import PROBLEM, MemorySink, ScriptedExecutor, tune, winner
from tests.autotune.test_local_executor import QuietWorker
from tests.autotune.test_ordering import finalists, timed

# Estimates run 1, 2, 3, ... so only strategy x is within reach.
STRATEGIES = {"x/a": 90.0, "x/b": 80.0, "y/a": 70.0, "y/b": 60.0, "z/spills-999": 50.0}
TWINS = {"a": 90.0, "b=a": 1.0, "c": 80.0, "d=a": 1.0, "e": 70.0, "f=c": 1.0}


@pytest.fixture
def sink():
    return MemorySink()


def stored(sink):
    return {name_of(t.blueprint): t for t in sink.trials("planted", PROBLEM, TOOLCHAIN)}


def swept(script, sink, **options):
    """What was timed, and the trials that it counted as."""
    executor = ScriptedExecutor(script)
    outcome = tune(executor, sink, **options)
    return executor.measured, outcome.new_trials


def asked(estimates, count):
    candidates = [Candidate(blueprint(name), time_us) for name, time_us in estimates.items()]
    return [name_of(each) for each in BlueprintSearch(candidates).ask(count)]


def test_a_strategy_is_left_out_once_its_best_is_beyond_one_and_a_half_times_the_best():
    assert asked({"x/a": 10, "y/a": 15, "z/a": 15.1, "y/b": 99}, 9) == ["x/a", "y/a", "y/b"]


@pytest.mark.parametrize("baseline", ["matmul_pipelined", "conv_pipelined"])
def test_the_best_of_the_baseline_comes_second_whatever_its_estimate(baseline):
    estimates = {"x/a": 10, "x/b": 11, f"{baseline}/a": 40, f"{baseline}/b": 41}
    assert asked(estimates, 9) == ["x/a", f"{baseline}/a", "x/b"]


def test_the_first_trials_spread_over_block_strategy_and_split():
    candidates = []
    for block, split, strategy, depth in product(range(6), range(3), range(40), range(3)):
        plain = blueprint(f"{strategy}/{depth}")
        tiling = replace(plain.tiling, partition=Size(block + 1, 1, 1))
        estimate_us = 100 + 4 * block + 3 * split + strategy / 10 + depth / 100
        candidates.append(Candidate(replace(plain, tiling=tiling, split_k=split + 1), estimate_us))
    first = BlueprintSearch(sorted(candidates, key=lambda c: c.estimate_us)).ask(32)
    assert len(first) == BATCH
    assert first[0] == candidates[0].blueprint
    assert max(Counter(each.tiling for each in first).values()) <= 4
    assert len({each.strategy for each in first}) >= 4
    assert len({each.split_k for each in first}) >= 2


def test_dozens_of_close_strategies_do_not_all_reach_the_race():
    close = [timed(f"{n}/a", 50 + n / 10) for n in range(40)]
    racing = finalists(*close, timed("0/split", 60.0, split_k=2))
    assert racing == [*(f"{n}/a" for n in range(FINALISTS)), "0/split"]


def test_all_strategies_goes_beyond_the_trials_and_only_once(sink):
    options = {"trials": 1, "all_strategies": True}
    assert swept(STRATEGIES, sink, **options) == (["x/a", "y/a", "z/spills-999"], 3)
    again = ScriptedExecutor(STRATEGIES)
    assert winner(tune(again, sink, **options)) == "z/spills-999"
    assert again.measured == again.races == []


def test_all_strategies_reopens_a_settled_problem(sink):
    assert swept(STRATEGIES, sink) == (["x/a", "x/b"], 2)
    assert swept(STRATEGIES, sink) == ([], 0)
    assert swept(STRATEGIES, sink, trials=2, all_strategies=True) == (["y/a", "z/spills-999"], 2)


def test_all_strategies_times_a_strategy_whose_only_trial_was_refused_for_spilling(sink):
    script = {"x/a": 90.0, "matmul_pipelined/spills-300": 80.0, "y/a": State.CRASH}
    assert swept(script, sink) == (["x/a"], 2)
    assert swept(script, sink, all_strategies=True) == (list(script)[1:], 2)
    assert swept(script, sink, all_strategies=True) == ([], 0)


def test_a_large_spill_is_refused_untimed(sink):
    script = {"spills-257": 1.0, "spills-256": 90.0, "a": 80.0}
    assert swept(script, sink) == (["spills-256", "a"], 3)
    refused = stored(sink)["spills-257"]
    assert refused.state == State.REFUSED
    assert refused.detail == "it spills 257 bytes of registers; the limit is 256"


def test_where_nothing_else_passes_spilling_kernels_are_timed_until_one_does(sink):
    script = {"spills-300": State.CRASH, "a": State.CRASH, "spills-400": 50.0, "spills-500": 9.0}
    assert swept(script, sink) == (["a", "spills-300", "spills-400"], 4)
    assert winner(tune(ScriptedExecutor(script), sink)) == "spills-400"


def test_identical_code_is_timed_once_and_costs_no_trial(sink):
    outcome = tune(executor := ScriptedExecutor(TWINS), sink, trials=3)
    assert executor.measured == ["a", "c", "e"]
    assert (outcome.new_trials, outcome.result.trials, outcome.failures) == (3, 3, ())
    twin = stored(sink)["d=a"]
    assert (twin.state, twin.detail) == ("duplicate", f"the same machine code as {blueprint('a')}")


def test_a_space_that_ends_in_twins_settles(sink):
    assert swept(TWINS, sink) == (["a", "c", "e"], 3)
    tune(again := ScriptedExecutor(TWINS), sink)
    assert again.measured == again.races == []


def test_the_twin_of_a_candidate_that_failed_is_timed(sink):
    assert swept({"a": State.TIMEOUT, "b=a": 50.0}, sink) == (["a", "b=a"], 2)


def test_a_later_sweep_knows_the_twins_of_stored_trials(sink, monkeypatch):
    monkeypatch.setattr(local_executor, "Worker", QuietWorker)
    monkeypatch.setattr(local_executor.LocalExecutor, "race", ScriptedExecutor(TWINS).race)
    swept(TWINS, sink, trials=1)
    tune(local_executor.LocalExecutor(PlantedDevice(TWINS), BuildPool()), sink, trials=2)
    states = {name: trial.state for name, trial in stored(sink).items()}
    assert states == {"a": "ok", "b=a": "duplicate", "c": "ok"}


def test_a_settled_problem_lists_no_candidates(sink):
    first, again = tune(ScriptedExecutor(TWINS), sink, trials=2), ScriptedExecutor(TWINS)
    again.device.routines = lambda: pytest.fail("candidates were listed")
    assert tune(again, sink, trials=2).result == first.result
