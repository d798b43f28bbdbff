"""What a product is checked against."""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from cubek.autotune.measure.bench import product_rig
from cubek.autotune.measure.reference import activate
from cubek.ops.matmul.problem import MatmulProblem
from cubek.ops.matmul.quantized_vendor import Extras

_SIDE = 2048  # float64 is worked out in blocks, so that it adds little memory


def edit_first_output(
    problem: MatmulProblem, a: Tensor, b: Tensor, edit: Callable[[Tensor, Tensor], None]
) -> None:
    edit(a, b)


def scratch_bytes(problem: MatmulProblem) -> int:
    """Where torch has no product of a quantized type, it widens all three tensors."""
    if not problem.in_type.is_quantized:
        return 0
    inputs = problem.batch * (problem.m + problem.n) * problem.k
    return (4 if problem.in_type.is_float else 8) * (inputs + 2 * problem.result.elements)


def reference(
    problem: MatmulProblem, dtype: torch.dtype, a: Tensor, b: Tensor, *extras: Tensor | None
) -> Tensor:
    bias, a_scale, b_scale = Extras(*extras)
    (m, k), n, side = a.shape[-2:], b.shape[-1], _SIDE
    out = a.new_empty((*a.shape[:-1], n), dtype=dtype)
    a, b, batched = a.view(-1, m, k), b.view(-1, k, n), out.view(-1, m, n)
    together = max(1, side * side // max(m * k, k * n, m * n))

    def blocks(length: int, size: int) -> list[slice]:
        return [slice(start, start + size) for start in range(0, length, size)]

    for z, rows, cols in product(blocks(len(a), together), blocks(m, side), blocks(n, side)):
        parts = (a[z, rows, ks].double() @ b[z, ks, cols].double() for ks in blocks(k, side))
        values = sum(parts, start=next(parts))
        if a_scale is not None and b_scale is not None:
            values *= a_scale.expand(m)[rows, None]
            values *= b_scale.expand(n)[cols]
        if bias is not None:
            values += bias[cols]
        # Through int64, a sum that overflows wraps, as a kernel's does.
        batched[z, rows, cols] = (
            activate(values, problem.activation) if dtype.is_floating_point else values.long()
        )
    return out


rig = product_rig
