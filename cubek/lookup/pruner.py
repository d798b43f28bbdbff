"""Cutting a table down to the few blueprints that lose least, so that a server compiles less."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cubek.core.blueprint import Blueprint
from cubek.core.errors import InputError
from cubek.core.result import Result
from cubek.lookup.table import Table

# Where the vendor is barred, a problem that loses every finalist borrows a blueprint that was not
# timed on it. That counts as this many times its slowest finalist.
_UNTIMED = 1.5

_Gains = list[dict[int, float]]  # for each blueprint, by entry: the log of what it saves there


@dataclass(frozen=True)
class Pruned:
    """The losses are those of the problems that stay, against their winners before the cut."""

    table: Table
    geomean: float
    worst: float
    dropped: int  # problems that bar the vendor and kept no finalist, and so now borrow


def prune(table: Table, max_kernels: int) -> Pruned:
    """`table` with at most `max_kernels` blueprints for each device."""
    if max_kernels < 1:
        raise InputError(f"--max-kernels is {max_kernels}; give 1 or more")
    # Users' kernels are compiled by Triton's JIT, and their configs cannot stand in for ours.
    entries = [entry for entry in table.entries if not entry.problem.product]
    ours = [entry for entry in table.entries if entry.problem.product]
    for device in table.devices:
        own = [entry for entry in ours if entry.device == device]
        kept = _least_losing(own, max_kernels)
        for entry in own:
            cut = replace(entry, finalists=tuple(f for f in entry.finalists if f.blueprint in kept))
            if cut.winner() != entry.winner():
                cut = replace(cut, unpruned_us=entry.best_us)
            if cut.finalists or cut.findings or not (entry.no_vendor and entry.finalists):
                entries.append(cut)
    ratios = [max(1.0, e.winner().timing.cost_us(False) / e.best_us) for e in entries] or [1.0]
    smaller = Table(table.devices.values(), entries)
    return Pruned(
        smaller, statistics.geometric_mean(ratios), max(ratios), len(table) - len(smaller)
    )


def _least_losing(entries: Sequence[Result], count: int) -> set[Blueprint]:
    by_blueprint: dict[Blueprint, dict[int, float]] = defaultdict(dict)
    winners = set()
    for index, entry in enumerate(entries):
        winners |= entry.served()
        # An eager call and a captured one may have different winners, and both count.
        for captured in (False, True):
            for blueprint, gain in _gains(entry, captured).items():
                by_blueprint[blueprint][2 * index + captured] = gain
    if len(winners) <= count:
        return winners
    blueprints, gains = list(by_blueprint), list(by_blueprint.values())
    return {blueprints[index] for index in _cover(gains, count)}


def _gains(entry: Result, captured: bool) -> dict[Blueprint, float]:
    """What each finalist would save, if it were the entry's only one."""
    costs = {
        finalist.blueprint: finalist.timing.cost_us(captured)
        for finalist in entry.finalists
        if entry.serves_alone(finalist, captured)
    }
    without_us = entry.vendor.cost_us(captured)
    if entry.no_vendor and costs:
        without_us = _UNTIMED * max(costs.values())
    return {blueprint: math.log(without_us / cost) for blueprint, cost in costs.items()}


def _cover(gains: _Gains, count: int) -> list[int]:
    """Choose greedily, then swap one at a time for as long as that helps."""
    holders: dict[int, dict[int, float]] = defaultdict(dict)
    for index, saved in enumerate(gains):
        for entry, gain in saved.items():
            holders[entry][index] = gain
    chosen: list[int] = []
    reached: dict[int, float] = defaultdict(float)
    added = [sum(saved.values()) for saved in gains]  # by each, on top of those chosen

    def toggle(index: int) -> None:
        (chosen.remove if index in chosen else chosen.append)(index)
        members = set(chosen)
        for entry in gains[index]:
            rivals, before = holders[entry], reached[entry]
            now = reached[entry] = max((g for i, g in rivals.items() if i in members), default=0.0)
            for rival, gain in rivals.items() if now != before else ():
                added[rival] += max(0.0, gain - now) - max(0.0, gain - before)

    def most_useful() -> int:
        return max(range(len(gains)), key=added.__getitem__)

    while len(chosen) < count and added[best := most_useful()] > 1e-9:
        toggle(best)
    improved = True
    while improved:
        improved = False
        for index in list(chosen):
            toggle(index)
            swaps = added[best := most_useful()] > added[index] + 1e-9
            toggle(best if swaps else index)
            improved |= swaps
    return chosen
