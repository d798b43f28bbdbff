"""What the compiler is told about a launch: types, forms, and what divides each argument.

Triton's JIT would specialise on every size being 1 or a multiple of 16. Saying it here instead
keeps M out of the compiled form, and keeps vector loads where K is a multiple of only 8.
"""

from dataclasses import replace
from math import prod
from typing import Any

from cubek.core.blueprint import Blueprint, Schedule
from cubek.core.errors import Refusal
from cubek.core.fields import FULL_ALIGN_BYTES
from cubek.core.hardware import Hardware
from cubek.core.mapping import CubeMapping, PlanKind, Triple
from cubek.core.operand import Geometry
from cubek.core.problem import GemmProblem
from cubek.core.tiling import ceil_div
from cubek.kernels.gpu.binding import Binding, bind_matmul
from cubek.kernels.gpu.conv_binding import bind_conv
from cubek.kernels.gpu.forming import output_form, walk_form
from cubek.kernels.gpu.forms import OutputForm, WindowForm, WorkForm
from cubek.kernels.gpu.planning.conv_routine import GPU_CONV_ROUTINES
from cubek.kernels.gpu.planning.cost import most_registers
from cubek.kernels.gpu.planning.kernel import GpuKernel
from cubek.kernels.gpu.planning.offering import is_nvidia
from cubek.kernels.gpu.planning.placement import Placement
from cubek.kernels.gpu.planning.routine import GPU_ROUTINES, GpuRoutine
from cubek.kernels.gpu.planning.strategy import Transport
from cubek.kernels.gpu.steps import TRITON_TYPES, Launches, Parameter, Step, Variant

ALL_GPU_ROUTINES: dict[str, GpuRoutine[Any]] = {**GPU_ROUTINES, **GPU_CONV_ROUTINES}

_REDUCE_BLOCK = 512
_FIXUP_SUMS = 32  # for a thread. A whole stage's, with as many being loaded, would spill
_LEAST_STRIP_COLS = 32  # a 128-byte line of partial sums


