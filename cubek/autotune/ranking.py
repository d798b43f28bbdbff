"""Which candidates the estimate leaves a chance."""

from collections.abc import Iterable, Sequence

from cubek.core.routine import Candidate

# A strategy whose best estimate is this many times the best of all is taken to be unable to win.
REACH = 1.5

# These leave the most to the compiler, so they are the hardest to estimate and likeliest to work.
_BASELINES = ("matmul_pipelined", "conv_pipelined")


def best_of_each_strategy(candidates: Iterable[Candidate]) -> list[Candidate]:
    """`candidates` come by estimate, and so does the result."""
    best: dict[str, Candidate] = {}
    for candidate in candidates:
        best.setdefault(candidate.blueprint.strategy, candidate)
    return list(best.values())


def openers(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The best estimate, then the baseline's best."""
    baseline = (c for c in best_of_each_strategy(candidates) if c.blueprint.strategy in _BASELINES)
    return list(dict.fromkeys([*candidates[:1], *baseline]))


def within_reach(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The candidates of the strategies that could win, and the baseline's best."""
    leaders = best_of_each_strategy(candidates)
    near = {
        c.blueprint.strategy for c in leaders if c.estimate_us <= REACH * leaders[0].estimate_us
    }
    baseline = next((c for c in leaders if c.blueprint.strategy in _BASELINES), None)
    return [c for c in candidates if c.blueprint.strategy in near or c is baseline]
