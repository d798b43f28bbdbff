"""What the compiler is told about a launch: types, forms, and what divides each argument.

Triton's JIT would specialise on every size being 1 or a multiple of 16. Saying it here instead
keeps M out of the compiled form, and keeps vector loads where K is a multiple of only 8.
"""

from dataclasses import dataclass, replace
from math import prod

from cubek.core.blueprint import Blueprint, Schedule
from cubek.core.errors import Refusal
from cubek.core.fields import DTYPE_BYTES, FULL_ALIGN_BYTES
from cubek.core.hardware import Hardware
from cubek.core.mapping import CubeMapping, PlanKind, Triple
from cubek.core.matmul import MatmulProblem
from cubek.core.tiling import ceil_div
from cubek.kernels.gpu.forming import operand_forms, output_form, walk_form
from cubek.kernels.gpu.forms import Form, OperandForm, OutputForm, WorkForm
from cubek.kernels.gpu.planning.kernel import GpuKernel
from cubek.kernels.gpu.planning.routine import GPU_ROUTINES
from cubek.kernels.gpu.planning.strategy import Transport
from cubek.kernels.launch import Geometry

TRITON_TYPES = {"fp8": "fp8e4nv", "int8": "i8", "int32": "i32"} | {
    name: name for name in ("fp16", "bf16", "fp32")
}

_REDUCE_BLOCK = 512


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str  # a descriptor has its elements' type here, and `box` set
    divisor: int = 1  # of an integer's value, or of a pointer's address in bytes
    box: OperandForm | None = None


@dataclass(frozen=True)
class Variant:
    """One compiled form of a kernel. Parameters, then forms, are in the kernel's order."""

    kernel: str
    parameters: tuple[Parameter, ...]
    forms: tuple[Form, ...]
    planes: int
    depth: int = 1


@dataclass(frozen=True)
class Step:
    """One launch: a variant, its grid, and the integers that follow its tensors."""

    variant: Variant
    grid: Triple
    integers: tuple[int, ...]


@dataclass(frozen=True)
class Box:
    """An operand as a TMA descriptor sees it, outermost axis first."""

    shape: list[int]
    strides: list[int]
    form: OperandForm


@dataclass(frozen=True)
class Launches:
    """All the launches of one call."""

    kernel: GpuKernel
    multiply: Step
    boxes: tuple[Box, Box] | None
    zeroed: bool  # `multiply` adds into the partial sums
    partials: int  # elements of scratch; with none, partial sums go to the output
    reduce: Step | None

    @property
    def steps(self) -> list[Step]:
        return [step for step in (self.multiply, self.reduce) if step]


def box_block(form: OperandForm) -> list[int]:
    tile = [form.rows, form.cols] if form.layout == "row" else [form.cols, form.rows]
    return [1] * form.batched + tile


def plan_launches(
    hardware: Hardware, problem: MatmulProblem, blueprint: Blueprint, geometry: Geometry
) -> Launches:
    """The launches for a blueprint that its routine has accepted."""
    routine = GPU_ROUTINES[blueprint.strategy]
    kernel = routine.microkernel.read(hardware, routine.item(problem), blueprint)
    mapping = blueprint.mapping(problem, hardware)
    if isinstance(kernel, Refusal):
        raise kernel
    if isinstance(mapping, Refusal):
        raise mapping
    block, strategy = kernel.block, routine.strategy
    longest_lead = max(geometry.a_lead, geometry.b_lead, problem.n)
    wide = longest_lead * max(block.m, block.n, block.k) >= 2**31
    work, (lhs, rhs) = _work_form(kernel, blueprint, mapping), operand_forms(kernel, wide)
    out = output_form(kernel, blueprint, wide)

    stages, grid, shares = prod(mapping.counts), mapping.grid, blueprint.split_k
    if blueprint.schedule != Schedule.TILED:
        pieces = stages * (ceil_div(problem.k, block.k) if out.target == "stream_k" else 1)
        shares = min(pieces, hardware.workers * blueprint.cubes_per_sm)
        grid = (shares, 1, 1)
    sizes = (problem.m, problem.n, problem.k, problem.batch)
    strides = (geometry.a_batch, geometry.a_lead, geometry.b_batch, geometry.b_lead)
    shared, operands, leads = _parameters(kernel, lhs, rhs)
    # The epilogue of a split product waits for the launch that adds the parts.
    multiplied = (
        out
        if out.target in ("direct", "stream_k")
        else replace(out, scaling="none", bias=False, activation="none")
    )
    variant = Variant(
        "gluon_matmul" if strategy.needs_gluon else "matmul",
        (*operands, *shared, *leads),
        (work, lhs, rhs, walk_form(kernel), multiplied),
        kernel.planes.count,
        1 if strategy.transport == Transport.SYNC or strategy.needs_gluon else kernel.depth,
    )
    multiply = Step(variant, grid, (*sizes, shares, *strides))

    outputs, partials, reduce = problem.batch * problem.m * problem.n, 0, None
    finishing = replace(out, threads=None)
    if out.target == "stream_k":
        partials = 2 * shares * block.m * block.n
        fixup = Variant("stream_fixup", shared, (work, finishing), kernel.planes.count)
        reduce = Step(fixup, (stages, 1, 1), (*sizes, shares))
    elif out.target == "workspace" or (
        blueprint.atomic and (problem.is_fused or problem.out_dtype != problem.sum_dtype)
    ):
        copies = 1 if blueprint.atomic else shares
        partials = copies * outputs
        reduce = Step(
            _reducer(shared, finishing), (ceil_div(outputs, _REDUCE_BLOCK), 1, 1), (*sizes, copies)
        )
    boxes = None
    if strategy.transport == Transport.TMA:
        boxes = (
            _box(problem, [problem.m, problem.k], lhs, *strides[:2]),
            _box(problem, [problem.k, problem.n], rhs, *strides[2:]),
        )
    return Launches(kernel, multiply, boxes, blueprint.atomic, partials, reduce)