def plan_launches(
    hardware: Hardware, problem: GemmProblem, blueprint: Blueprint, geometry: Geometry
) -> Launches:
    """The launches for a blueprint that its routine has accepted."""
    routine = ALL_GPU_ROUTINES[blueprint.strategy]
    kernel = routine.microkernel.read(hardware, routine.item(problem), blueprint)
    if isinstance(kernel, Refusal):
        raise kernel
    placement = Placement.of(blueprint)
    lowering, out = kernel.task.lowering, output_form(kernel, placement)
    binding = bind_conv(kernel, lowering, out) if lowering else bind_matmul(kernel, out, geometry)
    gemm, out, (a, b) = binding.gemm, binding.out, binding.inputs
    block, strategy = kernel.span, routine.strategy
    cubes = block.m // kernel.block.m  # of a cluster, which Triton counts as one in its grid
    mapping = blueprint.mapping(replace(gemm, m=ceil_div(gemm.m, cubes)), hardware)
    if isinstance(mapping, Refusal):
        raise mapping
    work = _work_form(kernel, placement, mapping, binding.phases)

    stages, grid, shares = prod(mapping.counts), mapping.grid, blueprint.split_k
    if blueprint.schedule != Schedule.TILED:
        pieces = stages * (ceil_div(gemm.k, block.k) if out.target == "stream_k" else 1)
        if blueprint.schedule == Schedule.PERSISTENT:
            pieces = max(1, stages // geometry.least_stages)
        shares = min(pieces, max(1, hardware.workers // cubes) * blueprint.cubes_per_sm)
        grid = (shares, 1, 1)
    sizes = (gemm.m, gemm.n, gemm.k, gemm.batch, shares)
    shared = _shared_parameters(kernel, binding.divisors)
    conv = Parameter("conv", "i32", binding.conv_divisors)
    operands, leads = _operand_parameters(kernel, binding)
    # The epilogue of a split product waits for the launch that adds the parts.
    multiplied = (
        out
        if out.target in ("direct", "stream_k", "in_launch")
        else replace(out, scaling="none", bias=False, activation="none")
    )
    walk = walk_form(kernel, placement)
    written = Parameter("out", TRITON_TYPES[gemm.out_dtype], box=out.box) if out.box else shared[0]
    options = kernel.options | ({"num_ctas": cubes} if cubes > 1 else {})
    options |= {"launch_pdl": True} if placement.dependent_launch else {}
    # Given no limit, ptxas may spill to fit one more cube on an SM. It was seen to in these.
    limit = most_registers(kernel.planes.threads) if is_nvidia(hardware) else None
    is_tight = walk.prefetch or placement.in_launch or kernel.instruction == "tcgen05"
    variant = Variant(
        "gluon_matmul" if strategy.needs_gluon else "matmul",
        (*operands, written, *shared[1:], *leads, conv),
        (work, a.form, b.form, walk, multiplied),
        walk.planes_m * walk.planes_n if strategy.needs_gluon else kernel.planes.count,
        1 if strategy.transport == Transport.SYNC or strategy.needs_gluon else kernel.depth,
        limit if is_tight and not walk.loader_planes else None,
        tuple(options.items()),
    )
    strides = (a.batch_stride, a.lead, b.batch_stride, b.lead)
    multiply = Step(variant, grid, (*sizes, *strides, binding.conv))

    partials, reduce = 0, None
    if out.target == "stream_k":
        partials = 2 * shares * out.slot_elements
        fitting = _FIXUP_SUMS * kernel.planes.threads // block.m
        strip_cols = min(block.n, max(_LEAST_STRIP_COLS, fitting))
        forms = (replace(work, dependent=False), replace(out, threads=None, strip_cols=strip_cols))
        fixup = Variant("stream_fixup", (*shared, conv), forms, kernel.planes.count, 1, limit)
        reduce = Step(fixup, (stages, block.n // strip_cols, 1), (*sizes, binding.conv))
    elif out.target == "in_launch":
        partials = stages * out.slot_elements
    elif out.target == "workspace" or (
        blueprint.atomic and (gemm.is_fused or gemm.out_dtype != gemm.sum_dtype)
    ):
        copies = 1 if blueprint.atomic else shares
        partials, reduce = copies * prod(binding.out_sizes), _reduction(kernel, binding, copies)
    return Launches(
        kernel, binding.inputs, multiply, blueprint.atomic, partials, reduce, binding.out_box
    )


def _work_form(
    kernel: GpuKernel, placement: Placement, mapping: CubeMapping, phases: WindowForm
) -> WorkForm:
    block, stages = kernel.span, placement.global_partition
    whole_grid = mapping.kind in (PlanKind.FROM_PROBLEM, PlanKind.FLATTENED)
    return WorkForm(
        *(block.m, block.n, block.k, stages.m, stages.n, stages.batches),
        plan=mapping.kind.value,
        order=placement.order.kind.value,
        order_width=placement.order.width,
        schedule=placement.schedule.value,
        split=placement.split_k > 1,
        exact=whole_grid and stages.m * stages.n * stages.batches == 1,
        window=phases,
        in_launch=placement.in_launch,
        dependent=placement.dependent_launch,
    )


def _reduction(kernel: GpuKernel, binding: Binding, copies: int) -> Step:
    """One variant serves every blueprint, whatever its block."""
    out, (rows, cols, matrices) = binding.out, binding.out_sizes
    flat = WorkForm(1, _REDUCE_BLOCK, 1, 1, 1, 1, "flattened", "row_major", 1, "tiled", False, True)
    finishing = OutputForm(
        *("direct", out.scaling, out.bias, out.activation),
        kind=out.kind,
        channels_last=out.channels_last,
    )
    vector = kernel.widths.width("out")
    parameters = _shared_parameters(kernel, (1, vector, 1) if out.channels_last else (vector, 1, 1))
    return Step(
        Variant("reduce", parameters, (flat, finishing), planes=4),
        (ceil_div(rows * cols * matrices, _REDUCE_BLOCK), 1, 1),
        (rows, cols, binding.gemm.k, matrices, copies),
    )


def _shared_parameters(kernel: GpuKernel, divisors: Triple) -> tuple[Parameter, ...]:
    """Those that every kernel that writes the output takes."""
    problem = kernel.task.problem
    out = TRITON_TYPES[problem.out_dtype]
    return (
        Parameter("out", f"*{out}", FULL_ALIGN_BYTES),
        Parameter("partials", f"*{TRITON_TYPES[problem.sum_dtype]}", FULL_ALIGN_BYTES),
        Parameter("bias", f"*{out}", problem.out_type.size_bytes),
        Parameter("a_scale", "*fp32"),
        Parameter("b_scale", "*fp32"),
        *(Parameter(name, "i32", divisor) for name, divisor in zip("mnk", divisors, strict=True)),
        Parameter("batches", "i32"),
        Parameter("shares", "i32"),
    )


def _operand_parameters(
    kernel: GpuKernel, binding: Binding
) -> tuple[list[Parameter], list[Parameter]]:
    """A and B, and their strides."""
    problem, operands, leads = kernel.task.problem, [], []
    element = TRITON_TYPES[problem.dtype]
    for name, operand in zip("ab", binding.inputs, strict=True):
        width = kernel.widths.width(name)
        operands.append(
            Parameter(name, element, box=operand.form)
            if operand.box
            else Parameter(name, f"*{element}", width * problem.element_bytes)
        )
        leads.append(Parameter(f"{name}_batch", "i64", width))
        leads.append(Parameter(f"{name}_lead", "i64" if operand.form.wide else "i32", width))
    return operands, leads
