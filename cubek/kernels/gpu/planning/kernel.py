"""What a routine and the compiler need of any GPU microkernel."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from cubek.core.blueprint import Blueprint, Requirements, Schedule
from cubek.core.cached import cached_property
from cubek.core.errors import Cause, Refusal
from cubek.core.fields import FULL_ALIGN_BYTES
from cubek.core.hardware import Hardware
from cubek.core.microkernel import CubePlanes, KernelEstimate, Microkernel, Vectorization
from cubek.core.tiling import GlobalPartition, Size, TilingScheme, ceil_div
from cubek.core.types import INT4_ZERO_POINT
from cubek.kernels.gpu.constexprs import CodesForm, KernelForm, OperandForm, OutputForm, ScalesForm
from cubek.kernels.gpu.planning.cost import OTHER_REGISTERS
from cubek.kernels.gpu.planning.instructions import GPU_TYPES, GpuType
from cubek.kernels.gpu.planning.placement import Knobs, Placement
from cubek.kernels.gpu.planning.strategy import Strategy, Transport
from cubek.ops.matmul.problem import PACKED, SCALE_BLOCK, MatmulProblem

PLANE_COUNTS = (1, 2, 4, 8, 16)
MAX_DEPTH = 8
ASYNC_COPY_BYTES = 4  # the narrowest asynchronous copy
BARRIER_BYTES = 1024  # barriers, and the padding that aligns them

_ALL_OF_K = 2**30  # as the depth of a scale, which any step divides
_DECODING_OPERATIONS = {"int4": 2, "int8": 3, "mxfp4": 4, "fp8": 4}  # for a code, as adds
_STORE_SCRATCH_BYTES = 65536  # what the compiler may use to lay a whole stage out for storing


@dataclass(frozen=True)
class Task:
    """The work item of the GPU's microkernels: a problem, and the algorithm asked for.

    An operation whose operands are no strided matrices subclasses it.
    """

    strategy: Strategy
    problem: MatmulProblem

    @property
    def type(self) -> GpuType:
        return GPU_TYPES[self.problem.dtype]

    @property
    def allows_matrix_unit(self) -> bool:
        return self.type.precision in (None, self.problem.precision)

    @property
    def is_along_k(self) -> bool:
        return (self.problem.a_layout, self.problem.b_layout) == ("row", "col")

    @property
    def k_run(self) -> int:
        """No step spans two runs of K."""
        return min(self.problem.k, self.scales.depth) if self.scales else self.problem.k

    @cached_property
    def codes(self) -> CodesForm | None:
        problem = self.problem
        if not problem.has_quantized_weight:
            return None
        return CodesForm(problem.weight_format, "bf16" if problem.dtype == "bf16" else "fp16")

    @cached_property
    def scales(self) -> ScalesForm | None:
        """Those that cannot wait for the epilogue."""
        problem = self.problem
        if problem.scaling == "block":
            return ScalesForm(SCALE_BLOCK, in_blocks=True)
        if not (problem.group_size or problem.zero_points):
            return None
        taken_off = INT4_ZERO_POINT * (problem.weight_format == "int4")
        return ScalesForm(problem.group_size or _ALL_OF_K, False, problem.zero_points, taken_off)

    @cached_property
    def b_bytes(self) -> float:
        """Of one element."""
        return self.problem.b_type.bits / 8

    def weight_refusal(self) -> Refusal | None:
        """Why no GPU kernel reads its weight."""
        if self.problem.weight_format == PACKED:
            return Refusal(Cause.DTYPE, "a GPU reads a float weight as it lies, so none is packed")
        if self.codes and self.problem.group_size % self.codes.per_chunk:
            name, chunk = self.codes.format, self.codes.per_chunk
            return Refusal(Cause.CALL, f"{name} groups must be multiples of {chunk} on a GPU")
        return None

    @property
    def has_deep_boxes(self) -> bool:
        """Whether TMA brings a tile as a box of more axes, which must be reshaped."""
        return False

    @property
    def align_bytes(self) -> int:
        """The alignment that its transport needs."""
        needs = {Transport.TMA: FULL_ALIGN_BYTES, Transport.ASYNC: ASYNC_COPY_BYTES}
        return needs.get(self.strategy.transport, 1)

    def vectorize(self, kernel: "GpuKernel", vectorization: Vectorization) -> None:
        """Add what the operands' own alignment requires, once the kernel has added its part."""
        problem, size = self.problem, self.problem.element_bytes
        a_run = problem.a_align_bytes // size
        if problem.a_layout == "col" and a_run < vectorization.widths["a"]:
            # M changes from call to call, so it gets two compiled widths: the widest and the least.
            vectorization.divides(
                "a", max(self.align_bytes, kernel.needs.align_bytes, size) // size
            )
        vectorization.divides("a", a_run)
        vectorization.divides("b", problem.b_align_bytes // size)
        if self.codes:  # its rows are padded
            vectorization.widths["b"] = self.codes.per_chunk
        vectorization.divides("out", problem.n)


@dataclass(frozen=True)
class BlockSettings:
    block: Size
    planes: int


@dataclass(frozen=True)
class GpuKernel(Microkernel[Task, BlockSettings]):
    """One cube's walk along K."""

    COMPILER_PICKS: ClassVar[tuple[str, ...]] = ("tile", "partition", "swizzle")
    FORM: ClassVar[type[KernelForm]] = KernelForm
    KNOBS: ClassVar[dict[str, str]] = {}  # with their values, in words

    task: Task
    block: Size
    planes: CubePlanes
    depth: int  # stages in the pipeline

    @classmethod
    @abstractmethod
    def read(cls, hardware: Hardware, item: Task, blueprint: Blueprint) -> Self:
        """The microkernel that a blueprint from outside describes. Raises a Refusal."""

    @abstractmethod
    def tiling(self, global_partition: GlobalPartition) -> TilingScheme: ...

    @property
    @abstractmethod
    def instruction(self) -> str:
        """One of "unit", "mma", "wgmma" and "tcgen05"."""

    @property
    @abstractmethod
    def buffer_bytes(self) -> int:
        """An upper bound on the walk's shared memory, at any alignment and layout."""

    @property
    def knobs(self) -> Knobs:
        """One at its default is left out, so that a new knob changes no stored blueprint."""
        return {}

    def variations(self, hardware: Hardware) -> Iterator[Self]:
        """Itself with a knob turned, for those that the estimate cannot tell apart."""
        yield from ()

    @property
    def options(self) -> dict[str, int]:
        """What the compiler is told besides planes and depth."""
        return {}

    def placement_fault(self, placement: Placement) -> str | None:
        return "only specialized kernels store by TMA" if placement.tma_store else None

    @property
    def span(self) -> Size:
        """The stage that one item of work covers. A cluster's is its cubes' together."""
        return self.block

    @property
    def part(self) -> Size:
        """What one team of planes multiplies of a `span`. It sizes the tiles that are loaded."""
        return self.block

    @property
    def tile_depth(self) -> int:
        """The elements of K that one load brings."""
        return self.block.k

    def strip_cols(self, placement: Placement) -> int:
        """The columns of a `part` that are written at a time."""
        return self.part.n

    def written_bytes(self, placement: Placement) -> int:
        """The most that one element takes as it is written."""
        return 4 if placement.cuts_k else self.task.problem.out_type.size_bytes

    @property
    def scratch_bytes(self) -> int:
        """The shared memory that sums pass through on their way out."""
        return min(self.block.m * self.block.n * 4, _STORE_SCRATCH_BYTES)

    @property
    def needs(self) -> Requirements:
        """The requirements that are particular to this kind of microkernel."""
        return Requirements()

    @property
    def by_pointers(self) -> bool:
        """Whether the compiler pipelines an operand's pointer loads."""
        return self.task.strategy.transport == Transport.ANY

    @property
    def narrows_copies(self) -> bool:
        """Whether a tile has fewer vectors than threads, so that the compiler splits them."""
        return False

    @property
    def decoders(self) -> int:
        """The threads that decode each of a quantized weight's codes."""
        return 1

    @property
    def multiplying_threads(self) -> int:
        return self.planes.threads

    @property
    def threads(self) -> int:
        return self.planes.threads

    @property
    def shared_registers(self) -> int | None:
        """What each thread starts with, where planes hand registers over and share an SM."""
        return None

    @property
    def stage_bytes(self) -> int:
        return self.lines_bytes(self.block.m, self.block.n, self.block.k)

    def lines_bytes(self, of_a: int, of_b: int, depth: int) -> int:
        return int((of_a * self.task.problem.element_bytes + of_b * self.task.b_bytes) * depth)

    def shared_bytes(self, several_stages: bool) -> int:
        """A cube of several stages may store one while its buffers hold the next."""
        scratch = self.scratch_bytes
        scratch += BARRIER_BYTES * (self.planes.width == 32)  # only NVIDIA's kernels have any
        return self.buffer_bytes + scratch if several_stages else max(self.buffer_bytes, scratch)

    @cached_property
    def widths(self) -> dict[str, int]:
        """The elements that one access to each operand moves."""
        problem = self.task.problem
        vectorization = Vectorization(("a", "b", "out"), FULL_ALIGN_BYTES // problem.element_bytes)
        self.vectorize(self.block, vectorization)
        self.task.vectorize(self, vectorization)
        vectorization.divides("out", FULL_ALIGN_BYTES // problem.out_type.size_bytes)
        return vectorization.widths

    def runs(self, depth: int) -> tuple[int, int]:
        """The contiguous sides of A's and B's tiles."""
        block, problem = self.block, self.task.problem
        return (
            depth if problem.a_layout == "row" else block.m,
            block.n if problem.b_layout == "row" else depth,
        )

    def vectorize(self, cube_space: Size, vectorization: Vectorization) -> None:
        for operand, run in zip("ab", self.runs(self.tile_depth), strict=True):
            vectorization.divides(operand, run)

    def loads_per_step(self, threads: int) -> float:
        """The load instructions of each of the `threads` that load."""
        if self.task.strategy.transport == Transport.TMA:
            return 0
        vectors = self.block.m / self.widths["a"] + self.block.n / self.widths["b"]
        return vectors * self.block.k / threads

    def count_staging(self, cube_space: Size, estimate: KernelEstimate) -> None:
        """The counts that follow from the block alone."""
        block = self.block
        down, across = ceil_div(cube_space.m, block.m), ceil_div(cube_space.n, block.n)
        estimate.steps = down * across * ceil_div(cube_space.k, block.k)
        lines = cube_space.m * across, cube_space.n * down
        if self.task.strategy.transport == Transport.TMA:  # it writes zeros no faster than data
            lines = block.m * down * across, block.n * down * across
        estimate.loaded_bytes = self.lines_bytes(*lines, cube_space.k)
        runs = self.runs(block.k)
        # Each operand's share of the bytes, in runs of its own length.
        transfers = block.m / runs[0] + block.n / runs[1]
        estimate.run_bytes = self.stage_bytes / block.k / transfers
        if codes := self.task.codes:
            decoded = block.n * block.k * estimate.steps * self.decoders
            estimate.exposed_sums += decoded * _DECODING_OPERATIONS[codes.format]
        estimate.loads_per_step = self.loads_per_step(self.planes.threads)
        estimate.registers = OTHER_REGISTERS

    def operand_forms(self, wide: bool) -> tuple[OperandForm, OperandForm]:
        problem, part, transport = self.task.problem, self.part, self.task.strategy.transport
        ragged_k = transport != Transport.TMA and problem.k % part.k != 0
        # Even asked for IEEE, a dot of narrower inputs would go to the tensor cores.
        codes = self.task.codes
        is_widened = self.instruction == "unit" or (codes and codes.half != problem.dtype)
        decoded = problem.sum_dtype if is_widened else ""
        lhs = (part.m, self.tile_depth, problem.a_layout, transport.value, True, ragged_k)
        rows = self.tile_depth // (codes.per_word if codes else 1)
        rhs = (rows, part.n, problem.b_layout, transport.value, ragged_k, True)
        return OperandForm(*lhs, wide, decoded), OperandForm(*rhs, wide, decoded, codes=codes)

    def output_form(self, placement: Placement, transposed: bool = False) -> OutputForm:
        problem, span = self.task.problem, self.span
        scaling = "column" if self.task.codes else problem.scaling
        finishing = ("none" if self.task.scales else scaling, problem.has_bias, problem.activation)
        form = OutputForm("direct", *finishing, transposed, strip_cols=self.strip_cols(placement))
        if placement.schedule == Schedule.STREAM_K or placement.in_launch:
            target = "in_launch" if placement.in_launch else "stream_k"
            return replace(
                form, target=target, slot_rows=span.m, slot_cols=span.n, splits=placement.split_k
            )
        if placement.split_k > 1:
            return replace(form, target="atomic" if placement.atomic else "workspace")
        return form

    @abstractmethod
    def walk_fields(self, placement: Placement) -> dict[str, Any]:
        """The fields of its `FORM` that say how K is walked."""
