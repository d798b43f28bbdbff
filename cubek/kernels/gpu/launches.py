"""The launches of one call as plain values: what is compiled, and what it is given.

The compiler is told what divides each argument. Triton's JIT would specialise on every size being
1 or a multiple of 16. Saying it here instead keeps M out of the compiled form, and keeps vector
loads where K is a multiple of only 8.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, Protocol

from cubek.core.blueprint import Blueprint, Schedule
from cubek.core.codec import text_digest
from cubek.core.fields import FULL_ALIGN_BYTES
from cubek.core.hardware import Hardware
from cubek.core.mapping import PlanKind, Triple
from cubek.core.operand import Geometry
from cubek.core.problem import GemmProblem
from cubek.core.routine import accepted, routines_of
from cubek.core.tiling import ceil_div
from cubek.kernels.gpu.constexprs import (
    CHUNK_WORDS,
    KernelForm,
    OperandForm,
    OutputForm,
    Piece,
    WorkForm,
)
from cubek.kernels.gpu.planning.cost import most_registers
from cubek.kernels.gpu.planning.instructions import GPU_TYPES, is_nvidia
from cubek.kernels.gpu.planning.kernel import GpuKernel
from cubek.kernels.gpu.planning.placement import Placement
from cubek.kernels.gpu.planning.strategy import Transport
from cubek.ops.matmul.problem import MatmulProblem

_MULTIPLY = Piece("cubek.kernels.gpu.jit.kernel", "multiply_kernel")
# Loaded on demand: Gluon is experimental, and a Triton that breaks it should cost only these.
_GLUON = Piece("cubek.kernels.gpu.gluon.kernel", "gluon_kernel")
_REDUCE = Piece("cubek.kernels.gpu.jit.splits", "reduce_kernel")
_FIXUP = Piece("cubek.kernels.gpu.jit.splits", "stream_fixup_kernel")

_REDUCE_BLOCK = 512
_FIXUP_SUMS = 32  # for a thread. A whole stage's, with as many being loaded, would spill
_LEAST_STRIP_COLS = 32  # a 128-byte line of partial sums


@dataclass(frozen=True)
class Parameter:
    type: str  # a descriptor has its elements' type here, and `box` set
    # Of an integer's value, or of a pointer's address in bytes. Nested tuples have one for each.
    divisor: Any = 1
    box: OperandForm | None = None


@dataclass(frozen=True)
class Variant:
    """One compiled form of a kernel. Parameters, then forms, are in the kernel's order."""

    kernel: Piece
    parameters: tuple[Parameter, ...]
    forms: tuple[Any, ...]
    planes: int
    depth: int = 1
    registers: int | None = None  # that a thread may take; with none, the assembler chooses
    options: tuple[tuple[str, int], ...] = ()  # of the compiler, for one kind of card

    @property
    def name(self) -> str:
        return f"{self.kernel.name} {text_digest(repr(self))}"


@dataclass(frozen=True)
class Step:
    """One launch: a variant, its grid, and the integers that follow its tensors."""

    variant: Variant
    grid: Triple
    integers: tuple[Any, ...]


@dataclass(frozen=True)
class Box:
    """An operand as a TMA descriptor sees it, outermost axis first."""

    shape: list[int]
    strides: list[int]


@dataclass(frozen=True)
class Repack:
    step: Step
    elements: int  # of the copy


@dataclass(frozen=True)
class Input:
    """How A or B reaches the kernel."""

    form: OperandForm
    batch_stride: int
    lead: int
    box: Box | None = None
    repack: Repack | None = None


@dataclass(frozen=True)
class Binding:
    """How a call's tensors meet the kernel: all that differs between operations."""

    gemm: MatmulProblem  # that the kernel walks
    divisors: Triple  # of its M, N and K
    inputs: tuple[Input, Input]
    out: OutputForm
    out_box: Box | None  # where TMA writes the output
    out_sizes: Triple  # the output as matrices with no padding: rows, columns and how many
    own: Any  # the integer, or the tuples of them, that the operation's own pieces read
    own_divisors: Any
    depths: Any = None  # as `WorkForm` has it


