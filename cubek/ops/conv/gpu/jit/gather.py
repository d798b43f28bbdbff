"""A convolution's loaders: tiles of matrices that exist only as an order of reading a tensor.

An `operand` is as in `loaders`, with the call's `ConvSizes` last. Its tensor has channels last,
a whole number of vectors of them. The lead is the stride of a pixel, or of a filter.
`repack_kernel` copies any other tensor into that order, and repeats no element.
"""

import triton
import triton.language as tl

from cubek.kernels.gpu.jit.loaders import LANES_ALONG_LAST_AXIS
from cubek.ops.conv.gpu.jit.window import axis_form, divide, is_within, peel_tap, tensor_offsets


@triton.jit
def _taps_and_channels(
    start: tl.tensor, along: tl.tensor, conv: tl.tuple, VECTOR: tl.constexpr, FORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if FORM.one_tap:  # then the arithmetic on taps is done once, not for each vector
        taps, channel = divide(start, conv.channels, 1)
        channels = channel + along
    else:
        taps, channels = divide(start + along, conv.channels, VECTOR)
    return taps, channels


@triton.jit
def _slide(
    pixels: tl.tensor, shift: tl.tensor, mask: tl.tensor, sizes: tl.tuple, AXIS: tl.constexpr
) -> tl.tuple:
    """(The rest of `pixels`, where their windows start, `mask` less what is padding)."""
    pixels, position = divide(pixels, sizes.grid, 1)
    position *= AXIS.step
    if AXIS.is_padded:
        mask = mask & is_within(position + shift, sizes.source)
    return pixels, position, mask


@triton.jit
def address_windows(
    operand: tl.tuple, corner: tl.tuple, rows: tl.tensor, cols: tl.tensor, FORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    batch, row, col = corner
    source, row_count, _, group_stride, stride, conv = operand
    WINDOW: tl.constexpr = FORM.window
    RANK: tl.constexpr = WINDOW.rank
    VECTOR: tl.constexpr = FORM.vector
    if FORM.wide:
        stride = stride.to(tl.int64)
    pixels = row + rows
    mask = pixels < row_count
    # An offset is a row's part plus a column's. Only one of them changes along K.
    taps, reach = _taps_and_channels(col, cols, conv, VECTOR, FORM)
    start = 0
    for axis in tl.static_range(RANK):
        sizes = conv.axes[axis]
        batch, taps, _, shift = peel_tap(batch, taps, sizes, axis_form(WINDOW, axis))
        pixels, position, mask = _slide(pixels, shift, mask, sizes, axis_form(WINDOW, axis))
        start = start + position * stride
        reach = reach + shift * stride
        stride *= sizes.source
    group = source + batch.to(tl.int64) * group_stride
    return group + (start + pixels * stride + reach), mask & (taps == 0)


@triton.jit
def _filter_tap(
    batch: tl.tensor, taps: tl.tensor, conv: tl.tuple, FORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The group, the tap's place in the filter, and whether it is one of the phase's."""
    WINDOW: tl.constexpr = FORM.window
    RANK: tl.constexpr = WINDOW.rank
    place = 0
    for axis in tl.static_range(RANK):
        batch, taps, tap, _ = peel_tap(batch, taps, conv.axes[axis], axis_form(WINDOW, axis))
        place = place + tap * axis_form(WINDOW, axis).inner_taps
    return batch, place, taps == 0


@triton.jit
def address_filters(
    operand: tl.tuple, corner: tl.tuple, rows: tl.tensor, cols: tl.tensor, FORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For a data gradient: a row for each tap and filter, and a column for each input channel."""
    batch, row, col = corner
    source, _, channels, group_stride, lead, conv = operand
    taps, filters = _taps_and_channels(row, rows, conv, 1, FORM)
    group, tap, is_tap = _filter_tap(batch, taps, conv, FORM)
    if FORM.wide:
        lead = lead.to(tl.int64)
    offsets = (filters * lead + tap * channels) + (col + cols)
    mask = (filters < conv.filters) & is_tap & (cols < channels - col)
    return source + group.to(tl.int64) * group_stride + offsets, mask


@triton.jit
def _box_position(
    box: tl.tensor, tap: tl.tensor, shift: tl.tensor, plane: tl.tensor, AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A box has no gaps, so a strided axis was dealt out into planes, a few taps to each."""
    if AXIS.step > 1:
        shift = tap // AXIS.period * AXIS.hop
        plane = plane * AXIS.planes + tap % AXIS.period
    return box * AXIS.box + shift, plane


@triton.jit
def window_corner(
    operand: tl.tuple, batch: tl.tensor, line: tl.tensor, start: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """The tile's pixels are one box of the tensor, moved by the tap. TMA pads it with zeros."""
    WINDOW: tl.constexpr = FORM.window
    RANK: tl.constexpr = WINDOW.rank
    conv = operand[5]
    boxes = line // FORM.lines
    if FORM.layout == "row":
        taps, channel = divide(start, conv.channels, 1)
    else:  # the output's gradient, which has no window
        taps = 0
        channel = start
    corner: tl.tuple = (channel,)
    plane = 0
    for axis in tl.static_range(RANK):
        boxes, box = divide(boxes, conv.axes[axis].grid, 1)
        batch, taps, tap, shift = peel_tap(batch, taps, conv.axes[axis], axis_form(WINDOW, axis))
        position, plane = _box_position(box, tap, shift, plane, axis_form(WINDOW, axis))
        corner = (position,) + corner  # noqa: RUF005 (Triton 3.6 cannot unpack)
    image = (batch * WINDOW.planes + plane) * conv.images + boxes * WINDOW.box_images
    return (image,) + corner  # noqa: RUF005


@triton.jit
def filter_corner(
    operand: tl.tuple, batch: tl.tensor, line: tl.tensor, start: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """In a descriptor of groups, filters, taps and channels."""
    conv = operand[5]
    if FORM.layout == "row":
        taps, line = divide(line, conv.channels, 1)
    else:
        taps, start = divide(start, conv.channels, 1)
    group, tap, _ = _filter_tap(batch, taps, conv, FORM)
    return group, line, tap, start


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
