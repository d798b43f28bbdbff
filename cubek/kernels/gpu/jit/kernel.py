"""The kernel that leaves layouts to the compiler: placement, loaders, product, epilogue.

Its form chooses each piece, so one kernel serves every operation.
"""

import triton
import triton.language as tl

from cubek.kernels.gpu.jit.codes import in_fours
from cubek.kernels.gpu.jit.epilogue import column_strips, stage_indices, write_stage
from cubek.kernels.gpu.jit.loaders import LANES_ALONG_LAST_AXIS, decode, element_type, load_pair
from cubek.kernels.gpu.jit.placement import await_earlier_launch, work_item, work_items
from cubek.kernels.gpu.jit.scales import scaled
from cubek.kernels.gpu.jit.splits import add_splits, open_ticket, take_ticket


@triton.jit
def zero_sums(KERNEL: tl.constexpr) -> tl.tensor:
    # Triton 3.6 takes only values marked constexpr in a tuple.
    ROWS: tl.constexpr = KERNEL.block_m
    COLS: tl.constexpr = KERNEL.block_n
    DEPTH: tl.constexpr = KERNEL.lane_terms
    DTYPE: tl.constexpr = element_type(KERNEL.sums)
    if KERNEL.product == "lane_sums":
        sums = tl.zeros((ROWS, COLS, DEPTH), DTYPE)
    elif KERNEL.swapped:
        sums = tl.zeros((COLS, ROWS), DTYPE)
    else:
        sums = tl.zeros((ROWS, COLS), DTYPE)
    return sums


@triton.jit
def _chunk_sums(
    lhs: tl.tensor, rhs: tl.tensor, scales: tl.tuple, KERNEL: tl.constexpr
) -> tl.tensor:
    """A vector times a quantized weight, as (1, N, chunks): the lane that loads a chunk sums it."""
    SCALES: tl.constexpr = KERNEL.scales
    COLS: tl.constexpr = KERNEL.block_n
    CHUNKS: tl.constexpr = KERNEL.lane_terms
    CODES: tl.constexpr = KERNEL.rhs.codes.per_chunk
    lhs = tl.reshape(lhs, (1, 1, CHUNKS, CODES))
    sums = tl.sum(tl.reshape(tl.trans(rhs), (1, COLS, CHUNKS, CODES)) * lhs, 3)
    if SCALES is not None:
        sums = scaled(sums, scales, tl.sum(lhs, 3), SCALES)
    return sums


@triton.jit
def multiply(tiles: tl.tuple, sums: tl.tensor, KERNEL: tl.constexpr) -> tl.tensor:
    LHS: tl.constexpr = KERNEL.lhs
    RHS: tl.constexpr = KERNEL.rhs
    lhs = decode(tiles[0], LHS)
    rhs = decode(tiles[1], RHS)
    if KERNEL.in_fours:
        lhs, rhs = in_fours(lhs), tl.trans(in_fours(tl.trans(rhs)))
    if KERNEL.swapped:
        lhs, rhs = tl.trans(rhs), tl.trans(lhs)
    if KERNEL.fenced:  # where a later Triton puts it: after the wait for this step's copies
        tl.inline_asm_elementwise(
            "fence.proxy.async.shared::cta; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1
        )
    if KERNEL.product != "dot" and RHS.codes is not None:
        terms = _chunk_sums(lhs, rhs, tiles[2:], KERNEL)
        sums += terms if KERNEL.product == "lane_sums" else tl.sum(terms, 2)
    elif KERNEL.scales is not None:
        SCALES: tl.constexpr = KERNEL.scales
        a_sums = 0.0
        if SCALES.zero_points:
            a_sums = tl.expand_dims(tl.sum(tiles[0].to(tl.float32), 1), 0 if KERNEL.swapped else 1)
        terms = tl.dot(lhs, rhs, input_precision=KERNEL.precision)
        sums += scaled(terms, tiles[2:], a_sums, SCALES)
    elif KERNEL.product == "outer" or KERNEL.product == "lane_sums":
        sums += lhs * rhs
    elif KERNEL.product == "plane_sum":
        sums += tl.sum(lhs * rhs, 2)
    elif KERNEL.promoted:
        # Left to Triton, the adds would come between the wgmmas, and ptxas would serialize them.
        sums += tl.dot(lhs, rhs)
    else:
        sums = tl.dot(lhs, rhs, sums, input_precision=KERNEL.precision, out_dtype=sums.dtype)
    return sums


