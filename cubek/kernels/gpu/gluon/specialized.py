"""Specialized buffering: some planes only load, the others only multiply."""

import triton.language as tl
from triton.experimental import gluon

from cubek.kernels.gpu.gluon import primitives as hw
from cubek.kernels.gpu.gluon.stages import multiply, publish, request, write, zero_sums
from cubek.kernels.gpu.jit.placement import work_item, work_items


@gluon.jit
def _pinned(operand: tl.tuple, zero: tl.tensor) -> tl.tuple:
    source, rows, cols, batch_stride, lead, conv = operand
    return source, rows, cols, batch_stride, lead + zero, conv


@gluon.jit
def produce(
    operands: tl.tuple,
    ring: tl.tuple,
    empty: tl.tensor,
    sizes: tl.tuple,
    zero: tl.tensor,
    WORK: tl.constexpr,
    LHS: tl.constexpr,
    RHS: tl.constexpr,
    WALK: tl.constexpr,
) -> None:
    # Addresses that do not hang on `zero` are worked out early, while these planes wait with 24
    # registers each, and are spilled. The factor keeps what is known of their alignment.
    zero *= 256
    pinned = (_pinned(operands[0], zero), _pinned(operands[1], zero))
    done = 0
    begin, end, stride = work_items(sizes, WORK)
    for item in range(begin, end, stride):
        corner, first, last = work_item(item, sizes, WORK)
        place = (corner[0], corner[1] + zero, corner[2] + zero, corner[3])
        for step in range(first, last):
            slot = done % WALK.depth
            # On the first lap this names the phase before the first, which counts as past.
            hw.wait(empty.index(slot), (done // WALK.depth + 1) % 2)
            request(pinned, ring, place, step, last, slot, zero, LHS, RHS)
            if LHS.transport == "async":
                hw.arrive_after_copies(ring[2].index(slot), increment_count=False)
            done += 1


@gluon.jit
def _release(empty: tl.tensor, done: tl.tensor, wanted: tl.tensor, WALK: tl.constexpr) -> None:
    """Hand the slot of the step before `done` back to the loaders."""
    publish(WALK)
    hw.arrive(empty.index((done + WALK.depth - 1) % WALK.depth), pred=wanted)


@gluon.jit
def consume(
    outputs: tl.tuple,
    ring: tl.tuple,
    empty: tl.tensor,
    sizes: tl.tuple,
    WORK: tl.constexpr,
    LHS: tl.constexpr,
    RHS: tl.constexpr,
    WALK: tl.constexpr,
    OUT: tl.constexpr,
) -> None:
    done = 0
    begin, end, stride = work_items(sizes, WORK)
    for item in range(begin, end, stride):
        place, first, last = work_item(item, sizes, WORK)
        sums = zero_sums(WORK, WALK)
        for step in range(first, last):
            slot = done % WALK.depth
            hw.wait(ring[2].index(slot), done // WALK.depth % 2)
            if WALK.product == "wgmma":
                if LHS.transport == "async":
                    hw.fence()
                # One product stays running, so that the tensor cores never wait for the barrier.
                sums = multiply(ring, slot, sums, LHS, RHS, WALK, 1)
                _release(empty, done, step > first, WALK)
            else:
                sums = multiply(ring, slot, sums, LHS, RHS, WALK, 0)
                _release(empty, done + 1, step >= first, WALK)
            done += 1
        if WALK.product == "wgmma":
            sums = hw.wait_for_group_mma(0, deps=[sums])
            _release(empty, done, last > first, WALK)
        write(sums, outputs, place, sizes, WALK, OUT)
