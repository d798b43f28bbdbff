"""Counting calls by how they were served. A call pays one addition."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cubek.core.problem import Problem

Kind = Literal["exact", "nearest", "named", "vendor", "stale"]

_MOST_TALLIES = 16384  # later misses are counted, but their problems are not kept


class Outcome(NamedTuple):
    kind: Kind
    missed: Problem | None = None  # where the table has no entry of its own for the call
    device: str = ""  # the id of the hardware that it was missed on


@dataclass(slots=True)
class Tally:
    """Shared by the calls that end alike. One that has gradients has an outcome for each pass."""

    outcomes: tuple[Outcome, ...]
    calls: int = 0
    calls_at_reset: int = 0  # `calls` only grows, so that a reset takes nothing from a report


class Ledger:
    def __init__(self, *, watches_misses: bool = False) -> None:
        self._watches_misses = watches_misses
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
        if tally is new and any(map(self._is_ours, outcomes)):
            self._ours.append(tally)
        return tally

    def _is_ours(self, outcome: Outcome) -> bool:
        is_watched = self._watches_misses and outcome.missed is not None
        return is_watched or outcome.kind not in ("vendor", "stale")

    def own_calls(self) -> int:
        """It grows with each call that one of our kernels has a part in, and each watched miss."""
        return sum(tally.calls for tally in self._ours)

    def totals(self) -> Counter[Outcome]:
        totals: Counter[Outcome] = Counter()
        for tally in list(self._tallies.values()):
            for outcome in tally.outcomes:
                totals[outcome] += tally.calls - tally.calls_at_reset
        return +totals

    def misses(self, rest: Callable[[], None] = lambda: None) -> Counter[tuple[str, Problem]]:
        """By device id and problem, whatever resets there have been."""
        misses: Counter[tuple[str, Problem]] = Counter()
        for tally in list(self._tallies.values()):
            rest()
            for _, missed, device in tally.outcomes:
                if missed:
                    misses[device, missed] += tally.calls
        return misses

    def reset(self) -> None:
        for tally in list(self._tallies.values()):
            tally.calls_at_reset = tally.calls
