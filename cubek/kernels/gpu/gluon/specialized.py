"""Specialized buffering: some planes only load, and the sums are in registers or tensor memory.

Teams multiply into registers. Into tensor memory, one plane multiplies and four write; with two
buffers of sums, a stage is written while the next is multiplied, and in a cluster the first cube
issues one instruction for both. `held` is (the sums, signals that a buffer is ready to be read,
signals that it has been).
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
    write,
    write_strip,
)
from cubek.kernels.gpu.gluon.scales import read_scales, request_scales
from cubek.kernels.gpu.gluon.stages import (
    allocate_signals,
    begin_work,
    end_work,
    factors,
    multiply,
    request,
    sums_of_a,
    zero_sums,
)
from cubek.kernels.gpu.jit.loaders import element_type
from cubek.kernels.gpu.jit.placement import work_item, work_items
from cubek.kernels.gpu.jit.scales import scaled
from cubek.kernels.gpu.jit.splits import open_ticket


@gluon.jit
def _pinned(operand: tl.tuple, zero: tl.tensor) -> tl.tuple:
    source, rows, cols, batch_stride, lead, own = operand
    return source, rows, cols, batch_stride, lead + zero, own


@gluon.jit
def produce(
    operands: tl.tuple,
    ring: tl.tuple,
    empty: tl.tuple,
    sizes: tl.tuple,
    zero: tl.tensor,
    KERNEL: tl.constexpr,
) -> None:
    """A slot is free once each of `empty` has said so."""
    # Addresses that do not hang on `zero` are worked out early, while these planes wait with 24
    # registers each, and are spilled. The factor keeps what is known of their alignment.
    zero *= 256
    pinned = (_pinned(operands[0], zero), _pinned(operands[1], zero))
    done = 0
    begin, end, stride = work_items(sizes, KERNEL)
    for item in range(begin, end, stride):
        corner, first, last = work_item(item, sizes, KERNEL)
        place = (corner[0], corner[1] + zero, corner[2] + zero, corner[3])
        for step in range(first, last):
            slot = done % KERNEL.depth
            # On the first lap this names the phase before the first, which counts as past.
            for each in tl.static_range(len(empty)):
                hw.wait(empty[each].index(slot), (done // KERNEL.depth + 1) % 2)
            if KERNEL.scales is not None:
                start = (place[1], place[2], step * KERNEL.block_k)
                request_scales(operands[2], ring[3], sizes, start, slot, KERNEL)
                if KERNEL.lhs.transport == "tma":  # before the arrival that could end the phase
                    hw.arrive_after_copies(ring[2].index(slot), increment_count=True)
            request(pinned, ring, place, step, last, slot, zero, KERNEL)
            if KERNEL.lhs.transport == "async":
                hw.arrive_after_copies(ring[2].index(slot), increment_count=False)
            done += 1


@gluon.jit
def _release(empty: tl.tuple, done: tl.tensor, wanted: tl.tensor, KERNEL: tl.constexpr) -> None:
    """Hand the slot of the step before `done` back to the loaders."""
    # Threads read it, and TMA will write it.
    if KERNEL.fenced and (KERNEL.product == "mma" or KERNEL.rhs.codes is not None):
        hw.fence()
    for each in tl.static_range(len(empty)):
        hw.arrive(empty[each].index((done + KERNEL.depth - 1) % KERNEL.depth), wanted)


@gluon.jit
def _add_promoted(
    held: tl.tuple,
    ring: tl.tuple,
    empty: tl.tuple,
    done: tl.tensor,
    PART: tl.constexpr,
    KERNEL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A step's product, apart from the sums. The other team multiplies while this one adds."""
    SCALES: tl.constexpr = KERNEL.scales
    sums, short = held
    slot = done % KERNEL.depth
    tiles = factors(ring, slot, PART, KERNEL)
    if SCALES is not None:
        scales = read_scales(ring[3], slot, PART, KERNEL)
        a_sums = sums_of_a(tiles, KERNEL) if SCALES.zero_points else 0.0
    short = multiply(tiles, short, KERNEL, 0)
    if (PART + 1) % KERNEL.team_parts == 0:
        _release(empty, done + 1, True, KERNEL)
    if SCALES is not None:
        sums += scaled(short, scales, a_sums, SCALES)
    else:
        sums += short
    return sums, short


