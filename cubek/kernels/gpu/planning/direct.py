"""The microkernels with no tile product: matrix-vector kernels, and the naive one."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any, ClassVar, Self

from cubek.core.blueprint import Blueprint, Requirements
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.microkernel import CubePlanes, KernelEstimate, Vectorization
from cubek.core.routine import refuse
from cubek.core.tiling import (
    GlobalPartition,
    Level,
    Size,
    TilingScheme,
    next_power_of_two,
    round_up,
)
from cubek.kernels.gpu.planning.kernel import BARRIER_BYTES, BlockSettings, GpuKernel, Task
from cubek.kernels.gpu.planning.placement import Placement
from cubek.kernels.gpu.planning.strategy import Arithmetic, Buffering

_PLANES = (4, 8, 2)
_NAIVE_ROWS = 8
_UNROLLS = (8, 16)
_CHUNKS = (32, 16)  # the codes of 4 and of 8 bits in one vector
_VECTOR = 8  # elements of 16 bits
_DEEP_COLUMNS = 8  # each thread then decodes 64 codes a step; twice as many would spill


@cache
def _blocks(lanes: int) -> dict[Arithmetic, tuple[BlockSettings, ...]]:
    """Each product's blocks. A lane's share of a row is a vector of 1 to 16 elements."""
    depths = [lanes * vector for vector in (8, 16, 4, 2, 1)]
    dots = [(planes, depth) for planes, depth in product(_PLANES, depths)]
    return {
        Arithmetic.PLANE_SUM: tuple(
            BlockSettings(Size(1, planes * columns, depth), planes)
            for planes, depth in dots
            for columns in (2, 1, 4)
        ),
        Arithmetic.LANE_SUMS: tuple(
            BlockSettings(block, planes)
            for planes, depth in dots
            for block in (Size(1, planes, depth), Size(planes, 1, depth))
        ),
        Arithmetic.COLUMNS: tuple(
            BlockSettings(Size(1, planes * lanes * vector, unroll), planes)
            for planes, vector, unroll in product((*_PLANES, 1), (8, 4, 2, 1), _UNROLLS)
        ),
        Arithmetic.ELEMENTS: (BlockSettings(Size(_NAIVE_ROWS, lanes, 1), _NAIVE_ROWS),),
    }


@cache
def _chunk_blocks(lanes: int, chunk: int) -> tuple[BlockSettings, ...]:
    """For a quantized weight, of which each lane loads a chunk. A plane takes 1 to 4 columns.

    The last few are just deep enough to give each thread a vector of A.
    """
    blocks = [
        BlockSettings(Size(1, planes * columns, lanes * chunk // sharing), planes)
        for planes in _PLANES
        for columns, sharing in ((2, 1), (1, 1), (4, 4))
    ]
    blocks += (
        BlockSettings(Size(1, _DEEP_COLUMNS, planes * lanes * _VECTOR), planes)
        for planes in _PLANES
    )
    return tuple(dict.fromkeys(blocks))


@dataclass(frozen=True)
class DirectKernel(GpuKernel):
    """One with a fixed list of blocks, which plain multiply-adds work through."""

    DECLINE: ClassVar[str] = "no block suits this problem"
    COMPILER_PICKS: ClassVar[tuple[str, ...]] = ("tile", "partition")

    @classmethod
    @abstractmethod
    def blocks(cls, hardware: Hardware, item: Task) -> Sequence[BlockSettings]:
        """Those of `settings` that are for such an item."""

    @classmethod
    def read(cls, hardware: Hardware, item: Task, blueprint: Blueprint) -> Self:
        tiling = blueprint.tiling
        assert tiling is not None
        block, planes = tiling.elements(Level.STAGE), tiling.partitions_per_stage
        if BlockSettings(block, planes) not in cls.blocks(hardware, item):
            raise refuse(f"for this problem, it has no {block} block on {planes} planes")
        return cls(item, block, CubePlanes(planes, hardware.plane_width), blueprint.pipeline_depth)

    @property
    def instruction(self) -> str:
        return "unit"


@dataclass(frozen=True)
class DirectMatmul(DirectKernel):
    @classmethod
    def blocks(cls, hardware: Hardware, item: Task) -> Sequence[BlockSettings]:
        if item.codes:
            return _chunk_blocks(hardware.plane_width, item.codes.per_chunk)
        return _blocks(hardware.plane_width)[item.strategy.product]

    def tiling(self, global_partition: GlobalPartition) -> TilingScheme:
        block, count = self.block, self.planes.count
        stage = Size(count, 1, 1) if block.m > 1 else Size(1, count, 1)
        tile = Size(block.m // stage.m, block.n // stage.n, self.tile_depth)
        return TilingScheme(tile, Size(1, 1, block.k // tile.k), stage, global_partition)

    @property
    def tile_depth(self) -> int:
        is_outer = self.task.strategy.product in (Arithmetic.COLUMNS, Arithmetic.ELEMENTS)
        return 1 if is_outer else self.block.k

    @property
    def buffer_bytes(self) -> int:
        # The compiler may pass tiles through shared memory, as fp32, to change their layout.
        return 4 * (self.block.m + self.block.n) * self.tile_depth + BARRIER_BYTES

    @property
    def narrows_copies(self) -> bool:
        """A quantized weight's columns share one tile of A. Where K is short, none is whole."""
        least_k = min(_PLANES) * self.planes.width * _VECTOR
        if not self.task.codes or next_power_of_two(self.task.problem.k) < least_k:
            return False
        return self.block.k // self.widths["a"] < self.threads

    @property
    def needs(self) -> Requirements:
        if self.task.strategy.product not in (Arithmetic.LANE_SUMS, Arithmetic.COLUMNS):
            return Requirements()
        return Requirements(max_m=1) if self.block.m == 1 else Requirements(max_n=1)

    @classmethod
    def settings(cls, hardware: Hardware) -> Sequence[BlockSettings]:
        lanes = hardware.plane_width
        every = (*_blocks(lanes).values(), *(_chunk_blocks(lanes, each) for each in _CHUNKS))
        return list(dict.fromkeys(settings for blocks in every for settings in blocks))

    @classmethod
    def admits(cls, item: Task) -> Refusal | None:
        problem, kind = item.problem, item.strategy.product
        if problem.in_type.is_quantized:
            return Refusal(Cause.DTYPE, "8-bit inputs need tensor cores")
        if item.codes and kind in (Arithmetic.COLUMNS, Arithmetic.ELEMENTS):
            return Refusal(Cause.DTYPE, "a quantized weight is decoded by lanes that lie along K")
        if (
            kind == Arithmetic.COLUMNS or (item.codes and kind == Arithmetic.LANE_SUMS)
        ) and problem.m > 1:
            return Refusal(Cause.CALL, "it multiplies a vector by a matrix: M must be 1")
        if kind == Arithmetic.LANE_SUMS and min(problem.m, problem.n) > 1:
            return Refusal(Cause.CALL, "one operand must be a vector: M or N must be 1")
        return None

    @classmethod
    def candidates(cls, hardware: Hardware, item: Task, settings: BlockSettings) -> Iterator[Self]:
        block, lanes, problem = settings.block, hardware.plane_width, item.problem
        if settings not in cls.blocks(hardware, item):
            return
        least_k = lanes * item.codes.per_chunk // 4 if item.codes else lanes
        if all(
            side <= max(least, next_power_of_two(size))
            for side, size, least in ((block.n, problem.n, lanes), (block.k, problem.k, least_k))
        ):
            depth = 2 if item.strategy.buffering == Buffering.DOUBLE else 1
            yield cls(item, block, CubePlanes(settings.planes, lanes), depth)

    def vectorize(self, cube_space: Size, vectorization: Vectorization) -> None:
        super().vectorize(cube_space, vectorization)
        vectorization.divides("out", self.block.n)

    def estimate(
        self, item: Task, cube_space: Size, planes: CubePlanes, estimate: KernelEstimate
    ) -> None:
        self.count_staging(cube_space, estimate)
        block, kind = self.block, item.strategy.product
        terms = block.m * block.n * block.k
        if self.tile_depth == 1 and item.problem.b_layout == "col":
            estimate.run_bytes = item.problem.element_bytes
        if kind == Arithmetic.ELEMENTS:
            estimate.loads_per_step = 2
        estimate.instruction = "unit"
        estimate.steps_ahead = self.depth - 1
        # A sum across a plane is five shuffles, each as long as a barrier.
        shuffles = 5 * block.m * block.n // planes.count
        estimate.barriers_per_step = 2 + shuffles if kind == Arithmetic.PLANE_SUM else 0
        estimate.barriers_per_step += 4 * bool(item.codes)  # A and the scales change layout
        # Each term is converted as well as multiplied.
        rows, cols = round_up(cube_space.m, block.m), round_up(cube_space.n, block.n)
        estimate.operations = 4 * rows * cols * round_up(cube_space.k, block.k)
        held = self.depth**2  # Triton 3.6 holds tiles that are loaded ahead as fp32
        if self.tile_depth > 1 and item.is_along_k and not item.codes:
            # Each output loads both of its factors.
            held *= item.problem.element_bytes // 2
            estimate.loads_per_step = sum(terms / self.widths[x] for x in "ab") / planes.threads
        kept = 2 if item.codes else held + (kind == Arithmetic.LANE_SUMS)
        estimate.registers += terms // planes.threads * kept

    def walk_fields(self, placement: Placement) -> dict[str, Any]:
        strategy = self.task.strategy
        product = "outer" if self.tile_depth == 1 else strategy.product.value
        return {"product": product, "prefetch": strategy.prefetches}
