"""The order in which the CPU's kernels read a constant weight. `panels.h` describes it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cubek.core.tiling import ceil_div, round_up
from cubek.kernels.layouts import Layout, Weight, join_nibbles, split_nibbles

STRIP, CHUNK = 16, 8
_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_INT4_SIGNS = 0x88


def _padded(matrix: Tensor, rows: int, cols: int) -> Tensor:
    if matrix.shape == (rows, cols):
        return matrix
    whole = matrix.new_zeros(rows, cols)
    whole[: len(matrix), : matrix.shape[1]] = matrix
    return whole


@dataclass(frozen=True)
class Panels:
    """The values are [panels, chunks, strips, units of a chunk, 16, what a unit holds]."""

    format: str
    width: int

    @property
    def _has_nibbles(self) -> bool:
        return self.format in ("int4", "mxfp4")

    def pack(self, weight: Weight) -> Weight:
        (n, k), dtype = weight.values.shape, weight.values.dtype
        rows, depth = round_up(n, self.width), round_up(k, CHUNK)
        values = _padded(weight.values.view(_BY_SIZE[dtype.itemsize]), rows, depth)
        per_unit = 2 if dtype == torch.bfloat16 else 1
        if self._has_nibbles:
            values, per_unit = join_nibbles(values), 4
            values ^= _INT4_SIGNS * (self.format == "int4")
        # As one element, a unit is moved several times as fast.
        units = values.contiguous().clone() if values.storage_offset() % per_unit else values
        units = units.contiguous().view(-1).view(_BY_SIZE[dtype.itemsize * per_unit])
        strips = units.view(rows // self.width, self.width // STRIP, STRIP, depth // CHUNK, -1)
        moved = strips.permute(0, 3, 1, 4, 2).clone(memory_format=torch.contiguous_format)

        def by_strip(scales: Tensor) -> Tensor:
            groups = scales.shape[1]
            return _padded(scales, rows, groups).reshape(-1, STRIP, groups).mT.contiguous()

        others = (None if each is None else by_strip(each) for each in weight[1:])
        return Weight(moved[..., None].view(dtype), *others)

    def unpack(self, packed: Weight, start: int, stop: int, k: int) -> Weight:
        panels, dtype = slice(start // self.width, ceil_div(stop, self.width)), packed.values.dtype
        units = packed.values[panels].view(_BY_SIZE[dtype.itemsize * packed.values.shape[-1]])
        values = units[..., 0].permute(0, 2, 4, 1, 3).contiguous().view(-1).view(dtype)
        values = values.view(len(units) * self.width, -1)[: stop - start]
        if self._has_nibbles:
            values = split_nibbles(values ^ _INT4_SIGNS * (self.format == "int4"))
        strips = slice(start // STRIP, ceil_div(stop, STRIP))
        others = (
            None if each is None else each[strips].mT.flatten(0, 1)[: stop - start]
            for each in packed[1:]
        )
        return Weight(values[:, :k], *others)

    def accepts(self, held: Layout) -> bool:
        """A launch is told the width, so a weight that several winners read is held once."""
        return isinstance(held, Panels)
