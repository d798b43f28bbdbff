"""When torch must see a call, and what tells one of the others from the next.

Our kernels read raw memory, so whatever watches or rewrites torch's operations would miss them.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cubek.core.fields import FULL_ALIGN_BYTES
from cubek.kernels import cuda, torch_private

# Obstacles that a call can step around.
HARMLESS_MODE = "a default device"
AUTOCAST = "autocast"

PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_MODES = "tracing, torch.func transforms and torch modes"

# Reads, given the first operand, those of torch's settings that decide a call.
Settings = Callable[[Tensor], object]


class Rules(NamedTuple):
    """An operation's settings, besides the threads and whether gradients are enabled."""

    on_cpu: Settings | None
    on_gpu: Settings


class HarmlessMode(TorchFunctionMode):
    """As a default device is: a call can be served with it switched off."""


def is_capturing(on_card: bool) -> bool:
    """Whether a CUDA graph is being captured. Asking would start CUDA in a program with no card."""
    return on_card and cuda.is_capturing()


def are_modes_harmless() -> bool:
    harmless = (torch_private.DeviceContext, HarmlessMode)
    return all(isinstance(mode, harmless) for mode in torch_private.function_modes())


def obstacle(a: Any, b: Any, *others: Any) -> str | None:
    """What about a call only torch can honour. Any of `others` may be None."""
    tensors = [a, b, *(each for each in others if each is not None)]
    if not PLAIN_TYPES.issuperset(map(type, tensors)):
        are_tensors = all(isinstance(each, Tensor) for each in tensors)
        return "tensor subclasses" if are_tensors else "arguments that are not tensors"
    if torch_private.has_function_mode():
        return HARMLESS_MODE if are_modes_harmless() else _MODES
    if torch_private.in_forward_mode():
        return "forward-mode gradients"
    if torch_private.is_tracing() or torch_private.dispatch_modes() or torch_private.in_functorch():
        return _MODES
    if torch_private.any_autocast():
        return AUTOCAST
    for each in tensors:
        if each.is_neg():
            return "lazily negated views"
        if (
            each.layout is not torch.strided
            or each.is_nested
            or not torch_private.has_storage(each)
        ):
            return "sparse, nested or opaque tensors"
        if not each.data_ptr() and each.numel():
            return "tensors with no memory"
    return None


def signature(values: Iterable[Any]) -> tuple[object, ...]:
    """Equal for arguments that one plan serves. Their tensors must be strided."""
    return tuple([
        (t.shape, t.stride(), t.dtype, t.get_device(), (at := t.data_ptr()) and at & 15 | 16)
        if isinstance(t, Tensor) else signature(t) if type(t) is list else t
        for t in values
    ])  # fmt: skip


def gradients_wanted(*tensors: Tensor | None) -> tuple[bool, ...]:
    """Which need a gradient; empty if none does."""
    wanted = tuple([each is not None and each.requires_grad for each in tensors])
    return wanted if any(wanted) and torch.is_grad_enabled() else ()


def can_hold(out: Tensor, shape: tuple[int, ...], dtype: torch.dtype, like: Tensor) -> bool:
    """Whether a kernel can write such a result there."""
    is_alike = (out.shape, out.dtype, out.device) == (shape, dtype, like.device)
    return (
        is_alike and out.is_contiguous() and out.data_ptr() % FULL_ALIGN_BYTES == 0 < out.data_ptr()
    )


def overlaps(out: Tensor, operands: Iterable[Any]) -> bool:
    home = out.untyped_storage().data_ptr()
    return any(isinstance(t, Tensor) and t.untyped_storage().data_ptr() == home for t in operands)
