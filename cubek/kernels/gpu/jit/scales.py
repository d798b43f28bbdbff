"""Scales that change along K. They multiply a step's fp32 sums, so no operand is ever rounded.

`sources` is (A's scales or else B's zero points, B's scales).
"""

import triton
import triton.language as tl


@triton.jit
def load_scales(
    sources: tl.tuple,
    sizes: tl.tuple,
    corner: tl.tuple,
    indices: tl.tuple,
    SCALES: tl.constexpr,
) -> tl.tuple:
    """A's and B's; or a weight's, and any zero points. Past an edge they are zero.

    `corner` is (row, column, depth), and `indices` are the rows and columns that count from it.
    """
    m, n, k = sizes
    row, col, depth = corner
    rows, cols = row + indices[0], col + indices[1]
    group = tl.cast(depth // SCALES.depth, tl.int64)
    if SCALES.in_blocks:
        of_a = sources[0] + group + rows.to(tl.int64) * tl.cdiv(k, SCALES.depth)
        of_b = sources[1] + group * tl.cdiv(n, SCALES.depth) + col // SCALES.depth
        scales: tl.tuple = (
            tl.load(of_a, (rows < m) & (depth < k), 0.0),
            tl.load(of_b, (col < n) & (depth < k), 0.0),
        )
    else:
        offsets, mask = group * n + cols, (cols < n) & (depth < k)
        scales = (tl.load(sources[1] + offsets, mask, 0.0),)
        if SCALES.zero_points:
            scales += (tl.load(sources[0] + offsets, mask, 0.0),)
    return scales


@triton.jit
def scaled(sums: tl.tensor, scales: tl.tuple, a_sums: tl.tensor, SCALES: tl.constexpr) -> tl.tensor:
    """A zero point need not be whole, so it is taken off once for all of `a_sums`, A's own sums."""
    if SCALES.in_blocks:
        sums *= scales[0] * scales[1]
    elif SCALES.zero_points:
        sums = (sums - a_sums * (scales[1] - SCALES.taken_off)) * scales[0]
    else:
        sums *= scales[0]
    return sums
