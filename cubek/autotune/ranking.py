"""The order in which candidates are tried: by estimate, but spread over what it may misjudge."""

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence

from cubek.core.blueprint import Blueprint
from cubek.core.routine import Candidate
from cubek.core.tiling import Level

# A strategy whose best estimate is this many times the best of all is taken to be unable to win.
REACH = 1.5

# These leave the most to the compiler, so they are the hardest to estimate and likeliest to work.
_BASELINES = ("matmul_pipelined", "conv_pipelined")

# An estimate is wrong in the same way for all candidates that share a trait. So each one taken
# makes the rest wait this much longer, and the others get their turn.
_CROWDING = {"tile": 0.02, "block": 0.03, "strategy": 0.01, "split": 0.005, "buffers": 0.005}

_Traits = tuple[tuple[str, object], ...]


def best_of_each_strategy(candidates: Iterable[Candidate]) -> list[Candidate]:
    """`candidates` come by estimate, and so does the result."""
    best: dict[str, Candidate] = {}
    for candidate in candidates:
        best.setdefault(candidate.blueprint.strategy, candidate)
    return list(best.values())


def within_reach(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The candidates of the strategies that could win, and the baseline's best."""
    leaders = best_of_each_strategy(candidates)
    near = {
        c.blueprint.strategy for c in leaders if c.estimate_us <= REACH * leaders[0].estimate_us
    }
    baseline = next((c for c in leaders if c.blueprint.strategy in _BASELINES), None)
    return [c for c in candidates if c.blueprint.strategy in near or c is baseline]


def _traits(blueprint: Blueprint) -> _Traits:
    assert blueprint.tiling is not None
    tile = ("tile", (blueprint.strategy, blueprint.tiling.tile, blueprint.tiling.stage))
    if blueprint.requires.device_kind == "cpu":  # register tile and threads decide its speed
        return (tile,)
    block = blueprint.tiling.elements(Level.STAGE)
    return (
        tile,
        ("block", (block.m, block.n)),
        ("strategy", blueprint.strategy),
        ("split", (blueprint.split_k, blueprint.schedule)),
        ("buffers", (block.k, blueprint.pipeline_depth)),
    )


def spread(candidates: Sequence[Candidate]) -> Iterator[Blueprint]:
    """Each candidate once: the best, the baseline's best, then by estimate and crowding."""
    baseline = (c for c in best_of_each_strategy(candidates) if c.blueprint.strategy in _BASELINES)
    opening = list(dict.fromkeys([*candidates[:1], *baseline]))
    taken: Counter[tuple[str, object]] = Counter()
    for candidate in opening:
        taken.update(_traits(candidate.blueprint))
        yield candidate.blueprint

    ranks: dict[_Traits, deque[int]] = defaultdict(deque)
    for rank, candidate in enumerate(candidates):
        if not any(candidate is opener for opener in opening):
            ranks[_traits(candidate.blueprint)].append(rank)

    def entry(traits: _Traits) -> tuple[float, int, _Traits]:
        rank = ranks[traits][0]
        crowding = math.prod(1 + _CROWDING[trait[0]] * taken[trait] for trait in traits)
        return candidates[rank].estimate_us * crowding, rank, traits

    # Crowding only grows, so an entry need be brought up to date only when it reaches the top.
    heap = sorted(map(entry, ranks))
    while heap:
        traits = (top := heapq.heappop(heap))[2]
        if top == entry(traits):
            taken.update(traits)
            yield candidates[ranks[traits].popleft()].blueprint
        if ranks[traits]:
            heapq.heappush(heap, entry(traits))
