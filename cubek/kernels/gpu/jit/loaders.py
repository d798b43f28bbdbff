"""Bringing one tile of a matrix in from global memory. Elements past an edge read as zero.

An `operand` is (pointer or descriptor, rows, columns, batch stride, lead, a convolution's sizes).
The caller of a piece that takes index vectors makes them, since Gluon's carry a layout.
"""

import triton
import triton.language as tl

from cubek.kernels.gpu.jit.gather import (
    address_filters,
    address_windows,
    filter_corner,
    window_corner,
)


@triton.jit
def tile_pointers(
    matrix: tl.tensor,
    line: tl.tensor,
    start: tl.tensor,
    lead: tl.tensor,
    lines: tl.tensor,
    along: tl.tensor,
    WIDE: tl.constexpr,
) -> tl.tensor:
    """The tile's corner is found in 64 bits; offsets inside it take 32 unless WIDE."""
    if WIDE:
        lead = lead.to(tl.int64)
    return matrix + (line.to(tl.int64) * lead + start) + (lines * lead + along)


@triton.jit
def _address_matrix(
    operand: tl.tuple,
    batch: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    FORM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    source, row_count, col_count, batch_stride, lead, _ = operand
    matrix = source + batch.to(tl.int64) * batch_stride
    if FORM.layout == "row":
        pointers = tile_pointers(matrix, row, col, lead, rows, cols, FORM.wide)
    else:
        pointers = tile_pointers(matrix, col, row, lead, cols, rows, FORM.wide)
    if not FORM.ragged_rows:
        mask = cols < col_count - col
    elif not FORM.ragged_cols:
        mask = rows < row_count - row
    else:
        mask = (rows < row_count - row) & (cols < col_count - col)
    return pointers, mask


@triton.jit
def address_tile(
    operand: tl.tuple,
    batch: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    FORM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers and a mask, in the shape that `rows` and `cols` broadcast to."""
    if FORM.kind == "windows":
        pointers, mask = address_windows(operand, batch, row, col, rows, cols, FORM)
    elif FORM.kind == "filters":
        pointers, mask = address_filters(operand, batch, row, col, rows, cols, FORM)
    else:
        pointers, mask = _address_matrix(operand, batch, row, col, rows, cols, FORM)
    return pointers, mask


@triton.jit
def box_corner(
    operand: tl.tuple, batch: tl.tensor, row: tl.tensor, col: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """A tile's coordinates in a descriptor, which describes memory."""
    if FORM.layout == "col":
        row, col = col, row
    if FORM.kind == "windows":
        corner = window_corner(operand[5], batch, row, col, FORM)
    elif FORM.kind == "filters":
        corner = filter_corner(operand[5], batch, row, col, FORM)
    elif FORM.batched:
        # A repeated matrix has a descriptor of one batch.
        corner = (tl.where(operand[3] == 0, 0, batch), row, col)
    else:
        corner = (row, col)
    return corner


@triton.jit
def load_tile(
    operand: tl.tuple, batch: tl.tensor, row: tl.tensor, col: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    row = tl.cast(row, tl.int32)
    col = tl.cast(col, tl.int32)
    if FORM.transport == "tma":
        LINES: tl.constexpr = FORM.lines
        RUN: tl.constexpr = FORM.run
        tile = operand[0].load(box_corner(operand, batch, row, col, FORM))
        if len(tile.shape) > 2:
            tile = tl.reshape(tile, (LINES, RUN))
        if FORM.layout == "col":
            tile = tl.trans(tile)
    else:
        rows = tl.arange(0, FORM.rows)[:, None]
        cols = tl.arange(0, FORM.cols)[None, :]
        pointers, mask = address_tile(operand, batch, row, col, rows, cols, FORM)
        tile = tl.load(pointers, mask, 0.0)
    return tile


@triton.jit
def load_factors(
    operands: tl.tuple,
    batch: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    depth: tl.tensor,
    LHS: tl.constexpr,
    RHS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A's rows and B's columns, shaped to broadcast to (M, N, K).

    K is last because Triton 3.6 turns a sum over the middle axis into a TF32 dot.
    """
    if LHS.layout == "row" and RHS.layout == "col":
        # Each output loads its own copy of the vector. A single one would be too short for whole
        # loads, and would pass through shared memory at every step.
        depth = tl.cast(depth, tl.int32)
        rows = tl.arange(0, LHS.rows)[:, None, None]
        cols = tl.arange(0, RHS.cols)[None, :, None]
        rows, cols = tl.broadcast(rows, cols)
        along = tl.arange(0, LHS.cols)[None, None, :]
        pointers, mask = _address_matrix(operands[0], batch, row, depth, rows, along, LHS)
        lhs = tl.load(pointers, mask, 0.0)
        pointers, mask = _address_matrix(operands[1], batch, depth, col, along, cols, RHS)
        rhs = tl.load(pointers, mask, 0.0)
    else:
        lhs = load_tile(operands[0], batch, row, depth, LHS)[:, None, :]
        rhs = tl.trans(load_tile(operands[1], batch, depth, col, RHS))[None, :, :]
    return lhs, rhs
