"""A problem, with how often a workload runs it and what the workload calls it."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from cubek.core.errors import InputError
from cubek.core.problem import Problem

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class Work:
    problem: Problem
    calls: int = 1
    labels: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.calls < 1:
            raise InputError(f"calls is {self.calls}; give 1 or more, or remove the problem")


def merge(works: Iterable[Work]) -> list[Work]:
    """One `Work` per problem, in first-seen order, with calls summed and each label kept once."""
    calls: Counter[Problem] = Counter()
    labels: dict[Problem, list[str]] = {}
    for work in works:
        calls[work.problem] += work.calls
        labels.setdefault(work.problem, []).extend(work.labels)
    return [
        Work(problem, calls[problem], tuple(dict.fromkeys(names)))
        for problem, names in labels.items()
    ]


def as_labels(text: str) -> tuple[str, ...]:
    """A file's label on one line and safe to print in a terminal; no label if it is blank."""
    label = " ".join(_CONTROL.sub(" ", _COLOUR.sub("", text)).split())
    return (label,) if label else ()
