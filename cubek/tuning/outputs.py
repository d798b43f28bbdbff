"""Comparing what two versions of a model return."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cubek.core.problem import GemmProblem
from cubek.core.types import TYPES

Trace = list[Tensor]  # copies of what one example gave, in the order that it was computed

_LEAST_TOLERANCE = 1e-3
_NUMERIC = (int, float, np.generic, np.ndarray)
_NARROWED = {"g": "d", "G": "D"}  # torch has no long double


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, each.name, None) for each in fields(value)]
    if not isinstance(value, list | tuple | deque):
        yield value
        return
    for item in value:
        yield from _parts(item)


def tensors_in(value: object) -> list[Tensor]:
    return [each for each in _parts(value) if isinstance(each, Tensor)]


def _attributes(value: object) -> list[object]:
    """Of each object in the nest, with its slots."""
    objects = (each for each in _parts(value) if not isinstance(each, Tensor | torch.nn.Module))
    return [*map(object.__getstate__, objects)]


def held_in(value: object, depth: int = 3) -> list[Tensor]:
    """Also those in other objects' attributes, as in a cache of keys and values."""
    return tensors_in(value) + (held_in(_attributes(value), depth - 1) if depth else [])


def _copies(parts: Iterable[Any]) -> Iterator[Tensor]:
    for part in parts:
        if isinstance(part, Tensor):
            for piece in part.detach().unbind() if part.is_nested else [part.detach()]:
                yield (piece.dequantize() if piece.is_quantized else piece.to_dense()).to(
                    "cpu", copy=True
                )
        elif isinstance(part, str):
            yield torch.tensor([*map(ord, part)], dtype=torch.int32)
        elif isinstance(part, _NUMERIC) and (array := np.array(part)).dtype.kind in "biufc":
            yield torch.from_numpy(array.astype(_NARROWED.get(array.dtype.char, array.dtype.char)))


def leaves(value: object, depth: int = 3) -> Trace:
    """Tensors, arrays, numbers and text in any nest or one object; of inner objects, tensors."""
    if not isinstance(value, (Tensor, Mapping, list, tuple, deque, str, *_NUMERIC)):
        value = object.__getstate__(value)
    return [*_copies([*_parts(value), *held_in(_attributes(value), depth - 1)])]


class Difference(NamedTuple):
    error: float = 0.0  # the largest norm of a difference over the norm of what was expected
    has_forked: bool = False  # a choice, such as a token, went the other way


def _is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _error(found: Tensor, expected: Tensor) -> float:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if not _is_continuous(expected):
        return int((found != expected).sum()) / max(expected.numel(), 1)
    wide = torch.complex128 if expected.is_complex() else torch.float64
    found, expected = found.to(wide), expected.to(wide)
    # A mask's infinities and NaNs count only where they differ.
    alike = (found == expected) | (found.isnan() & expected.isnan())
    if not (distance := float((found - expected).masked_fill(alike, 0).norm())):
        return 0.0
    size = float(expected.nan_to_num(0, 0, 0).norm())
    return distance / size if size and math.isfinite(distance) else math.inf


def _compare(found: Trace, expected: Trace) -> Difference:
    """Rounding can tip a choice between near ties. The values before it then say who is right."""
    worst, has_values = 0.0, False
    for own, other in zip(found, expected, strict=False):
        error = _error(own, other)
        if error and has_values and not _is_continuous(other):
            return Difference(worst, has_forked=True)
        worst, has_values = max(worst, error), has_values or _is_continuous(other)
    return Difference(worst if len(found) == len(expected) else math.inf)


def difference(found: list[Trace], expected: list[Trace]) -> Difference:
    errors, forks = zip(*map(_compare, found, expected), strict=True)
    return Difference(max(errors), any(forks))


def tolerance(problems: Iterable[GemmProblem]) -> float:
    """Half the digits of the narrowest type in use. Each kernel has passed a tighter check."""
    narrowest = (TYPES["fp16"] if each.precision == "tf32" else each.in_type for each in problems)
    return max([_LEAST_TOLERANCE, *(math.sqrt(2 * each.roundoff) for each in narrowest)])
