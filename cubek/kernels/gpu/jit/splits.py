"""Adding up the parts of a K that was cut: in a launch of their own, or inside theirs.

Inside, the last split to end adds them all, in order. Each stage has a ticket that counts its
finished splits. Zeroing it would take a launch, so it starts as whatever the memory held: it counts
only while its top 56 bits are `_MARK`'s, and the last split takes the mark off again. No cube ever
waits for another.
"""

import triton
import triton.language as tl

from cubek.kernels.gpu.jit.epilogue import finish, slot_pointers, stage_indices, store_finished
from cubek.kernels.gpu.jit.placement import count_stages, position, stream_run, stream_slot

_MARK = tl.constexpr(0x7FF9_FFA5_7FC3_FD00)  # NaNs of odd payloads, read as floats of any width


@triton.jit
def _ticket(
    partials: tl.tensor, slot: tl.tensor, TEAM: tl.constexpr, OUT: tl.constexpr
) -> tl.tensor:
    first = (slot - slot % OUT.splits).to(tl.int64)
    tickets = partials + first * OUT.slot_elements + OUT.slot_rows * OUT.slot_cols
    return tickets.to(tl.pointer_type(tl.int64)) + TEAM


@triton.jit
def open_ticket(
    partials: tl.tensor, slot: tl.tensor, TEAM: tl.constexpr, OUT: tl.constexpr
) -> None:
    """Mark it, unless another split has. That one's exchange then makes this one fail."""
    ticket = _ticket(partials, slot, TEAM, OUT)
    seen = tl.load(ticket, volatile=True)
    # Threads may see different values, so they must not branch on them.
    unmarked = tl.where(seen >> 8 == _MARK >> 8, 0, seen)
    tl.atomic_cas(ticket, unmarked, unmarked * 0 + _MARK, sem="relaxed")


@triton.jit
def take_ticket(
    partials: tl.tensor, slot: tl.tensor, TEAM: tl.constexpr, OUT: tl.constexpr
) -> tl.tensor:
    """Whether every other split has stored its sums. Call it once this one has."""
    ticket = _ticket(partials, slot, TEAM, OUT)
    tl.debug_barrier()  # one thread speaks for all
    is_last = tl.atomic_add(ticket, 1, sem="acq_rel") == _MARK + (OUT.splits - 1)
    tl.store(ticket, 0, is_last)
    return is_last


@triton.jit
def add_splits(
    site: tl.tuple, corner: tl.tuple, indices: tl.tuple, COLS: tl.constexpr, OUT: tl.constexpr
) -> None:
    """Finish COLS columns of a stage, from `corner` within it. `indices` are those of one strip."""
    SPLITS: tl.constexpr = OUT.splits
    outputs, place, sizes = site
    rows, cols = indices
    batch, row, col, slot = place
    top = corner[0]
    mask = top + rows < sizes[0] - row
    for left in range(corner[1], corner[1] + COLS, OUT.strip_cols):
        pointers = slot_pointers(outputs[1], slot - slot % SPLITS, top + rows, left + cols, OUT)
        sums = tl.load(pointers, mask, 0, cache_modifier=".cg")
        for split in tl.static_range(1, SPLITS):
            sums += tl.load(pointers + split * OUT.slot_elements, mask, 0, cache_modifier=".cg")
        here = (batch, row + top, col + left, slot)
        store_finished(sums, (outputs, here, sizes), rows, cols, OUT)


@triton.jit
def reduce_kernel(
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
    WORK: tl.constexpr,
    OUT: tl.constexpr,
) -> None:
    """Add `shares` copies of the output, always in the same order, a flat block to a cube."""
    size = batches.to(tl.int64) * m * n
    offsets = tl.program_id(0).to(tl.int64) * WORK.block_n + tl.arange(0, WORK.block_n)
    mask = offsets < size
    pointers = partials + offsets
    sums = tl.load(pointers, mask, 0)
    for _ in range(1, shares):
        pointers += size
        sums += tl.load(pointers, mask, 0)
    outputs = (out, partials, bias, a_scale, b_scale)
    if OUT.transposed:
        values = finish(sums, outputs, (offsets % m, offsets // m % n), (m, n), OUT)
    else:
        values = finish(sums, outputs, (offsets // n % m, offsets % n), (m, n), OUT)
    tl.store(out + offsets, values, mask)


@triton.jit
def stream_fixup_kernel(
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
    own: tl.tuple,
    WORK: tl.constexpr,
    OUT: tl.constexpr,
) -> None:
    """Finish a strip of a stage that stream-K cut, adding its parts in their cubes' order."""
    sizes = (m, n, k, batches, shares, own)
    down, across, steps = count_stages(sizes, WORK)
    each, _ = stream_run(sizes, WORK)
    start = tl.program_id(0) * steps
    first = start // each
    last = (start + steps - 1) // each
    if first < last:
        x, y, z = position(tl.program_id(0), down, across, WORK)
        strip = tl.program_id(1) * OUT.strip_cols
        place = (z, x * WORK.block_m, y * WORK.block_n + strip, z)
        rows, cols = stage_indices(WORK.block_m, OUT.strip_cols, OUT)
        sums = tl.zeros((rows + cols).shape, partials.dtype.element_ty)
        for cube in range(first, last + 1):
            slot = stream_slot(cube, cube * each - start)
            pointers = slot_pointers(partials, slot, rows, strip + cols, OUT)
            sums += tl.load(pointers, rows < m - place[1], 0)
        outputs = (out, partials, bias, a_scale, b_scale)
        store_finished(sums, (outputs, place, sizes), rows, cols, OUT)
