"""A convolution's right answer in float64, as matrix products over a few taps at a time.

Torch's own would not do: cuDNN may take a transform that is not exact on integers, and the other
back ends expand the input by the number of taps.
"""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from cubek.autotune.capacity import image_elements
from cubek.autotune.conv_terms import Tap, each_tap
from cubek.autotune.operands import CHUNK
from cubek.autotune.reference import activate
from cubek.core.conv import DATA_GRAD, WEIGHT_GRAD, ConvProblem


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


def conv_reference(
    problem: ConvProblem, a: Tensor, b: Tensor, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """The result of `problem` on `a` and `b`, rounded to `dtype`, in the layout that it states."""
    result, groups = problem.operands[2], problem.groups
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
    for source, target in zip(parts(a), parts(out), strict=True):
        sums = filters.new_zeros(target.shape)
        add(problem, _wide(source), filters, sums)
        if bias is not None:
            sums += bias.view(groups, *[1] * (problem.rank + 1), -1)
        target.copy_(activate(sums, problem.activation))
    return out
