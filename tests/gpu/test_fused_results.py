"""8-bit inputs, scales, bias and activations, against torch in float64."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from cubek import MatmulProblem
from cubek.core.blueprint import Schedule
from cubek.kernels import selection
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.kernels.gpu.device import StandInDevice
from tests.gpu.blueprints import sized

pytestmark = [pytest.mark.torch, pytest.mark.triton]

ACTIVATIONS = {
    "none": lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "silu": functional.silu,
}
SPLIT, ATOMIC, STREAM = (
    {"split_k": 2},
    {"split_k": 2, "atomic": True},
    {"schedule": Schedule.STREAM_K},
)


def launched(problem, strategy, placement, a, b, fused):
    """Really compiled for an H100, then interpreted."""
    device = StandInDevice()
    device.hardware = replace(device.hardware, workers=3)
    blueprint = sized(device, problem, strategy, **placement)
    return selection.prepare(device, problem, blueprint, problem.geometry)(a, b, *fused)


@pytest.mark.parametrize(
    ("strategy", "dtype", "scaling", "epilogue", "placement"),
    [
        ("matmul_pipelined", "fp32", "none", "bias_gelu", {}),
        ("matmul_pipelined", "fp32", "none", "bias_silu", ATOMIC),
        ("matmul_double_tma_cmma", "bf16", "none", "bias_relu", SPLIT),
        ("matmul_specialized_tma_cmma", "fp16", "none", "bias_gelu", STREAM),
        ("matmul_simple_cyclic_mma", "fp16", "none", "bias_silu", {}),
        ("matmul_pipelined", "fp8", "row", "bias", {}),
        ("matmul_double_tma_cmma", "fp8", "tensor", "none", SPLIT),
        ("matmul_pipelined", "int8", "row", "relu", SPLIT),
        ("matmul_double_tma_cmma", "int8", "tensor", "bias", STREAM),
    ],
)
def test_scales_bias_and_activation_are_applied_once_to_the_whole_sum(
    strategy, dtype, scaling, epilogue, placement
):
    problem = MatmulProblem(
        20, 40, 80, dtype, batch=2, b_layout="col", scaling=scaling, epilogue=epilogue
    )
    torch.manual_seed(0)
    size = 40 if dtype == "int8" else 0.3
    a, weight = ((size * torch.randn(2, rows, 80)).to(TORCH_DTYPES[dtype]) for rows in (20, 40))
    out_dtype = TORCH_DTYPES[problem.out_dtype]
    bias = torch.randn(40).to(out_dtype) if problem.has_bias else None
    scales = [None, None]
    expected = a.double() @ weight.double().mT
    if scaling != "none":
        scales = [(0.5 + torch.rand(n if scaling == "row" else 1)) * 0.3 / size for n in (20, 40)]
        expected = expected * scales[0][:, None] * scales[1]
    expected = ACTIVATIONS[problem.activation](expected if bias is None else expected + bias)
    result = launched(problem, strategy, placement, a, weight.mT, (bias, *scales))
    assert result.dtype == out_dtype
    torch.testing.assert_close(
        result.double(), expected, rtol=torch.finfo(out_dtype).eps, atol=3e-6
    )


@pytest.mark.parametrize("placement", [{}, ATOMIC])
def test_int8_sums_are_exact_past_what_fp32_holds(placement):
    problem = MatmulProblem(3, 5, 1201, "int8")
    torch.manual_seed(0)
    a, b = (torch.randint(120, 128, shape, dtype=torch.int8) for shape in ((3, 1201), (1201, 5)))
    placement = {"block": (16, 16, 128), "planes": 2, **placement}
    result = launched(problem, "matmul_pipelined", placement, a, b, ())
    assert result.dtype == torch.int32
    assert result.min() > 2**24
    assert torch.equal(result.long(), a.long() @ b.long())


def test_relu_keeps_nan_and_infinity_as_torch_does():
    problem = MatmulProblem(3, 16, 16, "fp16", epilogue="relu")
    a = torch.ones(3, 16, dtype=torch.float16)
    a[:, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    b = torch.ones(16, 16, dtype=torch.float16)
    result = launched(problem, "matmul_pipelined", {}, a, b, ())
    torch.testing.assert_close(result, functional.relu(a @ b), equal_nan=True)
