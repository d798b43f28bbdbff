"""Serving a call as it is made. A repeated one takes a shortcut, or else is found by its key."""

import marshal
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, _DisableAutocast
from torch.nn import functional
from torch.overrides import is_tensor_like

from cubek.core.conv import PerAxis
from cubek.core.errors import Cause, Refusal
from cubek.kernels.launch import BY_ADDRESS, UNFUSED, Fused
from cubek.kernels.vendor.activations import ACTIVATIONS
from cubek.kernels.vendor.conv import CONVOLUTIONS
from cubek.kernels.vendor.fusion import PLAIN, Fusion
from cubek.kernels.vendor.launcher import eight_bit_matmul
from cubek.runtime import autocasting, serving, shortcuts
from cubek.runtime.arguments import bias_obstacle
from cubek.runtime.calls import is_ragged_stack, product_shape
from cubek.runtime.conv_calls import ConvCall, whole_numbers
from cubek.runtime.conv_plans import plan_conv
from cubek.runtime.gradients import product_gradients
from cubek.runtime.guards import (
    AUTOCAST,
    GRADIENTS,
    HARMLESS_MODE,
    fused_obstacle,
    identify,
    identify_conv,
    settings_of,
)
from cubek.runtime.planner import Plan, Planner, Strategy, check_strategy, is_disabled, names_vendor
from cubek.runtime.shortcuts import take
from cubek.runtime.tally import Tally

_WINDOW_NAMES = ("stride", "padding", "dilation", "groups")

Window = tuple[PerAxis, PerAxis | str, PerAxis, int]


def matmul(a: Tensor, b: Tensor, strategy: Strategy = None) -> Tensor:
    state = serving.current
    if launch := take(state.shortcuts, strategy, a, b):
        return launch(a, b)
    call = identify(a, b, strategy, state.planner.host)
    if type(call) is str:
        return _detour(call, strategy, matmul, _torch_matmul, a, b)
    try:
        launch, tally = state.launches[call]
    except (KeyError, TypeError):  # the planner rejects an unhashable strategy
        launch = None
    if launch is None:
        planned, tally = _plan(state.planner, a, b, None, PLAIN, strategy)
        launch, _ = state.remember(call, planned or torch.matmul, tally)
    settings = settings_of(a, b, state.planner.host)
    shortcuts.add(state.shortcuts, strategy, (a, b, None), settings, launch, tally)
    tally.calls += 1
    return launch(a, b)


def linear(
    x: Tensor, w: Tensor, bias: Tensor | None, activation: str, strategy: Strategy = None
) -> Tensor:
    state, form = serving.current, (linear, activation, strategy)
    if launch := take(state.shortcuts, form, x, w, bias):
        return launch(x, w, bias)
    call = (bias is not None and fused_obstacle(Fused(bias))) or identify(
        x, w, strategy, state.planner.host
    )
    if type(call) is not str:
        if w.dim() > 2:
            return _torch_linear(x, w, bias, activation)  # it has the error
        call = bias_obstacle(bias, w) or call
    if type(call) is str:
        return _detour(call, strategy, linear, _torch_linear, x, w, bias, activation)
    key = (call, activation, bias is not None and (bias.requires_grad and torch.is_grad_enabled(),))
    try:
        launch, tally = state.launches[key]
    except (KeyError, TypeError):
        launch = None
    if launch is None:
        launch, tally = state.remember(
            key, *_plan_linear(state.planner, x, w, bias, activation, strategy)
        )
    settings = settings_of(x, w, state.planner.host)
    shortcuts.add(state.shortcuts, form, (x, w, bias), settings, launch, tally)
    tally.calls += 1
    return launch(x, w, bias)


def scaled_matmul(
    a: Tensor, b: Tensor, fused: Fused, fusion: Fusion, strategy: Strategy = None
) -> Tensor:
    state = serving.current
    call = fused_obstacle(fused) or identify(a, b, strategy, state.planner.host)
    if type(call) is not str and _wanted(a, b, *fused):
        call = GRADIENTS
    if call is AUTOCAST:  # which leaves 8-bit products alone
        with _DisableAutocast():
            return scaled_matmul(a, b, fused, fusion, strategy)
    if type(call) is str:
        return _detour(call, strategy, scaled_matmul, _torch_scaled, a, b, fused, fusion)
    try:
        launch, tally = state.launches[call, fusion]
    except (KeyError, TypeError):
        launch = None
    if launch is None:
        plan = state.planner.plan(a, b, strategy, fusion)
        tally = state.planner.ledger.tally(plan.outcome)
        launch, _ = state.remember((call, fusion), plan.launch, tally)
    tally.calls += 1
    return launch(a, b, None, fused)


def convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    rank: int,
    window: Window,
    activation: str,
    strategy: Strategy = None,
) -> Tensor:
    state = serving.current
    try:
        # Unlike a tuple, this holds lists, and tells 1 from 1.0, which torch refuses.
        spelling = marshal.dumps(window, 2)  # type: ignore[arg-type]
    except ValueError:
        spelling = None
    form = (convolve, spelling, rank, activation, strategy)
    if launch := take(state.shortcuts, form, x, w, bias):
        return launch(x, w, bias)
    tensors = identify_conv(x, w, bias, strategy, state.planner.host)
    if type(tensors) is str:
        return _detour(
            tensors, strategy, convolve, torch_conv, x, w, bias, rank, window, activation
        )
    call = (rank, *map(whole_numbers, _WINDOW_NAMES, window), activation)
    try:
        launch, tally = state.launches[tensors, call]
    except (KeyError, TypeError):
        launch = None
    if launch is None:
        planned, outcomes = plan_conv(state.planner, x, w, bias, ConvCall._make(call), strategy)
        tally = state.planner.ledger.tally(*outcomes)
        launch, _ = state.remember((tensors, call), planned, tally)
    if spelling and all(map(_is_plain, window)):
        settings = settings_of(x, w, state.planner.host, convolves=True)
        shortcuts.add(state.shortcuts, form, (x, w, bias), settings, launch, tally)
    tally.calls += 1
    return launch(x, w, bias)


def _is_plain(value: object) -> bool:
    """`marshal` takes numpy's numbers too, as bytes that do not show their type."""
    items = value if isinstance(value, tuple | list) else (value,)
    return all(type(item) in (int, str) for item in items)


def _torch_matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch.matmul(a, b)


