"""The microkernel that spells its staging out, for Gluon: who loads what, into which buffer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar, Self

from cubek.core.blueprint import Blueprint, Requirements
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.microkernel import CubePlanes, KernelEstimate
from cubek.core.tiling import GlobalPartition, Size, TilingScheme, ceil_div, round_up
from cubek.core.vectorization import Vectorization
from cubek.kernels.gpu.planning.division import LANES, ThreadLayout, divide
from cubek.kernels.gpu.planning.kernel import BARRIER_BYTES, BlockSettings, GpuKernel, Task, refuse
from cubek.kernels.gpu.planning.product import StageProduct, block_settings
from cubek.kernels.gpu.planning.strategy import Buffering, Transport

SWIZZLES = (32, 64, 128)

_ELEMENT_BYTES = 2
_WIDEST_VECTOR = 8
_ASYNC_DEPTHS = (3, 4)
_MAX_LOADER_LOADS = 32  # by one loader thread in a step; each holds an address and a mask
_MAX_LOADER_REGISTERS = 168


@cache
def _settings() -> tuple[BlockSettings, ...]:
    """Specialized planes come in fours, and a swizzled line holds 64 elements."""
    return tuple(s for s in block_settings() if s.planes >= 4 and s.block.k in (32, 64, 128))


@dataclass(frozen=True)
class ExplicitMatmul(GpuKernel):
    DECLINE: ClassVar[str] = "no block suits both this problem and this way of loading"
    COMPILER_PICKS: ClassVar[tuple[str, ...]] = ()

    product: StageProduct
    swizzle_bytes: int  # the widest; a tile with shorter lines takes their length

    @classmethod
    def around(
        cls, item: Task, product: StageProduct, depth: int, swizzle_bytes: int | None = None
    ) -> Self | Refusal:
        if item.strategy.buffering == Buffering.ORDERED and product.owners[1] > 1:
            return refuse("ordered loading needs all planes along M: stage.n must be 1")
        if item.strategy.buffering == Buffering.SPECIALIZED and product.planes.count not in (4, 8):
            return refuse("specialized kernels multiply on 4 or 8 planes")
        run = max(shape[1] for shape in _tile_shapes(item, product.block))
        widest = min(SWIZZLES[-1], run * _ELEMENT_BYTES)
        if swizzle_bytes is not None and (swizzle_bytes not in SWIZZLES or swizzle_bytes > widest):
            return refuse(f"the knob swizzle_bytes must be one of {SWIZZLES}, up to {widest} here")
        kernel = cls(item, product.block, product.planes, depth, product, swizzle_bytes or widest)
        if item.strategy.transport != Transport.TMA:
            # At the widest vectors too, so that a better aligned call can borrow it.
            for layout in (*kernel.divided(), *kernel.divided(_WIDEST_VECTOR)):
                if isinstance(layout, str):
                    return refuse(layout)
        return kernel

    @classmethod
    def read(cls, hardware: Hardware, item: Task, blueprint: Blueprint) -> Self | Refusal:
        tiling, swizzle = blueprint.tiling, blueprint.knobs.get("swizzle_bytes")
        assert tiling is not None
        product = StageProduct.read(hardware, item, tiling)
        if not isinstance(product, Refusal):
            product = product.shared_as((tiling.stage.m, tiling.stage.n), tiling.tile.n)
        if isinstance(product, Refusal):
            return product
        return cls.around(
            item, product, blueprint.pipeline_depth, swizzle if type(swizzle) is int else 0
        )

    def tiling(self, global_partition: GlobalPartition) -> TilingScheme:
        return self.product.tiling(global_partition)

    @property
    def instruction(self) -> str:
        return self.product.instruction

    @property
    def knobs(self) -> dict[str, int | str | bool]:
        return {"swizzle_bytes": self.swizzle_bytes}

    @property
    def needs(self) -> Requirements:
        # Which threads load what holds for these layouts and widths only.
        problem = self.task.problem
        return Requirements(a_layout=problem.a_layout, b_layout=problem.b_layout)

    @property
    def loader_planes(self) -> int:
        """The planes that only load. One is enough to drive TMA."""
        if self.task.strategy.buffering != Buffering.SPECIALIZED:
            return 0
        return 1 if self.task.strategy.transport == Transport.TMA else 4

    @property
    def threads(self) -> int:
        return self.planes.threads + 4 * LANES * (self.loader_planes > 0)

    @property
    def loader_registers(self) -> int:
        if not self.loader_planes:
            return 0
        loads = self.loads_per_step(self.loader_planes * LANES)
        return min(_MAX_LOADER_REGISTERS, round_up(40 + round(4 * loads), 8))

    @property
    def buffers(self) -> tuple[int, int]:
        return (1 if self.task.strategy.buffering == Buffering.ORDERED else self.depth), self.depth

    @property
    def buffer_bytes(self) -> int:
        lines = self.block.m * self.buffers[0] + self.block.n * self.buffers[1]
        return lines * self.block.k * _ELEMENT_BYTES + 2 * BARRIER_BYTES

    def shared_bytes(self, several_stages: bool) -> int:
        # The loaders may be at work for as long as the cube lives.
        return super().shared_bytes(several_stages or self.loader_planes > 0)

    def swizzles(self) -> list[int]:
        shapes = _tile_shapes(self.task, self.block)
        return [min(self.swizzle_bytes, run * _ELEMENT_BYTES) for _, run in shapes]

    def divided(self, vector: int | None = None) -> list[ThreadLayout | str]:
        """How A's tile and B's are shared among the threads that load them."""
        strategy, planes = self.task.strategy, self.loader_planes or self.planes.count
        shapes, by_rows = _tile_shapes(self.task, self.block), self.task.problem.a_layout == "row"
        return [
            divide(division, *shape, vector or self.widths.width(operand), planes, by_rows)
            for operand, division, shape in zip(
                "ab", (strategy.lhs, strategy.rhs), shapes, strict=True
            )
        ]

    @classmethod
    def settings(cls, hardware: Hardware) -> Sequence[BlockSettings]:
        return _settings()

    @classmethod
    def admits(cls, item: Task) -> Refusal | None:
        if item.problem.element_bytes != _ELEMENT_BYTES:
            return StageProduct.admits(item) or Refusal(
                Cause.DTYPE, "its tiles are laid out for 16 bits"
            )
        return None

    @classmethod
    def candidates(cls, hardware: Hardware, item: Task, settings: BlockSettings) -> Iterator[Self]:
        strategy, steps = item.strategy, ceil_div(item.problem.k, settings.block.k)
        depths = [depth for depth in _ASYNC_DEPTHS if depth <= steps] or [2]
        if strategy.buffering == Buffering.SIMPLE:
            depths = [1]
        elif strategy.transport == Transport.SYNC:
            depths = [2]
        for usual in StageProduct.candidates(hardware, item, settings):
            product: StageProduct | Refusal = usual
            if strategy.buffering == Buffering.ORDERED and usual.instruction == "mma":
                product = usual.shared_as((settings.planes, 1), usual.tile_n)
            if isinstance(product, Refusal):
                continue
            if isinstance(kernel := cls.around(item, product, depths[0]), Refusal):
                continue
            loaders = kernel.loader_planes * LANES
            if not loaders or kernel.loads_per_step(loaders) <= _MAX_LOADER_LOADS:
                yield kernel
                yield from (replace(kernel, depth=depth) for depth in depths[1:])

    def vectorize(self, cube_space: Size, vectorization: Vectorization) -> None:
        super().vectorize(cube_space, vectorization)
        self.product.vectorize(cube_space, vectorization)

    def estimate(
        self, item: Task, cube_space: Size, planes: CubePlanes, estimate: KernelEstimate
    ) -> None:
        self.count_staging(cube_space, estimate)
        strategy = item.strategy
        # A specialized kernel keeps a buffer until the product after its own has begun.
        estimate.steps_ahead = self.depth - 1 - 0.5 * (self.loader_planes > 0)
        estimate.loader_registers = self.loader_registers
        if not self.loader_planes:
            # These walks let each product drain before they go on.
            estimate.barriers_per_step = 2 + (strategy.buffering != Buffering.DOUBLE)
            # A load holds its address; a copy also its buffer's, and how much to fill with zeros.
            each = 3.5 if strategy.transport == Transport.ASYNC else 2
            estimate.registers += round(each * estimate.loads_per_step)
        if strategy.transport == Transport.SYNC:
            estimate.registers += round(
                max(self.stage_bytes / 4 / planes.threads, estimate.loads_per_step)
            )
            estimate.packed_bytes = estimate.loaded_bytes
        self.product.estimate(item, cube_space, planes, estimate)
        if self.instruction == "mma":  # a whole step's operands are read before any is used
            sides = self.block.m // self.product.owners[0] + self.block.n // self.product.owners[1]
            estimate.registers += sides * (self.block.k - 32) // 128


def _tile_shapes(item: Task, block: Size) -> tuple[tuple[int, int], tuple[int, int]]:
    """A's and B's tiles as memory holds them: (lines, run)."""
    return (
        (block.m, block.k) if item.problem.a_layout == "row" else (block.k, block.m),
        (block.k, block.n) if item.problem.b_layout == "row" else (block.n, block.k),
    )
