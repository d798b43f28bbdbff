"""The orders in which a constant weight may lie, and how a launch says which it reads."""

import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from cubek.core.problem import GemmProblem
from cubek.core.tiling import ceil_div, round_up
from cubek.core.types import E2M1_MAGNITUDES, INT4_ZERO_POINT, WEIGHT_TYPES
from cubek.kernels import torch_private
from cubek.kernels.launch import Launch

ROWS_TOGETHER = 64  # no layout mixes rows across a multiple of this
# Unpacked at a time: few enough for a CPU's cache, and enough to repay a GPU's launches.
_CPU_ELEMENTS, _GPU_ELEMENTS = 2**19, 2**25


class Weight(NamedTuple):
    """Unpacked, the values are [N, K], and the others fp32 of [N, groups]."""

    values: Tensor
    scales: Tensor | None = None
    zero_points: Tensor | None = None

    def each(self, change: Callable[[Tensor], Tensor]) -> "Weight":
        values, *others = self
        return Weight(change(values), *(None if t is None else change(t) for t in others))


class Layout(Hashable, Protocol):
    """A frozen value."""

    def pack(self, weight: Weight) -> Weight: ...

    def unpack(self, packed: Weight, start: int, stop: int, k: int) -> Weight:
        """Some rows. `start` is a multiple of `ROWS_TOGETHER`, and `stop` at most N."""

    def accepts(self, held: "Layout") -> bool:
        """Whether a launch that asks for this layout can read a weight that lies in `held`."""


class FilterLayout:
    """Marks a layout whose rows are filters: they keep the axes that the call gives them."""

    def unpack(self, packed: Weight, start: int, stop: int, k: int) -> Weight:
        raise TypeError("filters are laid out from their layer's own, and never read back")

    def accepts(self, held: object) -> bool:
        return held == self


@dataclass(frozen=True)
class Rows:
    """As a layer holds it. Two 4-bit codes share a byte, the earlier in its low half."""

    format: str

    def pack(self, weight: Weight) -> Weight:
        if has_nibbles(self.format):
            weight = weight._replace(values=join_nibbles(weight.values))
        return weight.each(Tensor.contiguous)

    def unpack(self, packed: Weight, start: int, stop: int, k: int) -> Weight:
        rows = packed.each(lambda tensor: tensor[start:stop])
        if has_nibbles(self.format):
            return rows._replace(values=split_nibbles(rows.values)[:, :k])
        return rows

    def accepts(self, held: Layout) -> bool:
        return held == self


def row_blocks(
    layout: Layout, packed: Weight, n: int, k: int, first: int = 0
) -> Iterator[tuple[slice, Weight]]:
    """`n` rows from `first`, which the slices count from."""
    elements = _CPU_ELEMENTS if packed.values.is_cpu else _GPU_ELEMENTS
    rows = round_up(min(ceil_div(elements, k), ceil_div(n, 2)), ROWS_TOGETHER)
    early = first % ROWS_TOGETHER
    for start in range(0, n, rows):
        with torch_private.untraced():  # TorchScript cannot follow a view as another dtype
            part = layout.unpack(packed, first + start - early, first + min(start + rows, n), k)
        yield slice(start, start + rows), part.each(lambda t: t[early:]) if early else part


def has_nibbles(weight_format: str) -> bool:
    return weight_format in WEIGHT_TYPES and WEIGHT_TYPES[weight_format].bits == 4


def join_nibbles(codes: Tensor) -> Tensor:
    codes = functional.pad(codes, (0, 1)) if codes.shape[-1] % 2 else codes
    return codes[..., ::2] | codes[..., 1::2] << 4


def split_nibbles(pairs: Tensor) -> Tensor:
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)


def dequantized(weight: Weight, format: str, group_size: int, dtype: torch.dtype) -> Tensor:
    """What an unpacked weight stands for, worked out in `dtype`."""
    codes, scales, zero_points = weight
    if scales is None:
        return codes.to(dtype)
    if format == "mxfp4":
        magnitudes = torch.tensor(E2M1_MAGNITUDES, dtype=dtype, device=codes.device)
        values = torch.cat((magnitudes, -magnitudes))[codes.int()]
    else:
        values = codes.to(dtype)
    if format == "int4" and zero_points is None:
        values -= INT4_ZERO_POINT
    size = group_size or codes.shape[1]
    whole = codes.shape[1] // size
    runs = values[:, : whole * size].unflatten(1, (whole, size)), values[:, None, whole * size :]
    for run, groups in zip(runs, (slice(whole), slice(-1, None)), strict=True):
        if zero_points is not None:
            run.sub_(zero_points[:, groups, None])
        run.mul_(scales[:, groups, None])
    return values


def reading(layout: Layout, launch: Launch) -> Launch:
    """Marks a launch as one that takes `layout`'s tensors for B, its scales and zero points."""
    vars(launch)["layout"] = layout
    return launch


def key_of(value: object) -> str:
    """Equal ones are one object, so a call neither hashes nor reads each weight's own."""
    return sys.intern(repr(value))


def layout_of(launch: Launch) -> Layout | None:
    layout: Layout | None = getattr(launch, "layout", None)
    return layout


def arranged(
    layout: Layout | None,
    operands: tuple[Any, ...],
    weights: tuple[tuple[int, int, int], ...] = GemmProblem.WEIGHT_PLACES,
) -> tuple[Any, ...]:
    """A problem's operands, as a launch that reads `layout` takes them. A stack is one weight."""
    if layout is None:
        return operands
    changed = dict(enumerate(operands))
    for places in weights:
        b, *of_b = map(changed.get, places)
        assert b is not None
        rows = b if isinstance(layout, FilterLayout) else b.mT.flatten(0, -2)
        changed.update(zip(places, layout.pack(Weight(rows, *of_b)), strict=True))
    return tuple(changed.values())
