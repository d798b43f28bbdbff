"""Several problems at once on one card."""

import threading
from dataclasses import replace

import pytest

from cubek.autotune.sweep.run import sweep
from cubek.autotune.sweep.tuner import Options
from cubek.autotune.workers import turns
from cubek.autotune.workers.lanes import in_lanes
from cubek.core.hardware import Origin
from cubek.ops.matmul.problem import MatmulProblem
from tests.autotune.scripted import MemorySink, ScriptedExecutor, winner
from tests.autotune.watching import PATIENCE_S

PROBLEMS = [MatmulProblem(m, 8, 8) for m in (1, 100, 10_000, 1_000_000)]


def card(compilers, kind="gpu", origin=Origin.PROBED):
    executor = ScriptedExecutor({"a": 90.0, "b": 80.0, "c": 95.0})
    executor.device.hardware = replace(executor.device.hardware, kind=kind, origin=origin)
    executor.compilers = compilers
    return executor


@pytest.mark.parametrize(
    ("cards", "compilers", "lanes"), [(1, 2, 1), (1, 8, 2), (1, 32, 4), (2, 16, 2), (8, 32, 1)]
)
def test_lanes_follow_the_compilers_that_each_card_has(cards, compilers, lanes):
    executors = [card(compilers) for _ in range(cards)]
    # Every card gets a problem before any gets two.
    assert [each.device for each in in_lanes(executors)] == [e.device for e in executors] * lanes


@pytest.mark.parametrize("device", [{"kind": "cpu"}, {"origin": Origin.SIMULATED}])
def test_a_device_that_is_timed_on_the_compilers_cores_has_one_lane(device):
    assert in_lanes([only := card(32, **device)]) == [only]


def test_problems_compile_together_and_are_timed_one_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setenv("CUBEK_LOCKS", str(tmp_path))
    executor, compiling, timed = card(16), threading.Barrier(len(PROBLEMS)), []
    executor.device.lock_name = "shared"
    identities = executor.identities

    def compile_together(problem, blueprints):
        compiling.wait(PATIENCE_S)
        return identities(problem, blueprints)

    def note(problem, name):
        timed.append(problem)
        threading.Event().wait(0.005)  # long enough for another lane to cut in

    executor.identities, executor.before_trial = compile_together, note
    report = sweep(PROBLEMS, [executor], MemorySink(), Options())
    assert [winner(each) for each in report.outcomes] == ["b"] * len(PROBLEMS)
    assert timed == [problem for problem in dict.fromkeys(timed) for _ in range(3)]
    with turns.turn(executor.device, pytest.fail):  # the last lane gave the card back
        pass
