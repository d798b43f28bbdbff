"""Products over ragged groups. Each cube reads the offsets itself, so the host never waits.

Persistent cubes take the stages in turn. Otherwise there is a cube for as many stages as any
offsets could give, and those that find none end at once.
"""

import triton
import triton.language as tl

from cubek.kernels.gpu.jit.epilogue import (
    address_output,
    column_halves,
    column_strips,
    finish,
    stage_indices,
    store_finished,
)
from cubek.kernels.gpu.jit.kernel import walk
from cubek.kernels.gpu.jit.loaders import address_matrix
from cubek.kernels.gpu.jit.placement import await_earlier_launch, position, zero_from
from cubek.ops.grouped.experts.problem import OAI_ALPHA, OAI_LIMIT

_ALPHA, _LIMIT = tl.constexpr(OAI_ALPHA), tl.constexpr(OAI_LIMIT)


@triton.jit
def address_gathered(
    operand: tl.tuple, corner: tl.tuple, rows: tl.tensor, cols: tl.tensor, FORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The operand's own part is the row of A that each row of the stage stands for."""
    source, row_count, col_count, _, lead, sources = operand
    _, row, col = corner
    mask = rows < row_count - row
    if FORM.ragged_cols:
        mask = mask & (cols < col_count - col)
    return source + sources.to(tl.int64) * lead + (col + cols), mask


@triton.jit
def paired_columns(operand: tl.tuple, cols: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """The operand's own part is how far an up column lies past its gate's."""
    HALF: tl.constexpr = FORM.cols // 2
    return cols // HALF * operand[5] + cols % HALF


@triton.jit
def address_pairs(
    operand: tl.tuple, corner: tl.tuple, rows: tl.tensor, cols: tl.tensor, FORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    pointers, mask = address_matrix(
        operand, corner, rows, paired_columns(operand, cols, FORM), FORM
    )
    return pointers, mask


@triton.jit
def pairs_corner(
    operand: tl.tuple, batch: tl.tensor, line: tl.tensor, start: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    return 2 * batch, line - 2 * batch * operand[5], start


@triton.jit
def _larger(one: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.maximum(one, other)


@triton.jit
def _group_bounds(
    offs: tl.tensor, rows: tl.tensor, groups: tl.tensor, KERNEL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Every group's first row and its end. Those past the last group are empty, or start at 0."""
    index = tl.arange(0, KERNEL.most_groups)
    starts = tl.load(offs + index - 1, (index > 0) & (index < groups), 0)
    ends = tl.load(offs + index, index < groups, 0)
    if not KERNEL.routed:
        starts = tl.associative_scan(tl.minimum(starts, rows), 0, _larger)
    return starts, tl.maximum(starts, tl.minimum(ends, rows))


@triton.jit
def _gated(
    pair: tl.tuple, outputs: tl.tuple, columns: tl.tuple, limit: tl.tensor, KERNEL: tl.constexpr
) -> tl.tensor:
    """From the sums of some gate columns and of their up columns. It rounds only at the end."""
    OUT: tl.constexpr = KERNEL.out
    GATE: tl.constexpr = KERNEL.gate
    out, partials, bias, zero_points, scales = outputs
    in_fp32 = (out.to(tl.pointer_type(tl.float32)), partials, bias, zero_points, scales)
    gate = finish(pair[0], in_fp32, (0, columns[0]), (0, limit), OUT)
    up = finish(pair[1], in_fp32, (0, columns[1]), (0, limit), OUT)
    if GATE.activation == "swigluoai":  # each bound is written so that NaN stays NaN
        gate = tl.where(gate > _LIMIT, _LIMIT, gate)
        up = tl.where(up > _LIMIT, _LIMIT, tl.where(up < -_LIMIT, -_LIMIT, up))
        values = gate / (1.0 + tl.exp(gate * -_ALPHA)) * (up + 1.0)
    else:
        values = finish(gate, in_fp32, (0, 0), (0, 0), GATE) * up
    return values.to(out.dtype.element_ty)


@triton.jit
def _write_rows(
    sums: tl.tensor, outputs: tl.tuple, place: tl.tuple, sizes: tl.tuple, KERNEL: tl.constexpr
) -> None:
    """`place` is the stage's row, its column of the output, and its column among all groups'."""
    OUT: tl.constexpr = KERNEL.out
    ROWS: tl.constexpr = KERNEL.block_m
    HALF: tl.constexpr = KERNEL.block_n // 2
    row, col, stacked = place
    end, n, all_columns = sizes
    if KERNEL.gate is not None:
        if KERNEL.interleaved:
            sums, ups = tl.split(tl.reshape(sums, (ROWS, HALF, 2)))
        else:
            sums, ups = column_halves(sums)
        up_strips = column_strips(ups, OUT)
    strips = column_strips(sums, OUT)
    rows, cols = stage_indices(ROWS, OUT.strip_cols, OUT)
    rows += zero_from(row)
    site = (outputs, (tl.cast(0, tl.int32), row, col, 0), (end, n))
    for strip in tl.static_range(len(strips)):
        along = cols + strip * OUT.strip_cols
        if KERNEL.gate is None:
            values = finish(strips[strip], outputs, (0, stacked + along), (0, all_columns), OUT)
        else:
            gates = stacked + (2 * along if KERNEL.interleaved else along)
            columns = (gates, gates + (1 if KERNEL.interleaved else n))
            values = _gated(
                (strips[strip], up_strips[strip]), outputs, columns, all_columns, KERNEL
            )
        pointers, mask = address_output(outputs[0], site, rows, along, OUT)
        tl.store(pointers, values, mask)


@triton.jit
def _zero_rows(out: tl.tensor, first: tl.tensor, rows: tl.tensor, n: tl.tensor) -> None:
    STRIP: tl.constexpr = 2048
    start = first.to(tl.int64) * n + tl.program_id(0).to(tl.int64) * STRIP
    end = rows.to(tl.int64) * n
    while start < end:
        offsets = start + tl.arange(0, STRIP)
        tl.store(out + offsets, 0.0, offsets < end)
        start += tl.num_programs(0).to(tl.int64) * STRIP


@triton.jit
def rows_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    offs: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    groups: tl.tensor,
    a_batch: tl.tensor,
    a_lead: tl.tensor,
    b_batch: tl.tensor,
    b_lead: tl.tensor,
    KERNEL: tl.constexpr,
) -> None:
    """Each group's rows of A times its matrix of B. A gate makes each of `n` columns from two."""
    SIDES: tl.constexpr = 1 if KERNEL.gate is None else 2
    WRITTEN: tl.constexpr = KERNEL.block_n // SIDES
    if KERNEL.dependent:
        await_earlier_launch()
    # K is never 0. Unless the compiler knows that, it may serialize the wgmmas: see `walk`.
    across, steps = tl.cdiv(n, WRITTEN), tl.maximum(tl.cdiv(k, KERNEL.block_k), 1)
    starts, ends = _group_bounds(offs, rows, groups, KERNEL)
    if not KERNEL.routed:
        _zero_rows(out, tl.max(ends, 0), rows, n)
    items = tl.cdiv(ends - starts, KERNEL.block_m) * across
    item_ends = tl.cumsum(items, 0)
    STAYS: tl.constexpr = KERNEL.schedule == "persistent"
    left = tl.sum(items, 0) - tl.program_id(0)
    if left <= 0:
        return
    # Flattened, a cube loads its next stage while it writes this one.
    for later in tl.range(
        0, left if STAYS else 1, tl.num_programs(0) if STAYS else 1, flatten=STAYS
    ):
        item = tl.program_id(0) + later
        passed = item_ends <= item
        group = tl.sum(passed.to(tl.int32), 0)
        start = tl.max(tl.where(passed, ends, 0), 0)
        end = tl.minimum(tl.load(offs + group), rows)
        within = item - tl.max(tl.where(passed, item_ends, 0), 0)
        x, y, _ = position(within, tl.cdiv(end - start, KERNEL.block_m), across, KERNEL)
        row, col = start + x * KERNEL.block_m, y * WRITTEN
        b_col = col * SIDES if KERNEL.interleaved else col
        stacked, all_columns = group * SIDES * n + b_col, groups * SIDES * n
        sources = 0
        if KERNEL.gate is not None:  # the rows' tokens follow the offsets
            lines = row + tl.arange(0, KERNEL.block_m)[:, None]
            sources = tl.load(offs + groups + lines, lines < end, 0)
        if KERNEL.rhs.layout == "col":  # the groups' matrices are one, side by side
            b_col, b_cols = stacked, all_columns
        else:
            b_cols = SIDES * n
        operands = (
            (a, end, k, a_batch, a_lead, sources),
            (b, k, b_cols, b_batch, b_lead, n),
            (zero_points, scales),
        )
        sums = walk(operands, (group, row, b_col, 0), 0, steps, KERNEL)
        outputs = (out, None, bias, zero_points, scales)
        _write_rows(sums, outputs, (row, col, stacked), (end, n, all_columns), KERNEL)


@triton.jit
def weight_grad_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    offs: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    groups: tl.tensor,
    a_batch: tl.tensor,
    a_lead: tl.tensor,
    b_batch: tl.tensor,
    b_lead: tl.tensor,
    KERNEL: tl.constexpr,
) -> None:
    """A `k` by `n` matrix for each group, summed over its rows. A batch stride is one row's."""
    OUT: tl.constexpr = KERNEL.out
    if KERNEL.dependent:
        await_earlier_launch()
    down, across = tl.cdiv(k, KERNEL.block_m), tl.cdiv(n, KERNEL.block_n)
    index = tl.arange(0, KERNEL.most_groups)
    ends = tl.maximum(tl.minimum(tl.load(offs + index, index < groups, 0), rows), 0)
    STAYS: tl.constexpr = KERNEL.schedule == "persistent"
    left = down * across * groups - tl.program_id(0)
    for later in range(0, left if STAYS else 1, tl.num_programs(0) if STAYS else 1):
        x, y, group = position(tl.program_id(0) + later, down, across, KERNEL)
        row, col = x * KERNEL.block_m, y * KERNEL.block_n
        start = tl.max(tl.where(index < group, ends, 0), 0)
        depth = tl.maximum(tl.minimum(tl.load(offs + group), rows), start) - start
        zero = zero_from(group)
        leads = a_lead + zero, b_lead + zero
        operands = ((a, k, depth, a_batch, leads[0], 0), (b, depth, n, b_batch, leads[1], 0))
        sums = walk(operands, (start, row, col, 0), 0, tl.cdiv(depth, KERNEL.block_k), KERNEL)
        site = ((out, None, bias, zero_points, scales), (group, row, col, 0), (k, n))
        lines, cols = stage_indices(KERNEL.block_m, OUT.strip_cols, OUT)
        strips = column_strips(sums, OUT)
        for strip in tl.static_range(len(strips)):
            store_finished(strips[strip], site, lines + zero, cols + strip * OUT.strip_cols, OUT)
