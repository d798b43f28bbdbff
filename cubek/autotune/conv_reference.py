"""A convolution's right answer in float64, as a matrix product for each tap.

Torch's own would not do: cuDNN may take a transform that is not exact on integers, and the other
back ends expand the input by the number of taps.
"""

from math import prod

import torch
from torch import Tensor

from cubek.autotune.conv_terms import each_tap
from cubek.autotune.operands import CHUNK
from cubek.autotune.reference import activate
from cubek.core.conv import FORWARD, WEIGHT_GRAD, ConvProblem


def _pixels(images: Tensor, groups: int) -> Tensor:
    """A view with the axes: group, image, the spatial ones, channel in the group."""
    return torch.unflatten(images, 1, (groups, -1)).movedim((1, 2), (0, -1))


def _filters(weight: Tensor, groups: int) -> Tensor:
    """A view with the axes: the spatial ones, group, filter in the group, channel."""
    return torch.unflatten(weight, 0, (groups, -1)).movedim((0, 1, 2), (-3, -2, -1))


def _wide(view: Tensor) -> Tensor:
    return view.to(torch.float64, memory_format=torch.contiguous_format)


def conv_reference(
    problem: ConvProblem, a: Tensor, b: Tensor, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """The result of `problem` on `a` and `b`, rounded to `dtype`, in the layout that it states."""
    result, groups = problem.operands[2], problem.groups
    out = a.new_empty_strided(result.shape, result.strides, dtype=dtype)
    together = max(1, CHUNK // max(prod(problem.input[1:]), prod(problem.output[1:])))

    def parts(images: Tensor) -> tuple[Tensor, ...]:
        return torch.split(_pixels(images, groups), together, dim=1)

    if problem.pass_ == WEIGHT_GRAD:
        sums = a.new_zeros(_filters(out, groups).shape, dtype=torch.float64)
        for dy, x in zip(map(_wide, parts(a)), map(_wide, parts(b)), strict=True):
            for tap, outputs, inputs in each_tap(problem):
                rows = dy[:, :, *outputs].flatten(1, -2).mT
                sums[tap] += rows @ x[:, :, *inputs].flatten(1, -2)
        _filters(out, groups).copy_(sums)
        return out

    forward, filters = problem.pass_ == FORWARD, _wide(_filters(b, groups))
    for source, target in zip(map(_wide, parts(a)), parts(out), strict=True):
        sums = source.new_zeros(target.shape)
        for tap, outputs, inputs in each_tap(problem):
            read, written = (inputs, outputs) if forward else (outputs, inputs)
            matrices = filters[tap].mT if forward else filters[tap]
            sums[:, :, *written] += torch.einsum("g...i,gio->g...o", source[:, :, *read], matrices)
        if bias is not None:
            sums += bias.view(groups, *[1] * (problem.rank + 1), -1)
        target.copy_(activate(sums, problem.activation))
    return out
