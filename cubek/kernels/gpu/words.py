"""The order in which the GPU's kernels read a quantized weight."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from cubek.core.types import WEIGHT_TYPES
from cubek.kernels.layouts import Layout, Weight, join_nibbles, split_nibbles

_LANES = 4  # that share a row of a tensor core's operand, each with two neighbours in eight


@dataclass(frozen=True)
class Words:
    """Each row as 32-bit words, in chunks of four that `jit/codes.py` takes apart.

    Word `t` of a chunk has code `8j + 2t + h` in field `j` of its half `h`. So one shift and one
    mask give the two neighbours that lane `t` hands to the tensor cores. Rows are padded to whole
    chunks, which keeps them aligned. Scales and zero points are [groups, N].
    """

    format: str

    @property
    def _fields(self) -> int:
        return 16 // WEIGHT_TYPES[self.format].bits

    def pack(self, weight: Weight) -> Weight:
        codes, fields = weight.values.view(torch.uint8), self._fields
        codes = functional.pad(codes, (0, -codes.shape[1] % (2 * _LANES * fields)))
        codes = codes.unflatten(1, (-1, fields, 2 * _LANES)).transpose(2, 3).flatten(1)
        words = (join_nibbles(codes) if fields == 4 else codes).contiguous().view(torch.int32)
        return Weight(words, *(None if t is None else t.t().contiguous() for t in weight[1:]))

    def unpack(self, packed: Weight, start: int, stop: int, k: int) -> Weight:
        codes, fields = packed.values[start:stop].view(torch.uint8), self._fields
        codes = split_nibbles(codes) if fields == 4 else codes
        codes = codes.unflatten(1, (-1, 2 * _LANES, fields)).transpose(2, 3).flatten(1)[:, :k]
        values = codes.view(getattr(torch, WEIGHT_TYPES[self.format].torch_name))
        return Weight(values, *(None if t is None else t.t()[start:stop] for t in packed[1:]))

    def accepts(self, held: Layout) -> bool:
        return held == self
