"""The orders in which the CPU's convolutions read a constant weight."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from cubek.kernels.cpu.compiler import CHUNK
from cubek.kernels.cpu.panels import Panels
from cubek.kernels.layouts import FilterLayout, Weight
from cubek.ops.matmul.problem import PACKED

# By the side of a tile: from three taps to its points. The larger is three times Winograd's own
# matrix, which leaves it no thirds.
_TRANSFORMS = {
    2: ((1, 0, 0), (1 / 2, 1 / 2, 1 / 2), (1 / 2, -1 / 2, 1 / 2), (0, 0, 1)),
    4: (
        (3 / 4, 0, 0), (-1 / 2, -1 / 2, -1 / 2), (-1 / 2, 1 / 2, -1 / 2),
        (1 / 8, 1 / 4, 1 / 2), (1 / 8, -1 / 4, 1 / 2), (0, 0, 3),
    ),
}  # fmt: skip


def _with_points(taps: Tensor, side: int) -> Tensor:
    """From [N, 9, C]. In float64, which neither autocast nor a looser precision touches."""
    along = torch.tensor(_TRANSFORMS[side], dtype=torch.float64, device=taps.device)
    points = torch.kron(along, along) @ taps.double()
    return torch.cat((points.float(), taps.float()), 1)


@dataclass(frozen=True)
class Filters(FilterLayout):
    """Panels of `width` filters. Each group starts a panel, and each `run` of K a chunk.

    With no width, the groups vary fastest, as a depthwise kernel reads them.
    """

    groups: int
    width: int = 0
    run: int = 0
    side: int = 0  # of a Winograd tile

    def pack(self, weight: Weight) -> Weight:
        if not self.width:
            turned = weight.values.reshape(self.groups, -1).t()
            return Weight(turned.clone(memory_format=torch.contiguous_format))
        runs = weight.values.movedim(1, -1).reshape(len(weight.values), -1, self.run)
        runs = (_with_points(runs, self.side) if self.side else runs).unflatten(
            0, (self.groups, -1)
        )
        ends = (0, -self.run % CHUNK, 0, 0, 0, -runs.shape[1] % self.width)
        rows = (functional.pad(runs, ends) if any(ends) else runs).flatten(2).flatten(0, 1)
        return Panels(PACKED, self.width).pack(Weight(rows))
