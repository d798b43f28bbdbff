"""The matmul that a Triton user would write, under `@triton.autotune` with the usual 16 configs."""

from collections.abc import Callable, Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

# Block M, N and K, stages and warps: the sizes in Triton's matmul tutorial.
USUAL = (
    (128, 256, 64, 3, 8),
    (64, 256, 32, 4, 4),
    (128, 128, 32, 4, 4),
    (128, 64, 32, 4, 4),
    (64, 128, 32, 4, 4),
    (128, 32, 32, 4, 4),
    (128, 256, 128, 3, 8),
    (256, 128, 128, 3, 8),
    (256, 64, 128, 4, 4),
    (64, 256, 128, 4, 4),
    (128, 128, 128, 4, 4),
    (128, 64, 64, 4, 4),
    (64, 128, 64, 4, 4),
    (128, 32, 64, 4, 4),
    (64, 32, 32, 5, 2),
    (32, 64, 32, 5, 2),
)


def _matmul(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    a_row: tl.tensor,
    a_col: tl.tensor,
    b_row: tl.tensor,
    b_col: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Programs go down strips of eight blocks, so that neighbours share operands in L2.
    in_strip = 8 * tl.cdiv(n, BLOCK_N)
    top, place = tl.program_id(0) // in_strip * 8, tl.program_id(0) % in_strip
    height = tl.minimum(8, tl.cdiv(m, BLOCK_M) - top)
    rows = (top + place % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = place // height * BLOCK_N + tl.arange(0, BLOCK_N)
    depths = tl.arange(0, BLOCK_K)
    # Rows and columns past the edge wrap round, so that only K needs a mask.
    lhs = a + (rows % m)[:, None] * a_row + depths[None, :] * a_col
    rhs = b + depths[:, None] * b_row + (cols % n)[None, :] * b_col
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(k, BLOCK_K)):
        inside = depths < k - step * BLOCK_K
        sums = tl.dot(tl.load(lhs, inside[None, :], 0.0), tl.load(rhs, inside[:, None], 0.0), sums)
        lhs += BLOCK_K * a_col
        rhs += BLOCK_K * b_row
    mask = (rows < m)[:, None] & (cols < n)[None, :]
    tl.store(out + rows[:, None] * n + cols[None, :], sums.to(out.dtype.element_ty), mask)


def autotuned(
    sizes: Sequence[tuple[int, ...]] = USUAL, do_bench: Callable[..., Any] | None = None
) -> Callable[[Tensor, Tensor], Tensor]:
    """A matmul for outputs of under 2^31 elements. Its first call on each shape tunes."""
    configs = [
        triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}, warps, stages)
        for m, n, k, stages, warps in sizes
    ]
    kernel = triton.autotune(configs, key=["m", "n", "k"], do_bench=do_bench)(triton.jit(_matmul))

    def matmul(a: Tensor, b: Tensor) -> Tensor:
        (m, k), n = a.shape, b.shape[1]
        out = a.new_empty(m, n)

        def grid(config: dict[str, int]) -> tuple[int]:
            return (triton.cdiv(m, config["BLOCK_M"]) * triton.cdiv(n, config["BLOCK_N"]),)

        kernel[grid](a, b, out, m, n, k, *a.stride(), *b.stride())
        return out

    return matmul
