"""The order in which the CPU's kernels read a constant weight. `panels.h` describes it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cubek.core.tiling import ceil_div, round_up
from cubek.kernels.cpu import huge_pages
from cubek.kernels.cpu.compiler import CHUNK, STRIP
from cubek.kernels.layouts import Layout, Weight, has_nibbles, join_nibbles, split_nibbles

_HEADER_BYTES = 64
_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_INT4_SIGNS = 0x88


class _Header(NamedTuple):
    """As `struct weight`. Its parts start at these bytes; one that is absent starts at `end`."""

    width: int
    scales: int
    zero_points: int
    end: int
    rows: int


def _padded(matrix: Tensor, rows: int, cols: int) -> Tensor:
    if matrix.shape == (rows, cols):
        return matrix
    whole = matrix.new_zeros(rows, cols)
    whole[: len(matrix), : matrix.shape[1]] = matrix
    return whole


@dataclass(frozen=True)
class Panels:
    """It is all one tensor that describes itself, so that a launch needs only one address."""

    format: str
    width: int

    def _unit(self, dtype: torch.dtype) -> torch.dtype:
        """As one element, a unit is moved several times as fast as by its parts."""
        fills_a_lane = has_nibbles(self.format) or dtype in (torch.bfloat16, torch.int8)
        return _BY_SIZE[4 if fills_a_lane else dtype.itemsize]

    def _parts(self, whole: Tensor, header: _Header, k: int) -> tuple[Tensor, ...]:
        """The units, scales and zero points, as views in the order of [N, K] and [N, groups]."""
        width, *starts, rows = header
        values, *others = whole.view(torch.uint8).tensor_split([_HEADER_BYTES, *starts])[1:4]
        shape = (rows // width, ceil_div(k, CHUNK), width // STRIP, -1, STRIP)
        units = values.view(self._unit(whole.dtype)).view(shape).permute(0, 2, 4, 1, 3)
        by_strip = (t.view(torch.float32).view(rows // STRIP, -1, STRIP) for t in others if len(t))
        return units, *(each.mT for each in by_strip)

    def pack(self, weight: Weight) -> Weight:
        (n, k), dtype = weight.values.shape, weight.values.dtype
        rows = round_up(n, self.width)
        values = _padded(weight.values.view(_BY_SIZE[dtype.itemsize]), rows, round_up(k, CHUNK))
        if has_nibbles(self.format):
            values = join_nibbles(values) ^ _INT4_SIGNS * (self.format == "int4")
        values = values.reshape(-1).clone() if values.storage_offset() % 4 else values.reshape(-1)
        others = [_padded(each, rows, each.shape[1]) for each in weight[1:] if each is not None]
        sizes = [values.nbytes, *(each.nbytes for each in others), 0, 0]
        scales, zero_points, end = (_HEADER_BYTES + sum(sizes[:count]) for count in (1, 2, 3))
        header = _Header(self.width, scales, zero_points, end, rows)
        whole = huge_pages.empty(end // dtype.itemsize, dtype)
        fields = whole.view(torch.int64)[: _HEADER_BYTES // 8].zero_()
        fields[: len(header)] = torch.tensor(header, device=whole.device)
        sources = values.view(self._unit(dtype)), *others
        for place, source in zip(self._parts(whole, header, k), sources, strict=True):
            place.copy_(source.reshape(place.shape))
        return Weight(whole)

    def unpack(self, packed: Weight, start: int, stop: int, k: int) -> Weight:
        whole = packed.values
        header = _Header(*whole.view(torch.int64)[: len(_Header._fields)].tolist())
        units, *others = self._parts(whole, header, k)
        units = units[start // self.width : ceil_div(stop, self.width)]
        values = units.clone(memory_format=torch.contiguous_format).view(-1).view(whole.dtype)
        values = values.view(len(units) * self.width, -1)[: stop - start]
        if has_nibbles(self.format):
            values = split_nibbles(values ^ _INT4_SIGNS * (self.format == "int4"))
        strips = slice(start // STRIP, ceil_div(stop, STRIP))
        # No view may get out. Launches hold the address, and torch moves memory that it shares.
        copies = (t[strips].flatten(0, 1)[: stop - start].clone() for t in others)
        return Weight(values[:, :k], *copies)

    def accepts(self, held: Layout) -> bool:
        """A launch reads the width, so a weight that several winners read is held once."""
        return isinstance(held, Panels)
