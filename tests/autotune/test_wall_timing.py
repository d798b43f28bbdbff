"""Timing on a CPU, against clocks that the test sets."""

import os
from types import SimpleNamespace

import pytest

from cubek.autotune.measure import bench, timers
from cubek.autotune.measure.sampling import Yardstick
from cubek.autotune.measure.timers import WallTimer
from cubek.ops.matmul.problem import MatmulProblem
from tests.autotune.planted import PlantedDevice, blueprint

pytestmark = pytest.mark.torch

PROBLEM = MatmulProblem(4, 4, 4)
CORES = 4


class Machine:
    def __init__(self):
        self.wall_s = self.own_s = self.busy_s = 0.0
        self.others = 0.0  # cores that other processes keep busy

    def work(self, seconds):
        self.wall_s += seconds
        self.own_s += seconds
        self.busy_s += seconds * (1 + self.others)

    def cpu_times(self, percpu):
        return [SimpleNamespace(user=self.busy_s / CORES, nice=0, system=0)] * CORES


@pytest.fixture
def machine(monkeypatch):
    made = Machine()
    clocks = SimpleNamespace(perf_counter=lambda: made.wall_s, process_time=lambda: made.own_s)
    monkeypatch.setattr(timers, "time", clocks)
    usage = SimpleNamespace(cpu_count=lambda: CORES, cpu_times=made.cpu_times)
    monkeypatch.setattr(timers, "psutil", usage)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(CORES)), raising=False)
    return made


def test_times_are_of_one_call_however_many_a_sample_takes(machine):
    launches = [lambda a, b, s=seconds: machine.work(s) for seconds in (2e-6, 3e-4, 0.5)]
    timings = WallTimer(PlantedDevice(), PROBLEM).race(launches)
    assert [timing.time_us for timing in timings] == [2.0, 300.0, 500_000.0]


@pytest.mark.parametrize("first_s", [1e-3, 0.01, 0.05])
def test_a_slow_first_call_does_not_leave_a_short_kernel_to_be_timed_cold(machine, first_s):
    ran = []

    def kernel(name):
        def launch(a, b):
            is_warm = bool(ran) and ran[-1] == name
            machine.work(2e-5 if is_warm else 1e-4 if name in ran else first_s)
            ran.append(name)

        return launch

    timings = WallTimer(PlantedDevice(), PROBLEM).race([kernel("vendor"), kernel("ours")])
    assert [timing.time_us for timing in timings] == [20.0, 20.0]


@pytest.mark.parametrize(
    ("threads", "others", "contended"),
    [(4, 0.0, False), (4, 0.1, False), (4, 1.0, True), (2, 2.0, False), (2, 3.0, True)],
)
def test_others_contend_only_for_cores_that_the_kernel_needs(machine, threads, others, contended):
    disturbed = WallTimer(PlantedDevice(workers=threads), PROBLEM).watch()
    machine.others = others
    machine.work(1.0)
    assert disturbed() == contended


@pytest.mark.parametrize("others", [0.0, 2.0])
def test_a_contended_timing_is_flagged(machine, monkeypatch, others):
    def launch(a, b, out=None):
        machine.work(0.05)
        return None if out is None else out.copy_(a @ b)

    monkeypatch.setattr(bench, "vendor_for", lambda _: launch)
    monkeypatch.setattr(PlantedDevice, "prepare", lambda *_: launch)
    monkeypatch.setattr(PlantedDevice, "activate", lambda _: None)
    machine.others = others
    loaded = bench.Bench(PlantedDevice(["one"], workers=CORES))
    loaded.load(PROBLEM)
    trial = loaded.trial(blueprint("one"), None)
    assert trial.contended == loaded.race([trial]).contended == bool(others)
    loaded._held.close()


@pytest.mark.parametrize(("vendor_us", "taken"), [(500.0, 40), (1e5, 5)])
def test_a_slow_vendor_is_sampled_a_fifth_of_the_time_and_its_drift_is_followed(vendor_us, taken):
    now_s, samples = [0.0], []

    def vendor():
        samples.append(vendor_us * (1 + len(samples) / 100))
        now_s[0] += samples[-1] / 1e6
        return samples[-1]

    yardstick = Yardstick(vendor, lambda: now_s[0])
    for _ in range(40):
        last = yardstick()
        now_s[0] += 0.055
    assert len(samples) == taken
    assert last in samples[-2:]
