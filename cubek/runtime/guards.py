"""When torch must see a call, and what tells one of the others from the next.

Our kernels read raw memory, so whatever watches or rewrites torch's operations would miss them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import get_num_threads
from torch._C import (
    _are_functorch_transforms_active,
    _get_cudnn_benchmark,
    _get_cudnn_enabled,
    _get_function_stack_at,
    _get_mkldnn_enabled,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from cubek.kernels.device import Device
from cubek.kernels.launch import Fused
from cubek.runtime.planner import Strategy, conv_gpu_settings, gpu_settings

# Obstacles that a call can step around.
HARMLESS_MODE = "a default device"
AUTOCAST = "autocast"

GRADIENTS = "inputs that need a gradient"

PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))
_SUBCLASSES = "tensor subclasses"
_NOT_TENSORS = "arguments that are not tensors"
_MODES = "tracing, torch.func transforms and torch modes"
_NEGATED = "lazily negated views"
_OPAQUE = "sparse, nested or opaque tensors"
_NO_MEMORY = "tensors with no memory"

# Reads, given the first operand, those of torch's settings that decide a call.
Settings = Callable[[torch.Tensor], object]


class HarmlessMode(TorchFunctionMode):
    """As a default device is: a call can be served with it switched off."""


def identify(
    a: Any, b: Any, strategy: Strategy, host: Device | None, convolves: bool = False
) -> tuple[object, ...] | str:
    """A key that calls with one plan share; or else what about this one only torch can honour.

    It is one function because every call with no shortcut pays for it.
    """
    if type(a) not in PLAIN_TYPES or type(b) not in PLAIN_TYPES:
        tensors = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
        return _SUBCLASSES if tensors else _NOT_TENSORS
    if _is_torch_function_mode_enabled():
        return HARMLESS_MODE if _modes_are_harmless() else _MODES
    if forward_ad._current_level >= 0:
        return "forward-mode gradients"
    if _is_tracing() or _len_torch_dispatch_stack() or _are_functorch_transforms_active():
        return _MODES
    if _is_any_autocast_enabled():
        return AUTOCAST
    if a.is_neg() or b.is_neg():
        return _NEGATED
    try:
        a_address, b_address = a.data_ptr(), b.data_ptr()
        on_cpu = a.is_cpu and b.is_cpu and not host
        key = (
            a.shape, a.stride(), a.dtype, a_address & 15,
            b.shape, b.stride(), b.dtype, b_address & 15,
            get_num_threads() if on_cpu else (
                a.device, b.device, conv_gpu_settings(a) if convolves else gpu_settings(a)
            ),
            strategy,
        )  # fmt: skip
    except RuntimeError:
        return _OPAQUE
    if not (a_address and b_address) and a.numel() and b.numel():
        return _NO_MEMORY
    if (a.requires_grad or b.requires_grad) and torch.is_grad_enabled():
        return (*key, a.requires_grad, b.requires_grad)
    return key


def identify_conv(
    x: Any, w: Any, bias: Any, strategy: Strategy, host: Device | None
) -> tuple[object, ...] | str:
    """As `identify`, with the bias, the gradients wanted, and what picks torch's back end."""
    obstacle = None if bias is None else fused_obstacle(Fused(bias))
    key = obstacle or identify(x, w, strategy, host, convolves=True)
    if isinstance(key, str):
        return key
    return (
        key,
        bias is not None and (bias.shape, bias.stride(), bias.dtype, bias.device),
        bias is not None and bias.requires_grad and torch.is_grad_enabled(),
        _back_ends(x),
        get_num_threads(),
    )


def settings_of(
    a: torch.Tensor, b: torch.Tensor, host: Device | None, convolves: bool = False
) -> Settings | None:
    """Those in the key of `identify` or `identify_conv`, but for threads and gradients."""
    if a.is_cpu and b.is_cpu and not host:
        return _back_ends if convolves else None
    return _gpu_conv_settings if convolves else gpu_settings


def _back_ends(x: torch.Tensor) -> tuple[bool, bool, bool]:
    return _get_cudnn_enabled(), _get_cudnn_benchmark(), _get_mkldnn_enabled()


def _gpu_conv_settings(x: torch.Tensor) -> tuple[object, object]:
    return conv_gpu_settings(x), _back_ends(x)


def _modes_are_harmless() -> bool:
    modes = map(_get_function_stack_at, range(_len_torch_function_stack()))
    return all(isinstance(mode, DeviceContext | HarmlessMode) for mode in modes)


def fused_obstacle(fused: Fused) -> str | None:
    """What about a bias or a scale only torch can honour."""
    given = [tensor for tensor in fused if tensor is not None]
    for tensor in given:
        if type(tensor) not in PLAIN_TYPES:
            return _SUBCLASSES if isinstance(tensor, torch.Tensor) else _NOT_TENSORS
    if _is_torch_function_mode_enabled() or _are_functorch_transforms_active() or _is_tracing():
        return None  # `identify` answers for these, under which an address may not be had
    for tensor in given:
        if tensor.is_neg():
            return _NEGATED
        if tensor.layout != torch.strided or tensor.is_nested:
            return _OPAQUE
        if not torch._C._has_storage(tensor) or (tensor.numel() and not tensor.data_ptr()):
            return _NO_MEMORY
    return None
