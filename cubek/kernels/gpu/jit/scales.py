"""Scales that change along K. They multiply a step's fp32 sums, so no operand is ever rounded.

`sources` is (A's scales or else B's zero points, B's scales).
"""

import triton
import triton.language as tl


@triton.jit
def address_scales(
    sources: tl.tuple,
    sizes: tl.tuple,
    corner: tl.tuple,
    indices: tl.tuple,
    SCALES: tl.constexpr,
) -> tl.tuple:
    """Pointers and a mask for A's and for B's; or for a weight's, and for any zero points.

    `corner` is (row, column, depth), and `indices` are the rows and columns that count from it.
    """
    m, n, k = sizes
    row, col, depth = corner
    rows, cols = row + indices[0], col + indices[1]
    group = tl.cast(depth // SCALES.depth, tl.int64)
    if SCALES.in_blocks:
        of_a = sources[0] + group + rows.to(tl.int64) * tl.cdiv(k, SCALES.depth)
        of_b = sources[1] + group * tl.cdiv(n, SCALES.depth) + col // SCALES.depth
        places: tl.tuple = ((of_a, (rows < m) & (depth < k)), (of_b, (col < n) & (depth < k)))
    else:
        offsets, mask = group * n + cols, (cols < n) & (depth < k)
        places = ((sources[1] + offsets, mask),)
        if SCALES.zero_points:
            places += ((sources[0] + offsets, mask),)
    return places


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
