"""What a sweep measures, given what the store already holds."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from cubek.autotune.sweep import campaign, tuner
from cubek.autotune.sweep.run import sweep
from cubek.autotune.sweep.tuner import Options
from cubek.core.errors import Cause, Refusal
from cubek.core.trial import State, Trial
from cubek.ops.matmul.problem import MatmulProblem
from tests.autotune.planted import TOOLCHAIN, name_of
from tests.autotune.scripted import PROBLEM, MemorySink, Notes, ScriptedExecutor, tune, winner

TIMES = {"a": 95.0, "b": 70.0, "c": 90.0, "d": 120.0, "e": 60.0, "f": 85.0, "g": 99.0, "h": 50.0}
UPGRADED = replace(TOOLCHAIN, compiler="planted 2")


@pytest.fixture
def sink():
    return MemorySink()


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=0.0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr(tuner, "time", clock)
    monkeypatch.setattr(campaign, "time", clock)
    return clock


def taking_a_second_a_trial(clock, executor):
    executor.before_trial = lambda problem, name: setattr(clock, "now_s", clock.now_s + 1)
    return executor


def test_the_fastest_of_the_first_candidates_by_estimate_wins(sink):
    executor = ScriptedExecutor(TIMES)
    outcome = tune(executor, sink, trials=6)
    assert executor.measured == list("abcdef")
    assert executor.leaders == [None, 0.95, 0.7, 0.7, 0.7, 0.6]
    assert executor.races == [list("ebfc")]
    assert (winner(outcome), outcome.new_trials, outcome.result.trials) == ("e", 6, 6)
    assert sink.results("planted", PROBLEM) == [outcome.result]


def test_each_trial_is_stored_before_the_next_begins(sink):
    executor, stored = ScriptedExecutor(TIMES), []
    executor.before_trial = lambda *_: stored.append(
        len(sink.trials("planted", PROBLEM, TOOLCHAIN))
    )
    tune(executor, sink, trials=4)
    assert stored == [0, 1, 2, 3]


@pytest.mark.parametrize(("first", "second"), [(4, 4), (4, 2), (99, 99), (99, 500)])
def test_a_repeated_sweep_measures_nothing(sink, first, second):
    before, again = tune(ScriptedExecutor(TIMES), sink, trials=first), ScriptedExecutor(TIMES)
    outcome = tune(again, sink, trials=second)
    assert (again.measured, again.races, outcome.new_trials) == ([], [], 0)
    assert outcome.result == before.result


def test_more_trials_measure_only_the_difference_and_failed_ones_count(sink):
    script = TIMES | {"a": State.CRASH, "c": State.COMPILE_ERROR}
    first = tune(ScriptedExecutor(script), sink, trials=3)
    assert [name_of(trial.blueprint) for trial in first.failures] == ["a", "c"]
    more = ScriptedExecutor(script)
    outcome = tune(more, sink, trials=5)
    assert (more.measured, more.races) == (["d", "e"], [["e", "b", "d"]])
    assert (winner(outcome), outcome.new_trials, outcome.failures) == ("e", 2, ())


def test_failures_that_may_be_bad_luck_are_tried_again_once_on_request(sink):
    failing = {"a": State.CRASH, "b": State.TIMEOUT, "c": State.WRONG_RESULT}
    assert winner(tune(ScriptedExecutor(TIMES | failing), sink, trials=4)) == "vendor"
    again = ScriptedExecutor(TIMES | {"a": State.CRASH})
    outcome = tune(again, sink, trials=4, retry_failed=True)
    assert (again.measured, winner(outcome), outcome.result.trials) == (["a", "b"], "b", 4)


def test_the_vendor_serves_when_every_candidate_fails(sink):
    outcome = tune(ScriptedExecutor({"a": State.TIMEOUT}), sink, no_vendor=True)
    assert (winner(outcome), outcome.result.finalists) == ("vendor", ())


def test_no_vendor_holds_until_a_sweep_without_it(sink):
    for barred, expected in [(True, "slow"), (False, "vendor"), (True, "slow")]:
        executor = ScriptedExecutor({"slow": 150.0})
        assert winner(tune(executor, sink, no_vendor=barred)) == expected
        (stored,) = sink.results("planted", PROBLEM)
        assert (name_of(stored.winner().blueprint), stored.vendor.time_us) == (expected, 100.0)
    assert executor.measured == executor.races == []


def test_atomics_are_tried_and_served_only_while_they_are_allowed(sink):
    script = {"atomic": 40.0, "plain": 80.0}
    barred = ScriptedExecutor(script)
    assert winner(tune(barred, sink)) == "plain"
    assert barred.measured == ["plain"]
    assert winner(tune(ScriptedExecutor(script), sink, allow_atomics=True)) == "atomic"
    assert winner(tune(ScriptedExecutor(script), sink)) == "plain"


def test_a_contended_race_is_not_promoted_and_the_next_sweep_races_again(sink):
    noisy = tune(ScriptedExecutor(TIMES, contended=True), sink)
    assert (noisy.result.contended, winner(noisy)) == (True, "vendor")
    quiet = ScriptedExecutor(TIMES)
    outcome = tune(quiet, sink)
    assert (quiet.measured, quiet.races) == ([], [list("hebf")])
    assert (outcome.result.contended, winner(outcome)) == (False, "h")


def test_a_finalist_that_fails_only_in_the_race_gives_its_place_to_the_next(sink):
    executor = ScriptedExecutor(TIMES, fails_in_race=["h"])
    outcome = tune(executor, sink)
    assert executor.races == [list("hebf"), list("ebfc")]
    assert winner(outcome) == "e"
    assert sink.trials("planted", PROBLEM, TOOLCHAIN)[-1].state == State.CRASH


def test_after_an_upgrade_only_the_old_finalists_are_timed_and_then_nothing(sink):
    old = tune(ScriptedExecutor(TIMES), sink)
    renewing = ScriptedExecutor(TIMES | {"h": 80.0}, toolchain=UPGRADED)
    outcome = tune(renewing, sink)
    assert (renewing.measured, winner(outcome), outcome.new_trials) == (list("hebf"), "e", 4)
    assert sink.results("planted", PROBLEM) == [outcome.result, old.result]
    after = ScriptedExecutor(TIMES, toolchain=UPGRADED)
    tune(after, sink)
    assert after.measured == after.races == []


def test_times_of_another_timing_method_never_compete(sink):
    tune(ScriptedExecutor({"a": 1.0, "b": 2.0}), sink)
    cold = ScriptedExecutor({"a": 90.0, "b": 80.0}, toolchain=replace(TOOLCHAIN, timing="cold"))
    result = tune(cold, sink).result
    assert cold.leaders == [None, 0.9]
    assert [finalist.timing.time_us for finalist in result.finalists] == [80.0, 90.0]


def test_an_old_finalist_that_is_now_refused_is_left_out(sink):
    tune(ScriptedExecutor(TIMES), sink)
    renewing = ScriptedExecutor({k: v for k, v in TIMES.items() if k != "e"}, toolchain=UPGRADED)
    tune(renewing, sink)
    assert renewing.measured == list("hbf")


def test_the_search_starts_afresh_when_no_old_finalist_survives_an_upgrade(sink):
    tune(ScriptedExecutor(TIMES), sink)
    broken = ScriptedExecutor(TIMES | dict.fromkeys("hebf", State.CRASH), toolchain=UPGRADED)
    assert winner(tune(broken, sink)) == "c"
    assert sorted(broken.measured) == list(TIMES)


def test_a_missing_compiler_is_said_and_is_not_held_against_later_sweeps(sink):
    bare, notes = ScriptedExecutor(TIMES, toolchain=replace(TOOLCHAIN, compiler="none")), Notes()
    bare.device.compiler = lambda: Refusal(Cause.TOOLCHAIN, "no compiler")
    assert winner(tune(bare, sink, notes)) == "vendor"
    assert notes.said == ["no compiler. Only the vendor is timed"]
    assert winner(tune(ScriptedExecutor(TIMES), sink)) == "h"


def test_a_budget_is_shared_among_problems_and_a_later_sweep_does_the_rest(sink, clock):
    problems, notes = [MatmulProblem(m, 8, 8) for m in (1, 2, 3)], Notes()
    executor = taking_a_second_a_trial(clock, ScriptedExecutor(TIMES))
    report = sweep(problems, [executor], sink, Options(budget_s=8.5), notes)
    first = [outcome.new_trials for outcome in report.outcomes]
    assert (sum(first), min(first)) == (9, 2)
    assert [winner(outcome) for outcome in report.outcomes] == ["b"] * 3
    assert "budget" in notes.said[0]
    rest = sweep(problems, [ScriptedExecutor(TIMES)], sink, Options())
    assert [outcome.new_trials for outcome in rest.outcomes] == [8 - spent for spent in first]


def trials_on_a_budget(clock, executor, calls, budget_s):
    options = Options(trials=40, budget_s=budget_s)
    executor = taking_a_second_a_trial(clock, executor)
    report = sweep(list(calls), [executor], MemorySink(), options, calls=calls)
    assert clock.now_s <= budget_s + 1
    return [outcome.result.trials for outcome in report.outcomes]


ALIKE = {str(n): 90.0 for n in range(60)}


def test_a_budget_goes_to_the_problem_that_is_called_most(clock):
    calls = {MatmulProblem(m, 8, 8): count for m, count in ((1, 1), (2, 1000), (3, 1))}
    assert trials_on_a_budget(clock, ScriptedExecutor(ALIKE), calls, 39.5) == [4, 32, 4]


def test_a_budget_passes_over_a_problem_that_runs_at_the_roofline(clock):
    at_peak, far_below = MatmulProblem(450, 100, 1000), MatmulProblem(8, 8, 8)  # 90 us at 1 TFLOPS
    executor = ScriptedExecutor(ALIKE, memory_gb_per_s=1e3)
    trials = trials_on_a_budget(clock, executor, {at_peak: 3, far_below: 1}, 39.5)
    assert trials[1] > 3 * trials[0]


def test_an_ample_budget_finishes_every_search_and_says_nothing(sink, clock):
    notes, executor = Notes(), taking_a_second_a_trial(clock, ScriptedExecutor(TIMES))
    assert winner(tune(executor, sink, notes, budget_s=1000)) == "h"
    assert (sorted(executor.measured), notes.said) == (list(TIMES), [])


def test_a_cpu_on_a_budget_does_not_spend_it_compiling_what_it_will_never_time(sink, clock):
    script = {str(n): 90.0 for n in range(200)}
    executor = taking_a_second_a_trial(clock, ScriptedExecutor(script))
    outcome = tune(executor, sink, trials=200, budget_s=9.5)
    assert outcome.new_trials == 10
    assert sum(executor.batches) <= 20


def test_after_a_long_search_lucky_trials_do_not_keep_the_best_out_of_the_race():
    times = {f"lucky {i}": 55.0 for i in range(10)} | {"best": 50.0}
    executor = ScriptedExecutor(times | {f"slow {i}": 90.0 for i in range(60)})
    timed = executor.trials

    def with_luck(*arguments):
        for trial in timed(*arguments):
            lucky = name_of(trial.blueprint).startswith("lucky")
            yield Trial(trial.blueprint, State.OK, "", (45.0,), (100.0,)) if lucky else trial

    executor.trials = with_luck
    assert winner(tune(executor, MemorySink(), trials=100)) == "best"
    assert [set(race) <= set(times) for race in executor.races] == [True, True]
    assert len(executor.races[-1]) <= 8
