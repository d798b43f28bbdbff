"""The walk of a depthwise convolution: no tile product, and either memory format read in place.

A tile is pixels by channels, turned where that lays lanes along memory. An operand's batch stride
is that of an image. Its lead is that of a pixel if channels are last, else that of a channel.
"""

import triton
import triton.language as tl

from cubek.kernels.gpu.jit.loaders import LANES_ALONG_LAST_AXIS, decode
from cubek.ops.conv.gpu.jit.window import axis_form, divide, is_within


@triton.jit
def _indices(
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, FORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if FORM.channels_last or not LANES_ALONG_LAST_AXIS:
        indices = tl.arange(0, PIXELS)[:, None], tl.arange(0, CHANNELS)[None, :]
    else:
        indices = tl.arange(0, PIXELS)[None, :], tl.arange(0, CHANNELS)[:, None]
    return indices


@triton.jit
def _read_position(
    position: tl.tensor, taps: tl.tensor, mask: tl.tensor, size: tl.tensor, AXIS: tl.constexpr
) -> tl.tuple:
    shift = taps % AXIS.taps * AXIS.dilation - AXIS.padding
    if AXIS.backward:
        position -= shift
        if AXIS.stride > 1:
            mask = mask & (position % AXIS.stride == 0)
            position = position // AXIS.stride
    else:
        position = position * AXIS.stride + shift
    if AXIS.is_padded:
        mask = mask & is_within(position, size)
    return position, taps // AXIS.taps, mask


@triton.jit
def _load(operand: tl.tuple, at: tl.tuple, mask: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    pixels, channels, tap = at
    source, _, _, image_stride, lead, conv = operand
    WINDOW: tl.constexpr = FORM.window
    RANK: tl.constexpr = WINDOW.rank
    pixel = 0
    stride = 1
    for axis in tl.static_range(RANK):
        sizes = conv.axes[axis]
        pixels, position = divide(pixels, sizes.grid, 1)
        if FORM.is_windowed:
            size = sizes.source
            position, tap, mask = _read_position(position, tap, mask, size, axis_form(WINDOW, axis))
        else:
            size = sizes.grid.size
        pixel = pixel + position * stride
        stride *= size
    if not FORM.wide:
        image_stride = image_stride.to(tl.int32)
    if FORM.channels_last:
        offsets = (pixels * image_stride + pixel * lead) + channels
    else:
        offsets = (pixels * image_stride + pixel) + channels * lead
    return decode(tl.load(source + offsets, mask, 0.0), FORM)


@triton.jit
def _filter_walk(
    operands: tl.tuple, place: tl.tuple, first: tl.tensor, last: tl.tensor, KERNEL: tl.constexpr
) -> tl.tensor:
    """Forward, K is the taps. In a data gradient, it is those of each filter of the channel."""
    LHS: tl.constexpr = KERNEL.lhs
    RHS: tl.constexpr = KERNEL.rhs
    PIXELS: tl.constexpr = KERNEL.block_m
    CHANNELS: tl.constexpr = KERNEL.block_n
    UNROLLED: tl.constexpr = KERNEL.block_k
    weights, depth, channel_count, _, _, _ = operands[1]
    pixels, channels = _indices(PIXELS, CHANNELS, LHS)
    pixels += place[1]
    channels += place[2]
    sums = tl.zeros((pixels + channels).shape, tl.float32)
    for step in range(first, last):
        for offset in tl.static_range(UNROLLED):
            term = tl.cast(step * UNROLLED + offset, tl.int32)
            if KERNEL.multiplier == 1:  # so that the compiler sees whole vectors
                read = channels
            elif LHS.window.backward:
                read = channels * KERNEL.multiplier + term // LHS.window.taps
            else:
                read = channels // KERNEL.multiplier
            wanted = (channels < channel_count) & (term < depth)
            mask = (pixels < operands[0][1]) & wanted
            values = _load(operands[0], (pixels, read, term), mask, LHS)
            weight = tl.load(weights + (channels * operands[1][4] + term), wanted, 0.0)
            sums += values * decode(weight, RHS)
    if LANES_ALONG_LAST_AXIS and not LHS.channels_last:
        sums = tl.trans(sums)
    return sums


@triton.jit
def _pixel_walk(
    operands: tl.tuple, place: tl.tuple, first: tl.tensor, last: tl.tensor, KERNEL: tl.constexpr
) -> tl.tensor:
    """In a weight gradient, a stage is one tap of some filters, and K is the output's pixels."""
    LHS: tl.constexpr = KERNEL.lhs
    RHS: tl.constexpr = KERNEL.rhs
    PIXELS: tl.constexpr = KERNEL.block_k
    FILTERS: tl.constexpr = KERNEL.block_m
    _, filter_count, pixel_count, _, _, _ = operands[0]
    along, filters = _indices(PIXELS, FILTERS, RHS)
    filters += place[1]
    sums = tl.zeros((along + filters).shape, tl.float32)
    for step in range(first, last):
        pixels = step * PIXELS + along
        mask = (pixels < pixel_count) & (filters < filter_count)
        gradient = _load(operands[0], (pixels, filters, place[2]), mask, LHS)
        read = filters // KERNEL.multiplier
        sums += gradient * _load(operands[1], (pixels, read, place[2]), mask, RHS)
    return tl.sum(sums, 1 if LANES_ALONG_LAST_AXIS and not RHS.channels_last else 0)[:, None]


@triton.jit
def depthwise_walk(
    operands: tl.tuple, place: tl.tuple, first: tl.tensor, last: tl.tensor, KERNEL: tl.constexpr
) -> tl.tensor:
    if KERNEL.rhs.is_windowed:
        sums = _pixel_walk(operands, place, first, last, KERNEL)
    else:
        sums = _filter_walk(operands, place, first, last, KERNEL)
    return sums
