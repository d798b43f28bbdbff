"""What stands before and after a layer's two products: the sort, and the weighted sum.

A slot is one of a token's choices. The `routing` that the sort leaves is each expert's end among
the sorted rows, then each row's token, then each slot's row, which is -1 where it names no expert.
"""

import triton
import triton.language as tl

from cubek.kernels.gpu.jit.placement import await_earlier_launch


@triton.jit
def sort_kernel(
    index: tl.tensor,
    routing: tl.tensor,
    slots: tl.tensor,
    top_k: tl.tensor,
    experts: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """A cube for each expert counts the rows before its own, so none waits for another."""
    if FORM.dependent:
        await_earlier_launch()
    expert, lanes = tl.program_id(0), tl.arange(0, FORM.strip)
    earlier = tl.zeros_like(lanes)
    for first in range(0, slots, FORM.strip):
        named = tl.load(index + first + lanes, lanes < slots - first, -1)
        earlier += ((named >= 0) & (named < expert)).to(tl.int32)
    end = tl.sum(earlier, 0)
    tokens = routing + experts
    for first in range(0, slots, FORM.strip):
        slot, inside = first + lanes, lanes < slots - first
        named = tl.load(index + slot, inside, -1)
        is_mine = named == expert
        rows = end + tl.cumsum(is_mine.to(tl.int32), 0) - 1
        tl.store(tokens + rows, slot // top_k, is_mine)
        is_lost = inside & (expert == 0) & ((named < 0) | (named >= experts))
        tl.store(tokens + slots + slot, tl.where(is_mine, rows, -1), is_mine | is_lost)
        end = tl.max(rows, 0) + 1
    tl.store(routing + expert, end)


@triton.jit
def sum_kernel(
    results: tl.tensor,
    weights: tl.tensor,
    routing: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    top_k: tl.tensor,
    experts: tl.tensor,
    hidden: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """A strip of one token's output, added up in the order of its choices."""
    TOGETHER: tl.constexpr = 8  # choices whose loads wait for memory at the same time
    if FORM.dependent:
        await_earlier_launch()
    strips = tl.cdiv(hidden, FORM.strip)
    token = tl.program_id(0) // strips
    cols = tl.program_id(0) % strips * FORM.strip + tl.arange(0, FORM.strip)
    rows = routing + experts + slots
    sums = tl.zeros(cols.shape, tl.float32)
    for first in range(0, top_k, TOGETHER):
        slot = token * top_k + first
        found: tl.tuple = ()
        terms: tl.tuple = ()
        for choice in tl.static_range(TOGETHER):
            found += (tl.load(rows + slot + choice, first + choice < top_k, -1),)
        for choice in tl.static_range(TOGETHER):
            row = found[choice]
            values = tl.load(
                results + row.to(tl.int64) * hidden + cols, (cols < hidden) & (row >= 0), 0.0
            )
            terms += ((values, tl.load(weights + slot + choice, row >= 0, 0.0)),)
        for choice in tl.static_range(TOGETHER):
            sums += terms[choice][0].to(tl.float32) * terms[choice][1]
    tl.store(out + token.to(tl.int64) * hidden + cols, sums.to(out.dtype.element_ty), cols < hidden)
