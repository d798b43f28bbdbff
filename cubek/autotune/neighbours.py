"""What a sweep's results so far say about each other."""

import heapq
import math
from collections import defaultdict
from collections.abc import Hashable

from cubek.core.blueprint import Blueprint
from cubek.core.hardware import Hardware
from cubek.core.problem import Problem
from cubek.core.result import Result
from cubek.lookup.borrowing import BORROW_RATIO
from cubek.lookup.nearness import Point, family, point, size_ratio

_CHANGE = 1.03  # a winner that loses less than this on another problem is as good as its own


class Neighbours:
    """Unlike a table, this grows. A scan costs little beside tuning a problem."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._families: dict[Hashable, dict[Problem, tuple[Point, Result]]] = defaultdict(dict)

    def add(self, result: Result) -> None:
        problem = result.problem
        self._families[family(problem)][problem] = (point(problem, self._hardware.kind), result)

    def winners_near(self, problem: Problem, count: int) -> list[Blueprint]:
        """What the `count` nearest problems could lend to this one, nearest first."""
        here, members = point(problem, self._hardware.kind), self._families[family(problem)].copy()
        members.pop(problem, None)
        nearest = heapq.nsmallest(count, members.values(), key=lambda m: math.dist(here, m[0]))
        winners = (
            blueprint
            for _, result in nearest
            if size_ratio(result.problem, problem) <= BORROW_RATIO
            for blueprint in sorted(result.served(), key=lambda blueprint: blueprint.key)
        )
        return [
            each for each in dict.fromkeys(winners) if not each.refusal(problem, self._hardware)
        ]


def winner_changes(one: Result, other: Result) -> bool:
    """Whether neither's winner would do for both."""
    return not (_serves_well(one, other) or _serves_well(other, one))


def _serves_well(lender: Result, borrower: Result) -> bool:
    timing = borrower.timing_of(lender.winner().blueprint)
    return timing is not None and timing.cost_us(False) <= _CHANGE * borrower.best_us