def _work_form(kernel: GpuKernel, blueprint: Blueprint, mapping: CubeMapping) -> WorkForm:
    assert blueprint.tiling is not None
    block, stages = kernel.block, blueprint.tiling.global_partition
    whole_grid = mapping.kind in (PlanKind.FROM_PROBLEM, PlanKind.FLATTENED)
    return WorkForm(
        *(block.m, block.n, block.k, stages.m, stages.n, stages.batches),
        plan=mapping.kind.value,
        order=blueprint.order.kind.value,
        order_width=blueprint.order.width,
        schedule=blueprint.schedule.value,
        split=blueprint.split_k > 1,
        exact=whole_grid and stages.m * stages.n * stages.batches == 1,
    )


def _reducer(parameters: tuple[Parameter, ...], out: OutputForm) -> Variant:
    """One variant serves every blueprint, whatever its block."""
    flat = WorkForm(1, _REDUCE_BLOCK, 1, 1, 1, 1, "flattened", "row_major", 1, "tiled", False, True)
    general = tuple(replace(p, divisor=1) if p.name in ("m", "k") else p for p in parameters)
    return Variant("reduce", general, (flat, replace(out, target="direct", wide=False)), planes=4)


def _box(problem: MatmulProblem, shape: list[int], form: OperandForm, batch: int, lead: int) -> Box:
    shape = shape if form.layout == "row" else shape[::-1]
    if not form.batched:
        return Box(shape, [lead, 1], form)
    return Box([problem.batch if batch else 1, *shape], [batch or lead * shape[0], lead, 1], form)


def _parameters(
    kernel: GpuKernel, lhs: OperandForm, rhs: OperandForm
) -> tuple[tuple[Parameter, ...], ...]:
    """Those that every kernel takes, and the operands and strides that go around them."""
    problem, widths = kernel.task.problem, kernel.widths
    a, b = widths.width("a"), widths.width("b")
    element, out = TRITON_TYPES[problem.dtype], TRITON_TYPES[problem.out_dtype]
    operands = tuple(
        Parameter(name, element, box=form)
        if form.transport == Transport.TMA
        else Parameter(name, f"*{element}", width * problem.element_bytes)
        for name, width, form in (("a", a, lhs), ("b", b, rhs))
    )
    a_rows, b_rows = problem.a_layout == "row", problem.b_layout == "row"
    shared = (
        Parameter("out", f"*{out}", FULL_ALIGN_BYTES),
        Parameter("partials", f"*{TRITON_TYPES[problem.sum_dtype]}", FULL_ALIGN_BYTES),
        Parameter("bias", f"*{out}", DTYPE_BYTES[problem.out_dtype]),
        Parameter("a_scale", "*fp32"),
        Parameter("b_scale", "*fp32"),
        Parameter("m", "i32", 1 if a_rows else a),
        Parameter("n", "i32", max(widths.width("out"), b if b_rows else 1)),
        Parameter("k", "i32", max(a if a_rows else 1, 1 if b_rows else b)),
        Parameter("batches", "i32"),
        Parameter("shares", "i32"),
    )
    lead = "i64" if lhs.wide else "i32"
    leads = (
        Parameter("a_batch", "i64", a),
        Parameter("a_lead", lead, a),
        Parameter("b_batch", "i64", b),
        Parameter("b_lead", lead, b),
    )
    return shared, operands, leads
