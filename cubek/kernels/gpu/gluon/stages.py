"""Filling a stage's buffers and multiplying them: what every walk shares.

A `ring` is (A's buffers, B's buffers, a signal for each slot that says it is full, any scales'
buffers). Where teams share a stage, one operand has a buffer in each slot for each of them.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cubek.kernels.gpu.gluon import primitives as hw
from cubek.kernels.gpu.gluon.layouts import (
    a_sums_layout,
    blocked,
    buffer_layout,
    buffer_shape,
    signal_layout,
    sums_layout,
    sums_shape,
)
from cubek.kernels.gpu.jit.loaders import box_corner, decode, element_type
from cubek.kernels.gpu.jit.placement import await_earlier_launch


@gluon.jit
def allocate_buffers(source: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    DTYPE: tl.constexpr = source.dtype if FORM.transport == "tma" else source.dtype.element_ty
    return gl.allocate_shared_memory(DTYPE, buffer_shape(FORM), buffer_layout(FORM))


@gluon.jit
def allocate_signals(
    COUNT: tl.constexpr, ARRIVALS: tl.constexpr, JOINT: tl.constexpr, KERNEL: tl.constexpr
) -> tl.tensor:
    """ARRIVALS are those of one cube."""
    EACH: tl.constexpr = 1 if JOINT else KERNEL.cubes
    signals = gl.allocate_shared_memory(gl.int64, [COUNT, EACH], signal_layout(KERNEL.cubes, JOINT))
    for slot in gl.static_range(COUNT):
        hw.init_signal(signals.index(slot), ARRIVALS)
    return signals


@gluon.jit
def _retire(signals: tl.tensor) -> None:
    COUNT: tl.constexpr = signals.shape[0]
    for slot in gl.static_range(COUNT):
        hw.retire_signal(signals.index(slot))


@gluon.jit
def begin_work(KERNEL: tl.constexpr) -> None:
    """Once the signals are set up. All before this may overlap the launch before."""
    publish(KERNEL)
    if KERNEL.cubes > 1:
        hw.cluster_barrier()
    if KERNEL.dependent:
        await_earlier_launch()


@gluon.jit
def end_work(signals: tl.tuple, KERNEL: tl.constexpr) -> None:
    """Until their signals are retired, that memory may be put to no other use."""
    if KERNEL.cubes > 1:  # the other cube may still arrive on them
        hw.cluster_barrier()
    hw.barrier()
    for each in gl.static_range(len(signals)):
        _retire(signals[each])


@gluon.jit
def _request_tile(
    operand: tl.tuple, corner: tl.tuple, into: tl.tuple, zero: tl.tensor | None, FORM: tl.constexpr
) -> tl.tensor:
    buffer, full, slot, wanted = into
    tile = slot
    if FORM.transport == "tma":
        coordinates = box_corner(operand, corner, FORM)
        if FORM.cluster == "both":
            hw.copy_box(operand[0], coordinates, full.index(slot), buffer, wanted, multicast=True)
        else:
            hw.copy_box(operand[0], coordinates, full.index(slot), buffer, wanted)
    else:
        lines, along = hw.index_vectors(buffer.shape[0], buffer.shape[1], blocked(FORM.threads))
        if zero is not None:
            # Each line becomes one pinned number plus a constant, so none is worked out early.
            BITS: tl.constexpr = FORM.threads.line_bits
            lines = hw.opaque_sum(lines & BITS, zero) + (lines & (-1 - BITS))
        if FORM.layout == "row":
            pointers, mask = FORM.address(operand, corner, lines, along, FORM)
        else:
            pointers, mask = FORM.address(operand, corner, along, lines, FORM)
        if FORM.transport == "async":
            hw.copy(buffer, pointers, mask & wanted)
        else:
            tile = gl.load(pointers, mask & wanted, 0.0)
    return tile


@gluon.jit
def buffer_of(
    buffers: tl.tensor, slot: tl.tensor, TEAM: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    if FORM.buffers == 1:
        slot = 0
    return buffers.index(slot * FORM.parts + TEAM % FORM.parts)


@gluon.jit
def request(
    operands: tl.tuple,
    ring: tl.tuple,
    place: tl.tuple,
    step: tl.tensor,
    last: tl.tensor,
    slot: tl.tensor,
    zero: tl.tensor | None,
    KERNEL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Start loading `step`, unless it is past the last. Synchronous tiles return in registers.

    Only planes that do nothing but load have a `zero`: see `produce`.
    """
    LHS: tl.constexpr = KERNEL.lhs
    RHS: tl.constexpr = KERNEL.rhs
    DOWN: tl.constexpr = LHS.parts
    ACROSS: tl.constexpr = RHS.parts
    batch, row, col, _ = place
    depth = tl.cast(step * LHS.cols, tl.int32)
    b_depth = depth if RHS.codes is None else tl.cast(step * RHS.rows, tl.int32)
    wanted = step < last
    if LHS.transport == "tma":
        hw.expect(ring[2].index(slot), LHS.cube_bytes + RHS.cube_bytes, pred=wanted)
    for team in gl.static_range(DOWN):
        corner = (batch, row + team * LHS.rows, depth)
        buffer = buffer_of(ring[0], slot, team, LHS)
        lhs = _request_tile(operands[0], corner, (buffer, ring[2], slot, wanted), zero, LHS)
    for team in gl.static_range(ACROSS):
        corner = (batch, b_depth, col + team * RHS.cols)
        buffer = buffer_of(ring[1], slot, team, RHS)
        rhs = _request_tile(operands[1], corner, (buffer, ring[2], slot, wanted), zero, RHS)
    return lhs, rhs


