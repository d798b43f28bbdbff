"""Ranges of sizes, as in `1..8192`: how they are written, and where a sweep may place points."""

import itertools
import math
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cubek.core.errors import InputError
from cubek.core.fields import parse_extent
from cubek.ops.matmul.problem import TIMES_SIGN, MatmulProblem, parse_shape
from cubek.workloads.whole_numbers import parse_whole_number

AXES = ("m", "n", "k")

_DOTS = re.compile(r"\.{2,3}|\N{HORIZONTAL ELLIPSIS}")  # a spreadsheet turns three into one
_FIRST_POINTS = [4**power for power in range(16)]  # as far apart as a lookup borrows
_LATER_POINTS = sorted(odd * 2**power for odd in (1, 3) for power in range(31))


@dataclass(frozen=True, order=True)
class Span:
    low: int
    high: int

    def first_points(self) -> list[int]:
        return [self.low, *(p for p in _FIRST_POINTS if self.low < p < self.high), self.high]

    def middle(self) -> int | None:
        """The round size nearest to halfway by ratio, if there is one between the ends."""
        inside = (point for point in _LATER_POINTS if self.low < point < self.high)
        return min(inside, key=lambda p: abs(math.log(p * p / self.low / self.high)), default=None)


def parse_size(name: str, text: str, *, decimal_comma: bool = False) -> int | Span:
    ends = _DOTS.split(text)
    if len(ends) == 1:
        return parse_whole_number(name, text, decimal_comma=decimal_comma)
    found = f"{name} is {reprlib.repr(text.strip())}"
    if len(ends) > 2 or not all(end.strip() for end in ends):
        raise InputError(f"{found}; a range has two ends, as in 1..8192")
    low, high = (
        parse_extent(name, parse_whole_number(name, end, decimal_comma=decimal_comma))
        for end in ends
    )
    if low > high:
        raise InputError(f"{found}; write the smaller end first, as in {high}..{low}")
    return Span(low, high) if low < high else low


def parse_ranged_shape(text: str) -> Sequence[int | Span]:
    """As `parse_shape`, where any size may be a range."""
    sizes = TIMES_SIGN.split(text)
    if not _DOTS.search(text):
        return parse_shape(text)
    if len(sizes) != len(AXES):
        raise InputError(f"{reprlib.repr(text)} is not a shape; write MxNxK, as in 1..64x4096x1024")
    return [parse_size(axis, size) for axis, size in zip(AXES, sizes, strict=True)]


def point_count(size: int | Span) -> int:
    return len(size.first_points()) if isinstance(size, Span) else 1


@dataclass(frozen=True, order=True)
class ShapeRange:
    """Products that differ only in the sizes that `spans` names."""

    largest: MatmulProblem
    spans: tuple[tuple[str, Span], ...]

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "ShapeRange":
        spans = tuple((axis, fields[axis]) for axis in AXES if isinstance(fields[axis], Span))
        return cls(MatmulProblem(**{**fields, **{axis: span.high for axis, span in spans}}), spans)

    def at(self, sizes: Mapping[str, Any]) -> MatmulProblem:
        return replace(self.largest, **sizes)

    def _grid(self, but: str = "") -> Iterator[dict[str, int]]:
        points = {axis: span.first_points() for axis, span in self.spans if axis != but}
        for sizes in itertools.product(*points.values()):
            yield dict(zip(points, sizes, strict=True))

    def first_problems(self) -> list[MatmulProblem]:
        return [self.at(sizes) for sizes in self._grid()]

    def gaps(self) -> Iterator["Gap"]:
        """Between each two of the first problems that are neighbours along an axis."""
        for axis, span in self.spans:
            for others in self._grid(but=axis):
                for low, high in itertools.pairwise(span.first_points()):
                    yield Gap(self.at(others), axis, Span(low, high))

    def __str__(self) -> str:
        spans = {axis: f"{span.low}..{span.high}" for axis, span in self.spans}
        shape = "x".join(str(spans.get(axis) or getattr(self.largest, axis)) for axis in AXES)
        return f"{shape} {str(self.largest).partition(' ')[2]}"


@dataclass(frozen=True)
class Gap:
    """The sizes between two tuned problems."""

    rest: MatmulProblem  # gives every field but `axis`
    axis: str
    span: Span

    def ends(self) -> list[MatmulProblem]:
        sizes: list[dict[str, Any]] = [{self.axis: self.span.low}, {self.axis: self.span.high}]
        return [replace(self.rest, **size) for size in sizes]

    def halves(self) -> list["Gap"]:
        """None, where no round size is left inside."""
        if (middle := self.span.middle()) is None:
            return []
        parts = (Span(self.span.low, middle), Span(middle, self.span.high))
        return [replace(self, span=part) for part in parts]
