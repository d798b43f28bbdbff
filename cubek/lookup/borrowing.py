"""Choosing for a problem that was never tuned, from how winners did on its neighbours.

Times are compared only within one entry's race. All scores are natural logs of ratios.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cubek.core.blueprint import VENDORS, Blueprint
from cubek.core.hardware import Hardware
from cubek.core.problem import Problem
from cubek.core.result import NOISE_FLOOR, Result
from cubek.core.tiling import ceil_div
from cubek.lookup.kd_tree import KdTree
from cubek.lookup.time_model import LogTime, log_time

# A win says little about a problem that differs by more than this factor in any size.
BORROW_RATIO = 4
NEIGHBOURS = 12
_MOST_EXAMINED = 64  # where the nearest are out of reach, or their winners cannot run the call
_MOST_LEAVES = 48
_RUNNER_UP = 4  # a blueprint that missed a race was probably slower than this finalist
_UNRACED = 0.1  # and by about this much
_DOUBT = 0.02  # how much of a lead over the vendor each unit of distance may cost
_NO_KERNEL = math.log(2)  # how far behind we count as where nothing of ours ran

_MOST_LEFT_OUT = 2000  # an even sample of a larger table says as much, and keeps exports quick


class Neighbour(NamedTuple):
    distance: float
    entry: Result

    @property
    def weight(self) -> float:
        return 1 / (0.5 + self.distance) ** 2


class Neighbourhoods:
    """One device's entries, indexed by family and place."""

    def __init__(self, hardware: Hardware, entries: Iterable[Result]) -> None:
        self._kind = hardware.kind
        self._families: dict[Hashable, list[Result]] = defaultdict(list)
        for entry in entries:
            self._families[entry.problem.family].append(entry)
        self._trees = {
            key: KdTree([entry.problem.point(self._kind) for entry in members])
            for key, members in self._families.items()
        }

    def around(self, problem: Problem) -> Iterator[Neighbour]:
        """The entries of other problems that may lend to this one, nearest first."""
        if (key := problem.family) not in self._trees:
            return
        nearest = self._trees[key].nearest(problem.point(self._kind), _MOST_LEAVES)
        for _, (distance, index) in zip(range(_MOST_EXAMINED), nearest, strict=False):
            entry = self._families[key][index]
            must_lend = entry.no_vendor and problem.product  # a user's kernel has its first config
            in_reach = must_lend or entry.problem.size_ratio(problem) <= BORROW_RATIO
            if in_reach and entry.problem != problem:
                yield Neighbour(distance, entry)


class Loan(NamedTuple):
    blueprint: Blueprint
    lender: Result  # the nearest entry that it won, or else the nearest
    sources: tuple[Result, ...]


def _modelled(models: Sequence[LogTime], problem: Problem) -> list[float]:
    if not problem.product:  # nothing is known of how a user's kernel scales
        return [0.0] * len(models)
    gemm = problem.product.gemm
    return [model(gemm) for model in models]


class _Race:
    """A neighbour's evidence, as one kind of call sees it."""

    def __init__(
        self, neighbour: Neighbour, hardware: Hardware, captured: bool, deterministic: bool
    ) -> None:
        self.distance, self.entry = neighbour
        self.weight, entry = neighbour.weight, self.entry
        self.winner = entry.winner(captured=captured, deterministic=deterministic).blueprint
        own = entry.own(captured=captured, deterministic=deterministic)
        self._own_modelled = (
            _modelled([log_time(own.blueprint, hardware)], entry.problem)[0] if own else math.inf
        )
        vendor_us = entry.vendor.cost_us(captured)
        self._over_vendor = {
            finalist.blueprint: math.log(finalist.timing.cost_us(captured) / vendor_us)
            for finalist in entry.finalists
        }
        ranked = sorted(self._over_vendor.values())[:_RUNNER_UP] or [_NO_KERNEL]
        # A lead that noise or contention may explain is no lead, for any of the finalists.
        self._discount = max(0.0, -ranked[0]) if self.winner.is_vendor else 0.0
        self._unraced = ranked[-1] + _UNRACED

    def over_vendor(self, blueprint: Blueprint, modelled: float) -> float:
        """As measured, or else guessed with the help of its `modelled` time on this problem."""
        guess = self._unraced + max(0.0, modelled - self._own_modelled)
        return self._over_vendor.get(blueprint, guess) + self._discount


