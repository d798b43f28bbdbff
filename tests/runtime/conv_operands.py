"""Calls of the public convolutions, held against torch, and a kernel that stands in for ours."""

from dataclasses import replace

import torch
from torch.nn import functional

import cubek
from cubek import Blueprint, ConvProblem, Table
from cubek.core.tiling import Size, TilingScheme
from cubek.kernels.discovery import find_device
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.ops.conv.fields import PASSES
from tests.autotune.conv_cases import activated, by_autograd, convolved, wide
from tests.runtime.tables import result

LAYER = ConvProblem((2, 4, 6, 5), (8, 4, 3, 3), padding=1)
RAW = Blueprint(op="conv", strategy="raw", tiling=TilingScheme(*[Size(1, 1, 1)] * 3))


def raw_launch(problem):
    """Like a real kernel, it reads memory as the problem says, whatever the tensors' strides."""

    def launch(a, b, bias=None):
        *read, written = problem.pass_tensors
        a, b = (t.as_strided(o.shape, o.strides) for t, o in zip((a, b), read, strict=True))
        bias = bias.as_strided(problem.weight[:1], (1,)) if problem.has_bias else None
        out = a.new_empty_strided(written.shape, written.strides)
        return out.copy_(by_autograd(problem, a, b, bias))

    return launch


def all_passes(problem):
    return [replace(problem, pass_=pass_) for pass_ in PASSES]


def serve(problems, device="cpu", blueprints=(RAW,)):
    hardware = find_device(device).hardware
    table = Table([hardware], [result(hardware, each, *blueprints) for each in problems])
    cubek.use(table, device=None if device == "cpu" else device)


def small_integers(shape, strides, dtype, seed):
    values = torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(seed))
    return torch.empty_strided(shape, strides, dtype=dtype).copy_(values)


def tensors_of(problem, needs=(False, False, False)):
    """The input, weight and bias, on which every sum is exact."""
    dtype, (x, w, _) = TORCH_DTYPES[problem.dtype], problem.tensors
    layouts = [(x.shape, x.strides), (w.shape, w.strides), (w.shape[:1], (1,))]
    made = [
        small_integers(*layout, dtype, seed).requires_grad_(needed)
        for seed, (layout, needed) in enumerate(zip(layouts, needs, strict=True))
    ]
    return made if problem.has_bias else [*made[:2], None]


def _window(problem):
    padding = "same" if any(problem.extra_padding) else problem.padding
    return problem.stride, padding, problem.dilation, problem.groups


def ours(problem, x, w, bias, strategy=None):
    activation = None if problem.activation == "none" else problem.activation
    convolve = getattr(cubek, f"conv{problem.rank}d")
    return convolve(x, w, bias, *_window(problem), strategy, activation=activation)


def torchs(problem, x, w, bias):
    sums = getattr(functional, f"conv{problem.rank}d")(x, w, bias, *_window(problem))
    return activated(sums, problem.activation)


def with_gradients(y, tensors, dy):
    wanted = [t for t in tensors if t is not None and t.requires_grad]
    return [y, *(torch.autograd.grad(y, wanted, dy.to(y.dtype)) if wanted else ())]


def long_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def assert_is_torchs(problem, tensors, strategy=None, dy=None):
    """The result and its gradients have float64's values, and the strides that torch gives."""
    if dy is None:
        y = problem.tensors[2]
        dy = small_integers(y.shape, y.strides, tensors[0].dtype, seed=3)
    doubles = [t if t is None else wide(t).requires_grad_(t.requires_grad) for t in tensors]
    exact = with_gradients(convolved(problem, *doubles), doubles, dy)
    theirs = with_gradients(torchs(problem, *tensors), tensors, dy)
    got = with_gradients(ours(problem, *tensors, strategy), tensors, dy)
    tolerance = 1e-4 if problem.activation in ("gelu", "silu") else 0
    for mine, values, like in zip(got, exact, theirs, strict=True):
        torch.testing.assert_close(mine, values.to(like.dtype), rtol=tolerance, atol=tolerance)
        assert long_strides(mine) == long_strides(like)
    # Torch's slowest back end joins its groups by a copy, which forgets the format of one pixel.
    if problem.groups == 1 and problem.activation == "none":
        assert got[0].stride() == theirs[0].stride()
