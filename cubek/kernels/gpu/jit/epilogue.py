"""Finishing sums and writing them out.

`outputs` is (out, partials, bias, A's scale, B's scale); those that a launch lacks are null. A
weight's zero points take the place of A's scale. A `site` is (outputs, a stage's place, sizes).
"""

import triton
import triton.language as tl

from cubek.kernels.gpu.jit.loaders import LANES_ALONG_LAST_AXIS, tile_pointers


@triton.jit
def stage_indices(
    ROWS: tl.constexpr, COLS: tl.constexpr, OUT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Rows and columns, turned where that lays lanes along memory."""
    if OUT.transposed and LANES_ALONG_LAST_AXIS:
        indices = tl.arange(0, ROWS)[None, :], tl.arange(0, COLS)[:, None]
    else:
        indices = tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
    return indices


@triton.jit
def column_halves(sums: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where each thread holds a share of both, this moves nothing."""
    ROWS: tl.constexpr = sums.shape[0]
    HALF: tl.constexpr = sums.shape[1] // 2
    left, right = tl.split(tl.permute(tl.reshape(sums, (ROWS, 2, HALF)), (0, 2, 1)))
    return left, right


@triton.jit
def column_strips(sums: tl.tensor, OUT: tl.constexpr) -> tl.tuple:
    """Written in strips, a stage takes less shared memory to be laid out for its stores."""
    if sums.shape[1] == OUT.strip_cols:
        strips: tl.tuple = (sums,)
    else:
        left, right = column_halves(sums)
        strips = column_strips(left, OUT) + column_strips(right, OUT)
    return strips


@triton.jit
def finish(
    sums: tl.tensor, outputs: tl.tuple, indices: tl.tuple, sizes: tl.tuple, OUT: tl.constexpr
) -> tl.tensor:
    """Scales, bias and activation in fp32, then the one rounding to the output's type."""
    rows, cols = indices
    out, _, bias, a_scale, b_scale = outputs
    if OUT.scaling == "tensor":
        sums = sums.to(tl.float32) * tl.load(a_scale) * tl.load(b_scale)
    elif OUT.scaling == "row":
        sums = sums.to(tl.float32) * tl.load(a_scale + rows, rows < sizes[0], 0.0)
        sums *= tl.load(b_scale + cols, cols < sizes[1], 0.0)
    elif OUT.scaling == "column":
        sums *= tl.load(b_scale + cols, cols < sizes[1], 0.0)
    if OUT.bias:
        sums = sums.to(tl.float32) + tl.load(bias + cols, cols < sizes[1], 0.0).to(tl.float32)
    if OUT.activation != "none":
        sums = sums.to(tl.float32)
        if OUT.activation == "relu":
            sums = tl.where(sums < 0.0, 0.0, sums)  # this way round, NaN stays NaN
        elif OUT.activation == "gelu":
            sums = 0.5 * sums * (1.0 + tl.erf(sums * 0.7071067811865476))
        else:
            sums = sums / (1.0 + tl.exp(-sums))
    return sums.to(out.dtype.element_ty if OUT.box is None else out.dtype)


@triton.jit
def finish_stage(
    sums: tl.tensor, site: tl.tuple, rows: tl.tensor, cols: tl.tensor, OUT: tl.constexpr
) -> tl.tensor:
    outputs, place, sizes = site
    batch, row, col, _ = place
    if OUT.bias_per_matrix:
        col += batch * sizes[1]
        extents = (sizes[0], (batch + 1) * sizes[1])
    else:
        extents = (sizes[0], sizes[1])
    return finish(sums, outputs, (row + rows, col + cols), extents, OUT)


@triton.jit
def address_output(
    base: tl.tensor, site: tl.tuple, rows: tl.tensor, cols: tl.tensor, OUT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    _, place, sizes = site
    batch, row, col, _ = place
    matrix = base + batch.to(tl.int64) * sizes[0] * sizes[1]
    mask = (rows < sizes[0] - row) & (cols < sizes[1] - col)
    return tile_pointers(matrix, (row, col), sizes[1], (rows, cols), OUT.wide), mask


@triton.jit
def count_output(sizes: tl.tuple) -> tl.tensor:
    return sizes[3].to(tl.int64) * sizes[0] * sizes[1]


@triton.jit
def store_finished(
    sums: tl.tensor, site: tl.tuple, rows: tl.tensor, cols: tl.tensor, OUT: tl.constexpr
) -> None:
    pointers, mask = OUT.address(site[0][0], site, rows, cols, OUT)
    tl.store(pointers, finish_stage(sums, site, rows, cols, OUT), mask)


@triton.jit
def slot_pointers(
    partials: tl.tensor, slot: tl.tensor, rows: tl.tensor, cols: tl.tensor, OUT: tl.constexpr
) -> tl.tensor:
    if OUT.transposed:
        offsets = cols * OUT.slot_rows + rows
    else:
        offsets = rows * OUT.slot_cols + cols
    return partials + slot.to(tl.int64) * OUT.slot_elements + offsets


@triton.jit
def store_part(
    sums: tl.tensor, site: tl.tuple, rows: tl.tensor, cols: tl.tensor, OUT: tl.constexpr
) -> None:
    """Partial sums, into their slot if they have one."""
    outputs, place, sizes = site
    count = tl.where(place[3] < 0, 0, sizes[0] - place[1])
    tl.store(slot_pointers(outputs[1], place[3], rows, cols, OUT), sums, rows < count)


@triton.jit
def write_stage(
    sums: tl.tensor, site: tl.tuple, rows: tl.tensor, cols: tl.tensor, OUT: tl.constexpr
) -> None:
    """`rows` and `cols` count from the stage's corner, and broadcast to the shape of `sums`."""
    outputs, place, sizes = site
    if OUT.target == "direct":
        store_finished(sums, site, rows, cols, OUT)
    elif OUT.target == "stream_k":
        # With a branch for each, the sums would be laid out both ways ahead of it, and spill.
        store_part(sums, site, rows, cols, OUT)
        if place[3] < 0:
            store_finished(sums, site, rows, cols, OUT)
    elif OUT.target == "in_launch":
        store_part(sums, site, rows, cols, OUT)
    elif OUT.target == "atomic":
        pointers, mask = OUT.address(outputs[1], site, rows, cols, OUT)
        tl.atomic_add(pointers, sums, mask, sem="relaxed")
    else:
        copy = outputs[1] + place[3].to(tl.int64) * OUT.elements(sizes)
        pointers, mask = OUT.address(copy, site, rows, cols, OUT)
        tl.store(pointers, sums, mask)
