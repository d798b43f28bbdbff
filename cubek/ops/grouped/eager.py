"""Serving one grouped product, with no gradient."""

from functools import partial
from typing import Any

from torch import Tensor

from cubek.core.errors import InputError
from cubek.kernels.launch import Launch
from cubek.ops.grouped import plans
from cubek.ops.grouped.plans import Stack
from cubek.ops.grouped.problem import MOST_GROUPS, WEIGHT_GRAD, GroupedProblem
from cubek.ops.matmul.packed import ready
from cubek.runtime.dispatch.calls import Planned, find
from cubek.runtime.dispatch.planner import Plan, Planner, Strategy


def _sums_rows(b: Stack) -> bool:
    return len(b.shape) == 2


def problem_of(a: Tensor, b: Stack, offs: Tensor, on_gpu: bool) -> GroupedProblem | None:
    """None for an empty call. Raises a Refusal where no problem describes it."""
    if 0 in (*a.shape, *b.shape, len(offs)):
        return None
    if len(offs) > MOST_GROUPS:
        raise InputError(f"there are {len(offs):,} groups; give {MOST_GROUPS:,} at most")
    if _sums_rows(b):
        (rows, n), fields = b.shape, plans.fields_of(a, on_gpu)
        return GroupedProblem(rows, n, len(a), len(offs), pass_=WEIGHT_GRAD, **fields)
    n = b.shape[2 if isinstance(b, Tensor) else 1]
    return GroupedProblem(len(a), n, a.shape[1], len(offs), **plans.fields_of(a, on_gpu, b))


def plan_product(
    planner: Planner, a: Tensor, b: Stack, offs: Tensor, strategy: Strategy, must_serve: bool
) -> tuple[Launch | None, list[Plan]]:
    """The launch is None where torch is to serve."""
    plan, on_gpu = plans.choose(planner, a, partial(problem_of, a, b, offs), strategy, must_serve)
    if not plan.is_ours:
        return None, [plan]
    launch, read = plan.launch, plans.reader(plan.launch)

    def forward(a: Tensor, b: Stack, offs: Tensor, *_: Any, **__: Any) -> Tensor:
        values, *scales = read(b)
        return launch(ready(a, on_gpu), values, ready(offs, on_gpu), *scales)

    def weight_grad(a: Tensor, b: Tensor, offs: Tensor, *_: Any, **__: Any) -> Tensor:
        return launch(ready(a.t(), on_gpu).t(), ready(b, on_gpu), ready(offs, on_gpu), None, None)

    return weight_grad if _sums_rows(b) else forward, [plan]


def by_torch(a: Tensor, b: Stack, offs: Tensor) -> Tensor:
    return plans.product_by_torch(b)(a, offs)


def grouped_matmul(a: Tensor, b: Stack, offs: Tensor, strategy: Strategy) -> Tensor:
    """The operands have been checked, and `a` is a matrix."""

    def plan(planner: Planner) -> Planned:
        launch, counted = plan_product(planner, a, b, offs, strategy, True)
        return launch or by_torch, counted

    form = (GroupedProblem.op, plans.kind_of(b), strategy)
    if isinstance(found := find(form, (a, plans.anchor_of(b), offs), plans.RULES, plan, ()), str):
        return plans.detour(found, strategy, grouped_matmul, by_torch, a, b, offs)
    return found(a, b, offs)
