"""A problem, with how often a workload runs it and what the workload calls it."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from cubek.core.errors import InputError
from cubek.core.problem import Problem

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class Work:
    problem: Problem
    calls: int = 1
    labels: tuple[str, ...] = ()
    # An fp32 convolution that is ieee only because nobody stated a precision.
    open_precision: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        if self.calls < 1:
            raise InputError(f"calls is {self.calls}; give 1 or more, or remove the problem")


def merge(works: Iterable[Work]) -> list[Work]:
    """One `Work` per problem, in first-seen order, with calls summed and each label kept once."""
    calls: Counter[Problem] = Counter()
    labels: dict[Problem, list[str]] = {}
    left_open = set()
    for work in works:
        if work.open_precision:
            left_open.add(work.problem)
        calls[work.problem] += work.calls
        labels.setdefault(work.problem, []).extend(work.labels)
    return [
        Work(problem, calls[problem], tuple(dict.fromkeys(names)), problem in left_open)
        for problem, names in labels.items()
    ]


def with_tf32(works: Iterable[Work]) -> list[Work]:
    """`works`, with a TF32 twin after each one whose precision is open."""
    both = []
    for work in works:
        both.append(work)
        if work.open_precision:
            both.append(Work(replace(work.problem, precision="tf32"), work.calls, work.labels))
    return merge(both)


def as_labels(text: str) -> tuple[str, ...]:
    """A file's label on one line and safe to print in a terminal; no label if it is blank."""
    label = " ".join(_CONTROL.sub(" ", _COLOUR.sub("", text)).split())
    return (label,) if label else ()
