"""How a launch is timed on each kind of device. The vendor's is timed by the same code."""

import os
import statistics
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import cycle, islice
from typing import Any

import psutil

from cubek.autotune.measure import sampling
from cubek.autotune.measure.operands import arranged_calls, random_calls
from cubek.autotune.measure.sampling import Sampler
from cubek.core.hardware import Origin
from cubek.core.problem import GemmProblem
from cubek.core.result import Timing
from cubek.core.tiling import ceil_div
from cubek.kernels.device import Card, Device
from cubek.kernels.launch import Launch
from cubek.kernels.layouts import Layout, layout_of

# Rounds: at least, at most, and the seconds after which the least will do.
TRIAL_ROUNDS = (3, 7, 0.1)
RACE_ROUNDS = (7, 31, 0.6)

_LONG_RACE = (3, 1.5)  # rounds that will do after these seconds: such long samples average noise

_SAMPLE_S = 1e-3  # long enough that reading a clock costs nothing
_COLD_SHOWS_S = 1e-3  # in calls shorter than this
_WARM_ENOUGH_S = 0.02  # a first call this long counts as a sample: its operands fit no cache
_MAX_COPIES = 4096  # on an H100, enough to overflow L2 twice with operands of 26 kB
_MIN_GRAPH_LAUNCHES = 8  # for short kernels, so that starting the graph counts for little
_SHORT_KERNEL_OPERATIONS = 10**11
_HOST_CALLS = 15
_TICK_SLACK_S = 0.03  # the system counts processor time in ticks of 10 ms
_TOLERATED_CORES = 0.35


class Timer(ABC):
    """Times launches of one problem, on operands of its own."""

    def __init__(self, device: Device) -> None:
        self._hardware, self._card = device.hardware, device.card
        # A simulation is slow, and its times rank nothing: one sample of each thing will do.
        self._simulated = device.hardware.origin == Origin.SIMULATED

    @abstractmethod
    def sampler(self, launch: Launch) -> Sampler: ...

    def host_us(self, launch: Launch) -> float:
        """What a call costs the host, beyond what its samples show."""
        return 0.0

    def watch(self) -> Callable[[], bool]:
        """Start watching the device. The result says whether another process has used it."""
        return self._card.others_active if self._card else lambda: False

    def collect(
        self,
        samplers: Sequence[Sampler],
        effort: tuple[int, int, float],
        enough: Callable[[list[list[float]]], bool] = lambda table: False,
    ) -> list[list[float]]:
        least, most, seconds = (1, 1, 0.0) if self._simulated else effort
        start, table = time.perf_counter(), []
        for row in islice(sampling.rounds(samplers), most):
            table.append(row)
            if enough(table) or (len(table) >= least and time.perf_counter() - start > seconds):
                break
        return table

    def race(self, launches: Sequence[Launch]) -> list[Timing]:
        samplers, (fewest, seconds) = [self.sampler(launch) for launch in launches], _LONG_RACE
        deadline = time.perf_counter() + seconds
        table = self.collect(
            samplers, RACE_ROUNDS, lambda t: len(t) >= fewest and time.perf_counter() > deadline
        )
        return sampling.summarize(table, [self.host_us(launch) for launch in launches])


