"""Serving a linear layer whose weight is laid out ahead."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cubek.core.errors import InputError, Refusal
from cubek.core.fields import FULL_ALIGN_BYTES, epilogue_name
from cubek.kernels import torch_private
from cubek.kernels.cpu.panels import Panels
from cubek.kernels.device import Device
from cubek.kernels.launch import Launch
from cubek.kernels.layouts import key_of, layout_of
from cubek.kernels.vendor import ACTIVATIONS
from cubek.ops.matmul.plans import RULES
from cubek.ops.matmul.problem import PACKED, MatmulProblem
from cubek.ops.matmul.reading import weight_problem
from cubek.ops.matmul.weight_vendor import blockwise_linear
from cubek.ops.matmul.weights import PackedWeight, by_handle
from cubek.runtime.compile import operators as graphs
from cubek.runtime.dispatch import guards, serving, staleness
from cubek.runtime.dispatch.calls import Planned, autocast, detour, find
from cubek.runtime.dispatch.planner import (
    Plan,
    Planner,
    Strategy,
    check_strategy,
    is_disabled,
    names_vendor,
)

INPUTS = (torch.float32, torch.bfloat16, torch.float16)


def linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    activation: str = "none",
    strategy: Strategy = None,
) -> Tensor:
    if is_dynamo_compiling():
        return _traced(x, weight, bias, activation, strategy)
    form = (weight.kind, activation, strategy)
    if launch := serving.current.shortcuts.take(form, x, weight.anchor, bias):
        return launch(x, weight, bias)
    _refuse_a_stack(weight)
    why = guards.obstacle(x, weight.anchor, bias)
    if why is guards.AUTOCAST:
        cast: Any = autocast(x, weight, bias)
        with torch_private.no_autocast():
            return linear(*cast, activation, strategy)  # type: ignore[call-arg]
    if fault := _fault(x, weight, bias):
        raise InputError(fault)
    if why:
        return detour(why, strategy, linear, _by_torch, x, weight, bias, activation)
    if guards.gradients_wanted(x, bias):
        return ACTIVATIONS[activation](_Differentiable.apply(x, bias, weight, strategy))
    plan = partial(_plan, x, weight, bias, activation, strategy, True)
    found = find(form, (x, weight.anchor, bias), RULES, plan)
    assert not isinstance(found, str)
    return found(x, weight, bias)


def offer(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor | None:
    """For a layer that has a call of its own to fall back on. Dynamo cannot trace this."""
    if launch := serving.current.shortcuts.take(weight.kind, x, weight.anchor, bias):
        return launch(x, weight, bias)
    tensors = (x, weight.anchor, bias)
    if guards.obstacle(*tensors) or guards.gradients_wanted(*tensors) or _fault(x, weight, bias):
        return None
    found = find(weight.kind, tensors, RULES, partial(_plan, x, weight, bias, "none", None, False))
    assert not isinstance(found, str)
    return found(x, weight, bias)


def _refuse_a_stack(weight: PackedWeight) -> None:
    if len(weight.shape) > 2:
        raise InputError(f"w is a stack of {weight.shape[0]} weights; use cubek.grouped_matmul")


def _fault(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> str | None:
    if not isinstance(x, Tensor) or not (bias is None or isinstance(bias, Tensor)):
        return "x and any bias must be tensors"
    n, k = weight.shape
    if x.dtype not in INPUTS or (weight.format == PACKED and x.dtype != weight.dtype):
        return f"x is {x.dtype}; give torch.float32, torch.bfloat16 or torch.float16"
    if not x.dim() or x.shape[-1] != k:
        return (
            f"x has shape {tuple(x.shape)}, but the weight is {(n, k)}; its last size must be {k}"
        )
    if x.device != weight.device:
        return f"x is on {x.device}, but the weight is on {weight.device}; move one with `to`"
    if bias is not None and (
        bias.shape != (n,) or (bias.dtype, bias.device) != (x.dtype, x.device)
    ):
        return (
            f"bias is {bias.dtype} of shape {tuple(bias.shape)} on {bias.device}; "
            f"give {x.dtype} of shape {(n,)} on {x.device}"
        )
    return None


def _by_torch(x: Tensor, weight: PackedWeight, bias: Tensor | None, activation: str) -> Tensor:
    sums = blockwise_linear(x, weight.blocks(), bias, weight.format, weight.group_size)
    return ACTIVATIONS[activation](sums).to(x.dtype)


def _plan(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    activation: str,
    strategy: Strategy,
    must_serve: bool,
    planner: Planner,
) -> Planned:
    check_strategy(strategy)
    fallback: Any = partial(_by_torch, activation=activation) if must_serve else lambda *_: None
    device = planner.device(x)
    if isinstance(device, Refusal) or not x.numel() or names_vendor(strategy) or is_disabled():
        return fallback, [Plan(fallback)]
    n = weight.shape[0]
    problem = weight_problem(
        x, n, device.hardware.kind == "gpu",
        epilogue=epilogue_name(bias is not None, activation), weight_format=weight.format,
        group_size=weight.group_size, zero_points=weight.has_zero_points,
    )  # fmt: skip
    geometry = replace(problem.geometry, out_shape=(*x.shape[:-1], n))
    guesses = must_serve or _wins_unpacked(planner, device, problem)
    plan = planner.choose(device, problem, geometry, strategy, guesses)
    if plan.is_ours or (plan.has_won and must_serve):
        return _with_weight(plan, x, bias), [plan]
    return fallback, [plan]


def _wins_unpacked(planner: Planner, device: Device, problem: MatmulProblem) -> bool:
    """Where ours wins though it must pack a dense weight at each call, it wins without."""
    if problem.has_quantized_weight:
        return False
    for layout in ("col", "row"):  # as in nn.Linear, and in transformers' Conv1D
        unpacked = replace(problem, weight_format="", b_layout=layout)
        hit = planner.table.lookup(unpacked, device.hardware.id)
        if hit.entry:
            return staleness.ours_won(planner.table, hit)
    return False


def is_ready(tensor: Tensor, on_gpu: bool = True) -> bool:
    alignment = FULL_ALIGN_BYTES if on_gpu else 1  # a mapped weight may start at any byte
    return tensor.is_contiguous() and not tensor.data_ptr() % alignment


def ready(tensor: Tensor, on_gpu: bool = True) -> Tensor:
    if is_ready(tensor, on_gpu):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _with_weight(plan: Plan, x: Tensor, bias: Tensor | None) -> Launch:
    launch, layout, moves = plan.launch, layout_of(plan.launch), plan.is_ours
    assert layout
    name = key_of(layout)

    def by_tensors(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        values, scales, zero_points = weight.served.get(name) or weight.laid_out(layout, moves)
        return launch(x, values, bias, None, scales, zero_points)

    def by_address(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        """The way through the weight's tensor is six cache misses longer."""
        return launch(x, weight.panels_at or weight.laid_out(layout, moves).values, bias)

    serve = by_address if isinstance(layout, Panels) else by_tensors
    if is_ready(x) and (bias is None or (bias.is_contiguous() and x.is_cpu)):
        return serve
    return lambda x, weight, bias: serve(ready(x), weight, bias if bias is None else ready(bias))


