"""What a routine and the compiler need of any GPU microkernel."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from cubek.core.blueprint import Blueprint, Requirements
from cubek.core.cached import cached_property
from cubek.core.errors import Cause, Refusal
from cubek.core.fields import FULL_ALIGN_BYTES
from cubek.core.hardware import Hardware
from cubek.core.microkernel import CubePlanes, KernelEstimate, Microkernel
from cubek.core.tiling import GlobalPartition, Size, TilingScheme, ceil_div
from cubek.core.vectorization import Vectorization
from cubek.kernels.gpu.planning.lowering import Lowering
from cubek.kernels.gpu.planning.placement import Knobs, Placement
from cubek.kernels.gpu.planning.strategy import Strategy, Transport
from cubek.ops.matmul.problem import MatmulProblem

PLANE_COUNTS = (1, 2, 4, 8, 16)
MAX_DEPTH = 8
OTHER_REGISTERS = 24  # counters, masks and scalars
ASYNC_COPY_BYTES = 4  # the narrowest asynchronous copy
BARRIER_BYTES = 1024  # barriers, and the padding that aligns them

_STORE_SCRATCH_BYTES = 65536  # what the compiler may use to lay a whole stage out for storing


@dataclass(frozen=True)
class Task:
    """The work item of the GPU's microkernels: a problem, and the algorithm asked for."""

    strategy: Strategy
    problem: MatmulProblem
    lowering: Lowering | None = None  # of the convolution that `problem` stands for

    @property
    def allows_matrix_unit(self) -> bool:
        return self.problem.dtype != "fp32" or self.problem.precision == "tf32"

    @property
    def align_bytes(self) -> int:
        """The alignment that its transport needs."""
        needs = {Transport.TMA: FULL_ALIGN_BYTES, Transport.ASYNC: ASYNC_COPY_BYTES}
        return needs.get(self.strategy.transport, 1)


@dataclass(frozen=True)
class BlockSettings:
    block: Size
    planes: int


def refuse(reason: str) -> Refusal:
    return Refusal(Cause.BLUEPRINT, reason)


@dataclass(frozen=True)
class GpuKernel(Microkernel[Task, BlockSettings]):
    """One cube's walk along K."""

    COMPILER_PICKS: ClassVar[tuple[str, ...]] = ("tile", "partition", "swizzle")
    KNOBS: ClassVar[dict[str, str]] = {}  # with their values, in words

    task: Task
    block: Size
    planes: CubePlanes
    depth: int  # stages in the pipeline

    @classmethod
    @abstractmethod
    def read(cls, hardware: Hardware, item: Task, blueprint: Blueprint) -> Self | Refusal:
        """The microkernel that a blueprint from outside describes."""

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
    def narrows_copies(self) -> bool:
        """Whether a tile has fewer vectors than threads, so that the compiler splits them."""
        return False

    @property
    def multiplying_threads(self) -> int:
        return self.planes.threads

    @property
    def threads(self) -> int:
        return self.planes.threads

    @property
    def stage_bytes(self) -> int:
        return (self.block.m + self.block.n) * self.block.k * self.task.problem.element_bytes

    def shared_bytes(self, several_stages: bool) -> int:
        """A cube of several stages may store one while its buffers hold the next."""
        scratch = self.scratch_bytes
        scratch += BARRIER_BYTES * (self.planes.width == 32)  # only NVIDIA's kernels have any
        return self.buffer_bytes + scratch if several_stages else max(self.buffer_bytes, scratch)

    @cached_property
    def widths(self) -> Vectorization:
        """The elements that one access to each operand moves."""
        problem = self.task.problem
        size = problem.element_bytes
        vectorization = Vectorization(("a", "b", "out"), FULL_ALIGN_BYTES // size)
        runs = (problem.a_align_bytes // size, problem.b_align_bytes // size, problem.n)
        if self.task.lowering:
            runs = self.task.lowering.vectors
        self.vectorize(self.block, vectorization)
        along_m = problem.a_layout == "col" and not self.task.lowering
        if along_m and runs[0] < vectorization.width("a"):
            # M changes from call to call, so it gets two compiled widths: the widest and the least.
            least_bytes = max(self.task.align_bytes, self.needs.align_bytes, size)
            vectorization.divides("a", least_bytes // size)
        for operand, run in zip(("a", "b", "out"), runs, strict=True):
            vectorization.divides(operand, run)
        vectorization.divides("out", FULL_ALIGN_BYTES // problem.out_type.size_bytes)
        return vectorization

    def vectorize(self, cube_space: Size, vectorization: Vectorization) -> None:
        block, problem = self.block, self.task.problem
        vectorization.divides("a", block.k if problem.a_layout == "row" else block.m)
        vectorization.divides("b", block.n if problem.b_layout == "row" else block.k)

    def loads_per_step(self, threads: int) -> float:
        """The load instructions of each of the `threads` that load."""
        if self.task.strategy.transport == Transport.TMA:
            return 0
        vectors = self.block.m / self.widths.width("a") + self.block.n / self.widths.width("b")
        return vectors * self.block.k / threads

    def count_staging(self, cube_space: Size, estimate: KernelEstimate) -> None:
        """The counts that follow from the block alone."""
        block, problem = self.block, self.task.problem
        down, across = ceil_div(cube_space.m, block.m), ceil_div(cube_space.n, block.n)
        estimate.steps = down * across * ceil_div(cube_space.k, block.k)
        lines = cube_space.m * across + cube_space.n * down
        if self.task.strategy.transport == Transport.TMA:  # it writes zeros no faster than data
            lines = (block.m + block.n) * down * across
        estimate.loaded_bytes = lines * cube_space.k * problem.element_bytes
        runs = (
            block.k if problem.a_layout == "row" else block.m,
            block.n if problem.b_layout == "row" else block.k,
        )
        # Each operand's share of the bytes, in runs of its own length.
        transfers = block.m / runs[0] + block.n / runs[1]
        estimate.run_bytes = (block.m + block.n) / transfers * problem.element_bytes
        estimate.loads_per_step = self.loads_per_step(self.planes.threads)
        estimate.registers = OTHER_REGISTERS
