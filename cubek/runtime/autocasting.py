"""Autocast's rule for products and convolutions, which torch applies only to its own."""

import torch
from torch import Tensor


def cast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype that torch's own product would read it in."""
    place = tensor.device.type
    casts = place in ("cpu", "cuda") and torch.is_autocast_enabled(place)
    if casts and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(place)
    return tensor.dtype


def cast(*arguments: object) -> list[object]:
    return [each.to(cast_dtype(each)) if isinstance(each, Tensor) else each for each in arguments]


def only_torch_should(*tensors: Tensor) -> bool:
    """Torch keeps a weight's cast until the block ends, and we cannot reach it.

    That saves little in training, but a decoding loop would cast every weight for every token.
    """
    if tensors[0].device.type not in ("cpu", "cuda"):
        return True
    if torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    return torch.is_autocast_cache_enabled() and any(
        each.requires_grad and each.is_leaf and cast_dtype(each) != each.dtype for each in tensors
    )
