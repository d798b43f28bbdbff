"""Serving a convolution, or its gradients, as the call is made."""

import marshal
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cubek.core.errors import InputError
from cubek.kernels.launch import Launch
from cubek.kernels.torch_private import weight_and_bias
from cubek.kernels.vendor import ACTIVATIONS
from cubek.ops.conv.plans import RULES, Gradients, plan_conv, plan_gradients
from cubek.ops.conv.reading import ConvCall, whole_numbers
from cubek.ops.conv.vendor import CONVOLUTIONS, TRANSPOSED, torch_gradients
from cubek.runtime.dispatch import guards, serving
from cubek.runtime.dispatch.calls import detour, find, find_for_a_layer
from cubek.runtime.dispatch.planner import Strategy

_WINDOW_NAMES = ("stride", "padding", "dilation", "groups", "output_padding")

Window = tuple[Any, ...]  # as `_WINDOW_NAMES`. Only a transposed convolution's has the last


def convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    rank: int,
    window: Window,
    activation: str,
    strategy: Strategy = None,
) -> Tensor:
    try:
        # Unlike a tuple, this holds lists, and tells 1 from 1.0, which torch refuses.
        spelling = marshal.dumps(window, 2)
    except ValueError:
        spelling = None
    form: object = (convolve, spelling, rank, activation, strategy)
    if launch := serving.current.shortcuts.take(form, x, w, bias):
        return launch(x, w, bias)
    found: Launch | str | None = guards.obstacle(x, w, bias)
    if not found:
        named = zip(_WINDOW_NAMES, window, strict=False)
        call = ConvCall(rank, activation=activation, **{n: whole_numbers(n, v) for n, v in named})
        is_spelt = spelling is not None and all(map(_is_plain, window))
        plan = partial(plan_conv, x, w, bias, call, strategy, gradients)
        found = find((call, strategy), (x, w, bias), RULES, plan, [form] * is_spelt)
    if isinstance(found, str):
        return detour(found, strategy, convolve, torch_conv, x, w, bias, rank, window, activation)
    return found(x, w, bias)


def _is_plain(value: object) -> bool:
    """`marshal` takes numpy's numbers too, as bytes that do not show their type."""
    items = value if isinstance(value, tuple | list) else (value,)
    return all(type(item) in (int, str) for item in items)


def torch_conv(
    x: Tensor, w: Tensor, bias: Tensor | None, rank: int, window: Window, activation: str
) -> Tensor:
    if window[4:]:
        stride, padding, dilation, groups, added = window
        return TRANSPOSED[rank](x, w, bias, stride, padding, added, groups, dilation)
    return ACTIVATIONS[activation](CONVOLUTIONS[rank](x, w, bias, *window))


def gradients(
    call: ConvCall, strategy: Strategy, dy: Tensor, x: Tensor, w: Tensor, wanted: Sequence[bool]
) -> Gradients:
    """Torch computes them in a backward pass that will itself be differentiated."""
    if not (torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling()):
        plan = partial(plan_gradients, call, strategy, dy, x, w, wanted)
        found: Any = find((call, strategy, tuple(wanted)), (dy, x, w), RULES, plan, spellings=())
        if not isinstance(found, str):
            served: Gradients = found(dy, x, w)
            return served
        serving.current.planner.ledger.left_to_torch(found).calls += 1
    return torch_gradients(call, dy, x, w, wanted)


def serve_layer(rank: int, layer: Any, x: Tensor) -> Tensor | None:
    """Torch lowers a padding that is named to other problems, which only the hooks see."""
    w, bias = weight_and_bias(layer)
    form = (serve_layer, layer.stride, layer.padding, layer.dilation, layer.groups, rank)
    try:
        if launch := serving.current.shortcuts.take(form, x, w, bias):
            return launch(x, w, bias)
        if guards.obstacle(x, w, bias) or not all(type(each) is tuple for each in form[1:4]):
            return None
        plan = partial(plan_conv, x, w, bias, ConvCall(rank, *form[1:5]), None, gradients)
        return find_for_a_layer(form, (x, w, bias), RULES, plan)
    except InputError:  # the model should see torch's own error
        return None