class Plan(Protocol):
    """All the launches of one call."""

    @property
    def steps(self) -> list[Step]: ...

    @property
    def products(self) -> list[tuple[GpuKernel, Step]]:
        """The steps that multiply, each with the microkernel that it promises."""

    @property
    def bind(self) -> Any:
        """A `Piece` that names the function which runs it, as `launcher.bind` runs `Launches`."""


@dataclass(frozen=True)
class Launches:
    """The plan of one product, whose stages are all known ahead."""

    bind = Piece("cubek.kernels.gpu.launcher", "bind")

    kernel: GpuKernel
    inputs: tuple[Input, Input]
    multiply: Step
    zeroed: bool  # `multiply` adds into the partial sums
    partials: int  # elements of scratch; with none, partial sums go to the output
    reduce: Step | None
    out_box: Box | None

    @property
    def steps(self) -> list[Step]:
        """`multiply` comes first here, though it runs after the repacking."""
        repacks = (each.repack.step for each in self.inputs if each.repack)
        return [step for step in (self.multiply, self.reduce, *repacks) if step]

    @property
    def products(self) -> list[tuple[GpuKernel, Step]]:
        return [(self.kernel, self.multiply)]


def matrix_input(form: OperandForm, shape: Triple, batch_stride: int, lead: int) -> Input:
    """`shape` is the matrices, and the rows and columns of one."""
    if form.codes:  # it lies as `Words` has it
        lead = ceil_div(shape[1], form.codes.per_chunk) * CHUNK_WORDS
        shape, batch_stride = (1, lead, shape[2]), 0
    if form.transport != "tma":
        return Input(form, batch_stride, lead)
    count, *matrix = shape
    matrix = matrix if form.layout == "row" else matrix[::-1]
    box = Box(matrix, [lead, 1])
    if count > 1:
        step = batch_stride or lead * matrix[0]
        box = Box([count if batch_stride else 1, *matrix], [step, lead, 1])
    return Input(replace(form, batched=count > 1), batch_stride, lead, box)


def matrix_output(out: OutputForm, shape: Triple) -> tuple[OutputForm, Box | None]:
    """Dense matrices as TMA writes them, if it does."""
    if out.box is None:
        return out, None
    described = matrix_input(out.box, shape, shape[1] * shape[2], shape[2])
    return replace(out, box=described.form), described.box


def size_divisors(kernel: GpuKernel, of_columns: int) -> Triple:
    """A size is a multiple of each vector that runs along it."""
    problem, a, b = kernel.task.problem, kernel.widths["a"], kernel.widths["b"]
    a_rows, b_rows = problem.a_layout == "row", problem.b_layout == "row"
    return (
        1 if a_rows else a,
        max(of_columns, b if b_rows else 1),
        max(a if a_rows else 1, 1 if b_rows or kernel.task.codes else b),
    )


def leaves(sizes: Any, path: tuple[int, ...] = ()) -> dict[tuple[int, ...], Any]:
    """Each member of nested tuples, under the positions that lead to it."""
    if not isinstance(sizes, tuple):
        return {path: sizes}
    return {
        place: leaf
        for index, member in enumerate(sizes)
        for place, leaf in leaves(member, (*path, index)).items()
    }


def filled(sizes: Any, leaf: object) -> Any:
    """The same tuples, with `leaf` for every integer."""
    if not isinstance(sizes, tuple):
        return leaf
    members = [filled(member, leaf) for member in sizes]
    return type(sizes)(*members) if hasattr(sizes, "_fields") else tuple(members)


def pointer_to(dtype: str) -> str:
    return f"*{GPU_TYPES[dtype].triton_name}"


