"""The microkernel that spells its staging out, for Gluon: who loads what, into which buffer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, Self

from cubek.core.blueprint import Blueprint, Requirements
from cubek.core.cached import cached_property
from cubek.core.errors import Cause, Refusal
from cubek.core.fields import FULL_ALIGN_BYTES
from cubek.core.hardware import Hardware
from cubek.core.microkernel import CubePlanes, KernelEstimate
from cubek.core.routine import accepted, refuse
from cubek.core.tiling import Size, ceil_div
from cubek.kernels.gpu.constexprs import OperandForm, OutputForm
from cubek.kernels.gpu.planning.division import LANES, ThreadLayout, cyclic, divide
from cubek.kernels.gpu.planning.kernel import BARRIER_BYTES, BlockSettings, Task
from cubek.kernels.gpu.planning.placement import Knobs, Placement
from cubek.kernels.gpu.planning.product import StageProduct, TiledKernel, block_settings
from cubek.kernels.gpu.planning.strategy import Buffering, Transport

SWIZZLES = (32, 64, 128)

_STEP_BYTES = (64, 128, 256)  # from half of a swizzled line to two
_ASYNC_DEPTHS = (3, 4, 6)
_INSTRUCTION_BYTES = 32  # along K


def _is_too_wide(item: Task, product: StageProduct) -> bool:
    return product.instruction == "wgmma" and product.tile_n > item.type.widest_wgmma


@cache
def _settings() -> tuple[BlockSettings, ...]:
    """Specialized planes come in fours."""
    return tuple(s for s in block_settings() if s.planes >= 4 and s.block.k >= 32)


@dataclass(frozen=True)
class ExplicitMatmul(TiledKernel):
    """The same planes load a ring of buffers and multiply it."""

    DECLINE: ClassVar[str] = "no block suits both this problem and this way of loading"
    COMPILER_PICKS: ClassVar[tuple[str, ...]] = ()
    KNOBS: ClassVar[dict[str, str]] = {"swizzle_bytes": "32, 64 or 128", "swapped": "true"}

    swizzle_bytes: int  # the widest; a tile with shorter lines takes their length
    cubes: int = 1  # of a cluster, which lie along M

    @classmethod
    def arranged(cls, knobs: Knobs) -> dict[str, Any]:
        """The fields that a subclass adds, as `knobs` set them."""
        return {}

    @classmethod
    def around(
        cls, item: Task, product: StageProduct, depth: int, swizzle_bytes: int | None, knobs: Knobs
    ) -> Self | Refusal:
        fields = (item, product.stage, product.planes, depth, product)
        kernel = cls(*fields, SWIZZLES[-1], **cls.arranged(knobs))
        widest = max(kernel.swizzles())
        if swizzle_bytes is not None and (swizzle_bytes not in SWIZZLES or swizzle_bytes > widest):
            return refuse(f"the knob swizzle_bytes must be one of {SWIZZLES}, up to {widest} here")
        if (wanted := swizzle_bytes or widest) != kernel.swizzle_bytes:
            kernel = replace(kernel, swizzle_bytes=wanted)
        return kernel.checked()

    def checked(self) -> Self | Refusal:
        strategy = self.task.strategy
        if strategy.buffering == Buffering.ORDERED and self.product.owners[1] > 1:
            return refuse("ordered loading needs all planes along M: stage.n must be 1")
        if self.product.swapped and not strategy.is_deep:
            return refuse("swapped operands need a ring that is filled asynchronously")
        if _is_too_wide(self.task, self.product):
            dtype, widest = self.task.problem.dtype, self.task.type.widest_wgmma
            return refuse(f"an {dtype} wgmma has at most {widest} columns")
        if min(self.swizzles()) < SWIZZLES[0]:
            return refuse(f"a tile's lines must hold {SWIZZLES[0]} bytes or more")
        if strategy.transport != Transport.TMA:
            # At the widest vectors too, so that a better aligned call can borrow it.
            widest = FULL_ALIGN_BYTES // self.task.problem.element_bytes
            for layout in (*self.divided(), *self.divided(widest)):
                if isinstance(layout, str):
                    return refuse(layout)
        return self

    @classmethod
    def read(cls, hardware: Hardware, item: Task, blueprint: Blueprint) -> Self:
        tiling, knobs = blueprint.tiling, blueprint.knobs
        assert tiling is not None
        usual = StageProduct.read(hardware, item, blueprint)
        product = accepted(usual.shared_as(tiling.stage, tiling.tile))
        swizzle = given if type(given := knobs.get("swizzle_bytes")) is int else 0
        return accepted(cls.around(item, product, blueprint.pipeline_depth, swizzle, knobs))

    @property
    def knobs(self) -> Knobs:
        return {"swizzle_bytes": self.swizzle_bytes, **super().knobs}

    @property
    def needs(self) -> Requirements:
        # Which threads load what holds for these layouts and widths only.
        problem = self.task.problem
        return Requirements(a_layout=problem.a_layout, b_layout=problem.b_layout)

    @property
    def parts(self) -> tuple[int, int]:
        """The teams that share a stage, along M and along N."""
        return 1, 1

    @property
    def span(self) -> Size:
        block = self.block
        return block if self.cubes == 1 else Size(block.m * self.cubes, block.n, block.k)

    @cached_property
    def part(self) -> Size:
        span, (down, across) = self.span, self.parts
        return span if down == across else Size(span.m // down, span.n // across, span.k)

    @property
    def team_owners(self) -> tuple[int, int]:
        """One team's planes, as a grid over the instruction's rows and columns."""
        return self.product.owners

    @property
    def team_planes(self) -> int:
        down, across = self.team_owners
        return down * across

    @property
    def loading_planes(self) -> int:
        return self.planes.count

    @property
    def buffers(self) -> tuple[int, int]:
        return (1 if self.task.strategy.buffering == Buffering.ORDERED else self.depth), self.depth

    @property
    def buffer_bytes(self) -> int:
        block, (for_a, for_b) = self.block, self.buffers
        spared = (for_b - for_a) * block.m * block.k * self.task.problem.element_bytes
        return self.depth * self.stage_bytes - spared + 2 * BARRIER_BYTES

    @property
    def _tile_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """A's and B's tiles as memory holds them: (lines, run)."""
        part, problem = self.part, self.task.problem
        rows = part.m // self.cubes
        return (
            (rows, part.k) if problem.a_layout == "row" else (part.k, rows),
            (part.k, part.n) if problem.b_layout == "row" else (part.n, part.k),
        )

    def swizzles(self) -> list[int]:
        sizes = self.task.problem.element_bytes, self.task.b_bytes
        return [
            min(self.swizzle_bytes, int(run * size))
            for (_, run), size in zip(self._tile_shapes, sizes, strict=True)
        ]

    def divided(self, vector: int | None = None) -> list[ThreadLayout | str]:
        """How A's tile and B's are shared among the threads that load them."""
        strategy, planes = self.task.strategy, self.loading_planes
        by_rows = self.task.problem.a_layout == "row"
        return [
            divide(division, *shape, vector or self.widths[operand], planes, by_rows)
            for operand, division, shape in zip(
                "ab", (strategy.lhs, strategy.rhs), self._tile_shapes, strict=True
            )
        ]

    @classmethod
    def settings(cls, hardware: Hardware) -> Sequence[BlockSettings]:
        return _settings()

    @classmethod
    def admits(cls, item: Task) -> Refusal | None:
        if item.codes:
            return Refusal(Cause.DTYPE, "of the Gluon kernels, only specialized TMA cmma decodes")
        if item.type.reads_across_k:
            return None
        return super().admits(item) or Refusal(Cause.DTYPE, "its tiles are laid out for 16 bits")

    @classmethod
    def products(
        cls, hardware: Hardware, item: Task, settings: BlockSettings
    ) -> Iterator[StageProduct]:
        if settings.block.k * item.problem.element_bytes not in _STEP_BYTES:
            return
        for usual in StageProduct.candidates(hardware, item, settings):
            product: StageProduct | Refusal = usual
            if item.strategy.buffering == Buffering.ORDERED and usual.instruction == "mma":
                product = usual.shared_as(Size(settings.planes, 1, 1), Size(16, usual.tile_n, 16))
            elif _is_too_wide(item, usual):
                product = replace(usual, tile_n=item.type.widest_wgmma)
            if not isinstance(product, Refusal):
                yield product

    @classmethod
    def candidates(cls, hardware: Hardware, item: Task, settings: BlockSettings) -> Iterator[Self]:
        strategy, steps = item.strategy, ceil_div(item.problem.k, settings.block.k)
        depths = [depth for depth in _ASYNC_DEPTHS if depth <= steps] or [2]
        if strategy.buffering == Buffering.SIMPLE:
            depths = [1]
        elif strategy.transport == Transport.SYNC:
            depths = [2]
        for product in cls.products(hardware, item, settings):
            if not isinstance(kernel := cls.around(item, product, depths[0], None, {}), Refusal):
                yield kernel
                yield from (replace(kernel, depth=depth) for depth in depths[1:])

    def estimate(
        self, item: Task, cube_space: Size, planes: CubePlanes, estimate: KernelEstimate
    ) -> None:
        self.count_staging(cube_space, estimate)
        strategy = item.strategy
        estimate.steps_ahead = self.depth - 1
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
        self.count_product(cube_space, planes, estimate)

    def count_product(self, cube_space: Size, planes: CubePlanes, estimate: KernelEstimate) -> None:
        self.product.estimate(self.task, cube_space, planes, estimate)
        if self.instruction == "mma":  # a whole step's operands are read before any is used
            sides = self.block.m // self.product.owners[0] + self.block.n // self.product.owners[1]
            estimate.registers += sides * (self.block.k - 32) // 128

    def operand_forms(self, wide: bool) -> tuple[OperandForm, OperandForm]:
        forms, tma = (
            list(super().operand_forms(wide)),
            self.task.strategy.transport == Transport.TMA,
        )
        clusters = ("rows", "cols" if self.instruction == "tcgen05" else "both")
        for index, layout in enumerate([None, None] if tma else self.divided()):
            assert isinstance(layout, ThreadLayout | None)
            forms[index] = replace(
                forms[index],
                threads=layout,
                buffers=self.buffers[index],
                swizzle_bytes=self.swizzles()[index],
                element_bytes=4 if forms[index].codes else self.task.problem.element_bytes,
                parts=self.parts[index],
                cluster=clusters[index] if self.cubes > 1 else "",
            )
        return forms[0], forms[1]

    def output_form(self, placement: Placement, transposed: bool = False) -> OutputForm:
        form = super().output_form(placement, transposed)
        rows, cols = self.part.m, form.strip_cols
        if placement.tma_store:
            size = self.task.problem.out_type.size_bytes
            box = OperandForm(
                *(rows, cols, "row", "tma", True, True, False),
                buffers=min(2, self.part.n // cols),
                swizzle_bytes=min(SWIZZLES[-1], cols * size),
                element_bytes=size,
                cluster="rows" if self.cubes > 1 else "",
            )
            return replace(form, box=box)
        # No wider than gives each thread its own elements.
        rows, planes = rows // self.cubes, self.team_planes
        vector = min(self.widths["out"], max(1, rows * cols // (planes * LANES)))
        return replace(form, threads=cyclic(rows if transposed else cols, vector, planes))

    def walk_fields(self, placement: Placement) -> dict[str, Any]:
        return super().walk_fields(placement) | {
            "product": self.instruction,
            "fenced": self.instruction != "mma" or self.task.strategy.transport == Transport.TMA,
            "depth": self.depth,
            "planes_m": self.team_owners[0],
            "planes_n": self.team_owners[1],
            "instruction_n": self.product.tile_n,
            "instruction_k": _INSTRUCTION_BYTES // self.task.problem.element_bytes,
        }
