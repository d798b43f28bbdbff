"""The local executor's decisions, with its timing worker replaced."""

import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from cubek.autotune.sweep.run import sweep
from cubek.autotune.sweep.tuner import Options
from cubek.autotune.workers import local_executor
from cubek.autotune.workers.build_pool import BuildPool
from cubek.autotune.workers.local_executor import LocalExecutor
from cubek.autotune.workers.worker import WorkerCrashError
from cubek.core.errors import CubekError
from cubek.core.trial import State, Trial
from cubek.kernels.launch import Built
from tests.autotune.planted import TOOLCHAIN, PlantedDevice, blueprint
from tests.autotune.scripted import PROBLEM, MemorySink


class QuietWorker:
    """Passes every trial, and dies in the methods that `dies_in` names."""

    alive = True
    dies_in = ()

    def __init__(self, *hosted):
        pass

    def call(self, method, *arguments, timeout_s):
        if method in self.dies_in:
            raise WorkerCrashError("out of memory")
        return 0.0 if method == "load" else Trial(arguments[0], State.OK, "", (1.0,), (2.0,))

    def discard(self):
        pass

    close = discard


class BrokenToolchain(PlantedDevice):
    """Its compiler loads here, and fails to in a worker."""

    def __setstate__(self, state):
        vars(self).update(state, _toolchain=None)


@pytest.fixture(autouse=True)
def quiet_worker(monkeypatch):
    monkeypatch.setattr(local_executor, "Worker", QuietWorker)


def states(sink):
    return [trial.state for trial in sink.trials("planted", PROBLEM, TOOLCHAIN)]


def run(device, sink):
    return sweep([PROBLEM], [LocalExecutor(device, BuildPool())], sink, Options())


@pytest.mark.parametrize(("kind", "waits"), [("cpu", True), ("gpu", False)])
def test_only_a_cpu_waits_for_every_compile_before_it_times(kind, waits):
    done, pending = Future(), Future()
    done.set_result(Built())
    builds = iter([done, pending])
    pool = SimpleNamespace(build=lambda *_: next(builds), fingerprint=lambda *_: done)
    executor = LocalExecutor(PlantedDevice(kind=kind), pool)
    finishing = threading.Timer(0.2 if waits else 60, pending.set_result, [Built()])
    finishing.start()
    trials = executor.trials(PROBLEM, [blueprint("a"), blueprint("b")], lambda: None)
    next(trials)
    finishing.cancel()
    assert pending.done() == waits
    trials.close()
    assert pending.cancelled() != waits


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("finds-disk-full", "No space left"),
        ("finds-cache-read-only", "Read-only"),
        ("finds-a-file-for-a-cache", "File exists"),
        ("assembler-finds-disk-full", "No space left"),
        ("assembler-finds-quota-spent", "quota exceeded"),
    ],
)
def test_a_full_disk_or_unwritable_cache_is_not_recorded_against_a_candidate(name, cause):
    sink = MemorySink()
    with pytest.raises(CubekError, match=f"{cause}.*run the same command to resume"):
        run(PlantedDevice(["good", name], kind="gpu"), sink)
    assert states(sink) == [State.OK]


def test_a_compiler_that_fails_to_load_is_not_recorded_against_a_candidate():
    sink = MemorySink()
    with pytest.raises(CubekError, match="could not load the compiler"):
        run(BrokenToolchain(["good"]), sink)
    assert states(sink) == []


@pytest.mark.parametrize(("method", "stored"), [("load", []), ("race", [State.OK] * 2)])
def test_a_failure_of_the_vendor_alone_is_blamed_on_no_candidate(monkeypatch, method, stored):
    monkeypatch.setattr(QuietWorker, "dies_in", [method])
    sink = MemorySink()
    report = run(PlantedDevice(["a", "b"]), sink)
    assert states(sink) == stored
    assert report.outcomes == []
    assert "out of memory" in report.errors[0]
