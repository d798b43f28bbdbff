"""The two sets of inputs that a layer of experts is checked on."""

import math
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from cubek.autotune.measure.inputs import BEYOND_TF32, wander
from cubek.autotune.measure.operands import Slots, fill
from cubek.autotune.measure.reference import EXACT, Bound, error_bound
from cubek.core.types import INT4_ZERO_POINT
from cubek.kernels.layouts import Weight
from cubek.ops.grouped import routings as made_up
from cubek.ops.grouped.experts.check import outputs
from cubek.ops.grouped.experts.problem import ExpertsProblem
from cubek.ops.matmul import weight_inputs

_GATE_UNIT = 128  # at its multiples every activation is 0 or linear, to fp32's last bit
_GATE_TERMS = 8  # so few keep the second product's sums whole in fp32
_E2M1_CODES = (10, 0, 2)  # of -1, 0 and 1


def _unit(depth: int) -> float:
    """A power of two that brings a sum of so many signs to about 4."""
    return float(2.0 ** (2 - depth.bit_length() // 2))


def _matrices(b: Tensor, scales: Any, zero_points: Any) -> list[Weight]:
    stack = Weight(b.mT, scales, zero_points).each(lambda each: each.view(len(b), b.shape[2], -1))
    return [stack.each(itemgetter(expert)) for expert in range(len(b))]


def _write_whole(
    problem: ExpertsProblem,
    weight: Weight,
    signs: Tensor,
    units: Tensor,
    generator: torch.Generator,
) -> None:
    """It then stands for `signs` (-1, 0 or 1) times small multiples of each row's unit."""
    values, scales, zero_points = weight
    if scales is None:
        values.copy_(signs * units[:, None])
        return
    scales.copy_((wander(scales, 3, generator) + 1) * units[:, None])
    if problem.weight_format == "mxfp4":
        signs = signs.new_tensor(_E2M1_CODES)[signs.long() + 1]
    elif zero_points is not None:
        zero_points.copy_(wander(zero_points, 13, generator) + 1)
        depth = values.shape[1]
        signs = signs + zero_points.repeat_interleave(problem.group_size or depth, 1)[:, :depth]
    elif problem.weight_format == "int4":
        signs = signs + INT4_ZERO_POINT
    values.copy_(signs)


def write_integers(
    problem: ExpertsProblem, generator: torch.Generator, hidden: Slots, gate_up: Slots, *others: Any
) -> Bound:
    """Every step is exact but its rounding, and one choice of each token counts.

    So a single wrong term moves some of the outputs by a bit, whatever their type.
    """
    down, index, weights, first_bias, down_bias, *scales = others
    depth, width, place = problem.hidden, problem.intermediate, hidden.buffer.device

    def signs(*shape: int) -> Tensor:
        return torch.empty(shape, device=place).bernoulli_(0.5, generator=generator) * 2 - 1

    hidden.view().copy_(signs(problem.tokens, depth))
    shows_tf32 = problem.dtype == "fp32" and problem.precision == "ieee" and depth > 1
    if shows_tf32:
        hidden.view()[:, 0] *= BEYOND_TF32
    columns = torch.arange(2 * width, device=place)
    is_gate = columns % 2 == 0 if problem.interleaved else columns < width
    # The gated values stay well inside fp16, and gpt-oss's reach their limits.
    is_clamped = problem.activation == "swigluoai"
    units = torch.where(is_gate, _GATE_UNIT, _unit(depth) / (1 if is_clamped else _GATE_UNIT))
    down_units = torch.full((depth,), _unit(width) / 16, device=place)
    pairs = zip(_matrices(gate_up.view(), *scales[:2]), _matrices(down, *scales[2:]), strict=True)
    for first, second in pairs:
        terms = signs(2 * width, depth)
        terms[is_gate] *= torch.rand(width, depth, generator=generator, device=place) < (
            _GATE_TERMS / depth
        )
        if shows_tf32:
            terms[columns != (1 if problem.interleaved else width), 0] = 0
        _write_whole(problem, first, terms, units, generator)
        _write_whole(problem, second, signs(depth, width), down_units, generator)
    if problem.has_bias:
        first_bias.copy_((wander(first_bias, 5, generator) - 2) * units)
        down_bias.copy_((wander(down_bias, 15, generator) - 7) * _unit(width))
    index.copy_(made_up.lopsided(problem))
    index[2::7, -1], index[4::9, 0] = problem.experts, -1  # of other ranks
    turns = torch.arange(problem.tokens, device=place)[:, None]
    counts = turns % problem.top_k == torch.arange(problem.top_k, device=place)
    weights.copy_(counts / 2 ** (turns % 3))
    # Its sigmoid is never quite 1, which only rounding to 16 bits hides.
    is_smooth = is_clamped and problem.dtype == "fp32"
    if is_smooth or problem.precision == "tf32":
        return _bound(problem, hidden.view(), gate_up.view(), *others)
    return EXACT


def write_random(
    problem: ExpertsProblem, generator: torch.Generator, hidden: Slots, gate_up: Slots, *others: Any
) -> Bound:
    down, index, weights, first_bias, down_bias, *scales = others
    fill(hidden.flat(), lambda part: part.normal_(generator=generator))
    # Sums near 1 are where the activations differ, and gpt-oss's must reach its limits too.
    reach = 4 if problem.activation == "swigluoai" else 1
    for b, of_b, deviation in (
        (gate_up.view(), scales[:2], reach / math.sqrt(problem.hidden)),
        (down, scales[2:], 1 / math.sqrt(problem.intermediate)),
    ):
        stored = b.as_strided((b.numel(),), (1,))
        if problem.weight_format:
            weight = Weight(stored.view(-1, b.shape[1]), *of_b)
            weight_inputs.write_random_weight(problem.weight_format, weight, deviation, generator)
        else:
            stored.normal_(0, deviation, generator=generator)
    for bias in (first_bias, down_bias) if problem.has_bias else ():
        bias.normal_(generator=generator)
    index.copy_(made_up.lopsided(problem).flip(0))
    weights.uniform_(0.25, 1, generator=generator).div_(weights.sum(1, keepdim=True) * 1.1)
    return _bound(problem, hidden.view(), gate_up.view(), *others)


def _bound(problem: ExpertsProblem, *operands: Any) -> Bound:
    """A token's weights add up to 1 at most, so it is off by no more than one expert's result is.

    That is by its own rounding, by the first product's rounding the other way, and by both sums.
    """
    largest = max((float(y.abs().max()) for *_, y in outputs(problem, *operands)), default=0)
    products = (problem.gemm, problem.down_gemm)
    of_sums = sum(error_bound(each).absolute / math.sqrt(each.k) for each in products) / 2
    return Bound(
        error_bound(problem.gemm).relative, largest * (3 * problem.in_type.roundoff + of_sums)
    )
