"""The microkernel that leaves the staging of its operands to Triton's compiler."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from cubek.core.blueprint import Blueprint, Requirements
from cubek.core.hardware import Hardware
from cubek.core.microkernel import CubePlanes, KernelEstimate
from cubek.core.routine import refuse
from cubek.core.tiling import Size, ceil_div
from cubek.kernels.gpu.planning import triton_release
from cubek.kernels.gpu.planning.cost import OTHER_REGISTERS
from cubek.kernels.gpu.planning.instructions import GROUP_INSTRUCTIONS, is_nvidia
from cubek.kernels.gpu.planning.kernel import ASYNC_COPY_BYTES, BARRIER_BYTES, BlockSettings, Task
from cubek.kernels.gpu.planning.placement import Knobs, Placement
from cubek.kernels.gpu.planning.product import StageProduct, TiledKernel
from cubek.kernels.gpu.planning.strategy import Buffering, Transport

_ASYNC_DEPTHS = (3, 4, 5, 2, 6)
_REGISTER_DEPTHS = (2, 3)
_CROWDING_SUMS = 128  # in each thread
_STRIP_BYTES = 32768  # what four stages of 128x256x64 leave of an H100's shared memory
_PARTIAL_BYTES = 128  # of a strip, in each thread
# The options that AMD's tuned files set, with the values besides the compiler's own.
_AMD_OPTIONS = {"matrix_instr_nonkdim": (16,), "kpack": (2,), "waves_per_eu": (2, 4, 1)}


@dataclass(frozen=True)
class StagedMatmul(TiledKernel):
    KNOBS: ClassVar[dict[str, str]] = {"swapped": "true"} | {
        name: " or ".join(map(str, sorted(values))) for name, values in _AMD_OPTIONS.items()
    }

    copies: str  # how the compiler pipelines pointer loads here: "async", "registers" or "none"
    amd_options: tuple[tuple[str, int], ...] = ()

    @classmethod
    def around(cls, hardware: Hardware, item: Task, product: StageProduct, depth: int) -> Self:
        aligned = min(item.problem.a_align_bytes, item.problem.b_align_bytes)
        if item.strategy.transport == Transport.SYNC or not is_nvidia(hardware):
            copies = "registers"
        elif aligned >= ASYNC_COPY_BYTES and "async_copy" in hardware.features:
            copies = "async"
        else:
            copies = "none"
        return cls(item, product.stage, product.planes, depth, product, copies)

    @classmethod
    def read(cls, hardware: Hardware, item: Task, blueprint: Blueprint) -> Self:
        product = StageProduct.read(hardware, item, blueprint)
        kernel = cls.around(hardware, item, product, blueprint.pipeline_depth)
        options = {name: blueprint.knobs[name] for name in _AMD_OPTIONS if name in blueprint.knobs}
        for name, value in options.items():
            allowed = kernel._values(hardware, name)
            if type(value) is not int or value not in allowed:
                wanted = " or ".join(map(str, sorted(allowed))) if allowed else "left out here"
                raise refuse(f"the knob {name} must be {wanted}")
        return replace(kernel, amd_options=tuple((k, int(v)) for k, v in options.items()))

    def _values(self, hardware: Hardware, option: str) -> tuple[int, ...]:
        """Those of an AMD option that change this kernel's code."""
        if hardware.plane_width != 64 or self.instruction == "unit":
            return ()
        block = self.block
        idle = {
            "matrix_instr_nonkdim": min(block.m, block.n) < 32,  # it is 16 already
            "kpack": hardware.arch == "gfx950" or block.k * self.task.problem.element_bytes < 64,
        }
        return () if idle.get(option) else _AMD_OPTIONS[option]

    def variations(self, hardware: Hardware) -> Iterator[Self]:
        choices = (
            [(), *(((name, value),) for value in self._values(hardware, name))]
            for name in _AMD_OPTIONS
        )
        for chosen in itertools.product(*choices):
            if options := sum(chosen, ()):
                yield replace(self, amd_options=options)

    @property
    def options(self) -> dict[str, int]:
        return dict(self.amd_options)

    @property
    def knobs(self) -> Knobs:
        return super().knobs | self.options

    @property
    def _has_strips(self) -> bool:
        """Whether each thread holds a share of every column of the sums."""
        product = self.product
        is_tall = product.owners[1] == 1 and not product.swapped
        return is_tall and product.instruction in GROUP_INSTRUCTIONS

    def strip_cols(self, placement: Placement) -> int:
        # Partial sums are held in two layouts at once, so fewer threads take a narrower strip.
        room = _STRIP_BYTES
        if placement.cuts_k:
            room = min(room, _PARTIAL_BYTES * self.threads)
        fitting = room // (self.block.m * self.written_bytes(placement))
        return min(self.block.n, fitting) if self._has_strips else self.block.n

    @property
    def scratch_bytes(self) -> int:
        whole = super().scratch_bytes
        return min(whole, _STRIP_BYTES) if self._has_strips else whole

    @property
    def lacks_fence(self) -> bool:
        """Whether the compiler would hand cp.async's data to the tensor cores with no fence.

        It holds at any alignment, so that calls that differ only in M share their code.
        """
        since = self.task.type.tcgen05_since
        falls_back = self.instruction == "tcgen05" and not triton_release.is_at_least(since)
        in_place = self.by_pointers and self.instruction in GROUP_INSTRUCTIONS and not falls_back
        return in_place and not triton_release.is_at_least(triton_release.FENCES_COPIES)

    @property
    def needs(self) -> Requirements:
        needs, problem = Requirements(), self.task.problem
        if self.instruction != "unit" and not self.task.type.reads_across_k:
            # Another layout might have to be turned, in a buffer that is not counted.
            needs = Requirements(a_layout=problem.a_layout, b_layout=problem.b_layout)
        if self.depth > 2 and self.copies != "registers":
            # Without asynchronous copies, every depth compiles to the same code.
            needs = replace(needs, features=("async_copy",), align_bytes=ASYNC_COPY_BYTES)
        return needs

    @property
    def buffer_bytes(self) -> int:
        task = self.task
        # Group instructions read a stage in place, so the one in use keeps its buffer.
        in_place = self.instruction in GROUP_INSTRUCTIONS
        staged = (self.depth if in_place else max(1, self.depth - 1)) * self.stage_bytes
        if task.scales:  # they have a ring too
            staged += self.depth * 8 * max(self.block.m, self.block.n)
        if task.codes:  # the compiler may pass both tiles through shared memory once decoded
            size = 4 if self.instruction == "unit" else task.problem.element_bytes
            rows = self.block.m * (self.instruction == "unit")
            staged += (rows + self.block.n) * self.block.k * size
        elif self.instruction == "unit" and task.problem.dtype != task.problem.sum_dtype:
            staged = 2 * self.stage_bytes + staged * (task.strategy.transport != Transport.SYNC)
        elif in_place and not (task.type.reads_across_k or task.is_along_k):
            staged += self.stage_bytes  # they are turned
        return staged + BARRIER_BYTES * (in_place or task.strategy.transport == Transport.TMA)

    @property
    def narrows_copies(self) -> bool:
        if self.copies != "async" or self.task.strategy.transport == Transport.TMA:
            return False
        block, widths = self.block, self.widths
        vectors = min(block.m / widths["a"], block.n / widths["b"]) * block.k
        return vectors < self.threads

    @classmethod
    def candidates(cls, hardware: Hardware, item: Task, settings: BlockSettings) -> Iterator[Self]:
        steps = ceil_div(item.problem.k, settings.block.k)
        for product in StageProduct.candidates(hardware, item, settings):
            double = cls.around(hardware, item, product, 2)
            if double.lacks_fence and (double.copies, double.instruction) == ("async", "tcgen05"):
                continue  # the audit would refuse it
            depths: Sequence[int] = _ASYNC_DEPTHS if double.copies == "async" else _REGISTER_DEPTHS
            if item.strategy.buffering == Buffering.SIMPLE:
                depths = (1,)
            elif item.strategy.transport == Transport.SYNC or double.copies == "none":
                depths = (2,)  # any other is the same code
            for depth in depths:
                if depth <= steps + 1:
                    yield cls.around(hardware, item, product, depth)

    def estimate(
        self, item: Task, cube_space: Size, planes: CubePlanes, estimate: KernelEstimate
    ) -> None:
        self.count_staging(cube_space, estimate)
        ahead = 0 if self.copies == "none" else self.depth - 1
        # The compiler refills a buffer only once the product that reads it is over.
        estimate.steps_ahead = max(0, ahead - 0.5 * (self.copies == "async"))
        # A load holds its address. Beside block scales, a copy was seen to hold its buffer's too.
        each = 3.5 if item.problem.scaling == "block" else 2
        estimate.registers += round(each * estimate.loads_per_step)
        if item.strategy.transport != Transport.TMA and (self.copies != "async" or not ahead):
            held = max(self.stage_bytes / 4 / planes.threads, estimate.loads_per_step)
            # Unless they must outlast a product, loads share the registers of its operands.
            estimate.registers += round(held * (ahead or 0.5))
            estimate.packed_bytes = estimate.loaded_bytes
        self.product.estimate(item, cube_space, planes, estimate)
        # Triton reshapes a deep box into A's rows in registers. Gluon does it in place.
        # A decoded weight is in registers too, and was seen to serialize beside many sums.
        sums = self.block.m * self.block.n // planes.threads
        is_crowded = item.codes is not None and sums >= _CROWDING_SUMS
        estimate.may_serialize = (item.has_deep_boxes or is_crowded) and self.instruction == "wgmma"
        if self.instruction == "tcgen05":  # after the walk, the whole stage is read to be written
            estimate.registers = max(estimate.registers, OTHER_REGISTERS + sums)

    def walk_fields(self, placement: Placement) -> dict[str, Any]:
        task, loosest = self.task, self.instruction != "unit" and self.task.type.precision
        return super().walk_fields(placement) | {
            "precision": (loosest or "ieee") if task.problem.in_type.is_float else None,
            "prefetch": task.strategy.prefetches,
            "in_fours": bool(task.codes and task.type.reads_across_k and self.instruction == "mma"),
            "depth": self.depth if task.scales and task.strategy.is_deep else 1,
            "fenced": self.lacks_fence and self.instruction == "wgmma",
        }
