"""What a convolution's jitted pieces are given: forms, and sizes that come only at run time.

One compile therefore serves every size.
"""

from dataclasses import dataclass
from math import gcd, prod
from typing import NamedTuple

from cubek.core.tiling import ceil_div
from cubek.kernels.gpu.constexprs import KernelForm, OperandForm, OutputForm, Piece
from cubek.ops.conv.window import ConvTensor

_INDEX_BITS = 30  # of what is divided; `Requirements` keep every index below that
_JIT = "cubek.ops.conv.gpu.jit"


class Divisor(NamedTuple):
    """A GPU has no integer division, so `index // size` is `index * magic >> shift`."""

    size: int
    magic: int
    shift: int

    @classmethod
    def of(cls, size: int) -> "Divisor":
        shift = _INDEX_BITS + (size - 1).bit_length()
        return cls(size, -(-(1 << shift) // size), shift)


class AxisSizes(NamedTuple):
    grid: Divisor  # the positions, or the boxes of them, that the product's pixels run through
    source: int  # of the tensor that windows are read from
    target: int  # of the tensor whose pixels are written


class TensorSizes(NamedTuple):
    images: int
    channels: int
    group_channels: int
    pixels: Divisor  # of one image

    @classmethod
    def of(cls, tensor: ConvTensor, groups: int) -> "TensorSizes":
        images, channels = tensor.shape[:2]
        return cls(images, channels, channels // groups, Divisor.of(tensor.pixels))


class ConvSizes(NamedTuple):
    axes: tuple[AxisSizes, ...]  # innermost first
    out: TensorSizes
    channels: Divisor  # of one tap, with their padding
    filters: int  # of one group
    images: int  # of one plane of a repacked tensor


def tensor_divisors(channels_last: bool, vector: int) -> TensorSizes:
    """What divides the sizes of a tensor whose contiguous axis holds whole vectors."""
    channels, pixels = (vector, 1) if channels_last else (1, vector)
    return TensorSizes(1, channels, channels, Divisor(pixels, 1, 1))


@dataclass(frozen=True)
class AxisForm:
    """How a filter slides along one axis. Taps a `period` apart read `hop` strides apart."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    backward: bool = False  # windows are read from the output's gradient
    is_padded: bool = False  # a tap may fall outside the tensor
    inner_taps: int = 1  # of the axes inside this one, together
    box: int = 1  # positions in a box
    outer_planes: int = 1  # of the axes outside this one, together

    @property
    def step(self) -> int:
        """From one window to the next, in the tensor that they are read from."""
        return 1 if self.backward else self.stride

    @property
    def is_phased(self) -> bool:
        return self.backward and self.stride > 1

    @property
    def common(self) -> int:
        return gcd(self.stride, self.dilation)

    @property
    def period(self) -> int:
        return self.stride // self.common

    @property
    def hop(self) -> int:
        return self.dilation // self.common

    @property
    def inverse(self) -> int:
        return pow(self.hop, -1, self.period)

    @property
    def most_taps(self) -> int:
        return ceil_div(self.taps, self.period)

    @property
    def fewer_taps(self) -> int:
        return max(1, self.most_taps - 1)

    @property
    def planes(self) -> int:
        """That it is dealt out into, for TMA."""
        return 1 if self.backward else min(self.taps, self.period)


@dataclass(frozen=True)
class WindowForm:
    depth = Piece(f"{_JIT}.window", "phase_depth")

    axes: tuple[AxisForm, ...] = ()  # innermost first; none where pixels need no coordinates
    box_images: int = 0  # none: pixels are not taken in boxes

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def boxes(self) -> "WindowForm":
        """Its boxes alone: each pixel is read or written once, where it lies."""
        return WindowForm(tuple(AxisForm(box=axis.box) for axis in self.axes), self.box_images)

    @property
    def box_pixels(self) -> int:
        return self.box_images * prod(axis.box for axis in self.axes)

    @property
    def backward(self) -> bool:
        return any(axis.backward for axis in self.axes)

    @property
    def taps(self) -> int:
        return prod(axis.taps for axis in self.axes)

    @property
    def planes(self) -> int:
        return prod(axis.planes for axis in self.axes)


@dataclass(frozen=True)
class WindowsForm(OperandForm):
    """A row for each pixel, and a column for each tap and channel of its window."""

    address = Piece(f"{_JIT}.gather", "address_windows")
    corner = Piece(f"{_JIT}.gather", "window_corner")

    window: WindowForm = WindowForm()
    vector: int = 1
    one_tap: bool = False  # no tile spans two taps

    @property
    def block(self) -> list[int]:
        if self.transport != "tma":
            return super().block
        return [self.window.box_images, *(axis.box for axis in self.window.axes[::-1]), self.run]


@dataclass(frozen=True)
class FiltersForm(WindowsForm):
    """A weight, read a tap at a time."""

    address = Piece(f"{_JIT}.gather", "address_filters")
    corner = Piece(f"{_JIT}.gather", "filter_corner")

    @property
    def block(self) -> list[int]:
        return [1, self.lines, 1, self.run] if self.transport == "tma" else super().block


@dataclass(frozen=True)
class PixelBoxForm(WindowsForm):
    """A box of the output."""

    corner = Piece(f"{_JIT}.scatter", "pixel_corner")


@dataclass(frozen=True)
class ScatterForm(OutputForm):
    address = Piece(f"{_JIT}.scatter", "scatter_tile")
    elements = Piece(f"{_JIT}.scatter", "count_elements")

    of_filters: bool = False  # its rows are a weight's filters, not pixels
    window: WindowForm = WindowForm()  # of pixels that are taken in boxes or in phases
    vector: int = 1
    channels_last: bool = True


@dataclass(frozen=True)
class InPlaceForm(OperandForm):
    """An operand of the depthwise walk."""

    window: WindowForm = WindowForm()
    is_windowed: bool = False
    channels_last: bool = True


@dataclass(frozen=True, kw_only=True)
class DepthwiseForm(KernelForm):
    walk = Piece(f"{_JIT}.depthwise", "depthwise_walk")

    multiplier: int  # the filters of each channel


@dataclass(frozen=True)
class RepackForm:
    """How one cube copies a tile of a convolution's operand."""

    pixels: int
    channels: int
    channels_last: bool  # in the source
    vector: int  # of the source's pixels
    wide: bool
    window: WindowForm  # that it is dealt out by
