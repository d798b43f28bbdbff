"""A convolution as the matrix product that a kernel walks, and the copies that this takes.

Loaders read tensors with channels last, in whole vectors. One that is not so is repacked first.
TMA reads boxes, which have no gaps and must not reach into another group, so for it groups and
strides are dealt out into planes as well.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from math import gcd, prod

from cubek.core.cached import cached_property
from cubek.core.fields import FULL_ALIGN_BYTES
from cubek.core.microkernel import Vectorization
from cubek.core.tiling import Size, ceil_div, next_power_of_two, round_up
from cubek.kernels.gpu.planning.kernel import GpuKernel, Task
from cubek.ops.conv.fields import DATA_GRAD, FORWARD, WEIGHT_GRAD
from cubek.ops.conv.problem import ConvProblem
from cubek.ops.conv.window import ConvTensor
from cubek.ops.matmul.problem import MatmulProblem

_LEAST_VECTOR = 2  # 4 bytes of 16-bit elements: the narrowest asynchronous copy


def runs_along_channels(tensor: ConvTensor) -> bool:
    """Whether its contiguous axis is the channels. Of two that both are, it takes the longer."""
    return tensor.pixels == 1 or (tensor.channels_last and tensor.shape[1] > 1)


@lru_cache(maxsize=1024)
def pixel_box(extents: tuple[int, ...], pixels: int) -> tuple[int, ...]:
    """The box of `pixels` that covers `extents` with least to spare; of equals, the widest."""
    sides = [1 << power for power in range(pixels.bit_length())]
    inner = (box for box in product(sides, repeat=len(extents) - 1) if prod(box) <= pixels)
    return min(
        ((pixels // prod(box), *box) for box in inner),
        key=lambda box: (prod(map(ceil_div, extents, box)), [-side for side in reversed(box)]),
    )


@dataclass(frozen=True)
class Source:
    """One of the two tensors that a pass reads."""

    tensor: ConvTensor
    groups: int  # that share its channels; a weight's are shared by all
    vector: int
    dealt: bool = False  # into planes, for TMA

    @property
    def channels(self) -> int:
        """Those of one group, with their padding."""
        return round_up(self.tensor.shape[1] // self.groups, self.vector)

    @property
    def is_repacked(self) -> bool:
        whole = self.channels * self.groups == self.tensor.shape[1]
        return self.dealt or not (whole and runs_along_channels(self.tensor))


@dataclass(frozen=True)
class Lowering:
    """Implicit GEMM: `ConvProblem.gemm`, with its channels padded."""

    conv: ConvProblem
    tma: bool

    @property
    def is_boxed(self) -> bool:
        """Whether a tile's pixels are a box. A pointwise convolution's are a plain matrix."""
        return self.tma and not self.conv.is_pointwise

    @property
    def groups(self) -> int:
        """Those that have a matrix each."""
        return self.conv.groups

    @property
    def is_phased(self) -> bool:
        return self.conv.pass_ == DATA_GRAD and max(self.conv.stride) > 1

    @cached_property
    def sources(self) -> tuple[Source, Source]:
        """A's and B's."""
        conv, widest = self.conv, FULL_ALIGN_BYTES // self.conv.element_bytes

        def source(tensor: ConvTensor, groups: int, dealt: bool) -> Source:
            fitting = max(_LEAST_VECTOR, next_power_of_two(tensor.shape[1] // groups))
            vector = widest if self.tma else min(widest, fitting)
            return Source(tensor, groups, vector, dealt and self.is_boxed)

        inputs, weights, outputs = conv.tensors
        x = source(inputs, conv.groups, conv.groups > 1 or max(conv.stride) > 1)
        w = source(weights, 1, False)
        y = source(outputs, conv.groups, conv.groups > 1)
        return {FORWARD: (x, w), DATA_GRAD: (y, w), WEIGHT_GRAD: (y, x)}[conv.pass_]

    @property
    def windowed(self) -> int:
        """Which of `sources` has windows read from it."""
        return int(self.conv.pass_ == WEIGHT_GRAD)

    @property
    def writes_along_pixels(self) -> bool:
        """Whether the output's contiguous axis is the product's M."""
        return not self.windowed and not runs_along_channels(self.conv.pass_tensors[2])

    @property
    def grid(self) -> tuple[int, ...]:
        """The images and positions that the product's pixels run through."""
        conv = self.conv
        if conv.pass_ == DATA_GRAD:
            return conv.input[0], *map(ceil_div, conv.input[2:], conv.stride)
        return conv.input[0], *conv.output[2:]

    def box(self, block: Size) -> tuple[int, ...]:
        if not self.is_boxed:
            return (1,) * len(self.grid)
        return pixel_box(self.grid, block.k if self.windowed else block.m)

    def tap_channels(self, block: Size) -> int:
        """The channels of one tap. A box holds a single tap, so it pads them to a tile."""
        channels = self.sources[self.windowed].channels
        tile = block.n if self.windowed else block.k
        return round_up(channels, tile) if self.is_boxed else channels

    @property
    def tap_vector(self) -> int:
        """What divides `tap_channels`."""
        return self.sources[self.windowed].vector

    @property
    def vectors(self) -> tuple[int, int, int]:
        """The elements that one access to A, to B and to the output can move."""
        conv, out = self.conv, self.conv.pass_tensors[2]
        if runs_along_channels(out):
            run = conv.group_outputs if conv.pass_ == FORWARD else conv.group_inputs
        else:
            run = 1 if self.is_boxed or self.is_phased or self.windowed else out.pixels
        a, b = self.sources
        return a.vector, b.vector, gcd(run, FULL_ALIGN_BYTES // conv.element_bytes)

    def gemm(self, block: Size) -> MatmulProblem:
        conv, (a, b) = self.conv, self.sources
        pixels = prod(map(round_up, self.grid, self.box(block)))
        if conv.pass_ == WEIGHT_GRAD:
            sizes = (a.channels, conv.taps * self.tap_channels(block), pixels)
        elif conv.pass_ == FORWARD:
            sizes = (pixels, conv.group_outputs, conv.taps * self.tap_channels(block))
        else:
            taps = conv.gemm.k // conv.group_outputs
            sizes = (pixels, b.channels, taps * self.tap_channels(block))
        (m, n, k), a_layout = sizes, "col" if conv.pass_ == WEIGHT_GRAD else "row"
        b_layout = "col" if conv.pass_ == FORWARD else "row"
        return replace(conv.gemm, m=m, n=n, k=k, a_layout=a_layout, b_layout=b_layout)

    def mean_gemm(self, block: Size) -> MatmulProblem:
        """For estimates: the phases of a data gradient share the taps out between them."""
        gemm, conv = self.gemm(block), self.conv
        if not self.is_phased:
            return gemm
        taps = ceil_div(conv.taps * conv.groups, conv.gemm_batch)
        return replace(gemm, k=min(gemm.k, taps * self.tap_channels(block)))

    @property
    def repacked_bytes(self) -> Sequence[int]:
        """The size of each tensor that is copied, as its copy holds it."""
        return [
            source.tensor.elements // source.tensor.shape[1] * source.groups * source.channels
            * self.conv.element_bytes
            for source in self.sources
            if source.is_repacked
        ]  # fmt: skip


@dataclass(frozen=True)
class ConvTask(Task):
    lowering: Lowering  # of the convolution that `problem` stands for

    @property
    def k_run(self) -> int:
        lowering = self.lowering
        by_taps = lowering.is_boxed and not lowering.windowed
        return lowering.sources[0].channels if by_taps else self.problem.k

    @property
    def has_deep_boxes(self) -> bool:
        return self.lowering.is_boxed

    def vectorize(self, kernel: GpuKernel, vectorization: Vectorization) -> None:
        for operand, run in zip(("a", "b", "out"), self.lowering.vectors, strict=True):
            vectorization.divides(operand, run)


def lowering_of(item: Task) -> Lowering:
    assert isinstance(item, ConvTask)
    return item.lowering
