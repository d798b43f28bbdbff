"""What the stored results say about each other."""

import heapq
import math
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable

from cubek.autotune.interfaces import Sink
from cubek.core.blueprint import Blueprint
from cubek.core.hardware import Hardware
from cubek.core.problem import Point, Problem
from cubek.core.result import Result
from cubek.core.toolchain import Toolchain
from cubek.lookup.borrowing import BORROW_RATIO

_CHANGE = 1.03  # a winner that loses less than this on another problem is as good as its own


class Neighbours:
    """Unlike a table, this grows. A scan costs little beside tuning a problem."""

    def __init__(self, hardware: Hardware, toolchain: Toolchain, sink: Sink) -> None:
        self._hardware, self._toolchain, self._sink = hardware, toolchain, sink
        self._families: dict[Hashable, dict[Problem, Point]] = defaultdict(dict)
        self._unread = True  # a sweep with nothing to measure never reads the whole store
        self._lock = threading.RLock()

    def add(self, problem: Problem) -> None:
        with self._lock:
            self._families[problem.family][problem] = problem.point(self._hardware.kind)

    def near(self, problem: Problem, count: int) -> list[Result]:
        """Of the `count` nearest other problems, those near enough to lend. Nearest first."""
        here = problem.point(self._hardware.kind)
        with self._lock:
            for stored in self._sink.problems(self._hardware.id) if self._unread else ():
                self.add(stored)
            self._unread = False
            places = self._families[problem.family].items()
            # Ties go by place, so that the order of tuning does not matter.
            others = ((math.dist(here, at), at, each) for each, at in places if each != problem)
            nearest = heapq.nsmallest(count, others, key=lambda other: other[:2])
        close = (each for *_, each in nearest if each.size_ratio(problem) <= BORROW_RATIO)
        return [
            min(results, key=lambda result: result.toolchain != self._toolchain)
            for each in close
            if (results := self._sink.results(self._hardware.id, each))
        ]


def lent_by(results: Iterable[Result], problem: Problem, hardware: Hardware) -> list[Blueprint]:
    """Their winners that can run `problem`."""
    winners = (each for result in results for each in sorted(result.served(), key=lambda b: b.key))
    return [each for each in dict.fromkeys(winners) if not each.refusal(problem, hardware)]


def winner_changes(one: Result, other: Result) -> bool:
    """Whether neither's winner would do for both."""
    return not (_serves_well(one, other) or _serves_well(other, one))


def _serves_well(lender: Result, borrower: Result) -> bool:
    timing = borrower.timing_of(lender.winner().blueprint)
    return timing is not None and timing.cost_us(False) <= _CHANGE * borrower.best_us
