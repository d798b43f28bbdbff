"""Made-up routings, for checking and timing."""

import torch
from torch import Tensor

from cubek.ops.grouped.problem import Ragged

_TIMED = 16
_DRAWS_FOR_EACH = 3
_MOST_DRAWN = 2**24  # numbers; past it there are so many rows that any two draws are alike


def draw(problem: Ragged, generator: torch.Generator) -> Tensor:
    """The groups of each thing that is routed. Which groups are the busy ones is drawn too."""
    count, each, groups = problem.rows_of
    ranks = torch.randperm(groups, generator=generator) + 1.0
    odds = ranks.double() ** -problem.skew
    if each == 1:
        return torch.multinomial(odds, count, replacement=True, generator=generator)[:, None]
    return torch.multinomial(odds.expand(count, groups), each, generator=generator)


def typical(problem: Ragged) -> list[Tensor]:
    """Rivals take turns at these, so those are kept that reach about the usual number of groups."""
    generator, (count, _, groups) = torch.Generator().manual_seed(0), problem.rows_of
    draws = min(max(_MOST_DRAWN // (count * groups), 2), _TIMED * _DRAWS_FOR_EACH)
    drawn = [draw(problem, generator) for _ in range(draws)]
    reach = [len(each.unique()) for each in drawn]
    usual = sorted(reach)[draws // 2]
    return [
        drawn[at] for at in sorted(range(draws), key=lambda at: abs(reach[at] - usual))[:_TIMED]
    ]


def lopsided(problem: Ragged) -> Tensor:
    """The first group has half of all first choices, and the second none where others can serve."""
    chosen = draw(problem, torch.Generator().manual_seed(1))
    if problem.rows_of[2] > 2:
        chosen[chosen == 1] = problem.rows_of[2] - 1
    chosen[::2, 0] = 0
    return chosen


def ends_of(chosen: Tensor, groups: int) -> Tensor:
    return torch.bincount(chosen.flatten(), minlength=groups).cumsum(0).int()
