"""Launching a user's kernel with no card, and replaying a captured call."""

import io
import pickle
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from cubek.core.blueprint import Blueprint
from cubek.core.errors import Cause, InputError, Refusal
from cubek.core.hardware import Origin
from cubek.kernels.device import Device
from cubek.kernels.gpu.simulation import compile_ahead, simulate
from cubek.kernels.gpu.triton_private import UNSUITABLE
from cubek.ops.user.manifest import ARGUMENTS, CODE, find_call
from cubek.ops.user.problem import KernelProblem
from cubek.ops.user.save import PYTHON, Code

GUARD_BYTES = 4096
GUARD = 0xC6  # a large negative number in most dtypes; not NaN, which adding would leave as it is

# Where an earlier release's captures look for our classes and functions.
_MOVED = {
    "cubek.kernels.user.saving": "cubek.ops.user.save",
    "cubek.kernels.user.source": "cubek.ops.user.source",
}


class Operands(NamedTuple):
    """A private copy of the arguments."""

    buffers: list[Tensor]  # the bytes of each storage, between guard bands
    storages: list[Tensor]  # without those
    tensors: list[Tensor]  # one for each view of the manifest
    arguments: dict[str, Any]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, tensors: Sequence[Tensor] = ()) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, index: int) -> Tensor:
        return self._tensors[index]

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_MOVED.get(module, module), name)


class Replay:
    """It runs the code in a capture, so only workers make one."""

    def __init__(self, device: Device, problem: KernelProblem) -> None:
        self.device = device
        self.folder, self.manifest = find_call(device.recordings, problem)
        if self.manifest.python != PYTHON:
            raise InputError(f"it was captured on Python {self.manifest.python}; sweep with that")
        with io.BytesIO(self.read(CODE)) as file:
            sys.path += [each for each in pickle.load(file) if each not in sys.path]
            self.code: Code = _Unpickler(file).load()
        self._arguments = self.read(ARGUMENTS)

    def read(self, name: str) -> bytes:
        try:
            return (self.folder / name).read_bytes()
        except OSError as error:
            raise InputError(f"cannot read {error.filename}; capture it again") from None

    def allocate(self, place: str) -> Operands:
        """Tensors of zeros, laid out, aligned and overlapping as the captured ones."""
        buffers, storages, tensors = [], [], []
        for each in self.manifest.storages:
            start = GUARD_BYTES + each.misalignment
            size = start + each.size_bytes + GUARD_BYTES
            buffers.append(torch.full((size,), GUARD, dtype=torch.uint8, device=place))
            storages.append(buffers[-1][start : start + each.size_bytes].zero_())
        for view in self.manifest.views:
            flat = as_dtype(storages[view.storage], getattr(torch, view.dtype))
            offset = flat.storage_offset() + view.offset
            tensors.append(flat.as_strided(view.shape, view.strides, offset))
        file = io.BytesIO(self._arguments)
        arguments: dict[str, Any] = {}
        while pair := _Unpickler(file, tensors).load():
            arguments[pair[0]] = pair[1]
        return Operands(buffers, storages, tensors, arguments)

    def relocate(self, operands: Operands) -> None:
        """Point its tables of addresses at its own tensors."""
        for each in self.manifest.addresses:
            address = operands.storages[each.target].data_ptr() + each.offset_bytes
            as_dtype(operands.storages[each.storage], torch.int64)[each.element] = address

    def compile(self, blueprint: Blueprint) -> None:
        """Into Triton's cache on disk, with no card."""
        setting = self.code.settings[blueprint]
        arguments = self.allocate("meta").arguments | setting.keywords
        with suppress(Exception):  # a hook that needs real tensors gets them before the launch
            if setting.pre_hook:
                setting.pre_hook(arguments)
        compile_ahead(self.device.hardware, self.code.kernel, setting.grid, arguments)

    def launch(self, blueprint: Blueprint, operands: Operands, *, tuning: bool = False) -> None:
        """With `tuning`, the decorator's `pre_hook` runs too."""
        setting = self.code.settings[blueprint]
        arguments = operands.arguments | setting.keywords
        for hook in (setting.pre_hook, self.code.pre_hook if tuning else None):
            if hook:
                hook(arguments)
        try:
            if self.device.hardware.origin == Origin.SIMULATED:
                simulate(self.device, self.code.kernel, setting.grid, arguments)
            else:
                self.code.kernel.run(grid=setting.grid, warmup=False, **arguments)
        except UNSUITABLE as error:
            raise Refusal(Cause.DECLINED, str(error)) from None


def as_dtype(raw: Tensor, dtype: torch.dtype) -> Tensor:
    return raw[: len(raw) - len(raw) % dtype.itemsize].view(dtype)
