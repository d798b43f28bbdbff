"""Where a range gets its points, and what is timed on each."""

import pytest

from cubek import MatmulProblem, Table
from cubek.autotune.sweep.run import sweep
from cubek.autotune.sweep.tuner import Options
from cubek.cli.problem_options import typed_works
from cubek.core.trial import State
from cubek.ops.matmul.spelling import SPELLING
from cubek.workloads.ranges import Span
from tests.autotune.planted import HARDWARE, name_of
from tests.autotune.scripted import MemorySink, ScriptedExecutor

FILLERS = {f"filler-{n}": 99.0 - n for n in range(4)}


class ByShape(ScriptedExecutor):
    """`times` gives the script of each problem."""

    def __init__(self, times):
        super().__init__(times(MatmulProblem(1, 1, 1)))
        self._times = times

    def trials(self, problem, *rest):
        self.script = self._times(problem)
        return super().trials(problem, *rest)

    def race(self, problem, entrants):
        self.script = self._times(problem)
        return super().race(problem, entrants)


def thin_until(last_m, wide_on_thin=150.0):
    def times(problem):
        thin, wide = (50.0, wide_on_thin) if problem.m <= last_m else (150.0, 50.0)
        return {"thin": thin, "wide": wide} | FILLERS

    return times


def swept(executor, sink, n=64):
    works = list(SPELLING.grid({"m": Span(1, 1024), "n": n, "k": 64}, {}))
    problems = [work.problem for work in works]
    return sweep(problems, [executor], sink, Options(), ranges=works[0].ranges).outcomes


def rows(outcomes):
    return [outcome.result.problem.m for outcome in outcomes]


@pytest.mark.parametrize(
    ("last_m", "added"), [(2000, []), (40, [32, 48]), (100, [96, 128]), (1, [2])]
)
def test_points_are_added_only_where_the_winner_changes(last_m, added):
    outcomes = swept(ByShape(thin_until(last_m)), MemorySink())
    assert rows(outcomes) == sorted([1, 4, 16, 64, 256, 1024, *added])


def test_no_point_is_added_where_one_winner_does_for_both_ends():
    assert len(swept(ByShape(thin_until(40, wide_on_thin=51.0)), MemorySink())) == 6


def test_each_winner_is_timed_on_its_neighbours_so_that_the_loss_is_measured():
    outcomes = swept(ByShape(thin_until(40)), MemorySink())
    table = Table([HARDWARE], (outcome.result for outcome in outcomes))
    raced = {e.problem.m: {name_of(f.blueprint) for f in e.finalists} for e in table.entries}
    # Each is the slowest of all on the other's side, so no search would have made it a finalist.
    assert [m for m, names in raced.items() if {"thin", "wide"} <= names] == [16, 32, 48, 64]
    assert (table.loss["planted"].measured, table.loss["planted"].unmeasured) == (8, 0)
    served = [name_of(table.lookup(MatmulProblem(m, 64, 64)).blueprint) for m in range(1, 1025)]
    assert set(served[:32]) == {"thin"} and set(served[47:]) == {"wide"}


def test_a_repeated_range_measures_nothing_even_where_a_guest_failed():
    times, sink = thin_until(40, wide_on_thin=State.WRONG_RESULT), MemorySink()
    first, again = swept(ByShape(times), sink), ByShape(times)
    assert [o.result for o in swept(again, sink)] == [o.result for o in first]
    assert again.measured == again.races == []


def test_two_ranged_sizes_are_each_refined():
    outcomes = swept(ByShape(thin_until(40)), MemorySink(), n=Span(64, 128))
    shapes = {(outcome.result.problem.m, outcome.result.problem.n) for outcome in outcomes}
    assert shapes == {(m, n) for m in (1, 4, 16, 32, 48, 64, 256, 1024) for n in (64, 128)}


def test_a_convolutions_batch_is_refined_as_a_matmuls_m_is(monkeypatch):
    monkeypatch.setattr("tests.autotune.planted._Routine.op", "conv")
    works = typed_works("conv", "input=1..256x4x1,weight=4x4x1", {})  # its product's M is its batch
    executor, problems = ByShape(lambda p: thin_until(40)(p.gemm)), [w.problem for w in works]
    outcomes = sweep(problems, [executor], MemorySink(), Options(), ranges=works[0].ranges).outcomes
    assert [each.result.problem.input[0] for each in outcomes] == [1, 4, 16, 32, 48, 64, 256]


def test_a_neighbours_winner_opens_the_search_and_counts_as_a_trial():
    sink, script = MemorySink(), {**FILLERS, "late": 10.0}
    near, far = MatmulProblem(16, 8, 8), MatmulProblem(4096, 8, 8)
    sweep([MatmulProblem(8, 8, 8)], [ScriptedExecutor(script)], sink, Options())
    problems, executor = [MatmulProblem(8, 8, 8), near, far], ScriptedExecutor(script)
    outcomes = sweep(problems, [executor], sink, Options(trials=2)).outcomes
    assert [outcome.new_trials for outcome in outcomes] == [0, 2, 2]
    assert executor.measured[:2] == ["filler-0", "late"]
