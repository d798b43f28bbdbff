"""Serving a product as it is made. A repeated one takes a shortcut, or else is found by its key."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cubek.core.errors import Refusal
from cubek.kernels import torch_private
from cubek.kernels.launch import BY_ADDRESS, Launch
from cubek.kernels.torch_private import weight_and_bias
from cubek.kernels.vendor import ACTIVATIONS
from cubek.ops.matmul import reading
from cubek.ops.matmul.arguments import bias_obstacle
from cubek.ops.matmul.plans import RULES, plan_passes, plan_product
from cubek.ops.matmul.quantized_vendor import Extras
from cubek.ops.matmul.vendor import PLAIN, Fusion, quantized_matmul
from cubek.runtime.dispatch import guards, serving
from cubek.runtime.dispatch.calls import Planned, detour, find, find_for_a_layer, needs_its_sums
from cubek.runtime.dispatch.planner import Planner, Strategy


def matmul(a: Tensor, b: Tensor, strategy: Strategy = None) -> Tensor:
    if launch := serving.current.shortcuts.take(strategy, a, b, None):
        return launch(a, b)

    found = find(strategy, (a, b, None), RULES, partial(_plan_matmul, a, b, strategy))
    return (
        detour(found, strategy, matmul, torch.matmul, a, b)
        if isinstance(found, str)
        else found(a, b)
    )


def _plan_matmul(a: Tensor, b: Tensor, strategy: Strategy, planner: Planner) -> Planned:
    planned, plans = plan_passes(planner, a, b, None, PLAIN, strategy, gradient_product)
    return planned or torch.matmul, plans


def gradient_product(strategy: Strategy, a: Tensor, b: Tensor) -> Tensor:
    """The table serves a gradient that a named strategy cannot run."""
    try:
        return matmul(a, b, strategy)
    except Refusal:
        return matmul(a, b)


def torch_linear(x: Tensor, w: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return ACTIVATIONS[activation](functional.linear(x, w, bias))


def linear(
    x: Tensor, w: Tensor, bias: Tensor | None, activation: str, strategy: Strategy = None
) -> Tensor:
    form = (linear, activation, strategy)
    if launch := serving.current.shortcuts.take(form, x, w, bias):
        return launch(x, w, bias)
    found: Launch | str | None = guards.obstacle(x, w, bias)
    if not found and w.dim() > 2:
        return torch_linear(x, w, bias, activation)  # it has the error
    plan = partial(_plan_linear, x, w, bias, activation, strategy)
    found = found or bias_obstacle(bias, w) or find(form, (x, w, bias), RULES, plan)
    if isinstance(found, str):
        return detour(found, strategy, linear, torch_linear, x, w, bias, activation)
    return found(x, w, bias)


def _plan_linear(
    x: Tensor, w: Tensor, bias: Tensor | None, activation: str, strategy: Strategy, planner: Planner
) -> Planned:
    if needs_its_sums(activation) and guards.gradients_wanted(x, w, bias):
        sums, plans = _plan_linear(x, w, bias, "none", strategy, planner)
        return lambda x, w, bias: ACTIVATIONS[activation](sums(x, w, bias)), plans
    fusion = Fusion(bias is not None, activation)
    launch, plans = plan_passes(planner, x, w.t(), bias, fusion, strategy, gradient_product)
    if launch is None:
        by_torch: Launch = partial(torch_linear, activation=activation)
        return functional.linear if activation == "none" else by_torch, plans
    if launch in BY_ADDRESS:  # transposing takes as long as a small product
        return launch, plans
    return lambda x, w, bias: launch(x, w.t(), bias), plans


def scaled_matmul(
    a: Tensor, b: Tensor, extras: Extras, fusion: Fusion, strategy: Strategy = None
) -> Tensor:
    found = _find_plain(a, b, extras, fusion, strategy)
    if found is guards.AUTOCAST:  # which leaves quantized products alone
        with torch_private.no_autocast():
            return scaled_matmul(a, b, extras, fusion, strategy)
    if isinstance(found, str):
        return detour(found, strategy, scaled_matmul, torch_scaled, a, b, extras, fusion)
    return found(a, b, *(extras if fusion.scaling != "none" else extras[:1]))


def torch_scaled(a: Tensor, b: Tensor, extras: Extras, fusion: Fusion) -> Tensor:
    return quantized_matmul(fusion, a, b, *extras)


def _find_plain(
    a: Tensor, b: Tensor, extras: tuple[Any, ...], fusion: Fusion, strategy: Strategy
) -> Launch | str:
    """A launch that takes an `out`, and that autograd cannot follow."""

    def plan(planner: Planner) -> Planned:
        planned = plan_product(planner, a, b, strategy, fusion)
        return planned.launch, [planned]

    if guards.gradients_wanted(a, b, *extras):
        return "inputs that need a gradient"
    return find((fusion, strategy), (a, b, *extras), RULES, plan, spellings=())


def write_product(
    out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, activation: str, strategy: Strategy
) -> bool:
    """Whether a launch could write it straight into `out`, and so has."""
    if (
        guards.obstacle(a, b, bias, out)
        or guards.gradients_wanted(a, b, bias, out)
        or min(a.dim(), b.dim()) < 2
        or not reading.is_product(a, b)
        or not guards.can_hold(out, reading.product_shape(a, b), a.dtype, a)
        or guards.overlaps(out, (a, b, bias))
        or (out.is_inference() and not torch.is_inference_mode_enabled())
        or (bias is not None and bias_obstacle(bias, b.mT))
    ):
        return False
    launch = _find_plain(a, b, (bias,), Fusion(bias is not None, activation), strategy)
    assert not isinstance(launch, str)
    launch(a, b, bias, out=out)
    torch.autograd.graph.increment_version(out)
    return True


def serve_layer(layer: Any, x: Tensor) -> Tensor | None:
    """Torch lowers any other input to other problems, which only the hooks see."""
    w, bias = weight_and_bias(layer)
    if launch := serving.current.shortcuts.take(serve_layer, x, w, bias):
        return launch(x, w, bias)
    if (
        guards.obstacle(x, w, bias)
        or not x.is_contiguous()
        or w.dim() != 2
        or bias_obstacle(bias, w)
    ):
        return None
    plan = partial(_plan_linear, x, w, bias, "none", None)
    return find_for_a_layer(serve_layer, (x, w, bias), RULES, plan)
