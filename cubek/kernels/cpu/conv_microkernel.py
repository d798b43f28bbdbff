"""A forward convolution as the blocked product, with its input gathered as it is packed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import ClassVar, Self

from cubek.core.errors import Refusal
from cubek.core.fields import MAX_EXTENT
from cubek.core.hardware import Hardware
from cubek.core.microkernel import CubePlanes, KernelEstimate, Microkernel
from cubek.core.tiling import Size, ceil_div
from cubek.core.vectorization import Vectorization
from cubek.kernels.cpu.microkernel import (
    FLOAT_BYTES,
    BlockedGemm,
    BlockSettings,
    RegisterTile,
    call_refusal,
)
from cubek.ops.conv.problem import ConvProblem
from cubek.ops.matmul.problem import MatmulProblem


@dataclass(frozen=True)
class ImplicitProduct:
    """The product whose C is the output as it lies, so that tiles are stored as in a matmul.

    A contiguous output is weight x input, filters down and positions across, for each image and
    group. A channels-last one is input x weight, positions down and filters across, for each group.
    """

    problem: ConvProblem
    product: MatmulProblem
    filters_down: bool

    @staticmethod
    @lru_cache(maxsize=8)  # asked for again with each of a problem's candidates
    def of(problem: ConvProblem) -> "ImplicitProduct":
        x, _, out = problem.tensors
        filters, depth = problem.group_outputs, problem.taps * problem.group_inputs
        if out.channels_last:
            sizes, batch, b_layout = (problem.positions, filters), problem.groups, "col"
        else:
            sizes, batch = (filters, out.pixels), min(x.shape[0] * problem.groups, MAX_EXTENT)
            b_layout = "col" if x.channels_last else "row"
        gemm = MatmulProblem(*sizes, depth, batch=batch, b_layout=b_layout)
        return ImplicitProduct(problem, gemm, not out.channels_last)

    def lie_ready(self, tile: RegisterTile) -> tuple[bool, bool]:
        """Whether the layouts let `tile` read A and B in place. The input must be pointwise."""
        channels_last = self.problem.tensors[0].channels_last
        if self.filters_down:
            return True, channels_last == tile.along_k
        return channels_last, tile.along_k

    def packs_input(self, kernel: BlockedGemm) -> bool:
        return kernel.pack_b if self.filters_down else kernel.pack_a

    @property
    def gathers(self) -> bool:
        """Whether the input is anything but a strided matrix."""
        is_matrix = self.filters_down or self.problem.tensors[0].channels_last
        return not (self.problem.is_pointwise and is_matrix)


@dataclass(frozen=True)
class GatheringTile(RegisterTile):
    """The same tile, in a library that holds the gathering too."""

    @property
    def defines(self) -> dict[str, int]:
        return super().defines | {"CONV": True}


def thin_cols(tile: RegisterTile, cols: int, depth: int) -> int:
    """The columns past the last whole vector, where gemm.c takes them as dot products."""
    lanes = tile.isa.lanes
    is_thin = not tile.along_k and cols % lanes <= lanes // 4 and depth >= 4 * lanes
    return cols % lanes if is_thin else 0


@dataclass(frozen=True)
class BlockedConv(Microkernel[ImplicitProduct, BlockSettings]):
    """A `BlockedGemm` that packs A a sliver at a time, and gathers whichever is the input."""

    DECLINE: ClassVar[str] = BlockedGemm.DECLINE

    gemm: BlockedGemm

    @classmethod
    def settings(cls, hardware: Hardware) -> list[BlockSettings]:
        return [each for each in BlockedGemm.settings(hardware) if not each.is_streaming]

    @classmethod
    def admits(cls, item: ImplicitProduct) -> Refusal | None:
        return call_refusal(item.problem)

    @classmethod
    def candidates(
        cls, hardware: Hardware, item: ImplicitProduct, settings: BlockSettings
    ) -> Iterator[Self]:
        for tile in GatheringTile.candidates(hardware, item.product, settings.tile):
            a_ready, b_ready = item.lie_ready(tile)
            # A copy of what lies ready pays only for a B whose rows are far apart.
            b_choices = (not b_ready,) if tile.along_k or not b_ready else (False, True)
            for pack_a, pack_b in product((not a_ready,), b_choices):
                if item.gathers:
                    pack_a, pack_b = pack_a or not item.filters_down, pack_b or item.filters_down
                block = settings.block(hardware, item.product, tile, pack_b)
                yield cls(BlockedGemm(tile, block, pack_a, pack_b))

    def vectorize(self, cube_space: Size, vectorization: Vectorization) -> None:
        self.gemm.vectorize(cube_space, vectorization)

    def estimate(
        self, item: ImplicitProduct, cube_space: Size, planes: CubePlanes, estimate: KernelEstimate
    ) -> None:
        gemm, tile = self.gemm, self.gemm.tile
        gemm.estimate(item.product, cube_space, planes, estimate)
        again = ceil_div(cube_space.n, gemm.block.n) - 1  # each block of B packs the slivers anew
        estimate.packed_bytes += gemm.pack_a * again * cube_space.m * cube_space.k * FLOAT_BYTES
        if thin := thin_cols(tile, cube_space.n, min(gemm.block.k, cube_space.k)):
            padded = cube_space.n - thin + tile.isa.lanes
            # A dot product loads both its operands, and so costs about two columns.
            estimate.operations = estimate.operations * (cube_space.n + thin) // padded
