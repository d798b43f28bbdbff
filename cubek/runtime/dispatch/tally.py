"""Counting calls by how they were served. A call pays one addition."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cubek.core.problem import Problem

Kind = Literal["exact", "nearest", "named", "vendor", "stale"]

# Why torch served. What keeps a call from us, such as autocast, is a reason too.
TORCH_WON = "torch won"
STALE = "stale"
UNTUNED = "too far from any entry"
OTHER_DTYPE = "another dtype"
OTHER_FORMAT = "another memory format"
NO_KERNEL = "a call that our kernels do not take"
NAMED = "torch was named"
DISABLED = "CUBEK_DISABLE"

_MOST_TALLIES = 16384  # later calls are counted, but their problems are not kept


class Outcome(NamedTuple):
    kind: Kind
    missed: Problem | None = None  # where the table has no entry of its own for the call
    device: str = ""  # the id of the hardware that it ran on
    problem: Problem | None = None
    reason: str = ""  # why torch served


@dataclass(slots=True)
class Tally:
    """Shared by the calls that end alike. One that has gradients has an outcome for each pass."""

    outcomes: tuple[Outcome, ...]
    calls: int = 0
    calls_at_reset: int = 0  # `calls` only grows, so that a reset takes nothing from a report


class Ledger:
    def __init__(self) -> None:
        self._tallies: dict[tuple[Outcome, ...], Tally] = {}

    def left_to_torch(self, reason: str = NO_KERNEL) -> Tally:
        """For the calls that no plan speaks for."""
        return self.tally(Outcome("vendor", reason=reason))

    def tally(self, *outcomes: Outcome) -> Tally:
        if outcomes not in self._tallies and len(self._tallies) >= _MOST_TALLIES:
            outcomes = tuple(Outcome(each.kind, reason=each.reason) for each in outcomes)
        return self._tallies.get(outcomes) or self._tallies.setdefault(outcomes, Tally(outcomes))

    def totals(self) -> Counter[Outcome]:
        """Since the last reset. What was seen only before that has no calls."""
        totals: Counter[Outcome] = Counter()
        for tally in list(self._tallies.values()):
            for outcome in tally.outcomes:
                totals[outcome] += tally.calls - tally.calls_at_reset
        return totals

    def misses(self, rest: Callable[[], None] = lambda: None) -> Counter[tuple[str, Problem]]:
        """By device id and problem, whatever resets there have been."""
        misses: Counter[tuple[str, Problem]] = Counter()
        for tally in list(self._tallies.values()):
            rest()
            for _, missed, device, *_ in tally.outcomes:
                if missed:
                    misses[device, missed] += tally.calls
        return misses

    def reset(self) -> None:
        for tally in list(self._tallies.values()):
            tally.calls_at_reset = tally.calls


class _Thread(threading.local):
    """What the hooks in torch are to know of the call that this thread is inside."""

    planned = False  # the program made one of our calls, and what serves it is settled
    counted = False  # a capture has it, or is not to see it
    saving: object = None  # the saved-tensor hook that was in force at the nearest open door
    passed: Tally | None = None  # of the layer's call that torch has just served
    saved_us = 0.0  # by the calls that have passed the hooks, less what that cost them


thread = _Thread()
