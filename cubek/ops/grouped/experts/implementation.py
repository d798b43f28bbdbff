"""`experts_implementation="cubek"`: any of transformers' experts modules, by our two calls."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import cubek
from cubek.ops.grouped.experts import fp8_stacks, vendor
from cubek.ops.grouped.experts.eager import Layer
from cubek.ops.grouped.experts.modules import Gate, gate_of, weight_names
from cubek.runtime.dispatch import guards
from cubek.runtime.intercept import hollow

_copies: WeakKeyDictionary[Any, fp8_stacks.Copies] = WeakKeyDictionary()


def forward(module: Any, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """As transformers' default does, it multiplies in the weights' type, even under autocast."""
    if fp8_stacks.is_quantized(module):
        # Dynamo cannot follow the making of the copies.
        copied = torch.compiler.disable(_copied) if is_dynamo_compiling() else _copied
        stacks, x = copied(module), hidden
    else:
        stacks = dense_stacks(module)
        x = hidden.to(stacks[0].dtype)
    if not (gate := gate_of(module)):
        return _by_products(module, stacks, x, index, weights).to(hidden.dtype)
    (gate_up, down), (first, second) = stacks, _biases(module)
    return cubek.experts(
        x, gate_up, down, index, weights, gate.activation,
        gate_up_bias=first, down_bias=second, interleaved=gate.interleaved,
    ).to(hidden.dtype)  # fmt: skip


def _copied(module: Any) -> list[Any]:
    if not ((copies := _copies.get(module)) and copies.stand_for(module)):
        with hollow.one_at_a_time():
            _copies[module] = copies = fp8_stacks.Copies(module)
    return copies.stacks


def dense_stacks(module: Any) -> list[Any]:
    """Each as [E, N, K]."""
    stacks = [getattr(module, name) for name in weight_names(module)]
    return [each.mT for each in stacks] if module.is_transposed else stacks


def _biases(module: Any) -> list[Any]:
    names = weight_names(module)
    return [getattr(module, f"{name}_bias") if module.has_bias else None for name in names]


def layer_of(module: Any, gate: Gate, hidden: Tensor, index: Tensor, weights: Tensor) -> Layer:
    (gate_up, down), (first, second) = dense_stacks(module), _biases(module)
    return Layer(
        hidden, gate_up, down, index, weights, gate.activation, first, second, gate.interleaved
    )


def _product(stack: Any, rows: Tensor, ends: Tensor) -> Tensor:
    return cubek.grouped_matmul(rows, stack.mT if isinstance(stack, Tensor) else stack, offs=ends)


def _by_products(
    module: Any, stacks: list[Any], hidden: Tensor, index: Tensor, weights: Tensor
) -> Tensor:
    """With the module's own gate or activation, and its norm."""
    experts, biases = stacks[0].shape[0], _biases(module)
    is_readable = not (is_dynamo_compiling() or guards.obstacle(index, index))
    routing = vendor.Routing.of(index, experts, not is_readable or vendor.may_stray(index, experts))
    rows = routing.multiplied(routing.gathered(hidden), partial(_product, stacks[0]), biases[0])
    rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
    rows = routing.multiplied(rows.to(hidden.dtype), partial(_product, stacks[1]), biases[1])
    if getattr(module, "has_post_expert_norm", False):
        rows = routing.without_strays(module._apply_post_expert_norm(rows, routing.chosen))
    return routing.summed(rows, weights)
