"""Serving one call of a layer of experts, with no gradient."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cubek.core.errors import InputError
from cubek.core.fields import epilogue_name
from cubek.ops.grouped import plans
from cubek.ops.grouped.experts import vendor
from cubek.ops.grouped.experts.problem import GATES, ExpertsProblem
from cubek.ops.grouped.plans import Stack, anchor_of, kind_of
from cubek.ops.matmul.packed import ready
from cubek.ops.matmul.weights import PackedWeight
from cubek.runtime.dispatch import guards
from cubek.runtime.dispatch.calls import Planned, find
from cubek.runtime.dispatch.planner import Planner, Strategy

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Layer(NamedTuple):
    """The arguments of `cubek.experts`."""

    hidden: Tensor
    gate_up: Stack
    down: Stack
    top_k_index: Tensor
    top_k_weights: Tensor
    activation: str = "silu"
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    interleaved: bool = False

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self.hidden, anchor_of(self.gate_up), anchor_of(self.down), *self[3:5], *self[6:8]

    @property
    def bs(self) -> tuple[Stack, Stack]:
        """The weights, as a grouped product takes them."""
        first, second = (each.mT if isinstance(each, Tensor) else each for each in self[1:3])
        return first, second


def fault_of(layer: Layer) -> str | None:
    hidden, gate_up, down, index, weights, activation, *biases, interleaved = layer
    if not (isinstance(activation, str) and activation in GATES):
        return f"unknown activation {activation!r}; use {', '.join(GATES[:-1])} or {GATES[-1]}"
    if not isinstance(interleaved, bool):
        return f"interleaved is {interleaved!r}; give True or False"
    for place, name in enumerate(Layer._fields):
        each, is_bias = layer[place], name.endswith("bias")
        if name in ("activation", "interleaved") or (is_bias and each is None):
            continue
        if not (isinstance(each, Tensor) or (place in (1, 2) and isinstance(each, PackedWeight))):
            return f"{name} must be a tensor, not {type(each).__name__}"
        if each.device != hidden.device:
            return f"{name} is on {each.device}, but hidden is on {hidden.device}; move one"
        is_like_hidden = isinstance(each, Tensor) and (is_bias or place in (1, 2))
        if is_like_hidden and each.dtype != hidden.dtype:
            return f"{name} is {each.dtype}, but hidden is {hidden.dtype}; give them one dtype"
    if hidden.dtype not in _FLOATS or weights.dtype not in _FLOATS:
        return f"hidden is {hidden.dtype} and top_k_weights {weights.dtype}; both must be floats"
    if index.dtype not in (torch.int64, torch.int32):
        return f"top_k_index is {index.dtype}; give torch.int64 or torch.int32"
    if hidden.dim() != 2 or len(down.shape) != 3 or index.dim() != 2:
        shapes = ", ".join(str(tuple(each.shape)) for each in (hidden, down, index))
        return f"hidden, down and top_k_index have shapes {shapes}; give [T, H], [E, H, I], [T, k]"
    (tokens, size), (experts, _, width), top_k = hidden.shape, down.shape, index.shape[1]
    wanted = (
        ("down", down, "E, H, I", (experts, size, width)),
        ("gate_up", gate_up, "E, 2I, H", (experts, 2 * width, size)),
        ("top_k_index", index, "T, k", (tokens, top_k)),
        ("top_k_weights", weights, "T, k", (tokens, top_k)),
        ("gate_up_bias", biases[0], "E, 2I", (experts, 2 * width)),
        ("down_bias", biases[1], "E, H", (experts, size)),
    )
    for name, given, letters, shape in wanted:
        if given is not None and tuple(given.shape) != shape:
            return f"{name} has shape {tuple(given.shape)}; give [{letters}], which is {shape} here"
    return None if experts else "there are no experts; give at least one"


def problem_of(layer: Layer, on_gpu: bool) -> ExpertsProblem | None:
    """Of a layer with no fault. None for an empty call; a Refusal where no problem describes it."""
    (experts, size, width), (tokens, top_k) = layer.down.shape, layer.top_k_index.shape
    if not tokens * size * width * top_k or top_k > experts:
        return None
    has_bias = layer.gate_up_bias is not None or layer.down_bias is not None
    return ExpertsProblem(
        tokens, size, width, experts, top_k, epilogue=epilogue_name(has_bias, layer.activation),
        interleaved=layer.interleaved, **plans.fields_of(layer.hidden, on_gpu, *layer.bs),
    )  # fmt: skip


def composed(layer: Layer, product_with: Any, has_strays: bool = True) -> Tensor:
    """From two grouped products, each of which `product_with` makes from its B."""
    first, second = map(product_with, layer.bs)
    gate = (layer.activation, layer.interleaved)
    return vendor.layer(
        layer.hidden, (first, second), layer.top_k_index, layer.top_k_weights,
        (layer.gate_up_bias, layer.down_bias), gate, layer.down.shape[0], has_strays,
    )  # fmt: skip


def _by_torch(layer: Layer) -> Tensor:
    strays = vendor.may_stray(layer.top_k_index, layer.down.shape[0])
    return composed(layer, plans.product_by_torch, strays)


def _plan(layer: Layer, strategy: Strategy, must_serve: bool, planner: Planner) -> Planned:
    declined: Any = _by_torch if must_serve else lambda _: None
    if fault := fault_of(layer):
        if must_serve:
            raise InputError(fault)
        return declined, []
    read = partial(problem_of, layer)
    plan, on_gpu = plans.choose(planner, layer.hidden, read, strategy, must_serve)
    if not (plan.is_ours and plan.problem):
        return declined, [plan]
    launch, read_stack, has_bias = plan.launch, plans.reader(plan.launch), plan.problem.has_bias
    is_dense = not plan.problem.is_laid_out

    def bias_for(layer: Layer, bias: Tensor | None, stack: Stack) -> Tensor:
        return layer.hidden.new_zeros(stack.shape[:2]) if bias is None else ready(bias, on_gpu)

    def serve(layer: Layer) -> Tensor:
        first, second = map(read_stack, layer.bs if is_dense else layer[1:3])
        biases = (None, None)
        if has_bias:
            biases = map(partial(bias_for, layer), layer[6:8], layer[1:3])  # type: ignore[assignment]
        return launch(
            ready(layer.hidden, on_gpu), first.values, second.values,
            ready(layer.top_k_index.long(), on_gpu), ready(layer.top_k_weights.float(), on_gpu),
            *biases, *first[1:], *second[1:],
        )  # fmt: skip

    return serve, [plan]


def _find(layer: Layer, strategy: Strategy, must_serve: bool) -> Any:
    kinds = kind_of(layer.gate_up), kind_of(layer.down)
    form = (ExpertsProblem.op, *kinds, layer.activation, layer.interleaved, strategy, must_serve)
    return find(form, layer.tensors, plans.RULES, partial(_plan, layer, strategy, must_serve), ())


def experts(layer: Layer, strategy: Strategy) -> Tensor:
    """The caller has seen to gradients and to obstacles."""
    out: Tensor = _find(layer, strategy, True)(layer)
    return out


def offer(layer: Layer) -> Tensor | None:
    """For a layer that has a call of its own to fall back on. Dynamo cannot trace this."""
    if guards.obstacle(*layer.tensors) or guards.gradients_wanted(*layer.tensors):
        return None
    out: Tensor | None = _find(layer, None, False)(layer)
    return out
