"""The microkernel that leaves the staging of its operands to Triton's compiler."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from cubek.core.blueprint import Blueprint, Requirements
from cubek.core.errors import Refusal
from cubek.core.hardware import Hardware
from cubek.core.microkernel import CubePlanes, KernelEstimate
from cubek.core.tiling import GlobalPartition, Size, TilingScheme, ceil_div
from cubek.core.vectorization import Vectorization
from cubek.kernels.gpu.planning.kernel import (
    ASYNC_COPY_BYTES,
    BARRIER_BYTES,
    BlockSettings,
    GpuKernel,
    Task,
)
from cubek.kernels.gpu.planning.product import GROUP_INSTRUCTIONS, StageProduct
from cubek.kernels.gpu.planning.strategy import Buffering, Transport

_ASYNC_DEPTHS = (3, 4, 5, 2, 6)
_REGISTER_DEPTHS = (2, 3)


@dataclass(frozen=True)
class StagedMatmul(GpuKernel):
    DECLINE: ClassVar[str] = StageProduct.DECLINE

    product: StageProduct
    copies: str  # how the compiler pipelines pointer loads here: "async", "registers" or "none"

    @classmethod
    def around(cls, hardware: Hardware, item: Task, product: StageProduct, depth: int) -> Self:
        aligned = min(item.problem.a_align_bytes, item.problem.b_align_bytes)
        if item.strategy.transport == Transport.SYNC or not hardware.arch.startswith("sm_"):
            copies = "registers"
        else:
            copies = (
                "async"
                if aligned >= ASYNC_COPY_BYTES and "async_copy" in hardware.features
                else "none"
            )
        return cls(item, product.block, product.planes, depth, product, copies)

    @classmethod
    def read(cls, hardware: Hardware, item: Task, blueprint: Blueprint) -> Self | Refusal:
        assert blueprint.tiling is not None
        product = StageProduct.read(hardware, item, blueprint.tiling)
        if isinstance(product, Refusal):
            return product
        return cls.around(hardware, item, product, blueprint.pipeline_depth)

    def tiling(self, global_partition: GlobalPartition) -> TilingScheme:
        return self.product.tiling(global_partition)

    @property
    def instruction(self) -> str:
        return self.product.instruction

    @property
    def needs(self) -> Requirements:
        needs, problem = Requirements(), self.task.problem
        if self.instruction != "unit" and problem.element_bytes != 2:
            # Another layout might have to be turned, in a buffer that is not counted.
            needs = Requirements(a_layout=problem.a_layout, b_layout=problem.b_layout)
        if self.depth > 2 and self.copies != "registers":
            # Without asynchronous copies, every depth compiles to the same code.
            needs = replace(needs, features=("async_copy",), align_bytes=ASYNC_COPY_BYTES)
        return needs

    @property
    def buffer_bytes(self) -> int:
        size = self.task.problem.element_bytes
        # Group instructions read a stage in place, so the one in use keeps its buffer.
        in_place = self.instruction in GROUP_INSTRUCTIONS
        staged = (self.depth if in_place else max(1, self.depth - 1)) * self.stage_bytes
        if self.instruction == "unit" and size < 4:
            staged = 2 * self.stage_bytes + staged * (
                self.task.strategy.transport != Transport.SYNC
            )
        elif in_place and size != 2 and not self._is_along_k:
            staged += self.stage_bytes  # only 16-bit tiles can be read across K; others are turned
        return staged + BARRIER_BYTES * (in_place or self.task.strategy.transport == Transport.TMA)

    @property
    def _is_along_k(self) -> bool:
        return (self.task.problem.a_layout, self.task.problem.b_layout) == ("row", "col")

    @property
    def narrows_copies(self) -> bool:
        if self.copies != "async" or self.task.strategy.transport == Transport.TMA:
            return False
        block, widths = self.block, self.widths
        vectors = min(block.m / widths.width("a"), block.n / widths.width("b")) * block.k
        return vectors < self.threads

    @classmethod
    def settings(cls, hardware: Hardware) -> Sequence[BlockSettings]:
        return StageProduct.settings(hardware)

    @classmethod
    def admits(cls, item: Task) -> Refusal | None:
        return StageProduct.admits(item)

    @classmethod
    def candidates(cls, hardware: Hardware, item: Task, settings: BlockSettings) -> Iterator[Self]:
        steps = ceil_div(item.problem.k, settings.block.k)
        for product in StageProduct.candidates(hardware, item, settings):
            double = cls.around(hardware, item, product, 2)
            depths: Sequence[int] = _ASYNC_DEPTHS if double.copies == "async" else _REGISTER_DEPTHS
            if item.strategy.buffering == Buffering.SIMPLE:
                depths = (1,)
            elif item.strategy.transport == Transport.SYNC or double.copies == "none":
                depths = (2,)  # any other is the same code
            for depth in depths:
                if depth <= steps + 1:
                    yield cls.around(hardware, item, product, depth)

    def vectorize(self, cube_space: Size, vectorization: Vectorization) -> None:
        super().vectorize(cube_space, vectorization)
        self.product.vectorize(cube_space, vectorization)

    def estimate(
        self, item: Task, cube_space: Size, planes: CubePlanes, estimate: KernelEstimate
    ) -> None:
        self.count_staging(cube_space, estimate)
        ahead = 0 if self.copies == "none" else self.depth - 1
        # The compiler refills a buffer only once the product that reads it is over.
        estimate.steps_ahead = max(0, ahead - 0.5 * (self.copies == "async"))
        estimate.registers += round(2 * estimate.loads_per_step)
        if item.strategy.transport != Transport.TMA and (self.copies != "async" or not ahead):
            held = max(self.stage_bytes / 4 / planes.threads, estimate.loads_per_step)
            # Unless they must outlast a product, loads share the registers of its operands.
            estimate.registers += round(held * (ahead or 0.5))
            estimate.packed_bytes = estimate.loaded_bytes
        self.product.estimate(item, cube_space, planes, estimate)
