"""Bringing one tile of a matrix in from global memory. Elements past an edge read as zero.

An `operand` is (pointer or descriptor, rows, columns, batch stride, lead, the operation's own
sizes), and a `corner` is (batch, row, column). The caller of a piece that takes index vectors makes
them, since Gluon's carry a layout.
"""

import triton
import triton.language as tl

from cubek.kernels.gpu.jit.codes import unpack
from cubek.kernels.gpu.jit.scales import address_scales

# Where it sees no axis of a tile run along memory, Triton 3.6 lays lanes along the first.
LANES_ALONG_LAST_AXIS = tl.constexpr(not triton.__version__.startswith("3.6."))


@triton.constexpr_function
def element_type(name: str) -> tl.dtype:
    return tl.dtype(name)


@triton.jit
def decode(tile: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """From what was loaded to what is multiplied. Every K loop passes each tile through here."""
    if FORM.codes is not None:
        tile = unpack(tile, FORM)
    if FORM.decoded != "":
        tile = tile.to(element_type(FORM.decoded))
    return tile


@triton.jit
def tile_pointers(
    matrix: tl.tensor, start: tl.tuple, lead: tl.tensor, within: tl.tuple, WIDE: tl.constexpr
) -> tl.tensor:
    """Each pair is (lines, along one). The start takes 64 bits; offsets within, 32 unless WIDE."""
    if WIDE:
        lead = lead.to(tl.int64)
    return matrix + (start[0].to(tl.int64) * lead + start[1]) + (within[0] * lead + within[1])


@triton.jit
def address_matrix(
    operand: tl.tuple, corner: tl.tuple, rows: tl.tensor, cols: tl.tensor, FORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers and a mask, in the shape that `rows` and `cols` broadcast to."""
    batch, row, col = corner
    source, row_count, col_count, batch_stride, lead, _ = operand
    matrix = source + batch.to(tl.int64) * batch_stride
    if FORM.layout == "row":
        pointers = tile_pointers(matrix, (row, col), lead, (rows, cols), FORM.wide)
    else:
        pointers = tile_pointers(matrix, (col, row), lead, (cols, rows), FORM.wide)
    if not FORM.ragged_rows:
        mask = cols < col_count - col
    elif not FORM.ragged_cols:
        mask = rows < row_count - row
    else:
        mask = (rows < row_count - row) & (cols < col_count - col)
    return pointers, mask


@triton.jit
def adjacent_columns(operand: tl.tuple, cols: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Where a tile's columns lie in the matrix, counted from its corner."""
    return cols


@triton.jit
def matrix_corner(
    operand: tl.tuple, batch: tl.tensor, line: tl.tensor, start: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    if FORM.batched:
        # A repeated matrix has a descriptor of one batch.
        corner: tl.tuple = (tl.where(operand[3] == 0, 0, batch), line, start)
    else:
        corner = (line, start)
    return corner


@triton.jit
def box_corner(operand: tl.tuple, corner: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """A tile's coordinates in a descriptor, which describes memory."""
    batch, row, col = corner
    if FORM.layout == "col":
        row, col = col, row
    return FORM.corner(operand, batch, row, col, FORM)


@triton.jit
def _load_tile(operand: tl.tuple, corner: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    corner = (corner[0], tl.cast(corner[1], tl.int32), tl.cast(corner[2], tl.int32))
    if FORM.transport == "tma":
        LINES: tl.constexpr = FORM.lines
        RUN: tl.constexpr = FORM.run
        tile = operand[0].load(box_corner(operand, corner, FORM))
        if len(tile.shape) > 2:
            tile = tl.reshape(tile, (LINES, RUN))
        if FORM.layout == "col":
            tile = tl.trans(tile)
    else:
        rows = tl.arange(0, FORM.rows)[:, None]
        cols = tl.arange(0, FORM.cols)[None, :]
        pointers, mask = FORM.address(operand, corner, rows, cols, FORM)
        tile = tl.load(pointers, mask, 0.0)
    return tile


@triton.jit
def _step_scales(operands: tl.tuple, corner: tl.tuple, KERNEL: tl.constexpr) -> tl.tuple:
    """Shaped to broadcast to a step's sums. With lanes along K, each chunk has its own."""
    SCALES: tl.constexpr = KERNEL.scales
    RHS: tl.constexpr = KERNEL.rhs
    row, col, depth = corner
    depth = tl.cast(depth, tl.int32)
    rows, cols = tl.arange(0, KERNEL.block_m), tl.arange(0, KERNEL.block_n)
    cols = RHS.columns(operands[1], cols, RHS)
    if KERNEL.product != "dot":
        depth += tl.arange(0, KERNEL.lane_terms)[None, None, :] * KERNEL.rhs.codes.per_chunk
        indices = rows[:, None, None], cols[None, :, None]
    elif KERNEL.swapped:
        indices = rows[None, :], cols[:, None]
    else:
        indices = rows[:, None], cols[None, :]
    sizes = (operands[0][1], operands[1][2], operands[0][2])
    places = address_scales(operands[2], sizes, (row, col, depth), indices, SCALES)
    scales: tl.tuple = ()
    for each in tl.static_range(len(places)):
        scales += (tl.load(places[each][0], places[each][1], 0.0),)
    return scales


@triton.jit
def load_pair(
    operands: tl.tuple, place: tl.tuple, depth: tl.tensor, KERNEL: tl.constexpr
) -> tl.tuple:
    """A's and B's tiles, then any scales. For a sum along K, floats broadcast to (M, N, K).

    K is last because Triton 3.6 turns a sum over the middle axis into a TF32 dot.
    """
    LHS: tl.constexpr = KERNEL.lhs
    RHS: tl.constexpr = KERNEL.rhs
    batch, row, col, _ = place
    if RHS.codes is not None:
        source, _, count, batch_stride, lead, own = operands[1]
        words = (source, lead, count, batch_stride, lead, own)
        lhs = _load_tile(operands[0], (batch, row, depth), LHS)
        rhs = _load_tile(words, (batch, depth // LHS.cols * RHS.rows, col), RHS)
    elif KERNEL.product != "plane_sum" and KERNEL.product != "lane_sums":
        lhs = _load_tile(operands[0], (batch, row, depth), LHS)
        rhs = _load_tile(operands[1], (batch, depth, col), RHS)
    elif LHS.layout == "row" and RHS.layout == "col":
        # Each output loads its own copy of the vector. A single one would be too short for whole
        # loads, and would pass through shared memory at every step.
        depth = tl.cast(depth, tl.int32)
        rows = tl.arange(0, LHS.rows)[:, None, None]
        cols = tl.arange(0, RHS.cols)[None, :, None]
        rows, cols = tl.broadcast(rows, cols)
        along = tl.arange(0, LHS.cols)[None, None, :]
        pointers, mask = LHS.address(operands[0], (batch, row, depth), rows, along, LHS)
        lhs = tl.load(pointers, mask, 0.0)
        pointers, mask = RHS.address(operands[1], (batch, depth, col), along, cols, RHS)
        rhs = tl.load(pointers, mask, 0.0)
    else:
        lhs = _load_tile(operands[0], (batch, row, depth), LHS)[:, None, :]
        rhs = tl.trans(_load_tile(operands[1], (batch, depth, col), RHS))[None, :, :]
    tiles: tl.tuple = (lhs, rhs)
    if KERNEL.scales is not None:
        tiles += _step_scales(operands, (row, col, depth), KERNEL)
    return tiles