def _bias_gradient(dy: Tensor) -> Tensor:
    return dy.reshape(-1, dy.shape[-1]).sum(0)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Any, weight: PackedWeight, strategy: Strategy) -> Tensor:
        ctx.weight = weight
        return linear(x, weight, bias, "none", strategy).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        of_x, of_bias, *_ = ctx.needs_input_grad
        dx = ctx.weight.input_gradient(dy).to(dy.dtype) if of_x else None
        return dx, _bias_gradient(dy) if of_bias else None, None, None


# In a graph, a weight is a number: its tensors change when it is laid out.
def _traced(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, activation: str, strategy: Strategy
) -> Tensor:
    _refuse_a_stack(weight)
    fused = "none" if guards.gradients_wanted(x, bias) else activation
    text, (n, k) = graphs.strategy_text(strategy), weight.shape
    out: Tensor = graphs.ops.packed_linear(x, bias, weight.handle, n, k, fused, text)
    return out if fused == activation else ACTIVATIONS[activation](out)


def _backward(
    dy: Tensor, y: None, wanted: Sequence[bool], x: Tensor, bias: Any, handle: int, *rest: Any
) -> tuple[Tensor | None, ...]:
    dx = graphs.ops.packed_gradient(dy, handle, rest[1], None) if wanted[0] else None
    return dx, _bias_gradient(dy) if wanted[1] else None


graphs.register(
    "packed_linear",
    "Tensor x, Tensor? bias, SymInt weight, SymInt n, SymInt k, str activation",
    lambda x, bias, handle, n, k, *rest: linear(x, by_handle[handle], bias, *rest).contiguous(),
    lambda x, bias, handle, n, k, activation: x.new_empty((*x.shape[:-1], n)),
)
graphs.register(
    "packed_gradient",
    "Tensor dy, SymInt weight, SymInt k",
    lambda dy, handle, k, strategy: by_handle[handle].input_gradient(dy).to(dy.dtype).contiguous(),
    lambda dy, handle, k: dy.new_empty((*dy.shape[:-1], k)),
)
graphs.differentiable("packed_linear", 2, _backward)
