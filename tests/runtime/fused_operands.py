"""Operands for problems with scales and epilogues, and their answers in float64."""

import torch
from torch.nn import functional

import cubek
from cubek import MatmulProblem
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.ops.matmul.quantized_vendor import Extras

ACTIVATIONS = [None, "relu", "gelu", "silu"]


def values(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if dtype == torch.int8:
        return torch.randint(-128, 128, shape, generator=generator, dtype=dtype)
    return torch.randn(shape, generator=generator).to(dtype)


def scales(*shape, seed=0):
    return (values(*shape, seed=seed).abs() + 0.5) / 64


def operands_of(problem):
    dtype, batch = TORCH_DTYPES[problem.dtype], (problem.batch,) * (problem.batch > 1)
    a = values(*batch, problem.m, problem.k, dtype=dtype)
    b = values(*batch, problem.k, problem.n, dtype=dtype, seed=1)
    a, b = (
        each if layout == "row" else each.mT.contiguous().mT
        for each, layout in ((a, problem.a_layout), (b, problem.b_layout))
    )
    bias = values(problem.n, dtype=TORCH_DTYPES[problem.out_dtype], seed=2)
    both = (scales(*each.shape, seed=3 + side) for side, each in enumerate(problem.operands[3:]))
    return a, b, Extras(bias if problem.has_bias else None, *both)


def in_float64(a, b, bias=None, a_scale=None, b_scale=None, activation=None):
    out = a.double() @ b.double()
    if b_scale is not None and b_scale.dim() == 2 and b_scale.numel() not in (1, b.shape[-1]):
        out = in_blocks(a, b, a_scale, b_scale)
    elif a_scale is not None:
        out = out * a_scale.double().reshape(-1, 1) * b_scale.double().flatten()
    if bias is not None:
        out = out + bias.double()
    return out if activation in (None, "none") else getattr(functional, activation)(out)


def in_blocks(a, b, a_scale, b_scale):
    k, n = b.shape
    a_scale = a_scale.repeat_interleave(128, -1)[..., :k].reshape(a.shape)
    b_scale = b_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:k, :n]
    return (a.double() * a_scale) @ (b.double() * b_scale)


def assert_rounds(got, exact, dtype):
    """Within a few roundings of the largest value; exact for integers."""
    assert (got.dtype, got.shape) == (dtype, exact.shape)
    share = max(2 * torch.finfo(dtype).eps, 2e-6) if dtype.is_floating_point else 0
    torch.testing.assert_close(got.double(), exact, rtol=0, atol=share * exact.abs().max().item())


INT4_LAYER = MatmulProblem(4, 48, 96, "bf16", weight_format="int4", group_size=32, zero_points=True)


def int4_layer():
    """The input and the weight of `INT4_LAYER`."""
    codes = values(48, 96, dtype=torch.int8).view(torch.uint8) % 16
    weight = cubek.QuantizedWeight(codes, scales(48, 3), values(48, 3) + 8, block=(1, 32))
    return values(4, 96, dtype=torch.bfloat16), weight
