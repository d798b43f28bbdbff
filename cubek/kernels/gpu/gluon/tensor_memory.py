"""Specialized buffering with sums in tensor memory: planes load, one multiplies, and four write.

With two buffers of sums, a stage is written while the next is multiplied. In a cluster, the first
cube issues one instruction for both. `held` is (the sums, signals that a buffer is ready to be
read, signals that it has been).
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cubek.kernels.gpu.gluon import primitives as hw
from cubek.kernels.gpu.gluon.layouts import lanes_layout, tensor_memory_layout
from cubek.kernels.gpu.gluon.output import (
    allocate_staging,
    gather_splits,
    retire_staging,
    write_strip,
)
from cubek.kernels.gpu.gluon.specialized import produce
from cubek.kernels.gpu.gluon.stages import allocate_signals, begin_work, end_work, factors
from cubek.kernels.gpu.jit.loaders import element_type
from cubek.kernels.gpu.jit.placement import work_item, work_items
from cubek.kernels.gpu.jit.splits import open_ticket


@gluon.jit
def issue(
    ring: tl.tuple, empty: tl.tensor, held: tl.tuple, sizes: tl.tuple, KERNEL: tl.constexpr
) -> None:
    sums, ready, drained = held
    done = 0
    taken = 0
    begin, end, stride = work_items(sizes, KERNEL)
    for item in range(begin, end, stride):
        _, first, last = work_item(item, sizes, KERNEL)
        buffer = taken % KERNEL.sum_buffers
        hw.wait(drained.index(buffer), (taken // KERNEL.sum_buffers + 1) % 2)
        for step in range(first, last):
            slot = done % KERNEL.depth
            hw.wait(ring[2].index(slot), done // KERNEL.depth % 2)
            if KERNEL.lhs.transport == "async":
                hw.fence()
            lhs, rhs = factors(ring, slot, 0, KERNEL)
            freed = [empty.index(slot)]
            hw.start_tensor_mma(lhs, rhs, sums.index(buffer), use_acc=step > first, mbarriers=freed)
            done += 1
        hw.arrive_after_mma(ready.index(buffer))
        taken += 1


@gluon.jit
def drain(outputs: tl.tuple, held: tl.tuple, sizes: tl.tuple, KERNEL: tl.constexpr) -> None:
    OUT: tl.constexpr = KERNEL.out
    COLS: tl.constexpr = KERNEL.lhs.rows if KERNEL.swapped else OUT.strip_cols
    STRIPS: tl.constexpr = KERNEL.instruction_n // COLS
    sums, ready, drained = held
    staging = allocate_staging(outputs[0], OUT)
    taken = 0
    begin, end, stride = work_items(sizes, KERNEL)
    for item in range(begin, end, stride):
        place, first, last = work_item(item, sizes, KERNEL)
        if KERNEL.in_launch:
            open_ticket(outputs[1], place[3], 0, OUT)
        buffer = taken % KERNEL.sum_buffers
        hw.wait(ready.index(buffer), taken // KERNEL.sum_buffers % 2)
        for strip in gl.static_range(STRIPS):
            values = sums.index(buffer).slice(strip * COLS, COLS).load(lanes_layout(KERNEL, COLS))
            if strip == STRIPS - 1:
                hw.arrive(drained.index(buffer), True)
            if KERNEL.may_idle:  # then no instruction has written them
                values = tl.where(last > first, values, 0)
            if KERNEL.swapped:
                values = gl.permute(values, [1, 0])
            write_strip(values, (outputs, place, sizes), staging, (0, 0), strip, KERNEL)
        if KERNEL.in_launch:
            gather_splits((outputs, place, sizes), (0, 0), 0, KERNEL)
        taken += 1
    retire_staging(OUT)


@gluon.jit
def walk_in_tensor_memory(
    operands: tl.tuple, ring: tl.tuple, outputs: tl.tuple, sizes: tl.tuple, KERNEL: tl.constexpr
) -> None:
    LOADERS: tl.constexpr = KERNEL.loader_planes
    REGISTERS: tl.constexpr = KERNEL.loader_registers
    BUFFERS: tl.constexpr = KERNEL.sum_buffers
    ROWS: tl.constexpr = KERNEL.rhs.cols if KERNEL.swapped else KERNEL.lhs.rows
    COLS: tl.constexpr = KERNEL.instruction_n
    LAYOUT: tl.constexpr = tensor_memory_layout(KERNEL)
    sums = hw.allocate_tensor_memory(element_type(KERNEL.sums), [BUFFERS, ROWS, COLS], LAYOUT)
    empty = allocate_signals(KERNEL.depth, 1, False, KERNEL)
    ready = allocate_signals(BUFFERS, 1, False, KERNEL)
    drained = allocate_signals(BUFFERS, 1, True, KERNEL)
    held = (sums, ready, drained)
    begin_work(KERNEL)
    gl.warp_specialize(
        [
            (drain, (outputs, held, sizes, KERNEL)),
            (produce, (operands, ring, (empty,), sizes, hw.opaque_zero(), KERNEL)),
            (issue, (ring, empty, held, sizes, KERNEL)),
        ],
        [LOADERS, 1],
        [REGISTERS, 40],
    )
    end_work((empty, ready, drained, ring[2]), KERNEL)
