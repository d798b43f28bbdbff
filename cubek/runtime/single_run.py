"""One problem, served as a program's call would be, then checked and timed beside torch."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import OutOfMemoryError, Tensor

from cubek.autotune.measure.capacity import out_of_memory, require_runnable
from cubek.autotune.measure.checker import Checker, Verdict
from cubek.autotune.measure.timers import timer_for
from cubek.autotune.workers import turns
from cubek.core.errors import InputError
from cubek.core.hardware import Origin
from cubek.core.problem import GemmProblem
from cubek.core.result import Timing
from cubek.kernels.device import Device
from cubek.kernels.launch import Launch
from cubek.kernels.layouts import layout_of
from cubek.kernels.vendor import race_settings, vendor_for
from cubek.lookup.table import Table
from cubek.runtime.dispatch.planner import Plan, Planner, Strategy, check_strategy
from cubek.runtime.dispatch.staleness import Stale
from cubek.runtime.stats import reason


@dataclass(frozen=True)
class Rehearsal:
    plan: Plan
    verdict: Verdict
    timing: Timing
    vendor: Timing


class _RehearsalPlanner(Planner):
    """What it plans is checked at full size, and a fault is reported rather than stepped around."""

    def _obstacle(self, *_: object, **__: object) -> None:
        return None


class _Stopwatch:
    """A launch that remembers how long its last call took."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self.layout = launch, layout_of(launch)

    def __call__(self, *operands: Any, **out: Any) -> Tensor:
        start = time.perf_counter()
        result = self._launch(*operands, **out)
        self.timing = Timing(round((time.perf_counter() - start) * 1e6, 3), 0.0)
        return result


def _measure(
    device: Device, problem: GemmProblem, plan: Plan, tell: Callable[[str], None]
) -> Rehearsal:
    checker, timer = Checker(problem, device.torch_device), timer_for(device, problem)

    def race(*launches: Launch) -> list[Timing]:
        contended = timer.watch()
        timings = timer.race(launches)
        if contended():
            tell(f"another process used {device.name} meanwhile, so these times may be too long")
        return timings

    if plan.blueprint.is_vendor:
        verdict = checker.measure_error(plan.launch)
        (timing,) = race(plan.launch)
        return Rehearsal(plan, verdict, timing, timing)
    if device.hardware.origin == Origin.SIMULATED and device.card is None:
        # The interpreter is slow and its times rank nothing, so a check's launch gives the time.
        verdict = checker.check(watched := _Stopwatch(plan.launch))
        return Rehearsal(plan, verdict, watched.timing, *race(vendor_for(problem)))
    verdict = checker.check(plan.launch)
    return Rehearsal(plan, verdict, *race(plan.launch, vendor_for(problem)))


def rehearse(
    device: Device,
    problem: GemmProblem,
    table: Table,
    strategy: Strategy,
    tell: Callable[[str], None],
    stale: Stale = "vendor",
) -> Rehearsal:
    require_runnable(device, [problem])
    device.activate()
    host = device if device.hardware.origin == Origin.SIMULATED else None
    planner = _RehearsalPlanner(table, host, stale)
    try:
        with race_settings(problem), ExitStack() as held:
            check_strategy(strategy)
            plan = planner.choose(device, problem, problem.geometry, strategy)
            if strategy is None and plan.blueprint.is_vendor and not plan.stale:  # that has warned
                tell(f"torch serves: {reason(planner, device, problem, plan)}")
            try:
                held.enter_context(turns.turn(device, tell))
            except OSError as error:  # a server may have nothing writable
                tell(f"cannot lock {device.name} ({error}), so a sweep could disturb these times")
            return _measure(device, problem, plan, tell)
    except OutOfMemoryError:
        raise InputError(out_of_memory(device, problem)) from None
