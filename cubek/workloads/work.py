"""A problem, with how often a workload runs it and what the workload calls it."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from cubek.core.errors import InputError
from cubek.core.problem import Problem
from cubek.ops.conv.problem import ConvProblem
from cubek.workloads.ranges import ShapeRange
from cubek.workloads.text import without_colour

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class Work:
    problem: Problem
    calls: int = 1
    labels: tuple[str, ...] = ()
    # An fp32 convolution that is ieee only because nobody stated a precision.
    open_precision: bool = field(default=False, compare=False)
    ranges: tuple[ShapeRange, ...] = ()  # of which this is one of the first problems

    def __post_init__(self) -> None:
        if self.calls < 1:
            raise InputError(f"calls is {self.calls}; give 1 or more, or remove the problem")

    def within(self, ranges: Iterable[ShapeRange]) -> "Work":
        return replace(self, ranges=tuple(ranges))


def matmul_works(
    fields: Mapping[str, Any], calls: int = 1, labels: tuple[str, ...] = ()
) -> list[Work]:
    """One product, or the first problems of a range where `fields` has a `Span` for a size."""
    shapes = ShapeRange.of(fields)
    if not shapes.spans:
        return [Work(shapes.largest, calls, labels)]
    return [Work(problem, calls, labels, ranges=(shapes,)) for problem in shapes.first_problems()]


def merge(works: Iterable[Work]) -> list[Work]:
    """One `Work` per problem, in first-seen order, with calls summed and each label kept once."""
    calls: Counter[Problem] = Counter()
    labels: dict[Problem, list[str]] = {}
    ranges: dict[Problem, dict[ShapeRange, None]] = {}
    left_open = set()
    for work in works:
        if work.open_precision:
            left_open.add(work.problem)
        calls[work.problem] += work.calls
        labels.setdefault(work.problem, []).extend(work.labels)
        ranges.setdefault(work.problem, {}).update(dict.fromkeys(work.ranges))
    return [
        Work(
            problem,
            calls[problem],
            tuple(dict.fromkeys(names)),
            problem in left_open,
            tuple(ranges[problem]),
        )
        for problem, names in labels.items()
    ]


def with_tf32(works: Iterable[Work]) -> list[Work]:
    """`works`, with a TF32 twin after each one whose precision is open."""
    both = []
    for work in works:
        both.append(work)
        if work.open_precision and isinstance(work.problem, ConvProblem):
            both.append(Work(replace(work.problem, precision="tf32"), work.calls, work.labels))
    return merge(both)


def as_labels(text: str) -> tuple[str, ...]:
    """A file's label on one line and safe to print in a terminal; no label if it is blank."""
    label = " ".join(_CONTROL.sub(" ", without_colour(text)).split())
    return (label,) if label else ()