class WallTimer(Timer):
    """Whole calls, allocation included, on operands that stay in cache if they fit.

    A layer's weight would not stay: the model's other layers push it out. So calls rotate over
    copies of it, and find it in memory.
    """

    def __init__(self, device: Device, problem: GemmProblem) -> None:
        super().__init__(device)
        self._problem = problem
        self._calls = [operands for operands, _ in random_calls(problem, device.torch_device)]
        self._is_cold = problem.has_cold_weight and not self._simulated
        self._rotations: dict[Layout | None, Iterator[tuple[Any, ...]]] = {}

    def _rotation(self, layout: Layout | None) -> Iterator[tuple[Any, ...]]:
        """Rivals share one, so that none finds the copies that another has just read."""
        if layout not in self._rotations:
            calls = arranged_calls(self._problem, layout, self._calls, self._is_cold)
            self._rotations[layout] = cycle(calls)
        return self._rotations[layout]

    def sampler(self, launch: Launch) -> Sampler:
        rotation = self._rotation(layout_of(launch))

        def seconds_each(calls: int) -> float:
            start = time.perf_counter()
            for operands in islice(rotation, calls):
                launch(*operands)
            return (time.perf_counter() - start) / calls

        if self._simulated:
            return lambda: seconds_each(1) * 1e6
        calls, each_s = 1, seconds_each(1)
        unused = [each_s * 1e6] if each_s >= _WARM_ENOUGH_S else []

        def sample_us() -> float:
            nonlocal calls, each_s
            if unused:
                return unused.pop()
            if each_s < _COLD_SHOWS_S:
                # The rival before may have left the operands in another core's cache.
                launch(*next(rotation))
            # Checked at every sample: after one slow call, the rest would be timed singly and cold.
            while (each_s := seconds_each(calls)) * calls < _SAMPLE_S / 2:
                calls *= 4
            return each_s * 1e6

        return sample_us

    def watch(self) -> Callable[[], bool]:
        if self._simulated:
            return super().watch()
        every = range(psutil.cpu_count() or 1)
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(every)
        spare = max(0, len(cores) - self._hardware.workers)

        def others_seconds() -> float:
            usage = enumerate(psutil.cpu_times(percpu=True))
            busy = sum(t.user + t.nice + t.system for core, t in usage if core in cores)
            return busy - time.process_time()

        start, before = time.perf_counter(), others_seconds()

        def contended() -> bool:
            allowed = (spare + _TOLERATED_CORES) * (time.perf_counter() - start)
            return others_seconds() - before > allowed + _TICK_SLACK_S

        return contended


class GraphTimer(Timer):
    """Graph replays that rotate over copies of the operands, so that each launch finds L2 cold.

    Nothing is flushed and the host takes no part, so neither can change a ranking.
    """

    _card: Card

    def __init__(self, device: Device, problem: GemmProblem, card: Card) -> None:
        super().__init__(device)
        self._card = card
        copies = min(ceil_div(2 * device.hardware.l2_bytes, problem.operand_bytes), _MAX_COPIES)
        self._copies = copies = min(copies, 2) if self._simulated else copies
        self._place = device.torch_device
        calls = random_calls(problem, device.torch_device, copies)
        if problem.operations < _SHORT_KERNEL_OPERATIONS and not self._simulated:
            calls *= ceil_div(_MIN_GRAPH_LAUNCHES, len(calls))
        else:
            del calls[copies:]  # routings of so many rows are all alike
        operands, outs = map(list, zip(*calls, strict=True))
        self._calls_in: Callable[[Layout | None], list[tuple[Any, Any]]] = cache(
            lambda layout: list(zip(arranged_calls(problem, layout, operands), outs, strict=True))
        )

    def sampler(self, launch: Launch) -> Sampler:
        # No program would copy a result that torch can only allocate.
        allocates = getattr(launch, "always_allocates", False)
        calls = self._calls_in(layout_of(launch))
        calls = [(operands, None if allocates else out) for operands, out in calls]

        def rotation() -> None:
            # Results are held a while, so that allocated ones rotate as the others do.
            held: deque[object] = deque(maxlen=self._copies - 1)
            for operands, out in calls:
                held.append(launch(*operands, out=out))

        # Libraries set themselves up on a first call, and cuDNN searches: neither can be captured.
        launch(*calls[0][0], out=calls[0][1])
        self._card.synchronize()
        if (waits := getattr(launch, "waits_for_host", None)) and waits(self._place):
            return lambda: self._wall_us(rotation) / len(calls)
        replay_us = self._card.capture(rotation)
        return lambda: replay_us() / len(calls)

    def _wall_us(self, work: Callable[[], None]) -> float:
        """For a launch that reads from the card as it goes, which no graph can hold."""
        start = time.perf_counter()
        work()
        self._card.synchronize()
        return (time.perf_counter() - start) * 1e6

    def host_us(self, launch: Launch) -> float:
        self._card.synchronize()  # an empty queue, so that no launch waits for room in it
        seconds, calls = [], self._calls_in(layout_of(launch))
        for operands, _ in islice(cycle(calls), 1 if self._simulated else _HOST_CALLS):
            start = time.perf_counter()
            launch(*operands)
            seconds.append(time.perf_counter() - start)
        self._card.synchronize()
        return statistics.median(seconds) * 1e6


def timer_for(device: Device, problem: GemmProblem) -> Timer:
    card = device.card
    return GraphTimer(device, problem, card) if card else WallTimer(device, problem)
