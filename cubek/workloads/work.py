"""A problem, with how often a workload runs it and what the workload calls it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cubek.core.errors import InputError
from cubek.core.problem import Problem
from cubek.workloads.ranges import ShapeRange
from cubek.workloads.reading import without_colour

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class Work:
    problem: Problem
    calls: int = 1
    labels: tuple[str, ...] = ()
    # It is ieee only because nobody stated a precision, and torch's default allows TF32.
    open_precision: bool = field(default=False, compare=False)
    ranges: tuple[ShapeRange, ...] = ()  # of which this is one of the first problems

    def __post_init__(self) -> None:
        if self.calls < 1:
            raise InputError(f"calls is {self.calls}; give 1 or more, or remove the problem")


def merge(works: Iterable[Work]) -> list[Work]:
    """One `Work` per problem, in first-seen order, with calls summed and each label kept once."""
    alike: dict[Problem, list[Work]] = {}
    for work in works:
        alike.setdefault(work.problem, []).append(work)
    return [
        Work(
            problem,
            sum(work.calls for work in group),
            tuple(dict.fromkeys(label for work in group for label in work.labels)),
            any(work.open_precision for work in group),
            tuple(ranges_of(group)),
        )
        for problem, group in alike.items()
    ]


def ranges_of(works: Iterable[Work]) -> list[ShapeRange]:
    return list(dict.fromkeys(each for work in works for each in work.ranges))


def with_tf32(works: Sequence[Work]) -> list[Work]:
    """`works`, with a TF32 twin after each one whose precision is open, and of each such range."""

    def twin(problem: Any) -> Any:
        return replace(problem, precision="tf32")

    left_open = {work.problem for work in works if work.open_precision}
    twins = {
        each: replace(each, largest=twin(each.largest))
        for each in ranges_of(works)
        if left_open.issuperset(each.first_problems())
    }
    both = []
    for work in works:
        both.append(work)
        if work.open_precision:
            ranges = tuple(twins[each] for each in work.ranges if each in twins)
            both.append(Work(twin(work.problem), work.calls, work.labels, ranges=ranges))
    return merge(both)


def as_labels(text: str) -> tuple[str, ...]:
    """A file's label on one line and safe to print in a terminal; no label if it is blank."""
    label = " ".join(_CONTROL.sub(" ", without_colour(text)).split())
    return (label,) if label else ()
