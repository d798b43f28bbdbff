"""Counting calls by how they were served. A call pays one addition."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cubek.core.problem import Problem

Kind = Literal["exact", "nearest", "named", "vendor", "stale"]

_MOST_TALLIES = 16384  # later misses are counted, but their problems are not kept


class Outcome(NamedTuple):
    kind: Kind
    missed: Problem | None = None  # where the table has no entry of its own for the call


@dataclass(slots=True)
class Tally:
    """Shared by the calls that end alike. One that has gradients has an outcome for each pass."""

    outcomes: tuple[Outcome, ...]
    calls: int = 0


class Ledger:
    def __init__(self) -> None:
        self._tallies: dict[tuple[Outcome, ...], Tally] = {}
        self._ours: list[Tally] = []
        self.left_to_torch = self.tally(Outcome("vendor"))
        # Its passes are counted as they run.
        self.differentiated = self.tally()
        self._ours.append(self.differentiated)

    def tally(self, *outcomes: Outcome) -> Tally:
        if outcomes not in self._tallies and len(self._tallies) >= _MOST_TALLIES:
            outcomes = tuple(Outcome(outcome.kind) for outcome in outcomes)
        tally = self._tallies.setdefault(outcomes, new := Tally(outcomes))
        if tally is new and any(each.kind not in ("vendor", "stale") for each in outcomes):
            self._ours.append(tally)
        return tally

    def own_calls(self) -> int:
        """It grows with each call that one of our kernels has a part in."""
        return sum(tally.calls for tally in self._ours)

    def totals(self) -> Counter[Outcome]:
        totals: Counter[Outcome] = Counter()
        for tally in list(self._tallies.values()):
            for outcome in tally.outcomes:
                totals[outcome] += tally.calls
        return +totals

    def reset(self) -> None:
        for tally in list(self._tallies.values()):
            tally.calls = 0
