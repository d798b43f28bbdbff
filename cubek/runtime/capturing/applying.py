"""Serving torch's own calls from the table. None means that torch is to run the call."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cubek.core.conv import DATA_GRAD, FORWARD, WEIGHT_GRAD, ConvProblem
from cubek.core.errors import InputError
from cubek.core.fields import FULL_ALIGN_BYTES
from cubek.core.matmul import MatmulProblem
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.kernels.launch import Fused
from cubek.lookup.table import Table
from cubek.runtime import calls, serving
from cubek.runtime.capturing import aten
from cubek.runtime.capturing.aten import Convolution, Product
from cubek.runtime.capturing.describing import copies_needed
from cubek.runtime.conv_calls import check_arguments, outline
from cubek.runtime.conv_plans import plan_conv, plan_gradient
from cubek.runtime.guards import fused_obstacle, identify, identify_conv
from cubek.runtime.planner import Planner
from cubek.runtime.tally import Outcome

_Launch = Callable[..., Any]
_Planned = tuple[_Launch, list[Outcome]]
_BY_TORCH = Outcome("vendor")


def operators_won(table: Table) -> set[str]:
    """Those that one of our kernels may serve. The others are left without a hook."""
    names: set[str] = set()
    for problem in (entry.problem for entry in table.entries if entry.served()):
        if isinstance(problem, MatmulProblem) and problem.element_bytes == 1:
            names.update(aten.EIGHT_BIT_PRODUCTS)
        elif isinstance(problem, MatmulProblem):
            names.update(aten.PRODUCTS.get(problem.epilogue, ()))
        elif isinstance(problem, ConvProblem):
            names.add(aten.CONVOLUTION if problem.pass_ == FORWARD else aten.CONVOLUTION_BACKWARD)
    return names


def run(call: aten.Call, out: Tensor | None) -> Any:
    state = serving.current
    key: object = None
    if isinstance(call, Product) and call.whole:
        key = fused_obstacle(call.fused) or identify(call.a, call.b, None, state.planner.host)
        form: object = call.fusion
        if out is not None and not _can_write(out, call):
            key = None
    elif isinstance(call, Convolution) and call.whole:
        key = identify_conv(call.x, call.w, call.bias, None, state.planner.host)
        dy = call.dy
        form = (call.call, call.passes, dy is not None and (dy.shape, dy.dtype, dy.device))
    if not isinstance(key, tuple):
        state.planner.ledger.left_to_torch.calls += 1
        return None
    key = (__name__, key, form)
    if (remembered := state.launches.get(key)) is None:
        with torch.no_grad():
            planned, outcomes = _plan(state.planner, call)
        remembered = state.remember(key, planned, state.planner.ledger.tally(*outcomes))
    launch, tally = remembered
    tally.calls += 1
    return launch(call, out)


def _by_torch(call: object, out: object) -> None:
    return None


def _is_ours(outcome: Outcome) -> bool:
    return outcome.kind not in ("vendor", "stale")


def _can_write(out: Tensor, product: Product) -> bool:
    """Torch resizes, checks or rejects any other `out`."""
    a, b, fusion, fused, _ = product
    shape = a.shape[:-1] + b.shape[-1:] if b.dim() > 1 else a.shape[:-1]
    dtype = TORCH_DTYPES[fusion.out_dtype] if fusion.out_dtype else a.dtype
    read = (each.untyped_storage().data_ptr() for each in (a, b, *fused) if each is not None)
    return (
        (out.shape, out.dtype, out.device) == (shape, dtype, a.device)
        and out.is_contiguous()
        and not fused_obstacle(Fused(out))
        and out.data_ptr() % FULL_ALIGN_BYTES == 0
        and out.untyped_storage().data_ptr() not in read
    )


def _plan(planner: Planner, call: aten.Call) -> _Planned:
    if isinstance(call, Product):
        return _plan_product(planner, call)
    assert isinstance(call, Convolution)
    try:
        check_arguments(call.x, call.w, call.bias, call.call)
        if call.x.dim() == call.w.dim() and 1 <= call.call.rank <= 3:
            return (_plan_forward if call.dy is None else _plan_backward)(planner, call)
    except InputError:  # the program should see torch's own error
        pass
    return _by_torch, [_BY_TORCH]


def _plan_product(planner: Planner, product: Product) -> _Planned:
    if not calls.is_product(product.a, product.b):
        return _by_torch, [_BY_TORCH]
    copy_a, copy_b = copies_needed(product.a, product.b)

    def operands(product: Product) -> tuple[Tensor, Tensor]:
        a, b = product.a, product.b
        return a.contiguous() if copy_a else a, b.contiguous() if copy_b else b

    plan = planner.plan(*operands(product), None, product.fusion)

    def launch(product: Product, out: Tensor | None) -> Tensor:
        return plan.launch(*operands(product), out, product.fused)

    return _by_torch if plan.blueprint.is_vendor else launch, [plan.outcome]


def _plan_forward(planner: Planner, conv: Convolution) -> _Planned:
    convolve, outcomes = plan_conv(planner, conv.x, conv.w, conv.bias, conv.call, None)
    if not any(map(_is_ours, outcomes)):
        return _by_torch, outcomes
    return lambda conv, out: convolve(conv.x, conv.w, conv.bias), outcomes


def _plan_backward(planner: Planner, conv: Convolution) -> _Planned:
    x, w, dy = conv.x, conv.w, conv.dy
    assert dy is not None
    shape = outline(x, w, conv.call).operands[2].shape
    if (dy.shape, dy.dtype, dy.device) != (shape, x.dtype, x.device):
        return _by_torch, [_BY_TORCH]
    plans = {each: plan_gradient(planner, x, w, conv.call, each, None) for each in conv.passes}
    outcomes = [outcome for _, outcome in plans.values()]
    if not any(map(_is_ours, outcomes)):
        return _by_torch, outcomes
    return partial(_gradients, {each: launch for each, (launch, _) in plans.items()}), outcomes


def _gradients(
    launches: dict[str, _Launch], conv: Convolution, out: None
) -> tuple[Tensor | None, ...] | None:
    dy = conv.dy
    assert dy is not None
    if fused_obstacle(Fused(dy)):
        return None
    dx, dw = (
        launches[each](dy, conv.x, conv.w) if each in launches else None
        for each in (DATA_GRAD, WEIGHT_GRAD)
    )
    return dx, dw, dy.sum((0, *range(2, dy.dim()))) if conv.sums_bias else None