def plan_launches(
    hardware: Hardware, problem: GemmProblem, blueprint: Blueprint, geometry: Geometry
) -> Plan:
    """The launches for a blueprint that its routine has accepted."""
    plan: Plan = routines_of("gpu")[blueprint.strategy].plan(hardware, problem, blueprint, geometry)
    return plan


def plan_product(
    hardware: Hardware,
    blueprint: Blueprint,
    kernel: GpuKernel,
    binding: Binding,
    geometry: Geometry,
) -> Launches:
    placement = Placement.of(blueprint)
    gemm, out, (a, b) = binding.gemm, binding.out, binding.inputs
    block = kernel.span
    cubes = block.m // kernel.block.m  # of a cluster, which Triton counts as one in its grid
    mapping = accepted(blueprint.mapping(replace(gemm, m=ceil_div(gemm.m, cubes)), hardware))
    work = work_form(kernel, placement, mapping.kind, binding.depths)

    stages, grid, shares = prod(mapping.counts), mapping.grid, blueprint.split_k
    if blueprint.schedule != Schedule.TILED:
        pieces = stages * (ceil_div(gemm.k, block.k) if out.target == "stream_k" else 1)
        if blueprint.schedule == Schedule.PERSISTENT:
            pieces = max(1, stages // geometry.least_stages)
        shares = min(pieces, max(1, hardware.workers // cubes) * blueprint.cubes_per_sm)
        grid = (shares, 1, 1)
    sizes = (gemm.m, gemm.n, gemm.k, gemm.batch, shares)
    shared = _shared_parameters(kernel, binding.divisors)
    own = Parameter("i32", binding.own_divisors)
    operands, leads = operand_parameters(kernel, binding.inputs)
    written = shared[0]
    if out.box:
        written = Parameter(GPU_TYPES[gemm.out_dtype].triton_name, box=out.box)
    first = out
    if out.target in ("workspace", "atomic"):  # the epilogue waits for the launch that adds them
        first = replace(out, scaling="none", bias=False, activation="none")
    walk: dict[str, Any] = kernel.walk_fields(placement) | {"scales": kernel.task.scales}
    form = kernel.FORM(**vars(work), **walk, lhs=a.form, rhs=b.form, out=first, sums=gemm.sum_dtype)
    limit = thread_registers(hardware, kernel)
    parameters = (*operands, written, *shared[1:], *leads, own)
    variant = multiplying(kernel, parameters, form, limit)
    strides = (a.batch_stride, a.lead, b.batch_stride, b.lead)
    multiply = Step(variant, grid, (*sizes, *strides, binding.own))

    partials, reduce = 0, None
    if out.target == "stream_k":
        partials = 2 * shares * out.slot_elements
        fitting = _FIXUP_SUMS * kernel.planes.threads // block.m
        strip_cols = min(block.n, max(_LEAST_STRIP_COLS, fitting))
        forms = (replace(work, dependent=False), replace(out, threads=None, strip_cols=strip_cols))
        fixup = Variant(_FIXUP, (*shared, own), forms, kernel.planes.count, 1, limit)
        reduce = Step(fixup, (stages, block.n // strip_cols, 1), (*sizes, binding.own))
    elif out.target == "in_launch":
        partials = stages * out.slot_elements
    elif out.target == "workspace" or (
        blueprint.atomic and (gemm.is_fused or out != first or gemm.out_dtype != gemm.sum_dtype)
    ):
        copies = 1 if blueprint.atomic else shares
        partials, reduce = copies * prod(binding.out_sizes), _reduction(kernel, binding, copies)
    return Launches(
        kernel, binding.inputs, multiply, blueprint.atomic, partials, reduce, binding.out_box
    )


def thread_registers(hardware: Hardware, kernel: GpuKernel) -> int | None:
    """Given no limit, ptxas may spill to fit one more cube on an SM."""
    return most_registers(kernel.planes.threads) if is_nvidia(hardware) else None


def multiplying(
    kernel: GpuKernel,
    parameters: tuple[Parameter, ...],
    form: KernelForm,
    limit: int | None,
    entry: Piece = _MULTIPLY,
) -> Variant:
    strategy = kernel.task.strategy
    options = kernel.options | ({"num_ctas": form.cubes} if form.cubes > 1 else {})
    options |= {"launch_pdl": True} if form.dependent else {}
    was_seen_to_spill = form.prefetch or form.in_launch or kernel.instruction == "tcgen05"
    was_seen_to_spill |= form.rhs.codes is not None
    registers = limit if was_seen_to_spill and not form.loader_planes else kernel.shared_registers
    if strategy.needs_gluon:
        entry, planes, depth = _GLUON, form.planes_m * form.planes_n, 1
    else:
        planes = kernel.planes.count
        depth = 1 if strategy.transport == Transport.SYNC else kernel.depth
    return Variant(entry, parameters, (form,), planes, depth, registers, tuple(options.items()))


def work_form(
    kernel: GpuKernel, placement: Placement, plan: PlanKind = PlanKind.FLATTENED, depths: Any = None
) -> WorkForm:
    block, stages = kernel.span, placement.global_partition
    whole_grid = plan in (PlanKind.FROM_PROBLEM, PlanKind.FLATTENED)
    return WorkForm(
        *(block.m, block.n, block.k, stages.m, stages.n, stages.batches),
        plan=plan.value,
        order=placement.order.kind.value,
        order_width=placement.order.width,
        schedule=placement.schedule.value,
        split=placement.split_k > 1,
        exact=whole_grid and stages.m * stages.n * stages.batches == 1,
        depths=depths,
        in_launch=placement.in_launch,
        dependent=placement.dependent_launch,
    )


def _reduction(kernel: GpuKernel, binding: Binding, copies: int) -> Step:
    """One variant serves every blueprint, whatever its block."""
    out, (rows, cols, matrices) = binding.out, binding.out_sizes
    finishing = ("direct", out.scaling, out.bias, out.activation, out.transposed)
    form = OutputForm(*finishing, strip_cols=_REDUCE_BLOCK)
    vector = kernel.widths["out"]
    parameters = _shared_parameters(kernel, (vector, 1, 1) if out.transposed else (1, vector, 1))
    return Step(
        Variant(_REDUCE, parameters, (form,), planes=4),
        (ceil_div(rows * cols * matrices, _REDUCE_BLOCK), 1, 1),
        (rows, cols, binding.gemm.k, matrices, copies),
    )


def _shared_parameters(kernel: GpuKernel, divisors: Triple) -> tuple[Parameter, ...]:
    """`outputs` and `sizes`, which every kernel that writes the output takes."""
    problem = kernel.task.problem
    out = pointer_to(problem.out_dtype)
    return (
        Parameter(out, FULL_ALIGN_BYTES),
        Parameter(pointer_to(problem.sum_dtype), FULL_ALIGN_BYTES),
        Parameter(out, problem.out_type.size_bytes),
        *[Parameter("*fp32")] * 2,
        *(Parameter("i32", divisor) for divisor in (*divisors, 1, 1)),
    )


def operand_parameters(
    kernel: GpuKernel, inputs: tuple[Input, Input]
) -> tuple[list[Parameter], list[Parameter]]:
    """A and B, and their strides."""
    problem, operands, leads = kernel.task.problem, [], []
    for name, operand in zip("ab", inputs, strict=True):
        element, width, size = (
            kernel.task.type.triton_name,
            kernel.widths[name],
            problem.element_bytes,
        )
        if operand.form.codes:
            element, width, size = "i32", CHUNK_WORDS, 4
        operands.append(
            Parameter(element, box=operand.form)
            if operand.box
            else Parameter(f"*{element}", width * size)
        )
        leads.append(Parameter("i64", width))
        leads.append(Parameter("i64" if operand.form.wide else "i32", width))
    return operands, leads
