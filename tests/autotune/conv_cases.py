"""Convolutions of every kind, and their answers by torch's autograd in float64."""

import torch
from hypothesis import assume
from hypothesis import strategies as st
from torch.nn import functional

from cubek.core.fields import EPILOGUES
from cubek.ops.conv.check import each_tap
from cubek.ops.conv.fields import FORMATS, PASSES
from cubek.ops.conv.problem import ConvProblem


@st.composite
def conv_problems(draw, dtypes, passes=PASSES):
    """Small ones, among them filters as large as the input and padding wider than the filter."""
    rank, groups = draw(st.sampled_from([2, 1, 3])), draw(st.sampled_from([1, 1, 2, 3]))
    channels, filters = draw(st.sampled_from([3, 1, 8])), draw(st.sampled_from([2, 1, 5]))
    same = draw(st.sampled_from([False, False, False, True]))
    axes = []
    for _ in range(rank):
        taps, dilation = draw(st.sampled_from([3, 1, 2, 4])), draw(st.sampled_from([1, 1, 2]))
        stride, padding = draw(st.integers(1, 3)), draw(st.sampled_from([0, 1, 5 - rank]))
        least = 1 if same else max(1, (taps - 1) * dilation + 1 - 2 * padding)
        axes.append((least + draw(st.sampled_from([4, 0, 1])), taps, stride, padding, dilation))
    sizes, taps, strides, paddings, dilations = zip(*axes, strict=True)
    problem = ConvProblem(
        (draw(st.sampled_from([2, 1])), groups * channels, *sizes),
        (groups * filters, channels, *taps),
        draw(st.sampled_from(dtypes)),
        stride=1 if same else strides,
        padding="same" if same else paddings,
        dilation=dilations,
        groups=groups,
        layout=draw(st.sampled_from(FORMATS)),
        weight_layout=draw(st.sampled_from(["same", *FORMATS])),
        out_layout=draw(st.sampled_from(["auto", *FORMATS])),
        pass_=draw(st.sampled_from(passes)),
        epilogue=draw(st.sampled_from(EPILOGUES)),
    )
    assume(any(each_tap(problem)))  # oneDNN can crash on one that reads nothing but padding
    return problem


def activated(values, activation):
    return values if activation in (None, "none") else getattr(functional, activation)(values)


def wide(tensor):
    return tensor.detach().to(torch.float64, memory_format=torch.contiguous_format)


def convolved(problem, x, w, bias=None):
    """The forward call. The padding is made by hand, so that no back end has a part in it."""
    ends = [n for a in problem.axes[::-1] for n in (a.padding, a.padding + a.extra_padding)]
    convolve = getattr(functional, f"conv{problem.rank}d")
    sums = convolve(
        functional.pad(x, ends).contiguous(), w, bias, problem.stride, 0, problem.dilation,
        problem.groups,
    )  # fmt: skip
    return activated(sums, problem.activation)


def by_autograd(problem, a, b, bias=None):
    a, b = wide(a), wide(b)
    if problem.pass_ == "forward":
        return convolved(problem, a, b, None if bias is None else wide(bias))
    with torch.enable_grad():
        unknown = a.new_zeros(problem.pass_tensors[2].shape, requires_grad=True)
        x, w = (unknown, b) if problem.pass_ == "data_grad" else (b, unknown)
        return torch.autograd.grad(convolved(problem, x, w), unknown, a)[0]
