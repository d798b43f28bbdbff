"""The check's inputs for a convolution that adds a residual: the usual ones, and that."""

import torch
from torch import Tensor

from cubek.autotune.measure import inputs
from cubek.autotune.measure.operands import Slots
from cubek.autotune.measure.reference import Bound
from cubek.ops.conv.problem import ConvProblem


def write_integers(
    problem: ConvProblem,
    generator: torch.Generator,
    a: Slots,
    b: Slots,
    bias: Tensor | None,
    residual: Tensor,
) -> Bound:
    inputs.write_integer_bias(residual, generator)
    return inputs.write_integers(problem, generator, a, b, bias)


def write_random(
    problem: ConvProblem,
    generator: torch.Generator,
    a: Slots,
    b: Slots,
    bias: Tensor | None,
    residual: Tensor,
) -> Bound:
    residual.normal_(generator=generator)
    residual[:, 0].abs_().neg_()  # as the bias is, so that the first output shows a ReLU
    return inputs.write_random(problem, generator, a, b, bias)
