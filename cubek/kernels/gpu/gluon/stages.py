"""Filling a stage's buffers, multiplying them and writing the result: what every walk shares.

A `ring` is (A's buffers, B's buffers, a signal for each slot that says it is full).
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cubek.kernels.gpu.gluon import primitives as hw
from cubek.kernels.gpu.gluon.layouts import (
    blocked,
    buffer_layout,
    buffer_shape,
    store_layout,
    sums_layout,
)
from cubek.kernels.gpu.jit.epilogue import finish_stage, output_tile, store_part, write_stage
from cubek.kernels.gpu.jit.loaders import address_tile, box_corner


@gluon.jit
def allocate_buffers(source: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    if FORM.transport == "tma":
        DTYPE: tl.constexpr = source.dtype
    else:
        DTYPE: tl.constexpr = source.dtype.element_ty  # type: ignore[no-redef]
    return gl.allocate_shared_memory(DTYPE, buffer_shape(FORM), buffer_layout(FORM))


@gluon.jit
def allocate_signals(COUNT: tl.constexpr, ARRIVALS: tl.constexpr) -> tl.tensor:
    signals = gl.allocate_shared_memory(gl.int64, [COUNT, 1], hw.SignalLayout())
    for slot in gl.static_range(COUNT):
        hw.init_signal(signals.index(slot), ARRIVALS)
    return signals


@gluon.jit
def retire_signals(signals: tl.tensor) -> None:
    """Until this, their memory may be put to no other use."""
    COUNT: tl.constexpr = signals.shape[0]
    hw.barrier()
    for slot in gl.static_range(COUNT):
        hw.retire_signal(signals.index(slot))


@gluon.jit
def index_vectors(
    ROWS: tl.constexpr, COLS: tl.constexpr, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, COLS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _request_tile(
    operand: tl.tuple,
    corner: tl.tuple,
    buffers: tl.tensor,
    full: tl.tensor,
    slot: tl.tensor,
    wanted: tl.tensor,
    zero: tl.tensor | None,
    FORM: tl.constexpr,
) -> tl.tensor:
    batch, row, col = corner
    if FORM.transport == "tma":
        coordinates = box_corner(operand, batch, row, col, FORM)
        hw.copy_box(operand[0], coordinates, full.index(slot), buffers.index(slot), wanted)
        tile = slot
    else:
        lines, along = index_vectors(buffers.shape[1], buffers.shape[2], blocked(FORM.threads))
        if zero is not None:
            # Each line becomes one pinned number plus a constant, so none is worked out early.
            BITS: tl.constexpr = FORM.threads.line_bits
            lines = hw.opaque_sum(lines & BITS, zero) + (lines & (-1 - BITS))
        if FORM.layout == "row":
            pointers, mask = address_tile(operand, batch, row, col, lines, along, FORM)
        else:
            pointers, mask = address_tile(operand, batch, row, col, along, lines, FORM)
        if FORM.transport == "async":
            hw.copy(buffers.index(slot), pointers, mask & wanted)
            tile = slot
        else:
            tile = gl.load(pointers, mask & wanted, 0.0)
    return tile


@gluon.jit
def request(
    operands: tl.tuple,
    ring: tl.tuple,
    place: tl.tuple,
    step: tl.tensor,
    last: tl.tensor,
    slot: tl.tensor,
    zero: tl.tensor | None,
    LHS: tl.constexpr,
    RHS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Start loading `step`, unless it is past the last. Synchronous tiles return in registers.

    Only planes that do nothing but load have a `zero`: see `produce`.
    """
    batch, row, col, _ = place
    depth = tl.cast(step * LHS.cols, tl.int32)
    wanted = step < last
    if LHS.transport == "tma":
        hw.expect(ring[2].index(slot), 2 * (LHS.rows + RHS.cols) * LHS.cols, pred=wanted)
    lhs = _request_tile(operands[0], (batch, row, depth), ring[0], ring[2], slot, wanted, zero, LHS)
    rhs = _request_tile(operands[1], (batch, depth, col), ring[1], ring[2], slot, wanted, zero, RHS)
    return lhs, rhs


@gluon.jit
def zero_sums(WORK: tl.constexpr, WALK: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = WORK.block_m
    COLS: tl.constexpr = WORK.block_n
    return gl.zeros([ROWS, COLS], gl.float32, sums_layout(WALK))


@gluon.jit
def _tile(buffers: tl.tensor, slot: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    LINES: tl.constexpr = FORM.lines
    RUN: tl.constexpr = FORM.run
    tile = buffers.index(slot % FORM.buffers)
    if len(tile.shape) > 2:
        tile = tile.reshape([LINES, RUN])
    if FORM.layout == "col":
        tile = tile.permute([1, 0])
    return tile


@gluon.jit
def multiply(
    ring: tl.tuple,
    slot: tl.tensor,
    sums: tl.tensor,
    LHS: tl.constexpr,
    RHS: tl.constexpr,
    WALK: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
) -> tl.tensor:
    """A group instruction may leave the last IN_FLIGHT products running on their slots."""
    lhs = _tile(ring[0], slot, LHS)
    rhs = _tile(ring[1], slot, RHS)
    if WALK.product == "wgmma":
        running = hw.start_group_mma(lhs, rhs, sums, is_async=True)
        sums = hw.wait_for_group_mma(IN_FLIGHT, deps=[running])
    else:
        SUMS: tl.constexpr = sums_layout(WALK)
        rows = lhs.load(gl.DotOperandLayout(0, SUMS, 2))
        sums = hw.mma(rows, rhs.load(gl.DotOperandLayout(1, SUMS, 2)), sums)
    return sums


@gluon.jit
def publish(WALK: tl.constexpr) -> None:
    """Order this thread's use of the buffers before everyone's next, TMA's and wgmma's included."""
    if WALK.fenced:
        hw.fence()
    hw.barrier()


@gluon.jit
def write(
    sums: tl.tensor,
    outputs: tl.tuple,
    place: tl.tuple,
    sizes: tl.tuple,
    WALK: tl.constexpr,
    OUT: tl.constexpr,
) -> None:
    LAYOUT: tl.constexpr = store_layout(OUT)
    rows, cols = index_vectors(sums.shape[0], sums.shape[1], LAYOUT)
    own_rows, own_cols = index_vectors(sums.shape[0], sums.shape[1], sums_layout(WALK))
    if OUT.target == "workspace" or OUT.target == "atomic":
        write_stage(gl.convert_layout(sums, LAYOUT), outputs, place, sizes, rows, cols, OUT)
    elif OUT.target == "stream_k" and place[3] >= 0:
        # As they lie, fp32 sums already fill whole sectors. Turning them too would spill.
        store_part(sums, outputs, place, sizes, own_rows, own_cols, OUT)
    else:
        # Finished where they lie, half as many bytes need to change layout.
        values = finish_stage(sums, outputs, place, sizes, own_rows, own_cols, OUT)
        pointers, mask = output_tile(outputs[0], place, sizes, rows, cols, OUT)
        tl.store(pointers, gl.convert_layout(values, LAYOUT), mask)
