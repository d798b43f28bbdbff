"""A convolution's right answer in float64, as matrix products over a few taps at a time.

Torch's own would not do: cuDNN may take a transform that is not exact on integers, and the other
back ends expand the input by the number of taps.
"""

from collections.abc import Callable, Iterator
from itertools import islice, product
from math import prod
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from cubek.autotune.measure import inputs as usual_inputs
from cubek.autotune.measure.bench import product_rig
from cubek.autotune.measure.operands import CHUNK
from cubek.autotune.measure.reference import activate, no_routings
from cubek.core.tiling import ceil_div
from cubek.ops.conv import residual_inputs
from cubek.ops.conv.fields import DATA_GRAD, FORWARD, WEIGHT_GRAD
from cubek.ops.conv.problem import ConvProblem
from cubek.ops.conv.window import Axis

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


def edit_first_output(
    problem: ConvProblem, a: Tensor, b: Tensor, edit: Callable[[Tensor, Tensor], None]
) -> None:
    """The longest sum is lent to `edit` as a row and a column."""
    in_a, in_b = longest_sum(problem, a.device)
    row, column = a[in_a].contiguous(), b[in_b].contiguous()
    if row.numel():  # a stride can step over every input, and leave only padding
        edit(row.view(1, -1), column.view(-1, 1))
        a[in_a], b[in_b] = row, column


def image_elements(problem: ConvProblem) -> int:
    """The most that one image has: as input, as output, or as what one tap reads of it."""
    (_, channels, *pixels), (_, filters, *out_pixels) = problem.input, problem.output
    return max(channels * prod(pixels), max(channels, filters) * prod(out_pixels))


def inputs_for(problem: ConvProblem) -> ModuleType:
    return residual_inputs if problem.residual else usual_inputs


def scratch_bytes(problem: ConvProblem) -> int:
    """Torch's own result and the copies that kernels repack, then the reference's.

    That holds at least a whole image and the weight in float64, each with its temporaries.
    """
    return 2 * problem.operand_bytes + 8 * (4 * image_elements(problem) + 2 * prod(problem.weight))


def _pixels(images: Tensor, groups: int) -> Tensor:
    """A view with the axes: group, image, the spatial ones, channel in the group."""
    return torch.unflatten(images, 1, (groups, -1)).movedim((1, 2), (0, -1))


def _filters(weight: Tensor, groups: int) -> Tensor:
    """A view with the axes: the spatial ones, group, filter in the group, channel."""
    return torch.unflatten(weight, 0, (groups, -1)).movedim((0, 1, 2), (-3, -2, -1))


def _wide(view: Tensor) -> Tensor:
    return view.to(torch.float64, memory_format=torch.contiguous_format)


def _runs_of_taps(problem: ConvProblem) -> Iterator[list[Tap]]:
    """As many together as make their inputs about as large as the output, and no larger."""
    taps, together = each_tap(problem), max(1, problem.group_outputs // problem.group_inputs)
    while run := list(islice(taps, together)):
        yield run


def _windows(problem: ConvProblem, x: Tensor, run: list[Tap]) -> Tensor:
    """For each group, a row for each output pixel: what those taps read, with padding as zero."""
    rows = x.new_zeros((*x.shape[:2], *problem.output[2:], len(run), problem.group_inputs))
    for column, tap in enumerate(run):
        rows.select(-2, column)[:, :, *tap.outputs] = x[:, :, *tap.inputs]
    return rows.flatten(-2).flatten(1, -2)


def _weights(filters: Tensor, run: list[Tap]) -> Tensor:
    """For each group, a row for each filter, in the order of `_windows`."""
    return torch.cat([filters[tap.place] for tap in run], dim=-1)


def _add_output(problem: ConvProblem, x: Tensor, filters: Tensor, y: Tensor) -> None:
    for run in _runs_of_taps(problem):
        y.flatten(1, -2).baddbmm_(_windows(problem, x, run), _weights(filters, run).mT)


def _add_data_grad(problem: ConvProblem, dy: Tensor, filters: Tensor, dx: Tensor) -> None:
    for run in _runs_of_taps(problem):
        shares = (dy.flatten(1, -2) @ _weights(filters, run)).view(*dy.shape[:-1], len(run), -1)
        for column, tap in enumerate(run):
            dx[:, :, *tap.inputs] += shares.select(-2, column)[:, :, *tap.outputs]


def _add_weight_grad(problem: ConvProblem, dy: Tensor, x: Tensor, dw: Tensor) -> None:
    for run in _runs_of_taps(problem):
        shares = dy.flatten(1, -2).mT @ _windows(problem, x, run)
        for tap, share in zip(run, shares.chunk(len(run), dim=-1), strict=True):
            dw[tap.place] += share


def reference(
    problem: ConvProblem,
    dtype: torch.dtype,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """The result of `problem` on `a` and `b`, rounded to `dtype`, in the layout that it states."""
    result, groups = problem.pass_tensors[2], problem.groups
    out = a.new_empty_strided(result.shape, result.strides, dtype=dtype)
    together = max(1, CHUNK // image_elements(problem))

    def parts(images: Tensor) -> tuple[Tensor, ...]:
        return torch.split(_pixels(images, groups), together, dim=1)

    if problem.pass_ == WEIGHT_GRAD:
        sums = a.new_zeros(_filters(out, groups).shape, dtype=torch.float64)
        for dy, x in zip(parts(a), parts(b), strict=True):
            _add_weight_grad(problem, _wide(dy), _wide(x), sums)
        _filters(out, groups).copy_(sums)
        return out

    add = _add_data_grad if problem.pass_ == DATA_GRAD else _add_output
    filters = _wide(_filters(b, groups))
    for at, (source, target) in enumerate(zip(parts(a), parts(out), strict=True)):
        sums = filters.new_zeros(target.shape)
        add(problem, _wide(source), filters, sums)
        if bias is not None:
            sums += bias.view(groups, *[1] * (problem.rank + 1), -1)
        if residual is not None:
            sums += parts(residual)[at]
        target.copy_(activate(sums, problem.activation))
    return out


rig, routings = product_rig, no_routings
