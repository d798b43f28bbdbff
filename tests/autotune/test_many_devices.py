"""Several executors in one sweep, and several tuners on one device."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cubek.autotune.interfaces import ProblemFailedError, StoppedError
from cubek.autotune.sweep.run import sweep
from cubek.autotune.sweep.tuner import Options
from cubek.autotune.workers import turns
from cubek.core.errors import CubekError
from cubek.ops.matmul.problem import MatmulProblem
from tests.autotune.planted import PlantedDevice
from tests.autotune.scripted import MemorySink, ScriptedExecutor, tune
from tests.autotune.watching import PATIENCE_S

PROBLEMS = [MatmulProblem(m, 8, 8) for m in (4, 3, 2, 1)]
TIMES = {"a": 90.0, "b": 80.0}


def tuned(report):
    return [(outcome.result.device, outcome.result.problem) for outcome in report.outcomes]


def test_cards_of_one_model_share_the_problems():
    cards, both_at_work = [ScriptedExecutor(TIMES) for _ in range(2)], threading.Barrier(2)
    for card in cards:
        card.before_trial = lambda *_: both_at_work.wait(PATIENCE_S)
    report = sweep(PROBLEMS, cards, MemorySink(), Options())
    assert tuned(report) == [("planted", problem) for problem in PROBLEMS]
    assert [len(card.races) for card in cards] == [2, 2]
    assert all(card.closed.is_set() for card in cards)


def test_two_models_each_tune_every_problem():
    cards = [ScriptedExecutor(TIMES, id=model) for model in ("y", "x")]
    report = sweep(PROBLEMS, cards, MemorySink(), Options())
    assert tuned(report) == [(model, problem) for model in "xy" for problem in PROBLEMS]


def test_a_problem_that_not_even_the_vendor_runs_costs_that_problem_alone():
    def fail_the_second(problem, name):
        if problem == PROBLEMS[1]:
            raise ProblemFailedError("out of memory")

    executor = ScriptedExecutor(TIMES)
    executor.before_trial = fail_the_second
    report = sweep(PROBLEMS, [executor], MemorySink(), Options())
    assert report.errors == ["out of memory"]
    assert [problem for _, problem in tuned(report)] == [PROBLEMS[0], *PROBLEMS[2:]]


def test_a_fault_of_the_machine_stops_every_card():
    failing, other = ScriptedExecutor(TIMES, id="x"), ScriptedExecutor(TIMES, id="y")

    def find_the_disk_full(problem, name):
        raise CubekError("the disk is full")

    def work_until_closed(problem, name):
        assert other.closed.wait(PATIENCE_S)
        raise StoppedError

    failing.before_trial, other.before_trial = find_the_disk_full, work_until_closed
    with pytest.raises(CubekError, match="the disk is full"):
        sweep(PROBLEMS, [other, failing], MemorySink(), Options())
    assert other.measured == []


def test_two_tuners_on_one_device_take_turns_and_repeat_no_work():
    first, second = (ScriptedExecutor(TIMES, lock_name="card") for _ in range(2))
    measuring, waiting, sink = threading.Event(), threading.Event(), MemorySink()
    first.before_trial = lambda *_: (measuring.set(), waiting.wait(PATIENCE_S))
    second.tell = second.before_trial = lambda *_: waiting.set()
    with ThreadPoolExecutor(1) as thread:
        earlier = thread.submit(tune, first, sink)
        assert measuring.wait(PATIENCE_S)
        later = tune(second, sink)
    assert (first.measured, second.measured, second.races) == (["a", "b"], [], [])
    assert later.result == earlier.result().result


HOLDER = """
import sys, types
from cubek.autotune.workers.turns import turn
with turn(types.SimpleNamespace(name="card", lock_name="card"), print):
    print("held", flush=True)
    sys.stdin.read()
"""


def test_a_turn_waits_for_another_process_and_outlives_its_killing():
    command, notes = [sys.executable, "-c", HOLDER], []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        with turns.turn(PlantedDevice(lock_name="another-card"), notes.append):
            assert notes == []
        device = PlantedDevice(lock_name="card")
        with turns.turn(device, lambda note: (notes.append(note), holder.kill())):
            assert notes == ["waiting for another tuner to finish with planted"]


def test_a_tuner_that_is_waiting_for_its_turn_can_be_stopped():
    device, stop = PlantedDevice(lock_name="card"), threading.Event()
    with (
        turns.turn(device, print),
        pytest.raises(StoppedError),
        turns.turn(device, lambda note: stop.set(), stop),
    ):
        pass
