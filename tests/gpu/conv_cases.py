"""Convolutions on a GPU device: blueprints of a chosen size, and torch's answer in float64."""

from dataclasses import replace

import torch
from torch.nn import functional

from cubek import ConvProblem
from cubek.kernels import selection
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.kernels.gpu.planning.placement import Placement
from cubek.kernels.gpu.planning.strategy import Buffering
from cubek.ops.conv.gpu.routine import ROUTINES as GPU_CONV_ROUTINES
from tests.gpu.blueprints import chosen

GUARD = 64


def sized(device, problem, strategy, block=(64, 32, 32), planes=4, knobs=None, **placement):
    """Planned for a large layer, so that `problem` borrows it as it would from a table."""
    routine, depthwise = GPU_CONV_ROUTINES[strategy], strategy == "conv_depthwise"
    roomy = ConvProblem(
        (8, 256, 32, 32),
        (256, 1 if depthwise else 256, 3, 3),
        problem.dtype,
        groups=256 if depthwise else 1,
        pass_=problem.pass_,
        precision=problem.precision,
    )
    kernel = chosen(device, routine, roomy, block, planes, knobs or {})
    kernel = replace(kernel, depth=1 if routine.strategy.buffering == Buffering.SIMPLE else 2)
    made = routine.candidate(device.hardware, kernel, Placement(**placement)).blueprint
    assert made.refusal(problem, device.hardware) is None
    return made


def fenced(operand, dtype):
    """A tensor of NaNs in the middle of more of them, which spoil any sum that strays there."""
    memory = torch.full((operand.elements + 2 * GUARD,), torch.nan, dtype=dtype)
    return memory, memory.as_strided(operand.shape, operand.strides, GUARD)


def by_torch(problem, a, b, bias):
    def forward(x, w):
        extra = [side for after in problem.extra_padding[::-1] for side in (0, after)]
        convolve = getattr(functional, f"conv{problem.rank}d")
        window = (problem.stride, problem.padding, problem.dilation, problem.groups)
        return convolve(functional.pad(x, extra), w, bias, *window)

    a, b, bias = a.double(), b.double(), None if bias is None else bias.double()
    if problem.pass_ == "forward":
        activate = getattr(functional, problem.activation, lambda values: values)
        return activate(forward(a, b))
    unknown = torch.zeros(problem.pass_tensors[2].shape, dtype=torch.float64, requires_grad=True)
    result = forward(unknown, b) if problem.pass_ == "data_grad" else forward(b, unknown)
    return torch.autograd.grad(result, unknown, a)[0]


def check(device, problem, blueprint):
    """Small integers make every sum exact, so only the last rounding may differ."""
    dtype, generator = TORCH_DTYPES[problem.dtype], torch.Generator().manual_seed(0)
    (_, a), (_, b), (memory, out) = (fenced(operand, dtype) for operand in problem.pass_tensors)
    bias = torch.empty(problem.weight[0], dtype=dtype) if problem.has_bias else None
    for tensor in (a, b, bias)[: 2 + problem.has_bias]:
        tensor.copy_(torch.randint(-3, 4, tensor.shape, generator=generator))
    launch = selection.prepare(device, problem, blueprint, problem.geometry)
    assert launch(a, b, bias, out=out) is out
    slack = 0 if problem.activation in ("none", "relu") else 1e-2
    expected = by_torch(problem, a, b, bias).to(dtype)
    torch.testing.assert_close(out, expected, rtol=slack, atol=slack / 100)
    assert memory[:GUARD].isnan().all() and memory[-GUARD:].isnan().all()
