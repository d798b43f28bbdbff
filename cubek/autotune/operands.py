"""Private tensors for a problem, laid out as it says and fenced with guard bands."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from cubek.core.conv import ConvProblem
from cubek.core.fields import FULL_ALIGN_BYTES
from cubek.core.problem import GemmProblem
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.kernels.launch import UNFUSED, Fused, Geometry, Launch

CHUNK = 2**22  # elements worked on at a time, so that scratch tensors add little memory

_GUARD_ELEMENTS = 16384
_SLOT_BYTES = 256  # copies start this far apart or more, as a GPU's allocator would put them


@dataclass(frozen=True)
class Slots:
    """Copies of one operand in one buffer, with a guard band at each end."""

    buffer: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int
    pitch: int

    def flat(self, copy: int = 0) -> Tensor:
        """The elements of one copy, in the order that they are stored."""
        return self.buffer.narrow(0, self.start + copy * self.pitch, prod(self.shape))

    def view(self, copy: int = 0) -> Tensor:
        return self.flat(copy).as_strided(self.shape, self.strides)

    def guards(self) -> tuple[Tensor, Tensor]:
        """What lies before and after the first copy."""
        return self.buffer[: self.start], self.buffer[self.start + prod(self.shape) :]


class FusedSlots(NamedTuple):
    bias: Slots | None
    a_scale: Slots | None
    b_scale: Slots | None

    def view(self) -> Fused:
        return Fused(*(slots.view() if slots else None for slots in self)) if any(self) else UNFUSED


def _slots(
    shape: tuple[int, ...],
    dtype: str,
    device: str,
    strides: tuple[int, ...] = (1,),
    copies: int = 1,
    offset: int = 0,
) -> Slots:
    unit = _SLOT_BYTES // min(2, TORCH_DTYPES[dtype].itemsize)
    pitch = -(-prod(shape) // unit) * unit
    size = copies * pitch + 2 * _GUARD_ELEMENTS
    buffer = torch.empty(size, dtype=TORCH_DTYPES[dtype], device=device)
    return Slots(buffer, shape, strides, _GUARD_ELEMENTS + offset, pitch)


def _matrix_strides(shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    *batch, rows, cols = shape
    return *[rows * cols] * len(batch), *((cols, 1) if layout == "row" else (1, rows))


def allocate(problem: GemmProblem, device: str, copies: int = 1) -> tuple[Slots, Slots, Slots]:
    """A, B and the output, not yet filled."""
    if isinstance(problem, ConvProblem):
        a, b, out = (
            _slots(operand.shape, problem.dtype, device, operand.strides, copies)
            for operand in problem.operands
        )
        return a, b, out
    out_shape = Geometry.dense(problem).out_shape
    batch = out_shape[:-2]
    misaligned = problem.align_bytes % FULL_ALIGN_BYTES // problem.element_bytes
    a, b = (
        _slots(shape, problem.dtype, device, _matrix_strides(shape, layout), copies, misaligned)
        for shape, layout in (
            ((*batch, problem.m, problem.k), problem.a_layout),
            ((*batch, problem.k, problem.n), problem.b_layout),
        )
    )
    out_strides = _matrix_strides(out_shape, "row")
    return a, b, _slots(out_shape, problem.out_dtype, device, out_strides, copies)


def allocate_fused(problem: GemmProblem, device: str) -> FusedSlots:
    """The bias and scales that `problem` has, not yet filled."""
    columns = problem.weight[0] if isinstance(problem, ConvProblem) else problem.n
    bias = _slots((columns,), problem.out_dtype, device) if problem.has_bias else None
    if isinstance(problem, ConvProblem) or problem.scaling == "none":
        return FusedSlots(bias, None, None)
    counts = (problem.m, problem.n) if problem.scaling == "row" else (1, 1)
    return FusedSlots(bias, *(_slots((count,), "fp32", device) for count in counts))


def fill(flat: Tensor, draw: Callable[[Tensor], Tensor]) -> None:
    """`draw` fills fp32 scratch, since torch can neither draw nor compute in fp8."""
    for part in flat.split(CHUNK):
        part.copy_(draw(torch.empty_like(part, dtype=torch.float32)))


def random_operands(problem: GemmProblem, device: str, copies: int = 1) -> list[tuple[Tensor, ...]]:
    """`copies` of (A, B, output). Random, since zeros draw less power and so run faster."""
    a, b, out = allocate(problem, device, copies)
    generator = torch.Generator(device).manual_seed(0)
    for operand in (a, b):
        if problem.dtype == "int8":
            operand.buffer.random_(-128, 128, generator=generator)
        else:
            fill(operand.buffer, lambda scratch: scratch.normal_(generator=generator))
    return [(a.view(copy), b.view(copy), out.view(copy)) for copy in range(copies)]


def random_fused(problem: GemmProblem, device: str) -> Fused:
    """A bias and scales to go with `random_operands`."""
    bias, *scales = slots = allocate_fused(problem, device)
    generator = torch.Generator(device).manual_seed(0)
    if bias:
        bias.buffer.normal_(generator=generator)
    unit = 2.0**-7 if problem.dtype == "int8" else 1.0
    for scale in filter(None, scales):
        scale.buffer.uniform_(unit / 2, unit, generator=generator)
    return slots.view()


def with_fused(launch: Launch, fused: Fused) -> Launch:
    """`launch`, taking only A, B and the output. A plain product pays for no wrapper."""
    return launch if fused is UNFUSED else partial(launch, fused=fused)