def _torch_linear(x: Tensor, w: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return ACTIVATIONS[activation](functional.linear(x, w, bias))


def _torch_scaled(a: Tensor, b: Tensor, fused: Fused, fusion: Fusion) -> Tensor:
    return eight_bit_matmul(a, b, None, fused, fusion=fusion)


def torch_conv(
    x: Tensor, w: Tensor, bias: Tensor | None, rank: int, window: Window, activation: str
) -> Tensor:
    return ACTIVATIONS[activation](CONVOLUTIONS[rank](x, w, bias, *window))


def _detour(
    why: str,
    strategy: Strategy,
    again: Callable[..., Tensor],
    by_torch: Callable[..., Tensor],
    *arguments: Any,
) -> Tensor:
    """For a call that cannot be served as it stands. `arguments` start with the two operands."""
    planner, operands = serving.current.planner, arguments[:2]
    if why is HARMLESS_MODE:
        with DisableTorchFunction():
            return again(*arguments, strategy)
    if why is AUTOCAST and not names_vendor(strategy):
        spared = autocasting.only_torch_should(*operands) or planner.is_idle(None)
        if strategy is not None or not spared:
            cast = autocasting.cast(*arguments)
            with _DisableAutocast():
                return again(*cast, strategy)
    # Torch has the error for what is no tensor.
    if strategy is not None and not names_vendor(strategy) and all(map(is_tensor_like, operands)):
        check_strategy(strategy)
        if not is_disabled():
            raise Refusal(Cause.CALL, f"only torch can serve {why}; leave `strategy` out to let it")
    planner.ledger.left_to_torch.calls += 1
    return by_torch(*arguments)


def _wanted(*tensors: Tensor | None) -> list[bool]:
    """Which need a gradient; empty if none does."""
    wanted = [each is not None and each.requires_grad for each in tensors]
    return wanted if torch.is_grad_enabled() and any(wanted) else []


def _plan_linear(
    planner: Planner, x: Tensor, w: Tensor, bias: Tensor | None, activation: str, strategy: Strategy
) -> tuple[Callable[..., Tensor], Tally]:
    if activation in ("gelu", "silu") and _wanted(x, w, bias):  # their gradients need the sums
        sums, tally = _plan_linear(planner, x, w, bias, "none", strategy)
        return lambda x, w, bias: ACTIVATIONS[activation](sums(x, w, bias)), tally
    launch, tally = _plan(planner, x, w.t(), bias, Fusion(bias is not None, activation), strategy)
    if launch is None:
        by_torch = partial(_torch_linear, activation=activation)
        return functional.linear if activation == "none" else by_torch, tally
    if launch in BY_ADDRESS:  # transposing takes as long as a small product
        return lambda x, w, bias: launch(x, w, None, (bias, None, None)), tally
    if bias is None:
        return lambda x, w, bias: launch(x, w.t()), tally
    return lambda x, w, bias: launch(x, w.t(), None, Fused(bias)), tally


def _plan(
    planner: Planner, a: Tensor, b: Tensor, bias: Tensor | None, fusion: Fusion, strategy: Strategy
) -> tuple[Callable[..., Tensor] | None, Tally]:
    """A launch that autograd can follow; None where torch serves every pass."""
    forward = planner.plan(a, b, strategy, fusion)
    if forward.problem is None and strategy is None and is_ragged_stack(a, b):
        return _plan_stacked(planner, a, b)
    wanted = _wanted(a, b, bias)
    if not wanted or forward.problem is None:
        launch = None if forward.blueprint.is_vendor else forward.launch
        return launch, planner.ledger.tally(forward.outcome)
    plans = [forward, *_gradient_plans(planner, a, b, wanted)]
    if all(plan.blueprint.is_vendor for plan in plans):
        return None, planner.ledger.tally(*(plan.outcome for plan in plans))
    counted = (forward.launch, planner.ledger.tally(forward.outcome))

    def differentiable(a: Tensor, b: Tensor, out: None = None, fused: Fused = UNFUSED) -> Tensor:
        y: Tensor = _Product.apply(counted, fusion.activation, strategy, a, b, fused.bias)
        return y

    return differentiable, planner.ledger.differentiated


def _plan_stacked(
    planner: Planner, a: Tensor, b: Tensor
) -> tuple[Callable[..., Tensor] | None, Tally]:
    """For attention's heads and the like. Torch would make the same copies."""
    shape = product_shape(a, b)

    def stacked(*operands: Tensor) -> list[Tensor]:
        return [each.expand(*shape[:-2], -1, -1).flatten(0, -3) for each in operands]

    left, right = stacked(a, b)
    launch, tally = _plan(planner, left, right, None, PLAIN, None)
    if launch is None:
        return None, tally
    return lambda a, b: launch(*stacked(a, b)).view(shape), tally


def _gradient_plans(planner: Planner, a: Tensor, b: Tensor, wanted: list[bool]) -> list[Plan]:
    """Planning them now also leaves nothing to compile in the backward pass."""
    plans = []

    def unwritten_product(left: Tensor, right: Tensor) -> Tensor:
        return left.new_empty(product_shape(left, right))

    def plan(left: Tensor, right: Tensor) -> Tensor:
        plans.append(planner.plan(left, right))
        return unwritten_product(left, right)

    with torch.no_grad():
        product_gradients(plan, unwritten_product(a, b), a, b, (*wanted[:2], False))
    return plans


def gradient_product(strategy: Strategy, a: Tensor, b: Tensor) -> Tensor:
    """The table serves a gradient that a named strategy cannot run."""
    try:
        return matmul(a, b, strategy)
    except Refusal:
        return matmul(a, b)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        counted: serving.Remembered,
        activation: str,
        strategy: Strategy,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        launch, tally = counted
        tally.calls += 1
        y = launch(a, b, None, Fused(bias))
        # A view could not be changed in place afterwards, as `ReLU(inplace=True)` would.
        y = y.detach() if y._is_view() else y
        ctx.strategy, ctx.operands = strategy, ((a.shape, a.stride()), (b.shape, b.stride()))
        needs_da, needs_db = ctx.needs_input_grad[3:5]
        # Each operand is needed only for the other's gradient.
        kept = (a if needs_db else None, b if needs_da else None)
        ctx.save_for_backward(*kept, y if activation == "relu" else None)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        *kept, rectified = ctx.saved_tensors
        if rectified is not None:
            dy = torch.ops.aten.threshold_backward.default(dy, rectified, 0)
        a, b = (
            torch.empty_strided(*form, device="meta") if tensor is None else tensor
            for tensor, form in zip(kept, ctx.operands, strict=True)
        )
        multiply = partial(gradient_product, ctx.strategy)
        return None, None, None, *product_gradients(multiply, dy, a, b, ctx.needs_input_grad[3:])
