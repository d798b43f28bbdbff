"""The two sets of inputs that a candidate is checked on, each shaped to show certain faults."""

import math
from functools import partial

import torch
from torch import Tensor

from cubek.autotune.measure.operands import CHUNK, Slots, fill
from cubek.autotune.measure.reference import Bound, check_of, error_bound, integer_bound
from cubek.core.problem import GemmProblem

BEYOND_TF32 = 2049  # the first integer that TF32 cannot hold
_SWAMPING = 128  # squared, fp16 still holds it, but not with 1 or 2 added
_BIAS_VALUES = 15
_INT8_DEVIATION = 74  # of a uniform draw over its whole range
_INT8_FOR_FP16 = 4  # unscaled sums of anything larger could overflow fp16
_INT8_LONGEST_RUN = 2**16  # of 127 * 127, well inside int32
# Fast accumulation may keep only 13 bits. A sum of this many terms of 1 or -1 stays 8 deviations
# inside them.
_FAST_MOST_TERMS = 2**20


def wander(like: Tensor, values: int, generator: torch.Generator) -> Tensor:
    """Whole numbers below `values`, from 0 on. Neighbours differ, and no period hides a shift."""
    steps = torch.randint(1, values, (like.numel(),), generator=generator, device=like.device)
    steps[0] = 0
    return (steps.cumsum(0) % values).view(like.shape)


def write_integer_bias(bias: Tensor, generator: torch.Generator) -> None:
    half = _BIAS_VALUES // 2
    bias.copy_((wander(bias, _BIAS_VALUES, generator) + half + 1) % _BIAS_VALUES - half)


def write_integers(
    problem: GemmProblem,
    generator: torch.Generator,
    a: Slots,
    b: Slots,
    bias: Tensor | None = None,
    *scales: Tensor,
) -> Bound:
    """Inputs on which every step before the activation is exact."""
    for operand in (a, b):
        fill(operand.flat(), lambda part: part.bernoulli_(0.5, generator=generator) * 2 - 1)
    if problem.precision == "fast" and problem.gemm.k > _FAST_MOST_TERMS:
        for operand in (a, b):
            _thin(operand.flat(), _FAST_MOST_TERMS / problem.gemm.k, generator)
    check_of(problem).edit_first_output(
        problem, a.view(), b.view(), partial(_sharpen_first_output, problem)
    )
    # For the first output, the bias is 1 and the scales are 1/4 and 2. So it stays small and
    # positive, where the activations differ and none hides a lost term.
    if bias is not None:
        write_integer_bias(bias, generator)
    if scales and scales[0] is not None:
        a_scale, b_scale = scales
        a_scale.copy_((1 << (wander(a_scale, 3, generator) + 1) % 3) / 8)
        b_scale.copy_(2 << wander(b_scale, 3, generator))
    return integer_bound(problem)


def _thin(flat: Tensor, share: float, generator: torch.Generator) -> None:
    """Keep `share` of the elements, at random, and zero the others."""
    for part in flat.split(CHUNK):
        kept = torch.empty_like(part, dtype=torch.float32).bernoulli_(share, generator=generator)
        part.copy_(part.float() * kept)


def _sharpen_first_output(problem: GemmProblem, a: Tensor, b: Tensor) -> None:
    k = a.shape[-1]
    row = a[..., 0, :].to(torch.float32, copy=True)
    row.masked_fill_(row == 0, 1)  # every term counts here, however thin the other sums are
    # It sums +1, -1, +1, ...: small enough to show one lost term in any dtype.
    column = row.clone()
    column[..., 1::2] *= -1
    must_be_ieee = problem.dtype == "fp32" and problem.precision == "ieee"
    # A right sum of fp8 is short, and int8 cannot hold 128.
    swamps = not problem.in_type.is_quantized
    if k > 1 and not must_be_ieee and (swamps or k % 2 == 0):
        column[..., 1] *= 2  # keeps the terms from adding up to 0
    if k > 2 and not must_be_ieee:
        # The first and last terms cancel. If they are large, a 16-bit sum loses what lies between.
        column[..., k - 1] = -row[..., k - 1]
        for end in (0, k - 1) if swamps else ():
            row[..., end] *= _SWAMPING
            column[..., end] *= _SWAMPING
    a[..., 0, :], b[..., 0] = row, column
    if must_be_ieee:
        a[..., 0] *= BEYOND_TF32
        b[..., k - 1, :] *= 2 * BEYOND_TF32  # unequal, or the two roundings could cancel
    _sign_first_output(a, b, 1)


def _sign_first_output(a: Tensor, b: Tensor, sign: int) -> None:
    column = b[..., 0].double()
    total = (a[..., 0, :].double() * column).sum(-1, keepdim=True)
    flipped = torch.where(total * sign < 0, -column, column).float()
    b[..., 0] = flipped if b.is_floating_point() else flipped.clamp(max=torch.iinfo(b.dtype).max)


def write_random(
    problem: GemmProblem,
    generator: torch.Generator,
    a: Slots,
    b: Slots,
    bias: Tensor | None = None,
    *scales: Tensor,
) -> Bound:
    # Sums near 1 are where the activations differ.
    deviation = 1.0 if problem.activation == "none" else 1 / math.sqrt(math.sqrt(problem.gemm.k))
    scale_unit = 1.0
    if not problem.in_type.is_float:
        _write_random_int8(problem, a, b, bool(scales), generator)
        scale_unit = deviation / _INT8_DEVIATION
    else:
        for operand in (a, b):
            fill(operand.flat(), lambda part: part.normal_(0, deviation, generator=generator))
    for scale in (each for each in scales if each is not None):
        scale.uniform_(scale_unit / 2, scale_unit, generator=generator)
    if bias is not None:
        bias.normal_(generator=generator)
        bias[:1].abs_().neg_()
    # However few the outputs, one shows a ReLU.
    check_of(problem).edit_first_output(
        problem, a.view(), b.view(), partial(_sign_first_output, sign=-1)
    )
    return error_bound(problem, deviation**2)


def _write_random_int8(
    problem: GemmProblem, a: Slots, b: Slots, is_scaled: bool, generator: torch.Generator
) -> None:
    limit = _INT8_FOR_FP16 if problem.out_dtype == "fp16" and not is_scaled else 128
    for operand in (a, b):
        operand.flat().random_(-limit, limit, generator=generator)
    if not problem.out_type.is_float:
        # The first output is odd, and past a K of 1,040 too large for a sum in fp32.
        run = min(problem.gemm.k, _INT8_LONGEST_RUN)
        a.view()[..., 0, :run] = b.view()[..., :run, 0] = 127
        b.view()[..., 0, 0] = 126 + run % 2
