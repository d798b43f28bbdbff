"""Candidates as points, so that those with similar knobs lie close together."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

Knobs = Mapping[str, Any]
Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

_MOST_NAMES = 48  # of a knob with no order; rarer values share one place
_SMALL_COUNT = 8  # up to here a knob counts things, and above it a power of two is special


class KnobSpace:
    """`scales` numbers the columns of `points`: those with one number share a length scale."""

    def __init__(self, candidates: Sequence[Knobs]) -> None:
        codes, self._places = [], []
        scales: list[int] = []
        for name in dict.fromkeys(name for knobs in candidates for name in knobs):
            code, values = _encode([knobs.get(name) for knobs in candidates])
            if len(values) == 1:
                continue
            first = scales[-1] + 1 if scales else 0
            if (places := _ordered_places(values)) is None:
                places = _named_places(code, len(values))
                scales += [first] * places.shape[1]
            else:
                scales += range(first, first + places.shape[1])
            codes.append(code)
            self._places.append(places)
        self._codes = np.array(codes, dtype=np.int32).reshape(len(codes), len(candidates))
        self.scales = np.array(scales, dtype=np.intp)
        self.knob_count = len(codes)

    def points(self, indices: Indices) -> Floats:
        pairs = zip(self._places, self._codes, strict=True)
        return np.hstack([np.empty((len(indices), 0)), *(at[code[indices]] for at, code in pairs)])

    def changes(self, index: int) -> Indices:
        """In how many knobs each candidate differs from this one."""
        return np.asarray((self._codes != self._codes[:, [index]]).sum(axis=0))

    def breaks_habit(self, tried: Indices) -> NDArray[np.bool_]:
        """Which candidates have another value of a knob that all of `tried` share."""
        shared = (self._codes[:, tried] == self._codes[:, tried[:1]]).all(axis=1)
        codes = self._codes[shared]
        return np.asarray((codes != codes[:, tried[:1]]).any(axis=0))


def _encode(column: list[Any]) -> tuple[Indices, list[Any]]:
    """Each candidate's place among the distinct values, and those values."""
    try:
        values = list(dict.fromkeys(column))
    except TypeError:
        return _encode(list(map(_hashable, column)))
    place = {value: code for code, value in enumerate(values)}
    return np.fromiter(map(place.__getitem__, column), np.intp, len(column)), values


def _hashable(value: object) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    try:
        hash(value)
    except TypeError:
        return repr(value)
    return value


def _is_number(value: Any) -> bool:
    return issubclass(type(value), Real) and bool(abs(value) < 2**63)


def _ordered_places(values: list[Any]) -> Floats | None:
    """A row for each value of a knob that holds numbers, or tuples of as many numbers."""
    rows = [value if isinstance(value, tuple) else (value,) for value in values]
    numeric = all(_is_number(each) for row in rows for each in row)
    if not numeric or len(set(map(len, rows))) > 1:
        return None
    columns = []
    for numbers in np.array(rows, dtype=float).T:
        least = numbers.min()
        # Doubling a size matters as much at 16 as at 256.
        spaced = numbers if least < 0 else np.log(numbers + (least == 0))
        columns.append((spaced - spaced.min()) / (np.ptp(spaced) or 1))
        powers = np.isin(np.frexp(numbers)[0], (0, 0.5))
        if numbers.max() > _SMALL_COUNT and powers.any() and not powers.all():
            columns.append(powers / 2)
    return np.column_stack(columns)


def _named_places(code: Indices, count: int) -> Floats:
    """Any two values are as far apart as the ends of an ordered knob."""
    common = [value for value, _ in Counter(code.tolist()).most_common(_MOST_NAMES)]
    places = np.zeros((count, len(common)))
    places[common, range(len(common))] = math.sqrt(0.5)
    return places
