"""The Gluon kernel, which hands its buffers to a walk, and the plainest walk.

In simple, double and ordered buffering, the same planes load a ring of buffers and multiply it.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cubek.kernels.gpu.gluon import primitives as hw
from cubek.kernels.gpu.gluon.output import gather_splits, write
from cubek.kernels.gpu.gluon.scales import allocate_scales
from cubek.kernels.gpu.gluon.specialized import walk_in_teams, walk_in_tensor_memory
from cubek.kernels.gpu.gluon.stages import (
    allocate_buffers,
    allocate_signals,
    buffer_of,
    end_work,
    factors,
    multiply,
    publish,
    request,
    zero_sums,
)
from cubek.kernels.gpu.jit.loaders import decode
from cubek.kernels.gpu.jit.placement import await_earlier_launch, work_item, work_items
from cubek.kernels.gpu.jit.splits import open_ticket


@gluon.jit
def _deposit(tiles: tl.tuple, ring: tl.tuple, slot: tl.tensor, KERNEL: tl.constexpr) -> None:
    """End a request: store what is in registers, or close the group of copies."""
    LHS: tl.constexpr = KERNEL.lhs
    RHS: tl.constexpr = KERNEL.rhs
    if LHS.transport == "sync":
        if LHS.buffers < RHS.buffers:
            hw.barrier()  # ordered: A's one buffer is refilled as soon as it has been read
        buffer_of(ring[0], slot, 0, LHS).store(decode(tiles[0], LHS))
        buffer_of(ring[1], slot, 0, RHS).store(decode(tiles[1], RHS))
    elif LHS.transport == "async":
        hw.commit_copies()


@gluon.jit
def walk_ring(
    operands: tl.tuple, ring: tl.tuple, outputs: tl.tuple, sizes: tl.tuple, KERNEL: tl.constexpr
) -> None:
    LHS: tl.constexpr = KERNEL.lhs
    OUT: tl.constexpr = KERNEL.out
    AHEAD: tl.constexpr = KERNEL.depth - 1
    done = 0  # steps of all items so far: it picks the slot, and the phase of its signal
    begin, end, stride = work_items(sizes, KERNEL)
    if KERNEL.dependent:
        await_earlier_launch()
    for item in range(begin, end, stride):
        place, first, last = work_item(item, sizes, KERNEL)
        sums = zero_sums(KERNEL)
        publish(KERNEL)
        for early in gl.static_range(AHEAD):
            vacant = (done + early) % KERNEL.depth
            tiles = request(operands, ring, place, first + early, last, vacant, None, KERNEL)
            _deposit(tiles, ring, vacant, KERNEL)
        if KERNEL.in_launch:
            open_ticket(outputs[1], place[3], 0, OUT)
        for step in range(first, last):
            slot = done % KERNEL.depth
            if AHEAD == 0:
                now = request(operands, ring, place, step, last, slot, None, KERNEL)
                _deposit(now, ring, slot, KERNEL)
            if LHS.transport == "async":
                hw.wait_for_copies(AHEAD - 1 if AHEAD > 0 else 0)
            elif LHS.transport == "tma":
                hw.wait(ring[2].index(slot), done // KERNEL.depth % 2)
            publish(KERNEL)
            if AHEAD == 0:
                sums = multiply(factors(ring, slot, 0, KERNEL), sums, KERNEL, 0)
                publish(KERNEL)
            else:
                # The slot that was multiplied last is free, now that everyone has passed it.
                free = (done + AHEAD) % KERNEL.depth
                later = request(operands, ring, place, step + AHEAD, last, free, None, KERNEL)
                sums = multiply(factors(ring, slot, 0, KERNEL), sums, KERNEL, 0)
                _deposit(later, ring, free, KERNEL)
            done += 1
        if LHS.transport == "async":
            hw.wait_for_copies(0)  # copies past the last step still write their zeros
        write(sums, (outputs, place, sizes), 0, (0, 0), KERNEL)
        if KERNEL.in_launch:
            gather_splits((outputs, place, sizes), (0, 0), 0, KERNEL)
    if LHS.transport == "tma":
        end_work((ring[2],), KERNEL)


@gluon.jit
def gluon_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    bias: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    batches: tl.tensor,
    shares: tl.tensor,
    a_batch: tl.tensor,
    a_lead: tl.tensor,
    b_batch: tl.tensor,
    b_lead: tl.tensor,
    own: tl.tuple,
    KERNEL: tl.constexpr,
) -> None:
    LHS: tl.constexpr = KERNEL.lhs
    RHS: tl.constexpr = KERNEL.rhs
    sizes = (m, n, k, batches, shares, own)
    scales = (a_scale, b_scale)
    operands = ((a, m, k, a_batch, a_lead, own), (b, k, n, b_batch, b_lead, own), scales)
    outputs = (out, partials, bias, a_scale, b_scale)
    if LHS.transport == "tma":
        full = allocate_signals(KERNEL.depth, 1, RHS.cluster == "cols", KERNEL)
    elif KERNEL.loader_planes > 0:  # all of their threads arrive
        full = allocate_signals(KERNEL.depth, 32 * KERNEL.loader_planes, False, KERNEL)
    else:
        full = 0
    ring = (allocate_buffers(a, LHS), allocate_buffers(b, RHS), full, allocate_scales(KERNEL))
    if KERNEL.product == "tcgen05":
        walk_in_tensor_memory(operands, ring, outputs, sizes, KERNEL)
    elif KERNEL.loader_planes > 0:
        walk_in_teams(operands, ring, outputs, sizes, KERNEL)
    else:
        walk_ring(operands, ring, outputs, sizes, KERNEL)
