"""The microkernel that multiplies one stage: which instruction, shared among which planes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any, ClassVar, Self

from cubek.core.blueprint import Blueprint
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.microkernel import CubePlanes, KernelEstimate, Microkernel, Vectorization
from cubek.core.routine import accepted, refuse
from cubek.core.tiling import (
    GlobalPartition,
    Level,
    Size,
    TilingScheme,
    ceil_div,
    next_power_of_two,
    round_up,
)
from cubek.kernels.gpu.planning.instructions import GROUP_INSTRUCTIONS, group_instruction
from cubek.kernels.gpu.planning.kernel import PLANE_COUNTS, BlockSettings, GpuKernel, Task
from cubek.kernels.gpu.planning.placement import Knobs, Placement
from cubek.kernels.gpu.planning.strategy import Arithmetic, Division, Transport

BLOCK_SIDES = (16, 32, 64, 128, 256)  # from tl.dot's least to the largest TMA box
MOST_SWAPPED_ROWS = 64  # of a problem; above that, no instruction's rows would be zeros

_DEFAULT_BLOCK = Size(128, 128, 64)
_SEARCHED_PLANES = (4, 8, 2)
_NARROWEST = {"wgmma": 8, "tcgen05": 16}  # the columns of one instruction


def _squarest(count: int, rows: int, cols: int) -> tuple[int, int]:
    """`count` owners as a grid over `rows` by `cols` units, with parts as square as can be."""
    down, across = 1, 1
    while down * across < count:
        if rows // down >= cols // across:
            down *= 2
        else:
            across *= 2
    return down, across


def _turned(size: Size) -> Size:
    return Size(size.n, size.m, size.k)


@cache
def block_settings() -> tuple[BlockSettings, ...]:
    every = [
        BlockSettings(Size(*sides), planes)
        for planes in _SEARCHED_PLANES
        for sides in product(BLOCK_SIDES, repeat=3)
    ]
    return tuple(sorted(every, key=lambda settings: settings.block != _DEFAULT_BLOCK))


@dataclass(frozen=True)
class StageProduct(Microkernel[Task, BlockSettings]):
    DECLINE: ClassVar[str] = "no block suits this problem and this device's instructions"

    block: Size  # as the instruction sees it
    planes: CubePlanes
    instruction: str  # "unit", "mma", or one of GROUP_INSTRUCTIONS
    owners: tuple[int, int]  # the planes, or for "unit" the threads, as a grid over the block
    tile_n: int  # the columns of one instruction
    swapped: bool = False  # B's columns are the instruction's rows, so that M may be as few as 8

    @property
    def stage(self) -> Size:
        return _turned(self.block) if self.swapped else self.block

    @classmethod
    def of(cls, hardware: Hardware, item: Task, settings: BlockSettings) -> Self | Refusal:
        """`settings` shared out as Triton's compiler would, if the strategy allows that."""
        block, planes = settings.block, CubePlanes(settings.planes, hardware.plane_width)
        wanted, group = item.strategy.product, group_instruction(hardware)
        matrix = item.allows_matrix_unit and item.type.feature in hardware.features
        if block.k * item.problem.element_bytes < 32:
            return refuse("an instruction is 32 bytes deep")
        if wanted == Arithmetic.UNIT or not matrix:
            down, across = _squarest(planes.threads, block.m, block.n)
            return cls(block, planes, "unit", (down, across), block.n // across).checked()
        if wanted != Arithmetic.MMA and group and block.m >= 64 and planes.count in (4, 8):
            down = min(planes.count, block.m // 16)
            across = planes.count // down
            return cls(block, planes, group, (down, across), block.n // across).checked()
        if wanted == Arithmetic.CMMA:
            return refuse(f"{group} needs 64 rows or more, and 4 or 8 planes")
        return cls(
            block, planes, "mma", _squarest(planes.count, block.m // 16, block.n // 8), 8
        ).checked()

    @classmethod
    def swapping(cls, hardware: Hardware, item: Task, settings: BlockSettings) -> Self | Refusal:
        """As `of`, for the transposed product."""
        turned = cls.of(hardware, item, BlockSettings(_turned(settings.block), settings.planes))
        if isinstance(turned, Refusal):
            return turned
        is_tall = settings.block.m > MOST_SWAPPED_ROWS and not item.codes
        if turned.instruction not in GROUP_INSTRUCTIONS or is_tall:
            return refuse("swapped operands need cmma, at most 64 rows and at least 64 columns")
        if not (item.type.reads_across_k or item.is_along_k):
            return refuse("only 16-bit operands can be swapped unless both run along K")
        if turned.tile_n < _NARROWEST[turned.instruction]:
            return refuse(f"{turned.instruction} cannot take so few rows")
        return replace(turned, swapped=True)

    @classmethod
    def read(cls, hardware: Hardware, item: Task, blueprint: Blueprint) -> Self:
        """The product for a tiling's block and number of planes."""
        tiling, swapped = blueprint.tiling, blueprint.knobs.get("swapped") is True
        assert tiling is not None
        block, owners = tiling.elements(Level.STAGE), tiling.partitions_per_stage
        rows = BLOCK_SIDES[0] if swapped and block.m == _NARROWEST["wgmma"] else block.m
        if any(side not in BLOCK_SIDES for side in (rows, block.n, block.k)):
            raise refuse(f"each side of a stage must be one of {BLOCK_SIDES}, not {block}")
        planes = owners / hardware.plane_width if tiling.tile.k == 1 else owners
        if planes not in PLANE_COUNTS:
            raise Refusal(Cause.THREADS, f"a stage must have one of {PLANE_COUNTS} planes")
        share = cls.swapping if swapped else cls.of
        product = accepted(share(hardware, item, BlockSettings(block, int(planes))))
        return accepted(product.format_refusal(item) or product)

    def format_refusal(self, item: Task) -> Refusal | None:
        stage, codes, scales = self.stage, item.codes, item.scales
        if scales and scales.depth % stage.k:
            return refuse(
                f"a step of {stage.k} would span two scales, which are {scales.depth} deep"
            )
        if scales and scales.in_blocks and stage.n > scales.depth:
            return refuse(f"a stage may not span two scales, which are {scales.depth} wide")
        if codes and stage.k < codes.per_chunk:
            return refuse(f"{codes.format} is decoded {codes.per_chunk} codes at a time")
        if codes and self.instruction in GROUP_INSTRUCTIONS and not self.swapped:
            return refuse("cmma takes a decoded weight as its first operand: it must be swapped")
        return None

    def shared_as(self, planes: Size, tile: Size) -> Self | Refusal:
        """With a tiling's own grid of planes and instruction."""
        if self.swapped:
            planes, tile = _turned(planes), _turned(tile)
        return replace(self, owners=(planes.m, planes.n), tile_n=tile.n).checked()

    def checked(self) -> Self | Refusal:
        down, across = self.owners
        least_rows, least_cols = (1, 1) if self.instruction == "unit" else (16, 8)
        if self.block.m < down * least_rows or self.block.n < across * max(self.tile_n, least_cols):
            return Refusal(Cause.THREADS, f"a {self.block} block leaves some of its planes no work")
        if self.instruction == "wgmma" and (down % 4 or self.tile_n % 8):
            return refuse("wgmma takes planes in fours along M, and columns in eights")
        if self.instruction == "mma" and self.tile_n != 8:
            return refuse("mma.sync's tile is 16x8x16")
        return self

    @cache  # noqa: B019 (there are a few thousand products, which all strategies share)
    def tiling(self, global_partition: GlobalPartition) -> TilingScheme:
        down, across = self.owners
        rows, cols = self.block.m // down, self.block.n // across
        # For a group instruction, the tile is one plane's part of it.
        tile = Size(rows, cols, 1) if self.instruction == "unit" else Size(16, self.tile_n, 16)
        partition = Size(rows // tile.m, cols // tile.n, self.block.k // tile.k)
        levels = (tile, partition, Size(down, across, 1))
        tile, partition, stage = map(_turned, levels) if self.swapped else levels
        return TilingScheme(tile, partition, stage, global_partition)

    def promotes(self, item: Task) -> bool:
        """Whether each step's sums are moved out: to be scaled, or as wgmma's of fp8 are short."""
        problem = item.problem
        return bool(item.scales) or (
            self.instruction == "wgmma"
            and problem.in_type.has_short_sums
            and problem.precision != "fast"
        )

    def registers(self, item: Task) -> int:
        """One thread's sums, and the operands that it holds while it multiplies."""
        sums = ceil_div(self.block.m * self.block.n, self.planes.threads)
        sides = self.block.m // self.owners[0] + self.block.n // self.owners[1]
        sums *= 1 + self.promotes(item)
        if self.instruction == "unit":
            return sums + sides * self.block.k // 2
        if self.instruction == "mma":
            if item.codes:  # a whole step is decoded at once, on AMD's cards through fp32
                decoded = self.block.n // self.owners[1] * self.block.k // self.planes.width
                sums += decoded // 4 if self.planes.width == 32 else decoded
            if item.problem.zero_points:  # it sums its rows of A as well
                sums += self.block.m // self.owners[0] * self.block.k // 96
            return sums + sides * min(self.block.k, 32) * 16 // self.planes.width // 32
        if self.instruction == "tcgen05" and not item.scales:
            sums = 0  # they are in tensor memory
        if not item.codes:
            return sums
        # A whole step of the weight is decoded before any is multiplied.
        decoded = self.block.m // self.owners[0] * self.block.k * item.problem.element_bytes
        if item.problem.zero_points:  # and some of A is widened, to be summed
            sums += self.block.n * self.block.k // self.planes.threads // 4
        return sums + decoded // 4 // self.planes.width * 3 // 2

    @classmethod
    def settings(cls, hardware: Hardware) -> tuple[BlockSettings, ...]:
        return block_settings()

    @classmethod
    def admits(cls, item: Task) -> Refusal | None:
        wanted = item.strategy.product
        if wanted in (Arithmetic.CMMA, Arithmetic.MMA) and not item.allows_matrix_unit:
            return Refusal(Cause.PRECISION, "tensor cores cannot multiply IEEE fp32")
        if wanted == Arithmetic.CMMA and item.codes and not item.strategy.is_deep:
            return Refusal(Cause.DTYPE, "cmma decodes a weight only from an asynchronous ring")
        if wanted == Arithmetic.UNIT and item.problem.in_type.is_quantized:
            return Refusal(Cause.DTYPE, "8-bit inputs need tensor cores")
        return None

    @classmethod
    def candidates(cls, hardware: Hardware, item: Task, settings: BlockSettings) -> Iterator[Self]:
        block, problem = settings.block, item.problem
        # Strided loading is cyclic until a tile has two lines for each thread.
        least_k = 64 if item.strategy.rhs == Division.STRIDED else 32
        group = group_instruction(hardware)
        least_m = 128 if group == "tcgen05" and item.strategy.needs_gluon else 64
        for side, extent, least in (
            (block.m, problem.m, least_m),
            (block.n, problem.n, 32),
            (block.k, problem.k, least_k),
        ):
            if side > least and side > next_power_of_two(extent):
                return
        stage = cls.of(hardware, item, settings)
        if not (isinstance(stage, Refusal) or stage.format_refusal(item)):
            yield stage
        rows = max(BLOCK_SIDES[0], next_power_of_two(problem.m))
        suits = block.m <= rows if item.codes else block.m == rows < least_m
        if group and suits and item.strategy.is_deep:
            # Threads that load share a tile out, which takes more than 8 lines.
            boxed = item.strategy.transport == Transport.TMA and item.strategy.needs_gluon
            boxed &= problem.a_layout == "row"
            fewest = max(_NARROWEST[group], next_power_of_two(problem.m))
            rows = min(fewest, block.m) if boxed else block.m
            settings = BlockSettings(Size(rows, block.n, block.k), settings.planes)
            stage = cls.swapping(hardware, item, settings)
            if not (isinstance(stage, Refusal) or stage.format_refusal(item)):
                yield stage

    def vectorize(self, cube_space: Size, vectorization: Vectorization) -> None:
        vectorization.divides("out", self.stage.n)

    def estimate(
        self, item: Task, cube_space: Size, planes: CubePlanes, estimate: KernelEstimate
    ) -> None:
        block, (down, across) = self.block, self.owners
        rows, cols = round_up(cube_space.m, self.stage.m), round_up(cube_space.n, self.stage.n)
        estimate.instruction = self.instruction
        estimate.operations = 2 * rows * cols * round_up(cube_space.k, block.k)
        # Each owner reads its own rows of A and columns of B. Planes of a group read B once
        # between them, and the threads of a plane get a broadcast.
        if self.instruction == "unit":
            down, across = _squarest(planes.count, block.m, block.n)
        elif self.instruction == "tcgen05":
            down, across = ceil_div(block.m, 128), 1
        elif self.instruction != "mma":
            down = ceil_div(down, 4)
        size = 4 if self.instruction == "unit" else item.problem.element_bytes
        per_step = (block.m * across + block.n * down) * block.k * size
        if item.codes and self.instruction != "unit":  # each owner fetches codes, not floats
            lines = block.m * across if self.swapped else block.n * down
            per_step -= int(lines * block.k * (size - item.b_bytes))
        estimate.fetched_bytes = per_step * estimate.steps
        estimate.exposed_sums += block.m * block.n * estimate.steps * self.promotes(item)
        if item.problem.zero_points:  # each element of A is widened and added
            estimate.exposed_sums += 3 * self.stage.m * block.k * estimate.steps
        estimate.registers += self.registers(item)


@dataclass(frozen=True)
class TiledKernel(GpuKernel):
    """One that is built around a `StageProduct`."""

    DECLINE: ClassVar[str] = StageProduct.DECLINE

    product: StageProduct

    def tiling(self, global_partition: GlobalPartition) -> TilingScheme:
        return self.product.tiling(global_partition)

    @property
    def instruction(self) -> str:
        return self.product.instruction

    @property
    def decoders(self) -> int:
        return 1 if self.instruction == "unit" else self.product.owners[self.product.swapped]

    @property
    def knobs(self) -> Knobs:
        return {"swapped": True} if self.product.swapped else {}

    @classmethod
    def settings(cls, hardware: Hardware) -> Sequence[BlockSettings]:
        return StageProduct.settings(hardware)

    @classmethod
    def admits(cls, item: Task) -> Refusal | None:
        return StageProduct.admits(item)

    def vectorize(self, cube_space: Size, vectorization: Vectorization) -> None:
        super().vectorize(cube_space, vectorization)
        self.product.vectorize(cube_space, vectorization)

    def walk_fields(self, placement: Placement) -> dict[str, Any]:
        return {"swapped": self.product.swapped, "promoted": self.product.promotes(self.task)}
