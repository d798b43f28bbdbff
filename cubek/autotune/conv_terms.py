"""Which elements of a convolution's tensors are multiplied together."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from cubek.core.conv import DATA_GRAD, FORWARD, ConvProblem
from cubek.core.tiling import ceil_div
from cubek.core.window import Axis

Index = tuple[Tensor | int, ...]


class Tap(NamedTuple):
    place: tuple[int, ...]  # in the filter
    outputs: tuple[slice, ...]  # the pixels that it adds to
    inputs: tuple[slice, ...]  # the pixels that it reads for them


class _Reach(NamedTuple):
    """Along one axis: the outputs whose `tap` is not on padding, and the inputs that it reads."""

    tap: int
    outputs: range
    inputs: range


def _reaches(axis: Axis) -> list[_Reach]:
    found = []
    for tap in range(axis.taps):
        shift = tap * axis.dilation - axis.padding
        first = max(0, ceil_div(-shift, axis.stride))
        stop = min(axis.out_size, ceil_div(axis.size - shift, axis.stride))
        if first < stop:
            inputs = range(first * axis.stride + shift, stop * axis.stride + shift, axis.stride)
            found.append(_Reach(tap, range(first, stop), inputs))
    return found


def _slice(places: range) -> slice:
    return slice(places.start, places.stop, places.step)


def each_tap(problem: ConvProblem) -> Iterator[Tap]:
    """Those that read more than padding."""
    for reaches in product(*map(_reaches, problem.axes)):
        place, outputs, inputs = zip(*reaches, strict=True)
        yield Tap(place, tuple(map(_slice, outputs)), tuple(map(_slice, inputs)))


def _busiest(axis: Axis, pass_: str) -> Tensor:
    """Rows of (tap, output, input): the terms of the place where `pass_` sums the most."""
    reaches = _reaches(axis)
    if not reaches:
        return torch.empty(0, 3, dtype=torch.int64)
    if pass_ in (FORWARD, DATA_GRAD):
        written = [reach.outputs if pass_ == FORWARD else reach.inputs for reach in reaches]
        counts = torch.zeros(max(places[-1] for places in written) + 1, dtype=torch.int32)
        for places in written:
            counts[_slice(places)] += 1
        place = int(counts.argmax())
        pairs = zip(reaches, written, strict=True)
        terms = [(reach, places.index(place)) for reach, places in pairs if place in places]
        return torch.tensor([(each.tap, each.outputs[at], each.inputs[at]) for each, at in terms])
    tap, outputs, inputs = max(reaches, key=lambda reach: len(reach.outputs))
    steps = torch.arange(len(outputs))
    taps = torch.full_like(steps, tap)
    return torch.stack([taps, outputs.start + steps, inputs.start + inputs.step * steps], dim=1)


def longest_sum(problem: ConvProblem, device: torch.device) -> tuple[Index, Index]:
    """The terms of one element of the result's first channel, as indexes into A and into B."""

    def along(values: Tensor, place: int) -> Tensor:
        return values.to(device).view(-1, *[1] * (problem.rank - place))

    terms = [_busiest(axis, problem.pass_) for axis in problem.axes]
    taps, outputs, inputs = (
        [along(rows[:, column], place) for place, rows in enumerate(terms, start=1)]
        for column in range(3)
    )
    if problem.pass_ == FORWARD:
        channels = along(torch.arange(problem.group_inputs), 0)
        return (0, channels, *inputs), (0, channels, *taps)
    if problem.pass_ == DATA_GRAD:
        filters = along(torch.arange(problem.group_outputs), 0)
        return (0, filters, *outputs), (filters, 0, *taps)
    images = along(torch.arange(problem.input[0]), 0)
    return (images, 0, *outputs), (images, 0, *inputs)
