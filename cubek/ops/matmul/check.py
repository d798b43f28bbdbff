"""What a product is checked against."""

from collections.abc import Callable, Iterator
from itertools import product
from types import ModuleType

import torch
from torch import Tensor

from cubek.autotune.measure import inputs
from cubek.autotune.measure.bench import product_rig
from cubek.autotune.measure.reference import activate, no_routings
from cubek.kernels.layouts import Weight, dequantized
from cubek.ops.matmul import weight_inputs
from cubek.ops.matmul.problem import SCALE_BLOCK, MatmulProblem

_SIDE = 2048  # float64 is worked out in blocks, so that it adds little memory


def edit_first_output(
    problem: MatmulProblem, a: Tensor, b: Tensor, edit: Callable[[Tensor, Tensor], None]
) -> None:
    edit(a, b)


def inputs_for(problem: MatmulProblem) -> ModuleType:
    return weight_inputs if problem.has_quantized_weight else inputs


def scratch_bytes(problem: MatmulProblem) -> int:
    """Where torch has no product of a quantized type, it widens all three tensors."""
    if problem.weight_format:  # unpacked copies, and a layout's own
        return 6 * problem.n * problem.k * problem.b_type.size_bytes
    if not problem.in_type.is_quantized:
        return 0
    elements = problem.batch * (problem.m + problem.n) * problem.k
    return (4 if problem.in_type.is_float else 8) * (elements + 2 * problem.result.elements)


def reference(
    problem: MatmulProblem,
    dtype: torch.dtype,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    zero_points: Tensor | None = None,
) -> Tensor:
    (m, k), n, side = a.shape[-2:], b.shape[-1], _SIDE
    out = a.new_empty((*a.shape[:-1], n), dtype=dtype)
    a, b, batched = a.view(-1, m, k), b.view(-1, k, n), out.view(-1, m, n)
    together = max(1, side * side // max(m * k, k * n, m * n))

    def blocks(length: int, size: int) -> list[slice]:
        return [slice(start, start + size) for start in range(0, length, size)]

    def sums(z: slice, rows: slice, cols: slice) -> Iterator[Tensor]:
        if problem.has_quantized_weight:
            weight = Weight(b[0].t(), b_scale, zero_points).each(lambda tensor: tensor[cols])
            exact = dequantized(weight, problem.weight_format, problem.group_size, torch.float64)
            yield a[z, rows].double() @ exact.t()
            return
        is_blocked = problem.scaling == "block"
        for step, ks in enumerate(blocks(k, SCALE_BLOCK if is_blocked else side)):
            part = a[z, rows, ks].double() @ b[z, ks, cols].double()
            if is_blocked and a_scale is not None and b_scale is not None:
                part *= a_scale[rows, step, None]
                part *= b_scale[step].repeat_interleave(SCALE_BLOCK)[:n][cols]
            yield part

    for z, rows, cols in product(blocks(len(a), together), blocks(m, side), blocks(n, side)):
        parts = sums(z, rows, cols)
        values = sum(parts, start=next(parts))
        if a_scale is not None and b_scale is not None and problem.scaling != "block":
            values *= a_scale.expand(m)[rows, None]
            values *= b_scale.expand(n)[cols]
        if bias is not None:
            values += bias[cols]
        # Through int64, a sum that overflows wraps, as a kernel's does.
        batched[z, rows, cols] = (
            activate(values, problem.activation) if dtype.is_floating_point else values.long()
        )
    return out


rig, routings = product_rig, no_routings
