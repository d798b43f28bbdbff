"""A convolution's index arithmetic: from a row or column of its product to a pixel or a tap.

`conv` is a `ConvSizes`. Axes are taken innermost first, each peeled off what is left of an index.
"""

import triton
import triton.language as tl

from cubek.ops.conv.gpu.constexprs import AxisForm, WindowForm


@triton.constexpr_function
def axis_form(window: WindowForm, axis: int) -> AxisForm:
    return window.axes[axis]


@triton.jit
def divide(
    index: tl.tensor, divisor: tl.tuple, VECTOR: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Quotient and remainder, by a multiple of VECTOR."""
    whole = index
    if VECTOR > 1:  # this shows the compiler that a vector has one quotient
        whole = index // VECTOR * VECTOR
    quotient = ((whole.to(tl.int64) * divisor.magic) >> divisor.shift).to(tl.int32)
    return quotient, index - quotient * divisor.size


@triton.jit
def is_within(position: tl.tensor, size: tl.tensor) -> tl.tensor:
    return position.to(tl.uint32) < size.to(tl.uint32)  # a negative one is huge


@triton.jit
def tensor_offsets(
    tensor: tl.tuple, image: tl.tensor, pixel: tl.tensor, channel: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    if FORM.wide:
        image = image.to(tl.int64)
    if FORM.channels_last:
        offsets = (image * tensor.pixels.size + pixel) * tensor.channels + channel
    else:
        offsets = (image * tensor.channels + channel) * tensor.pixels.size + pixel
    return offsets


@triton.jit
def peel_phase(batch: tl.tensor, sizes: tl.tuple, AXIS: tl.constexpr) -> tl.tuple:
    """For a strided data gradient: (the rest of `batch`, its phase, its first tap, its taps).

    A phase is the input positions that are equal modulo the stride. Every `period`-th tap
    reaches it, or none does.
    """
    phases = tl.minimum(sizes.target, AXIS.stride)
    phase = batch % phases
    reach = phase + AXIS.padding
    first = reach // AXIS.common % AXIS.period * AXIS.inverse % AXIS.period
    count = (AXIS.taps - first + AXIS.period - 1) // AXIS.period
    return batch // phases, phase, first, tl.where(reach % AXIS.common == 0, count, 0)


@triton.jit
def phase_depth(batch: tl.tensor, conv: tl.tuple, WINDOW: tl.constexpr) -> tl.tensor:
    """The K of one phase."""
    RANK: tl.constexpr = WINDOW.rank
    depth = conv.channels.size
    for axis in tl.static_range(RANK):
        batch, _, _, count = peel_phase(batch, conv.axes[axis], axis_form(WINDOW, axis))
        depth *= count
    return depth


@triton.jit
def peel_tap(batch: tl.tensor, taps: tl.tensor, sizes: tl.tuple, AXIS: tl.constexpr) -> tl.tuple:
    """(The rest of `batch`, the rest of `taps`, the filter's tap, how far off it reads).

    Once every axis is peeled off, `batch` is the group, and `taps` is zero unless K is past its
    end.
    """
    if AXIS.is_phased:
        batch, phase, first, count = peel_phase(batch, sizes, AXIS)
        # A phase has the most taps or one fewer, so both divisions are by constants.
        rest = tl.where(count == AXIS.most_taps, taps // AXIS.most_taps, taps // AXIS.fewer_taps)
        turn = taps - rest * count
        tap = first + turn * AXIS.period
        shift = (phase + AXIS.padding - first * AXIS.dilation) // AXIS.stride - turn * AXIS.hop
    else:
        rest = taps // AXIS.taps
        tap = taps - rest * AXIS.taps
        if AXIS.backward:
            shift = AXIS.padding - tap * AXIS.dilation
        else:
            shift = tap * AXIS.dilation - AXIS.padding
    return batch, rest, tap, shift
