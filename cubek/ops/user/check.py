"""Checking and timing the configs of a user's kernel, on private copies of a captured call."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import triton

from cubek.autotune.measure.bench import Rig
from cubek.autotune.measure.sampling import Sampler
from cubek.autotune.measure.timers import Timer
from cubek.core.tiling import ceil_div
from cubek.kernels import selection
from cubek.kernels.device import Device
from cubek.ops.user.checker import KernelChecker
from cubek.ops.user.problem import KernelProblem
from cubek.ops.user.replay import Replay

_COPIES = (8, 256)  # the fewest launches in a graph for small operands, and the most
_LARGE_BYTES = 2**28
_LEAST_SHARE = 0.01  # of a sample, where putting inputs back hides the kernel in its noise


@contextmanager
def rig(device: Device, problem: KernelProblem) -> Iterator[Rig]:
    """A launch is a blueprint here, and the first config stands where the vendor does."""
    start, replay, place = time.perf_counter(), Replay(device, problem), device.torch_device
    # Descriptors that are made on the device need an allocator, which the program had set.
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=place))
    checker, prepare = KernelChecker(replay), partial(selection.force, device, problem)
    timer = KernelTimer(replay, checker)
    yield Rig(checker.check, timer, prepare, checker.default, None, time.perf_counter() - start)


class KernelTimer(Timer):
    """Inputs that a config changes are put back, outside its time. All cost the host alike."""

    def __init__(self, replay: Replay, checker: KernelChecker) -> None:
        super().__init__(device := replay.device)
        self._replay, self._checker = replay, checker
        size = max(replay.manifest.size_bytes, 1)
        fewest = _COPIES[0] if size < _LARGE_BYTES else 1
        count = min(max(ceil_div(2 * device.hardware.l2_bytes, size), fewest), _COPIES[1])
        count = 1 if self._simulated else count
        self._copies = [replay.allocate(device.torch_device) for _ in range(count)]

    def _put_back(self, everything: bool = False) -> None:
        inputs = self._checker.inputs
        for copy in self._copies:
            for index in range(len(inputs)) if everything else self._checker.drifting:
                copy.storages[index].copy_(inputs[index])
            if everything:
                self._replay.relocate(copy)

    def sampler(self, launch: Any) -> Sampler:
        def rotation() -> None:
            self._put_back()
            for copy in self._copies:
                self._replay.launch(launch, copy)

        def wall_us() -> float:
            start = time.perf_counter()
            rotation()
            return (time.perf_counter() - start) * 1e6

        self._put_back(everything=True)
        if not (card := self._card):
            return wall_us
        rotation()  # compiling and loading cannot be captured
        card.synchronize()
        whole_us = card.capture(rotation)
        upkeep_us = card.capture(self._put_back) if self._checker.drifting else float

        def sample_us() -> float:
            whole = whole_us()
            return max(whole - upkeep_us(), _LEAST_SHARE * whole) / len(self._copies)

        return sample_us
