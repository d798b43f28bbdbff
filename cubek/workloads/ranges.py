"""Ranges of sizes, as in `1..8192`: how they are written, and where a sweep may place points."""

import itertools
import math
import re
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cubek.core.errors import InputError
from cubek.core.fields import parse_extent
from cubek.core.operation import part
from cubek.core.problem import GemmProblem
from cubek.workloads.whole_numbers import parse_whole_number

DOTS = re.compile(r"\.{2,3}|\N{HORIZONTAL ELLIPSIS}")  # a spreadsheet turns three into one
_FIRST_POINTS = [4**power for power in range(16)]  # as far apart as a lookup borrows
_LATER_POINTS = sorted(odd * 2**power for odd in (1, 3) for power in range(31))


@dataclass(frozen=True, order=True)
class Span:
    low: int
    high: int

    def first_points(self) -> list[int]:
        return [self.low, *(p for p in _FIRST_POINTS if self.low < p < self.high), self.high]

    def nearest_point(self, size: int) -> int:
        return min(self.first_points(), key=lambda point: max(point / size, size / point))

    def middle(self) -> int | None:
        """The round size nearest to halfway by ratio, if there is one between the ends."""
        inside = (point for point in _LATER_POINTS if self.low < point < self.high)
        return min(inside, key=lambda p: abs(math.log(p * p / self.low / self.high)), default=None)

    def __str__(self) -> str:
        return f"{self.low}..{self.high}"


def is_range(text: str) -> bool:
    return bool(DOTS.search(text))


def parse_size(name: str, value: object) -> int | Span:
    if isinstance(value, Span):
        return value
    if not (isinstance(value, str) and is_range(value)):
        return parse_whole_number(name, value)
    found, ends = f"{name} is {reprlib.repr(value.strip())}", DOTS.split(value)
    if len(ends) > 2 or not all(end.strip() for end in ends):
        raise InputError(f"{found}; a range has two ends, as in 1..8192")
    low, high = (parse_extent(name, parse_whole_number(name, end)) for end in ends)
    if low > high:
        raise InputError(f"{found}; write the smaller end first, as in {high}..{low}")
    return Span(low, high) if low < high else low


def points(value: Any) -> list[Any]:
    """Those that a sweep starts with."""
    return value.first_points() if isinstance(value, Span) else [value]


@dataclass(frozen=True)
class ShapeRange:
    """Problems that differ only in some of their `extents`. An axis is a place among those."""

    largest: GemmProblem
    spans: tuple[tuple[int, Span], ...]

    def at(self, sizes: Mapping[int, int]) -> GemmProblem:
        extents = enumerate(self.largest.extents)
        return self.largest.with_extents(tuple(sizes.get(axis, size) for axis, size in extents))

    def _grid(self, but: int | None = None) -> Iterator[dict[int, int]]:
        firsts = {axis: span.first_points() for axis, span in self.spans if axis != but}
        for sizes in itertools.product(*firsts.values()):
            yield dict(zip(firsts, sizes, strict=True))

    def first_problems(self) -> list[GemmProblem]:
        return [self.at(sizes) for sizes in self._grid()]

    def gaps(self) -> Iterator["Gap"]:
        """Between each two of the first problems that are neighbours along an axis."""
        for axis, span in self.spans:
            for others in self._grid(but=axis):
                for low, high in itertools.pairwise(span.first_points()):
                    yield Gap(self, others, axis, Span(low, high))

    def __str__(self) -> str:
        return str(part(self.largest.op, "spelling").SPELLING.range_text(self))


@dataclass(frozen=True)
class Gap:
    """The sizes between two tuned problems."""

    shapes: ShapeRange
    others: dict[int, int]  # the sizes along its other axes
    axis: int
    span: Span

    def ends(self) -> list[GemmProblem]:
        sizes = (self.span.low, self.span.high)
        return [self.shapes.at(self.others | {self.axis: size}) for size in sizes]

    def halves(self) -> list["Gap"]:
        """None, where no round size is left inside."""
        if (middle := self.span.middle()) is None:
            return []
        parts = (Span(self.span.low, middle), Span(middle, self.span.high))
        return [replace(self, span=each) for each in parts]
