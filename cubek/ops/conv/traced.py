"""A convolution in a compiled graph: its operators, and what Dynamo traces in a call's place."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cubek.core.errors import InputError
from cubek.core.fields import epilogue_name
from cubek.kernels.torch_private import suggest_memory_format
from cubek.kernels.vendor import ACTIVATIONS
from cubek.ops.conv import eager
from cubek.ops.conv.plans import Gradients
from cubek.ops.conv.reading import numbered_call
from cubek.ops.conv.vendor import CONVOLUTIONS, TRANSPOSED, torch_gradients
from cubek.runtime.compile.operators import (
    are_plain,
    differentiable,
    is_ours,
    known,
    ops,
    register,
    strategy_text,
    through_activation,
)
from cubek.runtime.dispatch.calls import needs_its_sums
from cubek.runtime.dispatch.guards import gradients_wanted
from cubek.runtime.dispatch.planner import Strategy

_WINDOW = "int[] stride, int[] padding, int[] dilation, int groups"


def _memory_format(x: Tensor, w: Tensor) -> torch.memory_format:
    """A graph must know it ahead, so it follows the operands and not torch's choice of back end."""
    formats = (suggest_memory_format(x), suggest_memory_format(w))
    return next((each for each in formats if each != torch.contiguous_format), formats[0])


def _convolution(x: Tensor, w: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    *window, activation, strategy = arguments
    y = eager.convolve(x, w, bias, w.dim() - 2, tuple(window), activation, strategy)
    return y.contiguous(memory_format=_memory_format(x, w))


def _fake_convolution(x: Tensor, w: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    shape = eager.torch_conv(x, w, bias, w.dim() - 2, arguments[:-1], "none").shape
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=_memory_format(x, w))


def _gradient(dy: Tensor, x: Tensor, w: Tensor, *arguments: Any) -> Tensor:
    *window, of_weight, strategy = arguments
    wanted = (not of_weight, of_weight, False)
    gradient: Tensor | None = eager.gradients(
        numbered_call(w, *window), strategy, dy, x, w, wanted
    )[of_weight]
    assert gradient is not None
    return gradient.contiguous(memory_format=_memory_format(x, w))


def _fake_gradient(dy: Tensor, x: Tensor, w: Tensor, *arguments: Any) -> Tensor:
    return torch.empty_like(w if arguments[-1] else x, memory_format=_memory_format(x, w))


def _backward(dy: Tensor, y: Tensor | None, wanted: Sequence[bool], *arguments: Any) -> Gradients:
    x, w, bias, *window, activation, text = arguments
    forward, gradient = _operators(window)
    sums = partial(forward, x, w, bias, *window, "none", text)
    dy = through_activation(activation, dy, y, sums)
    if torch.is_grad_enabled():  # this pass will itself be differentiated
        return torch_gradients(numbered_call(w, *window), dy, x, w, wanted)
    dx, dw = (
        gradient(dy, x, w, *window, of_weight, text) if needed else None
        for of_weight, needed in zip((False, True), wanted, strict=False)
    )
    return dx, dw, dy.sum((0, *range(2, dy.dim()))) if wanted[2] else None


def _operators(window: Sequence[Any]) -> tuple[Any, Any]:
    if window[4:]:
        return ops.transposed_convolution, ops.transposed_convolution_gradient
    return ops.convolution, ops.convolution_gradient


for _name, _window in (
    ("convolution", _WINDOW),
    ("transposed_convolution", f"{_WINDOW}, int[] output_padding"),
):
    _forward = f"Tensor x, Tensor w, Tensor? bias, {_window}, str activation"
    register(_name, _forward, _convolution, _fake_convolution)
    _of_one = f"Tensor dy, Tensor x, Tensor w, {_window}, bool of_weight"
    register(f"{_name}_gradient", _of_one, _gradient, _fake_gradient)
    differentiable(_name, 3, _backward)


def _per_axis(value: Any, rank: int) -> list[int]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    return [operator.index(each) for each in values] * (rank if len(values) == 1 else 1)


def _even_padding(
    padding: str, w: Tensor, stride: list[int], dilation: list[int]
) -> list[int] | None:
    """None where one side needs more than the other, or torch has an error."""
    if padding == "valid":
        return [0] * len(stride)
    taps = [operator.index(count) for count in w.shape[2:]]
    spans = [gap * (count - 1) for gap, count in zip(dilation, taps, strict=False)]
    even = padding == "same" and max(stride) == 1 and not any(span % 2 for span in spans)
    return [span // 2 for span in spans] if even else None


def convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    rank: int,
    window: eager.Window,
    activation: str,
    strategy: Strategy,
) -> Tensor:
    if x.dim() == rank + 1:
        return convolve(x.unsqueeze(0), w, bias, rank, window, activation, strategy).squeeze(0)
    trains = bool(gradients_wanted(x, w, bias))
    if needs_its_sums(activation) and trains:
        return ACTIVATIONS[activation](convolve(x, w, bias, rank, window, "none", strategy))
    text, given, groups = strategy_text(strategy), window[1], operator.index(window[3])
    stride, dilation = _per_axis(window[0], rank), _per_axis(window[2], rank)
    named = isinstance(given, str)
    padding = _even_padding(str(given), w, stride, dilation) if named else _per_axis(given, rank)
    if x.dim() == w.dim() == rank + 2 and are_plain(x, w, bias):
        shapes = [tuple([known(size) for size in each.shape]) for each in (x, w)]
        epilogue = epilogue_name(bias is not None, activation)
        added = [_per_axis(each, rank) for each in window[4:]]
        facts = (*shapes, tuple(stride), groups, epilogue, trains, bool(added))
        if is_ours("conv", text, x, *facts):
            if padding is not None:
                numbers = (stride, padding, dilation, groups, *added)
                out: Tensor = _operators(numbers)[0](x, w, bias, *numbers, activation, text)
                return out
            if text is not None:
                raise InputError(
                    f"under torch.compile, only torch can serve padding={given!r} here"
                )
    return eager.torch_conv(x, w, bias, rank, window, activation)


def _route(rank: int, x: Tensor, w: Tensor, bias: Tensor | None = None, *given: Any) -> Tensor:
    window: Any = (*given, *(1, 0, 1, 1)[len(given) :])
    return convolve(x, w, bias, rank, window, "none", None)


def _route_transposed(
    rank: int, x: Tensor, w: Tensor, bias: Tensor | None = None, *given: Any
) -> Tensor:
    window: Any = (*given, *(1, 0, 0, 1, 1)[len(given) :])
    stride, padding, added, groups, dilation = window
    return convolve(x, w, bias, rank, (stride, padding, dilation, groups, added), "none", None)


ROUTES = {
    **{function: (partial(_route, rank), 7) for rank, function in CONVOLUTIONS.items()},
    **{function: (partial(_route_transposed, rank), 8) for rank, function in TRANSPOSED.items()},
}
