"""What runs inside a device's worker process: checking and timing, one problem at a time."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from cubek.autotune.interfaces import CHECK_ONLY, Race
from cubek.autotune.measure.checker import Checker, Verdict
from cubek.autotune.measure.sampling import Yardstick, is_clear_loser
from cubek.autotune.measure.timers import TRIAL_ROUNDS, Timer, timer_for
from cubek.core.blueprint import Blueprint
from cubek.core.cached import cached_property
from cubek.core.operation import part
from cubek.core.problem import GemmProblem, Problem
from cubek.core.result import Finalist
from cubek.core.trial import State, Trial
from cubek.kernels import selection
from cubek.kernels.device import Device
from cubek.kernels.vendor import race_settings, vendor_for

_CARD_ANSWER_S = 10
_ATTEMPTS = 3  # at timing while another process uses the device


class Rig(NamedTuple):
    """Each operation's `check` module has a context manager, `rig`, that makes one."""

    check: Callable[[Any], Verdict]
    timer: Timer
    prepare: Callable[[Blueprint], Any]  # a launch, as `check` and `timer` take it
    vendor: Any  # its launch
    vendor_error: float | None
    vendor_seconds: float  # that trying it took


@contextmanager
def product_rig(device: Device, problem: GemmProblem) -> Iterator[Rig]:
    with race_settings(problem):
        checker, timer = Checker(problem, device.torch_device), timer_for(device, problem)
        prepare = partial(selection.prepare, device, problem, geometry=problem.geometry)
        vendor, start = vendor_for(problem), time.perf_counter()
        error = checker.measure_error(vendor).error
        yield Rig(checker.check, timer, prepare, vendor, error, time.perf_counter() - start)


class Bench:
    """The object that a worker hosts."""

    def __init__(self, device: Device) -> None:
        self._device, self._held = device, ExitStack()
        self._contended, self._asked_at = False, -math.inf
        device.activate()

    def load(self, problem: Problem) -> float:
        """Make `problem` the current one. Returns the seconds that trying the vendor took."""
        self._held.close()  # frees the last problem's tensors before the next are made
        rig: Rig = self._held.enter_context(part(problem.op, "check").rig(self._device, problem))
        self._held.callback(self._unload)
        self._rig = rig
        if self._contended:  # a new problem asks again
            self._contended, self._asked_at = False, -math.inf
        return rig.vendor_seconds

    def _unload(self) -> None:
        del self._rig
        vars(self).pop("_vendor", None)

    @cached_property
    def _vendor(self) -> Yardstick:
        """Made only if a trial is timed. A race has samplers of its own."""
        return Yardstick(self._rig.timer.sampler(self._rig.vendor))

    def trial(self, blueprint: Blueprint, leader: float | None) -> Trial:
        """Check, then time beside the vendor until `leader` is plainly out of reach."""
        launch = self._rig.prepare(blueprint)
        verdict = self._rig.check(launch)
        if verdict.fault:
            return Trial(blueprint, State.WRONG_RESULT, verdict.fault, error=verdict.error)
        if leader == CHECK_ONLY:
            return Trial(blueprint, State.OK, error=verdict.error)
        timer = self._rig.timer
        samplers = (timer.sampler(launch), self._vendor)
        # Asking a card about other processes can take a second, so its answer holds for a while.
        known = self._device.card and time.monotonic() < self._asked_at + _CARD_ANSWER_S
        disturbed = None if known else timer.watch()
        table = timer.collect(samplers, TRIAL_ROUNDS, partial(is_clear_loser, leader=leader))
        ours, vendor = (tuple(round(s, 3) for s in column) for column in zip(*table, strict=True))
        contended = self._ask(disturbed) if disturbed else self._contended
        return Trial(blueprint, State.OK, "", ours, vendor, verdict.error, contended)

    def _ask(self, disturbed: Callable[[], bool]) -> bool:
        self._contended, self._asked_at = disturbed(), time.monotonic()
        return self._contended

    def race(self, entrants: list[Trial]) -> Race:
        launches = [self._rig.vendor, *(self._rig.prepare(trial.blueprint) for trial in entrants)]
        for _ in range(_ATTEMPTS):
            disturbed = self._rig.timer.watch()
            vendor, *timings = self._rig.timer.race(launches)
            if not (contended := self._ask(disturbed)):
                break
        finalists = tuple(
            Finalist(trial.blueprint, replace(timing, error=trial.error), trial.fingerprint)
            for trial, timing in zip(entrants, timings, strict=True)
        )
        return Race(finalists, replace(vendor, error=self._rig.vendor_error), contended)
