"""One product over ragged groups as a launch: a grouped product's only one, or one of a layer's."""

from dataclasses import dataclass, replace
from math import gcd
from typing import NamedTuple

from cubek.core.blueprint import Schedule
from cubek.core.fields import FULL_ALIGN_BYTES
from cubek.core.hardware import Hardware
from cubek.core.tiling import ceil_div, next_power_of_two
from cubek.kernels.gpu.constexprs import OutputForm, Piece
from cubek.kernels.gpu.launches import (
    Box,
    Input,
    Parameter,
    Step,
    matrix_input,
    multiplying,
    operand_parameters,
    pointer_to,
    thread_registers,
    work_form,
)
from cubek.kernels.gpu.planning.kernel import GpuKernel
from cubek.kernels.gpu.planning.placement import Placement
from cubek.ops.grouped.gpu.forms import JIT, GatheredForm, PairsForm, RaggedForm
from cubek.ops.grouped.problem import FORWARD, GroupedProblem

_ROWS, _WEIGHT_GRAD = Piece(JIT, "rows_kernel"), Piece(JIT, "weight_grad_kernel")
_LEAST_VECTOR = 256  # of offsets: one or two for a thread, and one compile for most models
_LONGEST_SIDE = 256  # of a stage


class Fusion(NamedTuple):
    """What a layer of experts adds to one of its products."""

    bias: bool
    gate: str = ""  # the activation
    interleaved: bool = False


@dataclass(frozen=True)
class RaggedLaunch:
    bind = Piece("cubek.ops.grouped.gpu.launcher", "bind")

    kernel: GpuKernel
    inputs: tuple[Input, Input]
    step: Step

    @property
    def steps(self) -> list[Step]:
        return [self.step]

    @property
    def products(self) -> list[tuple[GpuKernel, Step]]:
        return [(self.kernel, self.step)]


def _inputs(kernel: GpuKernel, problem: GroupedProblem, fusion: Fusion) -> tuple[Input, Input]:
    rows, n, k, groups = problem.extents
    in_pairs = bool(fusion.gate) and not fusion.interleaved
    lhs, rhs = kernel.operand_forms(max(n, k) * _LONGEST_SIDE + n * k * in_pairs >= 2**31)
    if problem.pass_ != FORWARD:
        return Input(lhs, k, k), Input(rhs, n, n)
    a = matrix_input(GatheredForm(**vars(lhs)) if fusion.gate else lhs, (1, rows, k), 0, k)
    if rhs.layout == "row":
        b = matrix_input(rhs, (groups, k, n), k * n, n)
    else:
        b = matrix_input(rhs, (1, k, groups * n), 0, k)
    if in_pairs:
        halves = Box([2 * groups, n // 2, b.lead], [n // 2 * b.lead, b.lead, 1])
        b = replace(b, form=PairsForm(**vars(b.form)), box=b.box and halves)
    return a, b


def _most_stages(kernel: GpuKernel, problem: GroupedProblem) -> int:
    """That any offsets could give: each group that has a row may leave one stage unfilled."""
    block, (rows, n, k, groups) = kernel.block, problem.extents
    if problem.pass_ != FORWARD:
        return groups * ceil_div(k, block.m) * ceil_div(n, block.n)
    reached = min(groups, rows)
    return (reached + (rows - reached) // block.m) * ceil_div(n, block.n)


def plan_ragged(
    hardware: Hardware,
    problem: GroupedProblem,
    kernel: GpuKernel,
    placement: Placement,
    least_stages: int,
    fused: Fusion | None = None,
) -> RaggedLaunch:
    fusion, gemm = fused or Fusion(bias=False), kernel.task.problem
    rows, n, k, groups = problem.extents
    is_forward, sides = problem.pass_ == FORWARD, 1 + bool(fusion.gate)
    a, b = inputs = _inputs(kernel, problem, fusion)
    out = kernel.output_form(placement)
    out = replace(
        out,
        bias=fusion.bias,
        wide=n * _LONGEST_SIDE >= 2**31,
        strip_cols=out.strip_cols // sides,
    )
    # A group's rows are a split of a weight gradient's K, and as such may be none.
    work = replace(work_form(kernel, placement), split=not is_forward)
    form = RaggedForm(
        **vars(work),
        **kernel.walk_fields(placement),
        lhs=a.form,
        rhs=b.form,
        out=out,
        sums=gemm.sum_dtype,
        scales=kernel.task.scales,
        most_groups=max(_LEAST_VECTOR, next_power_of_two(groups)),
        routed=fused is not None,
        gate=OutputForm("direct", "none", False, fusion.gate) if fusion.gate else None,
        interleaved=fusion.interleaved,
    )
    operands, leads = operand_parameters(kernel, inputs)
    floats, vector = pointer_to(gemm.dtype), FULL_ALIGN_BYTES // gemm.element_bytes
    parameters = (
        *operands,
        Parameter(floats, FULL_ALIGN_BYTES),
        Parameter("*i32"),
        Parameter(floats, gemm.element_bytes),
        *[Parameter("*fp32")] * 2,
        *(Parameter("i32", gcd(size, vector)) for size in (1, n // sides, k, 1)),
        *leads,
    )
    limit = thread_registers(hardware, kernel)
    variant = multiplying(kernel, parameters, form, limit, _ROWS if is_forward else _WEIGHT_GRAD)
    variant = replace(variant, registers=limit)  # left to itself, ptxas was seen to take only 32
    cubes = _most_stages(kernel, problem)
    if placement.schedule == Schedule.PERSISTENT:
        cubes = min(max(1, cubes // least_stages), hardware.workers * placement.cubes_per_sm)
    integers = (rows, n // sides, k, groups, a.batch_stride, a.lead, b.batch_stride, b.lead)
    step = Step(variant, (cubes, 1, 1), integers)
    return RaggedLaunch(kernel, inputs, step)
