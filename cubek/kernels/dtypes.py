"""Our names for element types, and torch's."""

import torch

from cubek.core.types import TYPES

TORCH_DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, each.torch_name) for name, each in TYPES.items()
}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
