"""`cubek.scaled_matmul`: its forms of scales, its defaults and its errors."""

import pytest
import torch

import cubek
from tests.runtime.fused_operands import ACTIVATIONS, assert_rounds, in_float64, scales, values

pytestmark = pytest.mark.torch

FP8 = torch.float8_e4m3fn
each_dtype = pytest.mark.parametrize("dtype", [FP8, torch.int8], ids=["fp8", "int8"])


def pair(dtype=torch.int8, a_shape=(5, 16), b_shape=(16, 7)):
    return values(*a_shape, dtype=dtype), values(*b_shape, dtype=dtype, seed=1)


@each_dtype
@pytest.mark.parametrize("a_shape", [(), (1,), (1, 1), (5,), (5, 1)])
@pytest.mark.parametrize("b_shape", [(), (7,), (1, 7)])
def test_every_form_of_scale(dtype, a_shape, b_shape):
    both = scales(*a_shape), scales(*b_shape, seed=1)
    exact = in_float64(*pair(dtype), None, *both)
    assert_rounds(cubek.scaled_matmul(*pair(dtype), *both), exact, torch.bfloat16)


@each_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("out_dtype", [torch.float16, torch.float32])
def test_bias_and_activation(dtype, activation, out_dtype):
    both, bias = (scales(10)[::2], scales(7)), values(14, dtype=out_dtype)[::2]
    options = {"bias": bias, "activation": activation, "out_dtype": out_dtype}
    exact = in_float64(*pair(dtype), bias, *both, activation)
    assert_rounds(cubek.scaled_matmul(*pair(dtype), *both, **options), exact, out_dtype)


def test_the_output_is_int32_only_for_plain_int8_sums():
    exact = in_float64(*pair())
    assert_rounds(cubek.scaled_matmul(*pair()), exact, torch.int32)
    assert_rounds(cubek.scaled_matmul(*pair(), out_dtype="fp32"), exact, torch.float32)
    assert_rounds(cubek.scaled_matmul(*pair(), activation="relu"), exact.relu(), torch.bfloat16)
    assert_rounds(cubek.scaled_matmul(*pair(FP8)), in_float64(*pair(FP8)), torch.bfloat16)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "scale_shape", "broadcast"),
    [
        ((16,), (16, 7), (1,), (1,)),
        ((3, 5, 16), (16, 7), (5,), (5, 1)),
        ((3, 5, 16), (16, 7), (3, 5), (3, 5, 1)),
        ((3, 5, 16), (16, 7), (3, 5, 1), (3, 5, 1)),
        ((3, 5, 16), (16, 7), (15, 1), (3, 5, 1)),
        ((3, 5, 16), (3, 16, 7), (5,), (5, 1)),
        ((5, 16), (2, 16, 7), (5, 1), (5, 1)),
    ],
)
def test_leading_axes(a_shape, b_shape, scale_shape, broadcast):
    (a, b), a_scale, b_scale = pair(FP8, a_shape, b_shape), scales(*scale_shape), scales(7)
    got = cubek.scaled_matmul(a, b, a_scale, b_scale, out_dtype=torch.float32)
    assert_rounds(got, in_float64(a, b) * a_scale.view(broadcast) * b_scale, torch.float32)


def test_empty_operands():
    bias = values(7, dtype=torch.bfloat16)
    no_rows = cubek.scaled_matmul(*pair(FP8, (0, 16)), scales(1), scales(7), bias=bias)
    assert no_rows.shape == (0, 7)
    assert torch.equal(
        cubek.scaled_matmul(*pair(FP8, (5, 0), (0, 7)), bias=bias), bias.expand(5, 7)
    )


def test_autocast_does_not_round_the_sums():
    with torch.autocast("cpu", torch.bfloat16):
        got = cubek.scaled_matmul(*pair(FP8), out_dtype=torch.float32)
    assert_rounds(got, in_float64(*pair(FP8)), torch.float32)


def test_a_scale_gets_its_gradient():
    scale = torch.ones(5, requires_grad=True)
    options = {"activation": "relu", "out_dtype": torch.float32}
    cubek.scaled_matmul(*pair(), scale, torch.ones(1), **options).sum().backward()
    assert_rounds(scale.grad, in_float64(*pair()).relu().sum(1), torch.float32)


def test_torch_compile_makes_one_graph_of_it():
    both = scales(5), scales(1)
    compiled = torch.compile(cubek.scaled_matmul, fullgraph=True, backend="eager")
    got = compiled(*pair(), *both, activation="silu", out_dtype=torch.float32)
    torch.compiler.reset()
    assert_rounds(got, in_float64(*pair(), None, *both, "silu"), torch.float32)


A, B = pair()
ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((A.float(), B.float()), {}, "use cubek.matmul"),
        ((A, pair(FP8)[1]), {}, "give both as"),
        ((A, A), {}, "cannot be multiplied"),
        ((A[0, 0], B), {}, "cannot be multiplied"),
        ((A.expand(2, 5, 16), B.expand(3, 16, 7)), {}, "cannot be multiplied"),
        ((A, None), {}, "b must be a tensor"),
        ((A, B, 0.5, 0.5), {}, "a_scale must be a tensor"),
        ((A, B, ONE), {}, "both a_scale and b_scale"),
        ((A, B, ONE, ONE.double()), {}, "b_scale is torch.float64"),
        ((A, B, ONE, ONE.to("meta")), {}, "b_scale is on meta"),
        ((A, B, torch.ones(1, 5), ONE), {}, "a_scale has shape"),
        ((A, B, ONE, torch.ones(7, 1)), {}, "b_scale has shape"),
        ((A, B), {"bias": torch.ones(7)}, "the output's dtype, torch.bfloat16"),
        ((A, B), {"bias": torch.ones(6).bfloat16()}, r"shape \(7,\)"),
        ((A, B), {"activation": "tanh"}, "unknown activation"),
        ((A, B), {"out_dtype": torch.int8}, "unknown dtype"),
        ((A, B, ONE, ONE), {"out_dtype": torch.int32}, "an int32 output"),
        ((A, B), {"strategy": "fastest"}, "unknown strategy"),
    ],
)
def test_bad_input_is_named(arguments, options, message):
    with pytest.raises(cubek.InputError, match=message):
        cubek.scaled_matmul(*arguments, **options)


def test_the_cpu_kernel_refuses_it():
    with pytest.raises(cubek.Refusal, match="our CPU kernels take fp32, bf16, fp16, not"):
        cubek.scaled_matmul(A, B, strategy="cpu_gemm")


def test_matmul_and_linear_leave_eight_bit_operands_to_torch():
    cubek.use(cubek.Table(), device="interpreter")
    assert torch.equal(cubek.matmul(A, B), A @ B)
    assert torch.equal(cubek.linear(A, B.T), A @ B)
    with pytest.raises(cubek.Refusal, match=r"only in cubek\.scaled_matmul"):
        cubek.matmul(A, B, "matmul_pipelined")
