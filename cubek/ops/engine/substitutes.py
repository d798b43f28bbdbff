"""In torch, the steps around an engine's products that need a card and its compiled extensions.

No shape here depends on a value, so they also run on the meta tensors of a compile.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from cubek.core.tiling import ceil_div


def sort_by_expert(
    ids: Tensor, experts: int, block: int, places: Tensor, owners: Tensor, used: Tensor, *_: object
) -> None:
    """Fill `places` with the indices of `ids` by expert, each expert's padded to whole blocks.

    `owners` gets each block's expert, and `used` the length of it all.
    """
    by_expert, order = ids.flatten().long().sort(stable=True)
    counts = by_expert.new_zeros(experts).scatter_add_(0, by_expert, torch.ones_like(by_expert))
    padding = -counts % block
    shifts = (padding.cumsum(0) - padding).gather(0, by_expert)
    places.fill_(ids.numel())
    places.scatter_(0, torch.arange(ids.numel(), device=ids.device) + shifts, order.int())
    ends, starts = (
        (counts + padding).cumsum(0),
        torch.arange(len(owners), device=ids.device) * block,
    )
    owners.copy_((starts[:, None] >= ends).sum(1))
    used.copy_(ends[-1:])


def quantize(
    rows: Tensor, dtype: torch.dtype, group: int = 0, by_row: bool = False
) -> tuple[Tensor, Tensor]:
    """With a scale for each `group` of a row, or for each row, or else one in all."""
    count, k = rows.shape
    padded = F.pad(rows.float(), (0, -k % (group or k)))
    groups = (
        padded.view(count, ceil_div(k, group or k), -1) if group or by_row else padded.view(1, -1)
    )
    largest = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
    scales = groups.abs().amax(-1).clamp(min=1e-10) / largest
    codes = (groups / scales[..., None]).clamp(-largest, largest).view(count, -1)[:, :k]
    return (codes if dtype.is_floating_point else codes.round()).to(dtype).contiguous(), scales


def gate(both: Tensor) -> Tensor:
    gates, ups = both.chunk(2, -1)
    return F.silu(gates) * ups
