"""`cubek.experts`: one launch where it can be, and else two grouped products."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cubek.core.errors import InputError
from cubek.core.problem import Problem
from cubek.kernels import torch_private
from cubek.ops.grouped import call as of_products
from cubek.ops.grouped import plans
from cubek.ops.grouped.experts import eager, layers
from cubek.ops.grouped.experts.eager import Layer
from cubek.ops.grouped.plans import Stack
from cubek.ops.matmul.weights import PackedWeight, by_handle
from cubek.runtime.compile.operators import are_plain, ops, register, strategy_text
from cubek.runtime.dispatch import guards
from cubek.runtime.dispatch.planner import Strategy, check_strategy, names_vendor


def experts(
    hidden: Tensor,
    gate_up: Tensor | PackedWeight,
    down: Tensor | PackedWeight,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    activation: str = "silu",
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    strategy: Strategy = None,
) -> Tensor:
    """A mixture-of-experts layer: for each token, the weighted sum of its experts' results.

    The shapes are [T, H], [E, 2I, H], [E, H, I], [T, k] and [T, k]. Either weight may be a
    QuantizedWeight. The gate is `gate_up`'s first half, or its even rows if `interleaved`.
    `activation` is "silu", "gelu", "relu", or "swigluoai" for gpt-oss's clamped gate. An index
    outside the experts adds nothing. `strategy` is as for `matmul`.
    """
    routing, biases = (top_k_index, top_k_weights), (gate_up_bias, down_bias)
    return serve(Layer(hidden, gate_up, down, *routing, activation, *biases, interleaved), strategy)


def serve(layer: Layer, strategy: Strategy) -> Tensor:
    is_traced = is_dynamo_compiling()
    why = None if is_traced else guards.obstacle(*layer.tensors)
    if not (is_traced or why or guards.gradients_wanted(*layer.tensors)):
        return eager.experts(layer, strategy)
    if why is guards.HARMLESS_MODE:
        with torch_private.no_function_modes():
            return serve(layer, strategy)
    layer = _under_autocast(layer)
    if fault := eager.fault_of(layer):
        raise InputError(fault)
    if why is guards.AUTOCAST:
        with torch_private.no_autocast():
            return serve(layer, strategy)
    tensors = [each for each in layer if isinstance(each, Tensor)]
    if is_traced and are_plain(*tensors) and not guards.gradients_wanted(*tensors):
        stacks = [each if isinstance(each, Tensor) else None for each in layer[1:3]]
        handles = [getattr(each, "handle", 0) for each in layer[1:3]]
        out: Tensor = ops.experts(layer[0], *stacks, *layer[3:], *handles, strategy_text(strategy))
        return out
    if not is_traced:
        check_strategy(strategy)
    if strategy is not None and not names_vendor(strategy):  # a layer's is no product's
        strategy = "grouped_auto"
    return eager.composed(layer, lambda b: partial(_product, b, strategy))


def _under_autocast(layer: Layer) -> Layer:
    """The weights keep their type there, as in F.grouped_mm, and the input takes it."""
    hidden, weight = layer[:2]
    if not (isinstance(hidden, Tensor) and isinstance(weight, Tensor)):
        return layer
    is_cast = hidden.device.type != "meta" and torch.is_autocast_enabled(hidden.device.type)
    return Layer(hidden.to(weight.dtype), *layer[1:]) if is_cast else layer


def _product(b: Stack, strategy: Strategy, a: Tensor, offs: Tensor) -> Tensor:
    return of_products.product(a, b, offs, strategy)


def _run(hidden: Tensor, gate_up: Any, down: Any, *rest: Any) -> Tensor:
    *others, first, second, strategy = rest
    stacks = (by_handle[first] if first else gate_up, by_handle[second] if second else down)
    return serve(Layer(hidden, *stacks, *others), strategy).contiguous()


register(
    "experts",
    "Tensor hidden, Tensor? gate_up, Tensor? down, Tensor top_k_index, Tensor top_k_weights, "
    "str activation, Tensor? gate_up_bias, Tensor? down_bias, bool interleaved, "
    "SymInt packed_gate_up, SymInt packed_down",
    _run,
    lambda hidden, *_: hidden.new_empty(hidden.shape),
)


def operators_for(problem: Problem) -> tuple[str, ...]:
    return ()


sketches, layer_sketches, RULES = layers.sketches, layers.layer_sketches, plans.RULES
READERS: dict[str, Any] = {}
ROUTES: dict[Any, Any] = {}
LAYERS: dict[Any, Any] = {}
KEEPERS = (layers.MEETING,)
