"""Copying a convolution's operand into the order that its loader reads. No element is repeated."""

import triton
import triton.language as tl

from cubek.kernels.gpu.jit.window import (
    LANES_ALONG_LAST_AXIS,
    axis_form,
    divide,
    is_within,
    tensor_offsets,
)


@triton.jit
def _dealt_position(position: tl.tensor, plane: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    if AXIS.step > 1:
        tap = plane // AXIS.outer_planes % AXIS.planes
        position = position * AXIS.stride + (tap * AXIS.dilation - AXIS.padding)
    return position


@triton.jit
def _dealt_pixels(
    index: tl.tensor, plane: tl.tensor, axes: tl.tuple, WINDOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """(Image, pixel, mask): a plane holds what one tap reads, and the taps a period after it."""
    RANK: tl.constexpr = WINDOW.rank
    mask = index >= 0
    pixel = 0
    stride = 1
    for axis in tl.static_range(RANK):
        index, position = divide(index, axes[axis].grid, 1)
        position = _dealt_position(position, plane, axis_form(WINDOW, axis))
        mask = mask & is_within(position, axes[axis].source)
        pixel = pixel + position * stride
        stride *= axes[axis].source
    return index, pixel, mask


@triton.jit
def repack_kernel(
    source: tl.tensor,
    packed: tl.tensor,
    pixels: tl.tensor,
    channels: tl.tensor,
    tensor: tl.tuple,
    axes: tl.tuple,
    FORM: tl.constexpr,
) -> None:
    """`packed` is groups by planes by `pixels` by `channels`, with zeros where `source` ends."""
    WINDOW: tl.constexpr = FORM.window
    VECTOR: tl.constexpr = FORM.vector
    across = tl.cdiv(channels, FORM.channels)
    down = tl.cdiv(pixels, FORM.pixels)
    cube = tl.program_id(0)
    batch = cube // (across * down)
    index = cube // across % down * FORM.pixels + tl.arange(0, FORM.pixels)
    channel = cube % across * FORM.channels + tl.arange(0, FORM.channels)
    TURNED: tl.constexpr = LANES_ALONG_LAST_AXIS and not FORM.channels_last
    if TURNED:
        read_index = index[None, :]
        read_channel = channel[:, None]
    else:
        read_index = index[:, None]
        read_channel = channel[None, :]
    if WINDOW.rank > 0:
        image, pixel, mask = _dealt_pixels(read_index, batch % WINDOW.planes, axes, WINDOW)
        mask = mask & (image < tensor.images)
    else:
        image, pixel = divide(read_index, tensor.pixels, VECTOR)
        mask = image < tensor.images
    first = batch // WINDOW.planes * tensor.group_channels
    offsets = tensor_offsets(tensor, image, pixel, first + read_channel, FORM)
    tile = tl.load(source + offsets, mask & (read_channel < tensor.group_channels), 0.0)
    if TURNED:
        tile = tl.trans(tile)
    lines = batch.to(tl.int64) * pixels + index[:, None]
    written = (index[:, None] < pixels) & (channel[None, :] < channels)
    tl.store(packed + lines * channels + channel[None, :], tile, written)
