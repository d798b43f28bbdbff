"""Checking and timing the configs of an engine's kernel."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from cubek.autotune.measure.bench import Rig
from cubek.autotune.measure.sampling import Sampler
from cubek.autotune.measure.timers import Timer
from cubek.core.blueprint import Blueprint
from cubek.core.errors import CubekError
from cubek.core.tiling import ceil_div
from cubek.kernels import selection
from cubek.kernels.device import Device
from cubek.kernels.gpu.device import StandInCard
from cubek.ops.engine.checker import EngineChecker
from cubek.ops.engine.driving import Driver, driver_for
from cubek.ops.engine.operands import Operands, allocate, fill, lopsided_routing, skewed_routing
from cubek.ops.engine.problem import EngineProblem
from cubek.ops.engine.space import Config

_SKEWS = (0.5, 0.0, 1.0)  # calls take these in turn, since a model's layers and batches differ
_CALLS = (9, 255)  # the fewest in a graph of short calls, and the most
_LONG_OPERATIONS = 10**11
# Times L2: what a graph reads, and the weights that it draws on, where a routing picks by chance.
_READ, _HELD = 2, 8


@contextmanager
def rig(device: Device, problem: EngineProblem) -> Iterator[Rig]:
    """A launch is an entry of the engine's file here, and its default stands for the vendor."""
    driver, place = driver_for(device, problem), device.torch_device
    start, generator = time.perf_counter(), torch.Generator(place).manual_seed(1)
    fill(operands := allocate(problem, device.hardware, place), generator)
    checker = EngineChecker(driver, operands._replace(routing=lopsided_routing(problem, generator)))
    verdict = checker.check(default := driver.default())
    if verdict.fault:
        raise CubekError(f"the engine's default config fails the check: {verdict.fault}")

    def prepare(blueprint: Blueprint) -> Config:
        return selection.force(device, problem, blueprint).knobs or default

    timer = EngineTimer(driver, operands, generator)
    yield Rig(checker.check, timer, prepare, default, verdict.error, time.perf_counter() - start)


def rotation_sizes(problem: EngineProblem, weight_bytes: int, l2_bytes: int) -> tuple[int, int]:
    """How many calls a graph has, and how many copies of the weights they take in turn."""
    read_bytes = max(1, int(weight_bytes * min(problem.rows, 1)))
    fewest = _CALLS[0] if problem.operations < _LONG_OPERATIONS else len(_SKEWS)
    calls = min(max(ceil_div(_READ * l2_bytes, read_bytes), fewest), _CALLS[1])
    return calls, min(calls, ceil_div(_HELD * l2_bytes, weight_bytes))


class EngineTimer(Timer):
    """Whole calls in a graph, as a server has them. Each has its own routing, and cold weights."""

    def __init__(self, driver: Driver, operands: Operands, generator: torch.Generator) -> None:
        super().__init__(driver.device)
        self._driver, problem, weights = driver, driver.problem, operands.weights
        weight_bytes = sum(each.values.nbytes for each in weights)
        calls, copies = rotation_sizes(problem, weight_bytes, self._hardware.l2_bytes)
        if self._simulated:
            calls = copies = 2 if self._card else 1
        held = [weights, *(tuple(each.clone() for each in weights) for _ in range(copies - 1))]
        skews = (_SKEWS[call % len(_SKEWS)] for call in range(calls))
        self._calls = [
            Operands(operands.inputs, held[call % copies], skewed_routing(problem, skew, generator))
            for call, skew in enumerate(skews)
        ]

    def sampler(self, launch: Any) -> Sampler:
        def rotation() -> None:
            for operands in self._calls:
                self._driver.run(launch, operands)

        card = self._card or StandInCard()
        if self._card:
            self._driver.run(launch, self._calls[0])  # compiling and loading cannot be captured
            card.synchronize()
        replay_us = card.capture(rotation)
        return lambda: replay_us() / len(self._calls)
