"""What runs inside a device's worker process: checking and timing, one problem at a time."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any

from cubek.autotune.checking import Checker
from cubek.autotune.interfaces import CHECK_ONLY, Race
from cubek.autotune.sampling import Yardstick, is_clear_loser
from cubek.autotune.timers import TRIAL_ROUNDS, Timer, timer_for
from cubek.core.blueprint import Blueprint
from cubek.core.problem import Problem
from cubek.core.result import Finalist
from cubek.core.trial import State, Trial
from cubek.kernels import selection
from cubek.kernels.device import Device
from cubek.kernels.vendor import race_settings, vendor_for
from cubek.ops.user.problem import KernelProblem

_CARD_ANSWER_S = 10
_ATTEMPTS = 3  # at timing while another process uses the device


class ProblemBench:
    def __init__(self, device: Device, problem: Problem) -> None:
        self._device, self._problem = device, problem
        self._checker: Any
        self._timer: Timer
        self._vendor_launch: Any
        if isinstance(problem, KernelProblem):
            from cubek.autotune.kernel_checking import KernelChecker
            from cubek.autotune.kernel_timing import KernelTimer, provide_scratch
            from cubek.kernels.user.replaying import Replay

            start, replay = time.perf_counter(), Replay(device, problem)
            provide_scratch(device.torch_device)
            self._checker = KernelChecker(replay)
            self._timer = KernelTimer(replay, self._checker)
            self._vendor_launch, self._vendor_error = self._checker.default, None
        else:
            self._checker = Checker(problem, device.torch_device)
            self._timer = timer_for(device, problem)
            self._vendor_launch = vendor_for(problem)
            start = time.perf_counter()
            self._vendor_error = self._checker.measure_error(self._vendor_launch).error
        self.vendor_seconds = time.perf_counter() - start
        self._contended, self._asked_at = False, -math.inf

    @cached_property
    def _vendor(self) -> Yardstick:
        """Made only if a trial is timed. A race has samplers of its own."""
        return Yardstick(self._timer.sampler(self._vendor_launch))

    def _launch(self, blueprint: Blueprint) -> Any:
        """What the checker and the timer take."""
        if isinstance(self._problem, KernelProblem):
            return selection.force(self._device, self._problem, blueprint)
        geometry = self._problem.geometry
        return selection.prepare(self._device, self._problem, blueprint, geometry)

    def trial(self, blueprint: Blueprint, leader: float | None) -> Trial:
        """Check, then time beside the vendor until `leader` is plainly out of reach."""
        launch = self._launch(blueprint)
        verdict = self._checker.check(launch)
        if verdict.fault:
            return Trial(blueprint, State.WRONG_RESULT, verdict.fault, error=verdict.error)
        if leader == CHECK_ONLY:
            return Trial(blueprint, State.OK, error=verdict.error)
        samplers = (self._timer.sampler(launch), self._vendor)
        # Asking a card about other processes can take a second, so its answer holds for a while.
        known = self._device.card and time.monotonic() < self._asked_at + _CARD_ANSWER_S
        disturbed = None if known else self._timer.watch()
        table = self._timer.collect(samplers, TRIAL_ROUNDS, lambda t: is_clear_loser(t, leader))
        ours, vendor = (tuple(round(s, 3) for s in column) for column in zip(*table, strict=True))
        contended = self._ask(disturbed) if disturbed else self._contended
        return Trial(blueprint, State.OK, "", ours, vendor, verdict.error, contended)

    def _ask(self, disturbed: Callable[[], bool]) -> bool:
        self._contended, self._asked_at = disturbed(), time.monotonic()
        return self._contended

    def race(self, entrants: list[Trial]) -> Race:
        launches = [self._vendor_launch, *(self._launch(trial.blueprint) for trial in entrants)]
        for _ in range(_ATTEMPTS):
            disturbed = self._timer.watch()
            vendor, *timings = self._timer.race(launches)
            if not (contended := self._ask(disturbed)):
                break
        finalists = tuple(
            Finalist(trial.blueprint, replace(timing, error=trial.error), trial.fingerprint)
            for trial, timing in zip(entrants, timings, strict=True)
        )
        return Race(finalists, replace(vendor, error=self._vendor_error), contended)


class Bench:
    """The object that a worker hosts."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._held = ExitStack()
        device.activate()

    def load(self, problem: Problem) -> float:
        """Make `problem` the current one. Returns the seconds that trying the vendor took."""
        self._held.close()  # frees the last problem's tensors before the next are made
        if not isinstance(problem, KernelProblem):
            self._held.enter_context(race_settings(problem))
        self._current = ProblemBench(self._device, problem)
        self._held.callback(delattr, self, "_current")
        return self._current.vendor_seconds

    def trial(self, blueprint: Blueprint, leader: float | None) -> Trial:
        return self._current.trial(blueprint, leader)

    def race(self, entrants: list[Trial]) -> Race:
        return self._current.race(entrants)
