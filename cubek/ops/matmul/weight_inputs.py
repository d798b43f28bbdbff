"""The inputs that a kernel for a quantized weight is checked on."""

import math

import torch
from torch import Tensor

from cubek.autotune.measure.inputs import BEYOND_TF32, wander, write_integer_bias
from cubek.autotune.measure.operands import Slots, fill
from cubek.autotune.measure.reference import Bound, error_bound, integer_bound
from cubek.core.types import INT4_ZERO_POINT
from cubek.kernels.layouts import Weight, dequantized
from cubek.ops.matmul.problem import MatmulProblem

_SCALES = 7
_E2M1_ONE = 2
# The whole numbers that values are drawn from, those of zero points, and a weight's deviation.
_RANGES = {
    "int8": ((-128, 128), (-20, 20), 75.0),
    "int4": ((0, 16), (1, 15), 6.0),
    "fp8": ((-8, 9), (0, 1), 32.0),
    "mxfp4": ((0, 16), (0, 1), 3.0),
}


def write_integers(
    problem: MatmulProblem,
    generator: torch.Generator,
    a: Slots,
    b: Slots,
    bias: Tensor | None,
    _: None,
    scales: Tensor,
    zero_points: Tensor | None,
) -> Bound:
    """In the first row of the result, each group's terms cancel but for its scale.

    Those outputs are then so small that one wrong value, scale or zero point shows in any dtype.
    """
    fill(a.flat(), lambda part: part.bernoulli_(0.5, generator=generator) * 2 - 1)
    codes = _RANGES[problem.weight_format][0]
    fill(b.flat(), lambda part: part.random_(*codes, generator=generator))
    signs = torch.empty_like(scales).bernoulli_(0.5, generator=generator) * 2 - 1
    scales.copy_((wander(scales, _SCALES, generator) + 1) * signs)
    scales.mul_(torch.where(scales.sum(1, keepdim=True) < 0, -1, 1))  # or a ReLU would hide it
    zeros = torch.full_like(scales, INT4_ZERO_POINT * (problem.weight_format == "int4"))
    if zero_points is not None:
        least, end = _RANGES[problem.weight_format][1]
        zeros = zero_points.copy_(wander(scales, end - least, generator) + least)
    one = _E2M1_ONE if problem.weight_format == "mxfp4" else 1
    row, values, size = a.view()[0], b.view().t(), problem.group_size or problem.k
    for group, start in enumerate(range(0, problem.k, size)):
        end = min(start + size, problem.k)
        half = max(end - start - 2, 0) // 2
        first, second = end - 2 * half, end - half
        row[start:second] = 1
        row[first + 1 : second : 2] = -1  # neighbours differ, so that swapping two shows
        row[second:end], values[:, second:end] = -row[first:second], values[:, first:second]
        values[:, start:first] = zeros[:, group, None]
        values[:, start] = zeros[:, group] + one
    if problem.dtype == "fp32" and problem.precision == "ieee":
        a.view()[:, 0] *= BEYOND_TF32
    if bias is not None:
        write_integer_bias(bias, generator)
    return integer_bound(problem)


def write_random_weight(
    format: str, weight: Weight, deviation: float, generator: torch.Generator
) -> None:
    """No two scales are equal, nor two zero points."""
    (values, scales, zero_points), (zeros, spread) = weight, _RANGES[format][1:]
    assert scales is not None
    scales.uniform_(deviation / spread / 4, deviation / spread, generator=generator)
    if format == "fp8":
        fill(values.view(-1), lambda part: part.normal_(0, spread, generator=generator))
        # Subnormal values are too small to show among others, so the last row has no others.
        fill(values[-1], lambda part: part.random_(-7, 8, generator=generator) / 2**9)
        scales[-1] *= spread * 2**7
    else:
        values.random_(*_RANGES[format][0], generator=generator)
    if zero_points is not None:
        zero_points.uniform_(*zeros, generator=generator)


def write_random(
    problem: MatmulProblem,
    generator: torch.Generator,
    a: Slots,
    b: Slots,
    bias: Tensor | None,
    _: None,
    scales: Tensor,
    zero_points: Tensor | None,
) -> Bound:
    format = problem.weight_format
    deviation = 1.0 if problem.activation == "none" else 1 / math.sqrt(math.sqrt(problem.k))
    fill(a.flat(), lambda part: part.normal_(0, deviation, generator=generator))
    weight = Weight(b.view().t(), scales, zero_points)
    write_random_weight(format, weight, deviation, generator)
    if bias is not None:
        bias.normal_(generator=generator)
        bias[:1].abs_().neg_()
    # However few the outputs, one shows a ReLU.
    first = weight.each(lambda tensor: tensor[:1])
    if dequantized(first, format, problem.group_size, torch.float32)[0] @ a.view()[0].float() > 0:
        scales[0].neg_()
    return error_bound(problem, deviation**2)
