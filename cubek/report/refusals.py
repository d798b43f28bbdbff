"""Why candidates were refused: in planning, which is done again here, and in trials."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from cubek.core.errors import Refusal
from cubek.core.hardware import Hardware
from cubek.core.problem import GemmProblem, Problem
from cubek.core.result import Result
from cubek.core.routine import Candidate
from cubek.kernels import plugins
from cubek.kernels.discovery import device_for
from cubek.kernels.selection import offer
from cubek.report.searches import Search
from cubek.report.standings import largest_groups, spread

MAX_PLANNED = 12
MAX_FAILURES = 20

_CONSIDERED = 2000
# Reasons that differ only in a number, or in the strategy that they point to, count as one.
_PARTICULARS = re.compile(r"\b[0-9][0-9,.]*|\w+_\w+$")
_NUMBER = re.compile(r"\b[0-9][0-9a-fx,.]*")  # a trial's may be an address


class Case(NamedTuple):
    """The report has a row for each group of these that are alike, in the words of the first."""

    cause: str
    detail: str
    strategy: str
    problem: Problem


@dataclass(frozen=True)
class Planning:
    problems: int  # planned again
    reasons: Sequence[Sequence[Case]]
    fault: str = ""  # why the device could not be planned for


@lru_cache(maxsize=1024)
def _refusals(
    hardware: Hardware, problem: GemmProblem, atomics: bool
) -> tuple[tuple[str, Refusal], ...]:
    device = device_for(hardware)
    refusals: list[tuple[str, Refusal]] = []
    for routine in (*device.routines(), *plugins.for_hardware(hardware)):
        # A whole offer can take a second, but one candidate shows that there is no refusal.
        if routine.op == problem.op and not any(
            isinstance(each, Candidate) and (atomics or not each.blueprint.atomic)
            for each in routine.survey(hardware, problem)
        ):
            refusals += offer(device, problem, routine.name, atomics=atomics).refusals
    return tuple(refusals)


def _sample(results: Sequence[Result]) -> dict[GemmProblem, bool]:
    """Problems of as many kinds as fit, each with whether it allowed atomics."""
    kinds: dict[object, list[tuple[GemmProblem, bool]]] = defaultdict(list)
    for result in spread(results, _CONSIDERED):
        if problem := result.problem.product:
            kind = problem.caption, problem.precision, result.own() is None
            kinds[kind].append((problem, result.allow_atomics))
    chosen: dict[GemmProblem, bool] = {}
    for done, kind_of in enumerate(sorted(kinds.values(), key=len)):
        chosen.update(spread(kind_of, (MAX_PLANNED - len(chosen)) // (len(kinds) - done)))
    return chosen


def plan_again(hardware: Hardware, results: Sequence[Result]) -> Planning:
    """Nothing stores why a strategy offered no candidate."""
    sample = _sample(results)
    try:
        cases = [
            Case(refusal.cause, refusal.reason, strategy, problem)
            for problem, atomics in sample.items()
            for strategy, refusal in _refusals(hardware, problem, atomics)
        ]
    except (ArithmeticError, LookupError, ValueError) as error:  # a table may describe any device
        return Planning(0, (), str(error))
    groups = largest_groups(cases, lambda case: _PARTICULARS.sub("", case.detail)).values()
    return Planning(len(sample), sorted(groups, key=lambda each: -len({x.problem for x in each})))


def failures(searches: Sequence[Search]) -> list[list[Case]]:
    cases = [
        Case(trial.state, trial.detail, trial.blueprint.strategy, search.problem)
        for search in searches
        for trial in search.failed().values()
    ]
    return list(largest_groups(cases, lambda x: x.cause + _NUMBER.sub("", x.detail)).values())
