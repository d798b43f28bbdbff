"""Which configs of an engine's kernel are tried first."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from pathlib import Path
from typing import Any

from cubek.core.blueprint import Blueprint
from cubek.core.cached import cached_property
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.routine import Candidate, Offer
from cubek.kernels.device import Device
from cubek.ops.engine.files import Listing, entries_in, is_config, listing, nearest, staged
from cubek.ops.engine.names import Name, card_names, file_names
from cubek.ops.engine.problem import EngineProblem
from cubek.ops.engine.space import BLOCKS, blueprint_of, blueprints
from cubek.ops.engine.votes import Voters, winners_in

# The blocks matter most, so a search opens with this many of them, and then models the rest.
OPENING_BLOCKS = 16

_RULE_VOTES = 0.3  # what the rule's own choice counts for, beside winners
_OTHER_BLOCKS = 0.05  # what a winner says about the remaining knobs of other blocks than its own
_SLOWDOWN = 0.08  # log: a config that is e times less likely is taken to be this much slower

_Blocks = tuple[Any, ...]
_blocks_of = itemgetter(*BLOCKS)


def _nearness(value: int, ideal: float) -> float:
    """A quarter for each doubling away."""
    return min(value / ideal, ideal / value) ** 2 if value else 0.0


def _clamp(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)


def ideal_blocks(problem: EngineProblem, hardware: Hardware) -> tuple[float, float, float]:
    """The rule for where no file says anything. It is reasoned, and fitted to no data."""
    # A block holds all of a weight's rows, however uneven the routing, so that it is read once.
    # Scales by block need a second set of sums, which halves the room for rows.
    m = _clamp(problem.rows * (1.5 if problem.is_moe else 1), 16, 64 if problem.block_n else 128)
    # As wide as still leaves two blocks for each multiprocessor.
    weights = min(problem.experts, problem.tokens * problem.top_k) or 1
    columns = problem.n * (2 if problem.is_moe else 1) * weights * math.ceil(problem.rows / m)
    n = _clamp(columns / (2 * hardware.workers), 32, 128)
    # Few rows wait for memory, so they want long loads. Many want the room for more stages.
    k = (256 if m < 64 else 128) * 8 / max(problem.weight_bits, 8)
    return m, n, min(k, problem.block_k) if problem.block_n else k


class Prior:
    """How likely each config is to win: by the votes for it, and by the rule."""

    def __init__(self, problem: EngineProblem, hardware: Hardware, voters: Voters) -> None:
        self._problem, self._space = problem, blueprints(problem, hardware)
        self._ideal = ideal_blocks(problem, hardware)
        self._votes: dict[object, float] = defaultdict(float)
        self._odds: dict[tuple[_Blocks, str, object], float] = {}
        most_k = problem.block_k if problem.block_n else math.inf
        for config, count in voters.votes(Name.of(problem, card_names(hardware)[-1]), problem.rows):
            m, n, k = _blocks_of(config)
            blocks = m, n, min(k, most_k)  # as vLLM lowers it
            self._votes[blocks] += count
            for knob in config.items():
                self._votes[blocks, knob] += count
                self._votes[knob] += count * _OTHER_BLOCKS

    def _of_blocks(self, blocks: _Blocks) -> float:
        by_rule = math.prod(map(_nearness, blocks, self._ideal))
        return self._votes[blocks] + _RULE_VOTES * by_rule

    def _of_knob(self, blocks: _Blocks, name: str, value: Any) -> float:
        if (odds := self._odds.get((blocks, name, value))) is None:
            ideal = {
                "GROUP_SIZE_M": 16 if self._problem.rows > blocks[0] else 1,
                "num_warps": 8 if blocks[0] * blocks[1] >= 128 * 128 else 4,
                "num_stages": 3.4,
            }.get(name)
            by_rule = _nearness(value, ideal) ** 0.5 if ideal else 1.0
            odds = self._votes[blocks, (name, value)] + self._votes[name, value]
            self._odds[blocks, name, value] = odds = odds + _RULE_VOTES * by_rule
        return odds

    @cached_property
    def candidates(self) -> dict[Blueprint, Candidate]:
        """The likeliest first. Estimates are relative: they are no times."""
        by_blocks: dict[_Blocks, dict[Blueprint, float]] = defaultdict(dict)
        for blueprint in self._space:
            blocks = _blocks_of(knobs := blueprint.knobs)
            rest = (self._of_knob(blocks, x, knobs[x]) for x in knobs if x not in BLOCKS)
            by_blocks[blocks][blueprint] = math.prod(rest)
        found: list[Candidate] = []
        for place, blocks in enumerate(sorted(by_blocks, key=self._of_blocks, reverse=True)):
            best, most = max(by_blocks[blocks].items(), key=itemgetter(1))
            scale, opens = self._of_blocks(blocks) / most, place < OPENING_BLOCKS
            found += (
                Candidate(each, (scale * odds) ** -_SLOWDOWN, opens and each is best)
                for each, odds in by_blocks[blocks].items()
            )
        return {x.blueprint: x for x in sorted(found, key=lambda each: each.estimate_us)}

    def appraise(self, blueprint: Blueprint) -> Candidate:
        """One from outside the space is taken for its nearest inside."""
        if known := self.candidates.get(blueprint):
            return known
        knobs = blueprint.knobs.items()
        twin = max(self.candidates, key=lambda x: len(x.knobs.items() & knobs), default=None)
        return Candidate(blueprint, self.candidates[twin].estimate_us if twin else 1.0)


@dataclass(frozen=True, eq=False)
class _Known:
    listings: list[Listing]  # the user's, then the engine's
    defaults: Listing
    voters: dict[bool, Voters]  # by whether the kernel is the MoE one


@lru_cache(4)
def _known(recordings: tuple[Path, ...], shipped: Path | None, compiler: str) -> _Known:
    users, defaults = staged(recordings)
    listings = [*users, *([listing(shipped, compiler)] if shipped else [])]
    winners = list(winners_in({x: y for files in listings[::-1] for x, y in files.items()}))
    voters = {x: Voters(w for w in winners if bool(w.name.experts) == x) for x in (False, True)}
    return _Known(listings, defaults, voters)


_prior = lru_cache(32)(Prior)  # a search appraises its neighbours' trials one by one


@dataclass(frozen=True)
class Ranking:
    """The `offer` and `appraise` of an engine's own code.

    `shipped` is the `configs` folder that the installed engine has for this kernel. The entries
    that it and the user's files have for this problem are offered to run in every race. The
    engine's default is not among them: it races as the vendor does.
    """

    device: Device
    problem: EngineProblem
    shipped: Path | None

    @cached_property
    def _known(self) -> _Known:
        return _known(self.device.recordings, self.shipped, str(self.device.compiler()))

    @property
    def _prior(self) -> Prior:
        return _prior(self.problem, self.device.hardware, self._known.voters[self.problem.is_moe])

    def _entries(self, *listings: Listing) -> list[Blueprint]:
        problem, names = self.problem, file_names(self.problem, self.device.hardware)
        found = (entries_in(files, name, problem.engine) for name in names for files in listings)
        return [blueprint_of(nearest(each, problem.tokens)) for each in found if each]

    def offer(self) -> Offer:
        default = self._entries(self._known.defaults)
        incumbents = (each for each in self._entries(*self._known.listings) if each not in default)
        candidates = tuple(self._prior.candidates.values())
        none = Refusal(Cause.DECLINED, f"no block of K suits {self.problem}")
        return Offer(
            candidates, (("config", none),) * (not candidates), (*dict.fromkeys(incumbents),)
        )

    def appraise(self, blueprint: Blueprint) -> Candidate | Refusal:
        """Any well-formed entry passes. Whether the engine launches it rightly is for the check."""
        if blueprint != blueprint_of(blueprint.knobs) or not is_config(blueprint.knobs):
            return Refusal(Cause.BLUEPRINT, "it is not an entry of an engine's file")
        return self._prior.appraise(blueprint)
