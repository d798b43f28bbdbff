"""What a model or a sweep file asks of its problems, which a store keeps for the report."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from cubek.core.errors import InputError
from cubek.core.problem import Problem


@dataclass(frozen=True)
class Usage:
    name: str  # a later one of the same name replaces it
    problems: tuple[Problem, ...]
    calls: tuple[int, ...]  # of each
    captured_us: int  # the program's own time, or 0
    swept_at: float  # seconds since 1970

    def __post_init__(self) -> None:
        if len(self.problems) != len(self.calls) or min(self.calls, default=1) < 1:
            raise InputError("each of a workload's problems must have calls")

    @classmethod
    def of(cls, name: str, calls: Mapping[Problem, int], captured_us: int = 0) -> Self:
        return cls(name, tuple(calls), tuple(calls.values()), captured_us, time.time())
