"""Why a strategy offered no candidate. Nothing stores that, so a few problems are planned again."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from cubek.core.errors import Refusal
from cubek.core.hardware import Hardware
from cubek.core.problem import GemmProblem
from cubek.core.result import Result
from cubek.core.routine import Candidate
from cubek.kernels import plugins
from cubek.kernels.discovery import device_for
from cubek.kernels.selection import offer
from cubek.report.standings import spread

MAX_PLANNED = 12

_CONSIDERED = 2000
# Reasons that differ only in a number, or in the strategy that they point to, count as one.
_PARTICULARS = re.compile(r"\b[0-9][0-9,.]*|\w+_\w+$")


@dataclass(frozen=True)
class Reason:
    refusal: Refusal  # of the first strategy, for the first problem
    strategies: Sequence[str]
    problems: Sequence[GemmProblem]


@dataclass(frozen=True)
class Planning:
    problems: int  # planned again
    reasons: Sequence[Reason]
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
            kind = problem.op, problem.dtype, problem.precision, result.own() is None
            kinds[kind].append((problem, result.allow_atomics))
    chosen: dict[GemmProblem, bool] = {}
    for done, kind_of in enumerate(sorted(kinds.values(), key=len)):
        chosen.update(spread(kind_of, (MAX_PLANNED - len(chosen)) // (len(kinds) - done)))
    return chosen


def plan_again(hardware: Hardware, results: Sequence[Result]) -> Planning:
    sample = _sample(results)
    groups: dict[str, list[tuple[Refusal, str, GemmProblem]]] = defaultdict(list)
    try:
        for problem, atomics in sample.items():
            for strategy, refusal in _refusals(hardware, problem, atomics):
                groups[_PARTICULARS.sub("", refusal.reason)].append((refusal, strategy, problem))
    except (ArithmeticError, LookupError, ValueError) as error:  # a table may describe any device
        return Planning(0, (), str(error))
    reasons = [
        Reason(
            group[0][0],
            list(dict.fromkeys(strategy for _, strategy, _ in group)),
            list(dict.fromkeys(problem for _, _, problem in group)),
        )
        for group in groups.values()
    ]
    return Planning(len(sample), sorted(reasons, key=lambda reason: -len(reason.problems)))