@gluon.jit
def _walk(
    ring: tl.tuple, signals: tl.tuple, steps: tl.tuple, TEAM: tl.constexpr, KERNEL: tl.constexpr
) -> tl.tuple:
    """The sums of each of a team's parts, over a run of the cube's steps."""
    PARTS: tl.constexpr = KERNEL.team_parts
    # With one product left running, the tensor cores never wait for a signal.
    RUNNING: tl.constexpr = 1 if KERNEL.leaves_running else 0
    empty, turns = signals
    start, stop = steps
    first = zero_sums(KERNEL)
    second, short = first, first
    for done in range(start, stop):
        slot = done % KERNEL.depth
        hw.wait(ring[2].index(slot), done // KERNEL.depth % 2)
        if KERNEL.product == "wgmma" and KERNEL.lhs.transport == "async":
            hw.fence()
        if KERNEL.promoted:
            first, short = _add_promoted((first, short), ring, empty, done, TEAM * PARTS, KERNEL)
            if PARTS > 1:
                # Or its adds would be put off, and both halves' short sums held at once.
                first = hw.wait_for_group_mma(0, deps=[first])
                second, short = _add_promoted(
                    (second, short), ring, empty, done, TEAM * PARTS + 1, KERNEL
                )
        else:
            first = multiply(factors(ring, slot, TEAM, KERNEL), first, KERNEL, RUNNING)
            _release(empty, done + 1 - RUNNING, done >= start + RUNNING, KERNEL)
    if KERNEL.takes_turns:
        hw.arrive(turns.index(1 - TEAM), True)
    if RUNNING > 0:
        first = hw.wait_for_group_mma(0, deps=[first])
        _release(empty, stop, stop > start, KERNEL)
        if KERNEL.swapped:  # ptxas may round a few sums before that wait, and serialize the wgmmas
            first += 0
    return first, second


@gluon.jit
def _corner(PART: tl.constexpr, KERNEL: tl.constexpr) -> tl.tuple:
    return PART % KERNEL.lhs.parts * KERNEL.lhs.rows, PART % KERNEL.rhs.parts * KERNEL.rhs.cols


@gluon.jit
def consume(
    outputs: tl.tuple,
    ring: tl.tuple,
    empty: tl.tuple,
    turns: tl.tensor,
    sizes: tl.tuple,
    TEAM: tl.constexpr,
    KERNEL: tl.constexpr,
) -> None:
    OUT: tl.constexpr = KERNEL.out
    PARTS: tl.constexpr = KERNEL.team_parts
    staging = allocate_staging(outputs[0], OUT)
    done = 0  # steps of all items so far: it picks the slot, and the phase of its signal
    taken = 0
    begin, end, stride = work_items(sizes, KERNEL)
    for item in range(begin, end, stride):
        place, first, last = work_item(item, sizes, KERNEL)
        stop = done + last - first
        if not KERNEL.takes_turns or taken % 2 == TEAM:
            if KERNEL.takes_turns:
                # A signal's phase has one bit, so a team may not look for its steps a lap early.
                hw.wait(turns.index(TEAM), (taken // 2 + 1 - TEAM) % 2)
            if KERNEL.in_launch:
                open_ticket(outputs[1], place[3], TEAM, OUT)
            site = (outputs, place, sizes)
            sums = _walk(ring, (empty, turns), (done, stop), TEAM, KERNEL)
            for part in gl.static_range(PARTS):
                write(sums[part], site, staging, _corner(TEAM * PARTS + part, KERNEL), KERNEL)
            if KERNEL.in_launch:
                gather_splits(site, _corner(TEAM, KERNEL), TEAM, KERNEL)
        done = stop
        taken += 1
    retire_staging(OUT)


@gluon.jit
def walk_in_teams(
    operands: tl.tuple, ring: tl.tuple, outputs: tl.tuple, sizes: tl.tuple, KERNEL: tl.constexpr
) -> None:
    LOADERS: tl.constexpr = KERNEL.loader_planes
    LOADER_REGISTERS: tl.constexpr = KERNEL.loader_registers
    TEAM_REGISTERS: tl.constexpr = KERNEL.team_registers
    READERS: tl.constexpr = KERNEL.lhs.parts * KERNEL.rhs.parts // KERNEL.team_parts
    empty: tl.tuple = (allocate_signals(KERNEL.depth, READERS, False, KERNEL),)
    if KERNEL.cubes > 1:  # the first cube sends B to both, so it must hear from both
        empty += (allocate_signals(KERNEL.depth, READERS, True, KERNEL),)
    if KERNEL.takes_turns:
        turns = allocate_signals(2, 1, False, KERNEL)
    else:
        turns = 0
    begin_work(KERNEL)
    zero = hw.opaque_zero()
    if KERNEL.teams == 1:
        gl.warp_specialize(
            [
                (consume, (outputs, ring, empty, turns, sizes, 0, KERNEL)),
                (produce, (operands, ring, empty, sizes, zero, KERNEL)),
            ],
            [LOADERS],
            [LOADER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (outputs, ring, empty, turns, sizes, 0, KERNEL)),
                (consume, (outputs, ring, empty, turns, sizes, 1, KERNEL)),
                (produce, (operands, ring, empty, sizes, zero, KERNEL)),
            ],
            [4, LOADERS],
            [TEAM_REGISTERS, LOADER_REGISTERS],
        )
    if KERNEL.takes_turns:
        empty += (turns,)
    end_work(empty + (ring[2],), KERNEL)  # noqa: RUF005 (Triton 3.6 cannot unpack)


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
        [REGISTERS, 48],  # with 40 for the issuer, Triton 3.9 spills in some kernels
    )
    end_work((empty, ready, drained, ring[2]), KERNEL)