@gluon.jit
def zero_sums(KERNEL: tl.constexpr) -> tl.tensor:
    SHAPE: tl.constexpr = sums_shape(KERNEL)
    return gl.zeros(SHAPE, element_type(KERNEL.sums), sums_layout(KERNEL))


@gluon.jit
def as_lines(buffer: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    LINES: tl.constexpr = FORM.lines
    RUN: tl.constexpr = FORM.run
    if len(buffer.shape) > 2:
        buffer = buffer.reshape([LINES, RUN])
    return buffer


@gluon.jit
def factors(
    ring: tl.tuple, slot: tl.tensor, TEAM: tl.constexpr, KERNEL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A team's two tiles of a slot, as the instruction takes them."""
    LHS: tl.constexpr = KERNEL.lhs
    RHS: tl.constexpr = KERNEL.rhs
    lhs = as_lines(buffer_of(ring[0], slot, TEAM, LHS), LHS)
    rhs = as_lines(buffer_of(ring[1], slot, TEAM, RHS), RHS)
    if (LHS.layout == "col") != KERNEL.swapped:
        lhs = lhs.permute([1, 0])
    if (RHS.layout == "col") != KERNEL.swapped:
        rhs = rhs.permute([1, 0])
    if KERNEL.swapped:
        lhs, rhs = rhs, lhs
    return lhs, rhs


@gluon.jit
def multiply(
    tiles: tl.tuple, sums: tl.tensor, KERNEL: tl.constexpr, IN_FLIGHT: tl.constexpr
) -> tl.tensor:
    """A group instruction may leave the last IN_FLIGHT products running on their slots."""
    LHS: tl.constexpr = KERNEL.lhs
    RHS: tl.constexpr = KERNEL.rhs
    lhs, rhs = tiles
    if KERNEL.product == "wgmma":
        if RHS.codes is not None:  # the operands are swapped, and the first may be in registers
            words = lhs.load(gl.DotOperandLayout(0, sums_layout(KERNEL), 1))
            lhs = gl.permute(decode(gl.permute(words, [1, 0]), RHS), [1, 0])
            lhs = gl.convert_layout(lhs, gl.DotOperandLayout(0, sums_layout(KERNEL), 2))
        running = hw.start_group_mma(lhs, rhs, sums, use_acc=not KERNEL.promoted, is_async=True)
        sums = hw.wait_for_group_mma(IN_FLIGHT, deps=[running])
    else:
        SUMS: tl.constexpr = sums_layout(KERNEL)
        lhs = lhs.load(gl.DotOperandLayout(0, SUMS, 2))
        rhs = rhs.load(gl.DotOperandLayout(1, SUMS, 2))
        if LHS.transport != "sync":  # such tiles were decoded on their way into the buffers
            lhs, rhs = decode(lhs, LHS), decode(rhs, RHS)
        sums = hw.mma(lhs, rhs, sums)
    return sums


@gluon.jit
def sums_of_a(tiles: tl.tuple, KERNEL: tl.constexpr) -> tl.tensor:
    """Along K, for zero points. They broadcast to the sums, which are swapped."""
    sums = tl.sum(tiles[1].load(a_sums_layout(KERNEL)).to(gl.float32), 0)
    return gl.convert_layout(sums, gl.SliceLayout(0, sums_layout(KERNEL)))[None, :]


@gluon.jit
def publish(KERNEL: tl.constexpr) -> None:
    """Order this thread's use of the buffers before everyone's next, TMA's and wgmma's included."""
    if KERNEL.fenced:
        hw.fence()
    hw.barrier()
