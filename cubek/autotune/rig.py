"""All that a worker needs to check and time one problem's candidates."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from cubek.autotune.checking import Checker, Verdict
from cubek.autotune.timers import Timer, timer_for
from cubek.core.blueprint import Blueprint
from cubek.core.problem import GemmProblem
from cubek.kernels import selection
from cubek.kernels.device import Device
from cubek.kernels.vendor import race_settings, vendor_for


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