def borrow(
    problem: Problem,
    hardware: Hardware,
    neighbours: Iterable[Neighbour],
    *,
    captured: bool = False,
    deterministic: bool = False,
) -> Loan | None:
    """The best bet among the neighbours' winners that can run `problem`, the vendor included."""
    races: list[_Race] = []
    lenders: dict[Blueprint, Result] = {}
    for neighbour in neighbours:
        races.append(race := _Race(neighbour, hardware, captured, deterministic))
        if race.winner not in lenders and not race.winner.refusal(problem, hardware):
            lenders[race.winner] = race.entry
        if lenders and len(races) >= NEIGHBOURS:
            break
    if not lenders:
        return None
    chosen = VENDORS[problem.op]
    if ours := [blueprint for blueprint in lenders if not blueprint.is_vendor]:
        forecasts = _forecasts(problem, hardware, ours, races)
        weights = [race.weight for race in races]
        best = min(ours, key=lambda blueprint: _mean(forecasts[blueprint], weights))
        # Being slower than torch is the worse mistake, so the nearest evidence counts for more.
        lead = -_mean(forecasts[best], [weight**2 for weight in weights])
        if races[0].entry.no_vendor or lead > NOISE_FLOOR + _DOUBT * races[0].distance:
            chosen = best
    return Loan(chosen, lenders.get(chosen, races[0].entry), tuple(race.entry for race in races))


def _forecasts(
    problem: Problem, hardware: Hardware, blueprints: Sequence[Blueprint], races: Sequence[_Race]
) -> dict[Blueprint, list[float]]:
    """Each blueprint's time over the vendor's on `problem`, as each race suggests it.

    The vendor is taken to keep pace with whichever blueprint suits a problem best.
    """
    models = [log_time(blueprint, hardware) for blueprint in blueprints]
    here = _modelled(models, problem)
    forecasts: dict[Blueprint, list[float]] = {blueprint: [] for blueprint in blueprints}
    for race in races:
        there = _modelled(models, race.entry.problem)
        vendors_growth = min(here) - min(there)
        for (blueprint, scores), now, then in zip(forecasts.items(), here, there, strict=True):
            scores.append(race.over_vendor(blueprint, then) + now - then - vendors_growth)
    return forecasts


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    return sum(value * weight for value, weight in zip(values, weights, strict=True)) / sum(weights)


@dataclass(frozen=True, kw_only=True)
class Loss:
    """The cost of what a problem would be lent, over that of its own winner."""

    geomean: float | None  # of the measured ones
    worst: float | None
    measured: int  # what they would be lent ran in their race
    unmeasured: int  # it did not
    isolated: int  # nothing is near enough to lend to them


def measure_loss(hardware: Hardware, entries: Sequence[Result], near: Neighbourhoods) -> Loss:
    ratios, unmeasured, isolated = [], 0, 0
    for entry in entries[:: ceil_div(len(entries), _MOST_LEFT_OUT) or 1]:
        loan = borrow(entry.problem, hardware, near.around(entry.problem))
        if loan is None:
            isolated += 1
        elif timing := entry.timing_of(loan.blueprint):
            ratios.append(max(1.0, timing.cost_us(False) / entry.best_us))
        else:
            unmeasured += 1
    return Loss(
        geomean=round(statistics.geometric_mean(ratios), 4) if ratios else None,
        worst=round(max(ratios), 4) if ratios else None,
        measured=len(ratios),
        unmeasured=unmeasured,
        isolated=isolated,
    )
