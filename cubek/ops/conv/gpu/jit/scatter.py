"""Where a stage of a convolution's product lies in the tensor that the pass writes."""

import triton
import triton.language as tl

from cubek.ops.conv.gpu.jit.window import axis_form, divide, peel_phase, tensor_offsets


@triton.jit
def _peel_position(
    batch: tl.tensor, index: tl.tensor, within: tl.tensor, sizes: tl.tuple, AXIS: tl.constexpr
) -> tl.tuple:
    """`index` counts boxes, and `within` the pixels of one. Without TMA a box is one pixel."""
    index, position = divide(index, sizes.grid, 1)
    if AXIS.box > 1:
        position = position * AXIS.box + within % AXIS.box
        within = within // AXIS.box
    if AXIS.is_phased:
        batch, phase, _, _ = peel_phase(batch, sizes, AXIS)
        position = position * AXIS.stride + phase
    return batch, index, within, position


@triton.jit
def _scattered_pixels(
    batch: tl.tensor, row: tl.tensor, rows: tl.tensor, conv: tl.tuple, WINDOW: tl.constexpr
) -> tl.tuple:
    """(Group, image, pixel, mask) of rows that run through boxes, or through one phase."""
    RANK: tl.constexpr = WINDOW.rank
    within = rows
    if WINDOW.box_images == 0:
        index = row + rows
    elif rows.numel == WINDOW.box_pixels:
        index = row // WINDOW.box_pixels
    else:  # a box for each team
        index = (row + rows) // WINDOW.box_pixels
        within = rows % WINDOW.box_pixels
    mask = rows >= 0
    pixel = 0
    stride = 1
    for axis in tl.static_range(RANK):
        sizes = conv.axes[axis]
        batch, index, within, position = _peel_position(
            batch, index, within, sizes, axis_form(WINDOW, axis)
        )
        mask = mask & (position < sizes.target)
        pixel = pixel + position * stride
        stride *= sizes.target
    if WINDOW.box_images > 0:
        index = index * WINDOW.box_images + within
    return batch, index, pixel, mask & (index < conv.out.images)


@triton.jit
def pixel_corner(
    out: tl.tuple, batch: tl.tensor, row: tl.tensor, col: tl.tensor, BOX: tl.constexpr
) -> tl.tuple:
    """Where a box of pixels lies in a descriptor of the output. TMA drops what overhangs it."""
    WINDOW: tl.constexpr = BOX.window
    RANK: tl.constexpr = WINDOW.rank
    boxes = row // BOX.rows
    corner: tl.tuple = (col,)
    for axis in tl.static_range(RANK):
        boxes, box = divide(boxes, out[5].axes[axis].grid, 1)
        corner = (box * axis_form(WINDOW, axis).box,) + corner  # noqa: RUF005 (no unpacking)
    return (boxes * WINDOW.box_images,) + corner  # noqa: RUF005


@triton.jit
def scatter_tile(
    base: tl.tensor, site: tl.tuple, rows: tl.tensor, cols: tl.tensor, OUT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    batch, row, col, _ = site[1]
    conv = site[2][5]
    WINDOW: tl.constexpr = OUT.window
    VECTOR: tl.constexpr = OUT.vector
    out = conv.out
    if OUT.of_filters:  # a weight's images are its filters, and its pixels are taps
        image = batch * conv.filters + row + rows
        pixel, channel = divide(col + cols, conv.channels, VECTOR)
        mask = (rows < conv.filters - row) & (pixel < out.pixels.size) & (channel < out.channels)
    else:
        if WINDOW.rank > 0:
            batch, image, pixel, mask = _scattered_pixels(batch, row, rows, conv, WINDOW)
        else:
            image, pixel = divide(row + rows, out.pixels, VECTOR if OUT.transposed else 1)
            mask = image < out.images
        channel = batch * out.group_channels + col + cols
        mask = mask & (cols < out.group_channels - col)
    return base + tensor_offsets(out, image, pixel, channel, OUT), mask


@triton.jit
def count_elements(sizes: tl.tuple) -> tl.tensor:
    out = sizes[5].out
    return out.images.to(tl.int64) * out.channels * out.pixels.size
