"""How our kernels stand against the vendor's: for each result, and in sum."""

import random
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

from cubek.core.hardware import Hardware, Origin
from cubek.core.result import Finalist, Result

Item = TypeVar("Item")
StaleMark = Callable[[Result], str]  # empty for a result that is current

_EXTREME = 1e9  # a table may hold any positive time, and a quotient of two may overflow


def bounded(quotient: float) -> float:
    return min(max(quotient, 1 / _EXTREME), _EXTREME)


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """One of `items` from each of `most` equal stretches, the same ones every time.

    A fixed stride could keep step with a table's order, and meet the same N and K at every M.
    """
    if len(items) <= most:
        return list(items)
    chance = random.Random(0)
    ends = [(index + 1) * len(items) // most for index in range(most)]
    return [items[chance.randrange(start, end)] for start, end in pairwise([0, *ends])]


def is_real(hardware: Hardware) -> bool:
    """Whether its times were measured on it."""
    return hardware.origin == Origin.PROBED


class Standing:
    """A speed-up is the vendor's time over ours, without the host's, as `show` gives it."""

    __slots__ = ("own", "own_speedup", "result", "serves")

    def __init__(self, result: Result) -> None:
        self.result = result
        self.own: Finalist | None = result.own()
        self.serves = self.own is not None and result.serves_alone(self.own, False)
        self.own_speedup = (
            bounded(result.vendor.time_us / self.own.timing.time_us) if self.own else None
        )

    @property
    def served_speedup(self) -> float:
        return self.own_speedup if self.own_speedup and self.serves else 1.0

    @property
    def is_users(self) -> bool:
        return not self.result.problem.product

    def marks(self, stale: StaleMark | None) -> list[str]:
        result = self.result
        flags = {"contended": result.contended, "no-vendor": result.no_vendor}
        if self.own and not (result.contended or result.no_vendor):
            ahead = self.own.timing.time_us < result.vendor.time_us
            is_launched = bool(self.own.timing.host_us)  # as on a card; a CPU has no graphs
            in_graph = is_launched and not result.winner(captured=True).blueprint.is_vendor
            flags["ours in a CUDA graph"] = in_graph and not self.serves
            flags["within noise"] = ahead and not in_graph and not self.serves
            flags["cheaper launch"] = self.serves and not ahead
        marks = [stale(result) if stale else "", *(name for name in flags if flags[name])]
        return [mark for mark in marks if mark]


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Geometric means leave out contended races, and are None where no time ranks anything."""

    problems: int
    own_winners: int
    vendor_winners: int
    no_kernel: int  # of the vendor's: none of ours reached the race
    own_speedup: float | None
    served_speedup: float | None
    trials: int
    contended: int
    no_vendor: int
    stale: int | None  # None where it was not judged


def _geomean(values: Sequence[float]) -> float | None:
    return statistics.geometric_mean(values) if values else None


def summarize(
    hardware: Hardware, standings: Sequence[Standing], stale: StaleMark | None = None
) -> Summary:
    fair = [each for each in standings if not each.result.contended] if is_real(hardware) else []
    wins = sum(each.serves for each in standings)
    return Summary(
        problems=len(standings),
        own_winners=wins,
        vendor_winners=len(standings) - wins,
        no_kernel=sum(each.own is None for each in standings),
        own_speedup=_geomean([each.own_speedup for each in fair if each.own_speedup]),
        served_speedup=_geomean([each.served_speedup for each in fair]),
        trials=sum(each.result.trials for each in standings),
        contended=sum(each.result.contended for each in standings),
        no_vendor=sum(each.result.no_vendor for each in standings),
        stale=sum(bool(stale(each.result)) for each in standings) if stale else None,
    )


def largest_groups(
    items: Sequence[Item], key: Callable[[Item], str], most: int | None = None
) -> dict[str, list[Item]]:
    keys = list(map(key, items))
    groups: dict[str, list[Item]] = {name: [] for name, _ in Counter(keys).most_common(most)}
    for name, item in zip(keys, items, strict=True):
        if name in groups:
            groups[name].append(item)
    return groups
