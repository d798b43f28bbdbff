"""Deciding what serves a product and its gradients."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cubek.core.errors import Cause, Refusal
from cubek.kernels.launch import Launch
from cubek.kernels.torch_private import is_deterministic
from cubek.ops.matmul import reading, vendor
from cubek.ops.matmul.vendor import PLAIN, Fusion
from cubek.runtime.dispatch import guards
from cubek.runtime.dispatch.calls import Backward
from cubek.runtime.dispatch.guards import Rules, gradients_wanted
from cubek.runtime.dispatch.planner import (
    Plan,
    Planner,
    Strategy,
    check_strategy,
    is_disabled,
    names_vendor,
    refused,
)
from cubek.runtime.dispatch.tally import NAMED


def _gpu_settings(a: Tensor) -> tuple[bool, bool, str]:
    precision = vendor.precision() if a.dtype is torch.float32 else "ieee"
    return (
        guards.is_capturing(a.is_cuda),
        is_deterministic(),
        precision,
    )


RULES = Rules(None, _gpu_settings)


def plan_product(
    planner: Planner, a: Tensor, b: Tensor, strategy: Strategy = None, fusion: Fusion = PLAIN
) -> Plan:
    """Raises a Refusal only where `strategy` names what must run."""
    check_strategy(strategy)
    by_torch = Plan(vendor.vendor_for_fusion(fusion))
    if names_vendor(strategy):
        return replace(by_torch, reason=NAMED)
    if not reading.is_product(a, b) or is_disabled():
        return by_torch
    if isinstance(device := planner.device(a), Refusal):
        read = device
    else:
        on_gpu = device.hardware.kind == "gpu"
        precision = vendor.precision() if on_gpu else "ieee"
        outcome = reading.describe(a, b, precision, fusion, at_any_byte=not on_gpu)
        if not isinstance(outcome, Refusal):
            return planner.choose(device, *outcome, strategy)
        read = outcome
    if strategy is None:
        return refused(by_torch.launch, read.cause)
    if read.cause != Cause.LAYOUT:
        raise read
    dense = plan_product(planner, *reading.gathered(a, b), strategy, fusion)

    def through_copies(a: Tensor, b: Tensor, *extras: Any, **out: Any) -> Tensor:
        return dense.launch(*reading.gathered(a, b), *extras, **out)

    return replace(dense, launch=through_copies)


def plan_passes(
    planner: Planner,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    fusion: Fusion,
    strategy: Strategy,
    multiply: Callable[..., Tensor],
) -> tuple[Launch | None, Sequence[Plan]]:
    """A launch that autograd can follow; None where torch serves every pass.

    `multiply` takes the strategy and two matrices, and is to serve the gradients.
    """
    forward = plan_product(planner, a, b, strategy, fusion)
    if forward.problem is None and strategy is None and reading.is_ragged_stack(a, b):
        shape = reading.product_shape(a, b)

        # For attention's heads and the like. Torch would make the same copies.
        def stacked(*operands: Tensor) -> list[Tensor]:
            return [each.expand(*shape[:-2], -1, -1).flatten(0, -3) for each in operands]

        left, right = stacked(a, b)
        flat, plans = plan_passes(planner, left, right, None, PLAIN, None, multiply)
        return flat and (lambda a, b: flat(*stacked(a, b)).view(shape)), plans
    wanted = gradients_wanted(a, b, bias)
    if not wanted or forward.problem is None:
        return forward.launch if forward.is_ours else None, [forward]
    plans = [forward, *_gradient_plans(planner, a, b, wanted)]
    if not any(plan.is_ours for plan in plans):
        return None, plans
    differentiate = partial(product_gradients, partial(multiply, strategy))
    # Each operand is needed only for the other's gradient.
    backward = Backward(differentiate, fusion.activation == "relu", (wanted[1], wanted[0]))
    return backward.after(forward.launch), [forward]


def _gradient_plans(planner: Planner, a: Tensor, b: Tensor, wanted: Sequence[bool]) -> list[Plan]:
    """Planning them now also leaves nothing to compile in the backward pass."""
    plans = []

    def unwritten_product(left: Tensor, right: Tensor) -> Tensor:
        return left.new_empty(reading.product_shape(left, right))

    def plan(left: Tensor, right: Tensor) -> Tensor:
        plans.append(replace(plan_product(planner, left, right), is_deferred=True))
        return unwritten_product(left, right)

    with torch.no_grad():
        product_gradients(plan, unwritten_product(a, b), a, b, (*wanted[:2], False))
    return plans


def _by_columns(matrix: Tensor) -> bool:
    return matrix.stride(0) == 1 and matrix.stride(1) == matrix.size(0)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])  # batched gradients have no rule for `flatten`


def product_gradients(
    multiply: Launch, dy: Tensor, a: Tensor, b: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The `wanted` ones of A, B and a bias, by the products that torch's own pass would run."""
    a_shape, b_shape = a.shape, b.shape
    if b.dim() == 1:
        b, dy = b.unsqueeze(-1), dy.unsqueeze(-1)
    if a.dim() == 1:
        a, dy = a.unsqueeze(0), dy.unsqueeze(-2)
    if b.dim() == 2:
        a, dy = _rows(a), _rows(dy)
    da = db = None
    # A gradient is laid out as its matrix is, which saves the optimizer a copy.
    if wanted[0]:
        da = multiply(b, dy.mT).mT if b.dim() == 2 and _by_columns(a) else multiply(dy, b.mT)
        da = da.sum_to_size(a.shape).reshape(a_shape)
    if wanted[1]:
        db = multiply(dy.mT, a).mT if b.dim() == 2 and _by_columns(b) else multiply(a.mT, dy)
        db = db.sum_to_size(b.shape).reshape(b_shape)
    return da, db, _rows(dy).sum(0) if wanted[2] else None
