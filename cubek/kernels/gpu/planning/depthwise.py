"""The microkernel of a depthwise convolution, whose product would be one column wide."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import ClassVar, Self

from cubek.core.blueprint import Blueprint, Requirements
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.microkernel import CubePlanes, KernelEstimate
from cubek.core.tiling import (
    GlobalPartition,
    Level,
    Size,
    TilingScheme,
    ceil_div,
    next_power_of_two,
)
from cubek.core.vectorization import Vectorization
from cubek.kernels.gpu.planning.kernel import (
    BARRIER_BYTES,
    OTHER_REGISTERS,
    BlockSettings,
    GpuKernel,
    Task,
    refuse,
)
from cubek.kernels.gpu.planning.lowering import Lowering, runs_along_channels

_PLANES = 4
_CHANNELS = (32, 64, 16, 8, 4)
_TILE_ELEMENTS = (2048, 1024, 4096)
_UNROLLED_TAPS = (9, 7, 5, 4, 3, 2, 1)


@cache
def _blocks(weight_grad: bool) -> tuple[BlockSettings, ...]:
    """Pixels by channels by unrolled taps; for a weight gradient, filters by one tap by pixels."""
    tiles = [(size // channels, channels) for size, channels in product(_TILE_ELEMENTS, _CHANNELS)]
    if weight_grad:
        return tuple(BlockSettings(Size(filters, 1, pixels), _PLANES) for pixels, filters in tiles)
    return tuple(
        BlockSettings(Size(*tile, taps), _PLANES) for tile, taps in product(tiles, _UNROLLED_TAPS)
    )


def _lowering(item: Task) -> Lowering:
    assert item.lowering is not None
    return item.lowering


@dataclass(frozen=True)
class DepthwiseConv(GpuKernel):
    DECLINE: ClassVar[str] = "no block suits this problem"
    COMPILER_PICKS: ClassVar[tuple[str, ...]] = ("tile", "partition")

    @classmethod
    def read(cls, hardware: Hardware, item: Task, blueprint: Blueprint) -> Self | Refusal:
        assert blueprint.tiling is not None
        block = blueprint.tiling.elements(Level.STAGE)
        planes = blueprint.tiling.partitions_per_stage
        if BlockSettings(block, planes) not in _blocks(bool(_lowering(item).windowed)):
            return refuse(f"for this pass, it has no {block} block on {planes} planes")
        return cls(item, block, CubePlanes(planes, hardware.plane_width), blueprint.pipeline_depth)

    def tiling(self, global_partition: GlobalPartition) -> TilingScheme:
        block, planes = self.block, self.planes.count
        tile = Size(block.m // planes, block.n, 1)
        return TilingScheme(tile, Size(1, 1, block.k), Size(planes, 1, 1), global_partition)

    @property
    def tile(self) -> tuple[int, int]:
        """The pixels and the channels that one load covers."""
        block = self.block
        return (block.k, block.m) if _lowering(self.task).windowed else (block.m, block.n)

    @property
    def instruction(self) -> str:
        return "unit"

    @property
    def buffer_bytes(self) -> int:
        # Operands in different memory formats pass through shared memory, as fp32.
        return 4 * self.tile[0] * self.tile[1] + BARRIER_BYTES

    @property
    def needs(self) -> Requirements:
        return Requirements(depthwise=True)

    @classmethod
    def settings(cls, hardware: Hardware) -> Sequence[BlockSettings]:
        return _blocks(False) + _blocks(True)

    @classmethod
    def admits(cls, item: Task) -> Refusal | None:
        if _lowering(item).conv.is_depthwise:
            return None
        return Refusal(Cause.CALL, "it needs one input channel in each group")

    @classmethod
    def candidates(cls, hardware: Hardware, item: Task, settings: BlockSettings) -> Iterator[Self]:
        problem, weight_grad = item.problem, bool(_lowering(item).windowed)
        if settings not in _blocks(weight_grad):
            return
        kernel = cls(item, settings.block, CubePlanes(settings.planes, hardware.plane_width), 1)
        channels = problem.m if weight_grad else problem.n
        unrolled = [taps for taps in _UNROLLED_TAPS if problem.k % taps == 0][:2]
        if kernel.tile[1] <= max(min(_CHANNELS), next_power_of_two(channels)) and (
            weight_grad or settings.block.k in unrolled
        ):
            yield kernel

    def vectorize(self, cube_space: Size, vectorization: Vectorization) -> None:
        for operand in "ab":
            vectorization.divides(operand, self.tile[1])

    def estimate(
        self, item: Task, cube_space: Size, planes: CubePlanes, estimate: KernelEstimate
    ) -> None:
        lowering, (pixels, channels) = _lowering(item), self.tile
        tiles = 2 if lowering.windowed else self.block.k
        elements, size = pixels * channels, item.problem.element_bytes
        along_channels = runs_along_channels(lowering.sources[lowering.windowed].tensor)
        estimate.steps = ceil_div(cube_space.k, self.block.k)
        estimate.barriers_per_step = 0
        estimate.run_bytes = size * (channels if along_channels else min(pixels, lowering.grid[-1]))
        estimate.loads_per_step = tiles * elements / self.widths.width("a") / planes.threads
        estimate.loaded_bytes = estimate.steps * tiles * elements * size
        estimate.instruction = "unit"
        # Each term is converted as well as multiplied.
        estimate.operations = 4 * estimate.steps * tiles * elements
        estimate.registers = OTHER_REGISTERS + 3 * elements // planes.threads
