"""What a layer of experts is checked against."""

import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from cubek.autotune.measure.bench import product_rig
from cubek.ops.grouped import check as of_products
from cubek.ops.grouped import routings as made_up
from cubek.ops.grouped.experts.problem import ExpertsProblem
from cubek.ops.grouped.experts.vendor import gated


def inputs_for(problem: ExpertsProblem) -> ModuleType:
    from cubek.ops.grouped.experts import inputs  # which reads the reference's magnitudes

    return inputs


def routings(problem: ExpertsProblem, operands: tuple[Any, ...]) -> list[dict[int, Tensor]]:
    # Weights are drawn standard normal, and fp16 could not hold what two products made of those.
    hidden = operands[0] / math.sqrt(problem.hidden)
    return [{0: hidden, 3: each.to(hidden.device)} for each in made_up.typical(problem)]


def scratch_bytes(problem: ExpertsProblem) -> int:
    """Torch's layer has several tensors with a row for each choice."""
    rows = problem.tokens * problem.top_k * (problem.hidden + problem.intermediate)
    return 16 * rows + of_products.scratch_bytes(problem)


def outputs(
    problem: ExpertsProblem,
    hidden: Tensor,
    gate_up: Tensor,
    down: Tensor,
    index: Tensor,
    *rest: Any,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each busy expert: its tokens, their weights, and its results for them in float64."""
    weights, first_bias, down_bias, *scales = rest
    for expert in index[(index >= 0) & (index < problem.experts)].unique().tolist():
        tokens, choices = (index == expert).nonzero(as_tuple=True)
        first = of_products.exact_matrix(problem, expert, gate_up, *scales[:2])
        sums = hidden[tokens].double() @ first + (first_bias[expert] if problem.has_bias else 0)
        inner = gated(sums, problem.activation, problem.interleaved).to(hidden.dtype).double()
        found = inner @ of_products.exact_matrix(problem, expert, down, *scales[2:])
        yield (
            tokens,
            weights[tokens, choices],
            found + (down_bias[expert] if problem.has_bias else 0),
        )


def reference(problem: ExpertsProblem, dtype: torch.dtype, *operands: Any) -> Tensor:
    out = torch.zeros_like(operands[0], dtype=torch.float64)
    for tokens, weights, found in outputs(problem, *operands):
        out.index_add_(0, tokens, found * weights[:, None])
    return out.to(dtype)


rig = product_rig