@triton.jit
def _take_steps(
    sums: tl.tensor, operands: tl.tuple, place: tl.tuple, steps: tl.tuple, KERNEL: tl.constexpr
) -> tl.tensor:
    # A step is one tile deep, or for an outer product several tiles of one element.
    TILES: tl.constexpr = KERNEL.block_k // KERNEL.lhs.cols
    # Unless the loop names its depth, Triton loads ahead only what a dot reads.
    DEPTH: tl.constexpr = None if KERNEL.scales is None else KERNEL.depth
    for step in tl.range(steps[0], steps[1], num_stages=DEPTH):
        for offset in tl.static_range(TILES):
            tiles = load_pair(operands, place, step * KERNEL.block_k + offset, KERNEL)
            sums = multiply(tiles, sums, KERNEL)
    return sums


@triton.jit
def walk(
    operands: tl.tuple, place: tl.tuple, first: tl.tensor, last: tl.tensor, KERNEL: tl.constexpr
) -> tl.tensor:
    """The sums of one stage over a run of K steps."""
    sums = zero_sums(KERNEL)
    if KERNEL.prefetch:
        if first < last:
            tiles = load_pair(operands, place, first * KERNEL.block_k, KERNEL)
            for step in range(first + 1, last):
                later = load_pair(operands, place, step * KERNEL.block_k, KERNEL)
                sums = multiply(tiles, sums, KERNEL)
                tiles = later
            sums = multiply(tiles, sums, KERNEL)
    elif KERNEL.split:
        # Without this, an empty run would zero the sums just ahead of the wait for the last
        # wgmma, and ptxas would serialize them all.
        if first < last:
            sums = _take_steps(sums, operands, place, (first, last), KERNEL)
    else:
        sums = _take_steps(sums, operands, place, (first, last), KERNEL)
    if KERNEL.product == "lane_sums":
        sums = tl.sum(sums, 2)
    elif KERNEL.swapped:
        sums = tl.trans(sums)
    return sums


@triton.jit
def multiply_kernel(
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
    OUT: tl.constexpr = KERNEL.out
    sizes = (m, n, k, batches, shares, own)
    operands = (
        (a, m, k, a_batch, a_lead, own),
        (b, k, n, b_batch, b_lead, own),
        (a_scale, b_scale),
    )
    outputs = (out, partials, bias, a_scale, b_scale)
    begin, end, stride = work_items(sizes, KERNEL)
    if KERNEL.dependent:
        await_earlier_launch()
    # Flattened, a persistent cube loads its next stage while it writes this one. Stream-K writes
    # in two ways, and the offsets of both would spill if they were worked out before the loop.
    FLATTEN: tl.constexpr = KERNEL.schedule == "persistent"
    IN_PLACE: tl.constexpr = KERNEL.schedule == "stream_k"
    for item in tl.range(begin, end, stride, flatten=FLATTEN, disable_licm=IN_PLACE):
        place, first, last = work_item(item, sizes, KERNEL)
        if KERNEL.in_launch:
            open_ticket(partials, place[3], 0, OUT)
        sums = KERNEL.walk(operands, place, first, last, KERNEL)
        rows, cols = stage_indices(KERNEL.block_m, OUT.strip_cols, OUT)
        strips = column_strips(sums, OUT)
        for strip in tl.static_range(len(strips)):
            values = strips[strip]
            if OUT.transposed and LANES_ALONG_LAST_AXIS:
                values = tl.trans(values)
            write_stage(values, (outputs, place, sizes), rows, cols + strip * OUT.strip_cols, OUT)
        if KERNEL.in_launch:
            if take_ticket(partials, place[3], 0, OUT):
                add_splits((outputs, place, sizes), (0, 0), (rows, cols), KERNEL.block_n, OUT)
