"""What the operations share under `torch.compile`: our operator if it could win, else torch's.

An operator picks its blueprint when it runs. Its last argument is the strategy: a name, a
blueprint's JSON, or None. Dynamo traces the functions below the registration, but for the constant.
"""

import json
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor
from torch.library import Library, register_autograd, register_fake

from cubek.core.blueprint import Blueprint
from cubek.core.operation import part
from cubek.core.types import OUTPUT_DTYPES
from cubek.kernels import torch_private
from cubek.kernels.dtypes import DTYPE_NAMES
from cubek.kernels.launch import Launch
from cubek.kernels.torch_private import constant_while_tracing
from cubek.runtime.dispatch import coverage, serving
from cubek.runtime.dispatch.calls import autocast, cast_dtype
from cubek.runtime.dispatch.planner import Strategy, check_strategy

_library = Library("cubek", "DEF")
ops: Any = torch.ops.cubek


@lru_cache(maxsize=256)
def _strategy(text: str | None) -> Strategy:
    return Blueprint.from_json(json.loads(text)) if text and text[0] == "{" else text


def register(name: str, parameters: str, run: Launch, fake: Launch, keywords: str = "") -> None:
    """`fake` takes the `parameters` alone, and `run` the strategy and any `keywords` too."""

    def below_autograd(*arguments: Any, **options: Any) -> Tensor:
        # Whatever watches operations has seen this one, and must not make torch serve it.
        with torch.no_grad():
            return run(*arguments[:-1], _strategy(arguments[-1]), **options)

    schema = f"{name}({parameters}, str? strategy{keywords and ', *, '}{keywords}) -> Tensor"
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, below_autograd, "CompositeExplicitAutograd")
    register_fake(f"cubek::{name}", lambda *arguments, **_: fake(*arguments[:-1]), lib=_library)


def differentiable(
    name: str, saved: int, backward: Callable[..., Sequence[Tensor | None]], autocasts: bool = True
) -> None:
    """The first `saved` arguments are tensors. `backward` gets dy, y, the needs and them all."""
    registered = getattr(ops, name).default

    def keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.settings = inputs[saved:]
        ctx.save_for_backward(*inputs[:saved], output if "relu" in ctx.settings else None)

    def differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, y = ctx.saved_tensors
        wanted = (*ctx.needs_input_grad[:saved], False)[:3]
        gradients = backward(dy, y, wanted, *tensors, *ctx.settings)
        return *gradients[:saved], *(None for _ in ctx.settings)

    def under_autocast(*arguments: Any) -> Tensor:
        recast = autocast(*arguments)
        with torch_private.no_autocast():
            result: Tensor = registered(*recast)
        return result

    register_autograd(registered, differentiate, setup_context=keep, lib=_library)
    for key in ("AutocastCPU", "AutocastCUDA") * autocasts:
        _library.impl(name, under_autocast, key)


def through_activation(
    activation: str, dy: Tensor, y: Tensor | None, sums: Callable[[], Tensor]
) -> Tensor:
    """The gradient of the sums. ReLU needs only its output; the others compute the sums again."""
    if activation == "none":
        return dy
    aten = torch.ops.aten
    if activation == "relu":
        gradient: Tensor = aten.threshold_backward(dy, y, 0)
    else:
        gradient = (aten.gelu_backward if activation == "gelu" else aten.silu_backward)(dy, sums())
    return gradient


def known(size: int) -> int:
    """0 for a size that the graph leaves open."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return operator.index(size) if has_static_value(size) else 0


@constant_while_tracing
def _in_forward_mode() -> bool:
    return torch_private.in_forward_mode()


@constant_while_tracing
def is_exporting() -> bool:
    return torch.compiler.is_exporting()


@constant_while_tracing
def is_left_to_our_backend() -> bool:
    """For an optimized module, whose graph is then traced with none of our operators."""
    from cubek.runtime.compile.backend import takes_this_graph  # which imports Inductor

    return takes_this_graph()


def are_plain(*tensors: Any) -> bool:
    """Subclasses, layouts and transforms have rules for torch's operations, and none for ours."""
    return not (torch_private.in_functorch() or _in_forward_mode()) and all(
        each is None
        or (
            (type(each) is Tensor or type(each) is torch.nn.Parameter)
            and not each.is_sparse
            and not each.is_nested
        )
        for each in tensors
    )


@constant_while_tracing
def _constant_text(strategy: Any) -> str | None:
    if isinstance(strategy, dict):
        return json.dumps(strategy)
    check_strategy(strategy)
    return cast(str | None, strategy)


def strategy_text(strategy: Strategy) -> str | None:
    return _constant_text(strategy.to_json() if isinstance(strategy, Blueprint) else strategy)


@constant_while_tracing
def _is_ours(
    op: str, epoch: str, text: str | None, place: str, dtype: torch.dtype, *facts: Any
) -> bool:
    planner = serving.current.planner
    if text is not None:
        return not planner.is_idle(text)
    sketches = part(op, "call").sketches(DTYPE_NAMES.get(dtype, "other"), *facts)
    return coverage.for_a_graph(planner, sketches, place)


def is_ours(op: str, text: str | None, first: Tensor, *facts: Any) -> bool:
    """Whether the graph is to have our operator. `facts` follow the dtype in `call.sketches`."""
    is_quantized = DTYPE_NAMES.get(first.dtype) not in OUTPUT_DTYPES  # autocast leaves those alone
    dtype = first.dtype if is_quantized else cast_dtype(first)
    return _is_ours(op, coverage.epoch, text, first.device.type, dtype, *facts)
