"""A depthwise convolution, whose product would be one column wide: its lowering and microkernel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from math import gcd, prod
from typing import Any, Self

from cubek.core.blueprint import Requirements
from cubek.core.cached import cached_property
from cubek.core.errors import Cause, Refusal
from cubek.core.fields import FULL_ALIGN_BYTES
from cubek.core.hardware import Hardware
from cubek.core.microkernel import CubePlanes, KernelEstimate, Vectorization
from cubek.core.tiling import GlobalPartition, Size, TilingScheme, ceil_div, next_power_of_two
from cubek.kernels.gpu.launches import Input
from cubek.kernels.gpu.planning.cost import OTHER_REGISTERS
from cubek.kernels.gpu.planning.direct import DirectKernel
from cubek.kernels.gpu.planning.kernel import BARRIER_BYTES, BlockSettings, GpuKernel, Task
from cubek.kernels.gpu.planning.placement import Placement
from cubek.ops.conv.fields import DATA_GRAD, FORWARD, WEIGHT_GRAD
from cubek.ops.conv.gpu.binding import Reading
from cubek.ops.conv.gpu.constexprs import DepthwiseForm, InPlaceForm, WindowForm
from cubek.ops.conv.gpu.lowering import Lowering, Source, lowering_of, runs_along_channels
from cubek.ops.matmul.problem import MatmulProblem

_PLANES = 4
_CHANNELS = (32, 64, 16, 8, 4)
_TILE_ELEMENTS = (2048, 1024, 4096)
_UNROLLED_TAPS = (9, 7, 5, 4, 3, 2, 1)


@dataclass(frozen=True)
class DepthwiseLowering(Lowering):
    """All groups side by side in one matrix, with every tensor read where it lies."""

    groups = tap_vector = 1
    is_phased = False
    repacked_bytes = ()

    @cached_property
    def sources(self) -> tuple[Source, Source]:
        widest, (a, b, _) = FULL_ALIGN_BYTES // self.conv.element_bytes, self.conv.pass_tensors
        vectors = (gcd(widest, t.shape[1]) if runs_along_channels(t) else 1 for t in (a, b))
        first, second = map(Source, (a, b), (1, 1), vectors)
        return first, second

    @property
    def grid(self) -> tuple[int, ...]:
        conv = self.conv
        images, _, *positions = conv.input if conv.pass_ == DATA_GRAD else conv.output
        return images, *positions

    def tap_channels(self, block: Size) -> int:
        return 1

    @property
    def vectors(self) -> tuple[int, int, int]:
        out, (a, b) = self.conv.pass_tensors[2], self.sources
        run = 1 if self.windowed else out.shape[1] if runs_along_channels(out) else out.pixels
        return a.vector, b.vector, gcd(run, FULL_ALIGN_BYTES // self.conv.element_bytes)

    def gemm(self, block: Size) -> MatmulProblem:
        conv, pixels = self.conv, prod(self.grid)
        sizes = {
            FORWARD: (pixels, conv.weight[0], conv.taps),
            DATA_GRAD: (pixels, conv.groups, conv.group_outputs * conv.taps),
            WEIGHT_GRAD: (conv.weight[0], conv.taps, pixels),
        }
        return MatmulProblem(*sizes[conv.pass_], conv.dtype, epilogue=conv.epilogue)


@cache
def _blocks(weight_grad: bool) -> tuple[BlockSettings, ...]:
    """Pixels by channels by unrolled taps; for a weight gradient, filters by one tap by pixels."""
    tiles = [(size // channels, channels) for size, channels in product(_TILE_ELEMENTS, _CHANNELS)]
    if weight_grad:
        return tuple(BlockSettings(Size(filters, 1, pixels), _PLANES) for pixels, filters in tiles)
    return tuple(
        BlockSettings(Size(*tile, taps), _PLANES) for tile, taps in product(tiles, _UNROLLED_TAPS)
    )


@dataclass(frozen=True)
class DepthwiseConv(DirectKernel):
    FORM = DepthwiseForm

    @classmethod
    def blocks(cls, hardware: Hardware, item: Task) -> Sequence[BlockSettings]:
        return _blocks(bool(lowering_of(item).windowed))

    def tiling(self, global_partition: GlobalPartition) -> TilingScheme:
        block, planes = self.block, self.planes.count
        tile = Size(block.m // planes, block.n, 1)
        return TilingScheme(tile, Size(1, 1, block.k), Size(planes, 1, 1), global_partition)

    @property
    def tile(self) -> tuple[int, int]:
        """The pixels and the channels that one load covers."""
        block = self.block
        return (block.k, block.m) if lowering_of(self.task).windowed else (block.m, block.n)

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
        if lowering_of(item).conv.is_depthwise:
            return None
        return Refusal(Cause.CALL, "it needs one input channel in each group")

    @classmethod
    def candidates(cls, hardware: Hardware, item: Task, settings: BlockSettings) -> Iterator[Self]:
        problem, weight_grad = item.problem, bool(lowering_of(item).windowed)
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
        lowering, (pixels, channels) = lowering_of(item), self.tile
        tiles = 2 if lowering.windowed else self.block.k
        elements, size = pixels * channels, item.problem.element_bytes
        along_channels = runs_along_channels(lowering.sources[lowering.windowed].tensor)
        estimate.steps = ceil_div(cube_space.k, self.block.k)
        estimate.barriers_per_step = 0
        estimate.run_bytes = size * (channels if along_channels else min(pixels, lowering.grid[-1]))
        estimate.loads_per_step = tiles * elements / self.widths["a"] / planes.threads
        estimate.loaded_bytes = estimate.steps * tiles * elements * size
        estimate.instruction = "unit"
        # Each term is converted as well as multiplied.
        estimate.operations = 4 * estimate.steps * tiles * elements
        estimate.registers = OTHER_REGISTERS + 3 * elements // planes.threads

    def walk_fields(self, placement: Placement) -> dict[str, Any]:
        return {"multiplier": lowering_of(self.task).conv.group_outputs}


def in_place(kernel: GpuKernel, window: WindowForm) -> Reading:
    lowering, gemm, inputs = lowering_of(kernel.task), kernel.task.problem, []
    for index, plain in enumerate(kernel.operand_forms(False)):
        tensor = lowering.sources[index].tensor
        form = InPlaceForm(
            **vars(replace(plain, wide=tensor.elements >= 2**31)),
            window=window,
            is_windowed=index == lowering.windowed,
            channels_last=runs_along_channels(tensor),
        )
        if index > lowering.windowed:  # the weight, with a row for each channel that is written
            inputs.append(Input(form, 0, gemm.k))
        else:
            channels, pixels = tensor.shape[1], tensor.pixels
            inputs.append(
                Input(form, channels * pixels, channels if form.channels_last else pixels)
            )
    widest = FULL_ALIGN_BYTES // gemm.element_bytes
    divisors = (gcd(gemm.m, widest), 1, 1) if lowering.windowed else (1, gcd(gemm.n, widest), 1)
    return (inputs[0], inputs[1]), divisors
