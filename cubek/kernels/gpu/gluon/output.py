"""Writing a team's part of a stage, a strip of columns at a time.

A `corner` is the first row and column of a piece, counted from its stage's own.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cubek.kernels.gpu.gluon import primitives as hw
from cubek.kernels.gpu.gluon.layouts import store_layout
from cubek.kernels.gpu.gluon.stages import allocate_buffers, as_lines
from cubek.kernels.gpu.jit.epilogue import column_strips, finish_stage, store_part, write_stage
from cubek.kernels.gpu.jit.loaders import box_corner
from cubek.kernels.gpu.jit.placement import zero_from
from cubek.kernels.gpu.jit.splits import add_splits, take_ticket


@gluon.jit
def allocate_staging(out: tl.tensor, OUT: tl.constexpr) -> tl.tensor:
    """The buffers that TMA writes strips from."""
    if OUT.box is None:
        staging = 0
    else:
        BOX: tl.constexpr = OUT.box
        staging = allocate_buffers(out, BOX)
    return staging


@gluon.jit
def retire_staging(OUT: tl.constexpr) -> None:
    if OUT.box is not None:
        hw.wait_for_stores(0)


@gluon.jit
def _store_box(values: tl.tensor, site: tl.tuple, buffer: tl.tensor, BOX: tl.constexpr) -> None:
    """Nothing waits for it until its buffer is wanted again, so it overlaps the next stage."""
    OTHERS: tl.constexpr = BOX.buffers - 1
    outputs, place, sizes = site
    hw.wait_for_stores(OTHERS)
    hw.barrier()
    as_lines(buffer, BOX).store(values)
    hw.fence()
    hw.barrier()
    out = (outputs[0], 0, 0, 1, 0, sizes[5])  # as an operand
    hw.store_box(outputs[0], box_corner(out, (place[0], place[1], place[2]), BOX), buffer)


@gluon.jit
def write_strip(
    sums: tl.tensor,
    site: tl.tuple,
    staging: tl.tensor,
    corner: tl.tuple,
    STRIP: tl.constexpr,
    KERNEL: tl.constexpr,
) -> None:
    OUT: tl.constexpr = KERNEL.out
    outputs, place, sizes = site
    top = corner[0]
    left = corner[1] + STRIP * OUT.strip_cols
    here = (outputs, (place[0], place[1] + top, place[2] + left, place[3]), sizes)
    own_rows, own_cols = hw.own_indices(sums)
    if OUT.box is not None:
        values = finish_stage(sums, here, own_rows, own_cols, OUT)
        BOX: tl.constexpr = OUT.box
        _store_box(values, here, staging.index(STRIP % BOX.buffers), BOX)
    else:
        LAYOUT: tl.constexpr = store_layout(KERNEL)
        rows, cols = hw.index_vectors(sums.shape[0], sums.shape[1], LAYOUT)
        if KERNEL.scales is not None or KERNEL.rhs.codes is not None:  # no register is to spare
            rows += zero_from(place[1])
            own_rows += zero_from(place[1])
        if OUT.target == "workspace" or OUT.target == "atomic":
            write_stage(gl.convert_layout(sums, LAYOUT), here, rows, cols, OUT)
        elif OUT.target == "in_launch" or (OUT.target == "stream_k" and place[3] >= 0):
            # As they lie, fp32 sums already fill whole sectors. Turning them too would spill.
            store_part(sums, site, top + own_rows, left + own_cols, OUT)
        else:
            # Finished where they lie, half as many bytes need to change layout.
            values = finish_stage(sums, here, own_rows, own_cols, OUT)
            pointers, mask = OUT.address(outputs[0], here, rows, cols, OUT)
            tl.store(pointers, gl.convert_layout(values, LAYOUT), mask)


@gluon.jit
def write(
    sums: tl.tensor, site: tl.tuple, staging: tl.tensor, corner: tl.tuple, KERNEL: tl.constexpr
) -> None:
    """Sums that are in registers."""
    OUT: tl.constexpr = KERNEL.out
    if KERNEL.swapped:
        sums = gl.permute(sums, [1, 0])
    strips = column_strips(sums, OUT)
    for strip in gl.static_range(len(strips)):
        write_strip(strips[strip], site, staging, corner, strip, KERNEL)


@gluon.jit
def gather_splits(
    site: tl.tuple, corner: tl.tuple, TEAM: tl.constexpr, KERNEL: tl.constexpr
) -> None:
    """If this split of the team's part was the last to end, finish it."""
    OUT: tl.constexpr = KERNEL.out
    ROWS: tl.constexpr = KERNEL.lhs.rows
    COLS: tl.constexpr = OUT.strip_cols
    if take_ticket(site[0][1], site[1][3], TEAM, OUT):
        indices = hw.index_vectors(ROWS, COLS, store_layout(KERNEL))
        add_splits(site, corner, indices, KERNEL.rhs.cols, OUT)
