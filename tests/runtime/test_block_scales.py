"""fp8 products with block scales: the call, torch's recipes, and quantizing the input."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.nn.functional import ScalingType

import cubek
from cubek import CubekWarning, MatmulProblem
from cubek.kernels import torch_private
from cubek.kernels.discovery import find_device
from cubek.kernels.vendor import vendor_for
from cubek.ops.matmul import aten, quantized_vendor, quantizer
from cubek.runtime.intercept import hooks
from tests.runtime.fused_operands import assert_rounds, in_blocks, scales, values
from tests.runtime.tables import gpu_blueprint, table_of

pytestmark = pytest.mark.torch

FP8 = torch.float8_e4m3fn
PROBLEM = MatmulProblem(4, 256, 384, "fp8", b_layout="col", scaling="block")
FP32 = {"out_dtype": torch.float32}


def blocked(rows=(5,), n=200, k=300):
    steps = -(-k // 128)
    a, b = values(*rows, k, dtype=FP8), values(n, k, dtype=FP8, seed=1).t()
    return a, b, scales(*rows, steps), scales(-(-n // 128), steps, seed=2).t()


@pytest.mark.parametrize(
    ("rows", "n", "k", "scaling"),
    [
        ((5,), 200, 300, "block"),
        ((2, 3), 256, 384, "block"),
        ((1,), 129, 128, "block"),
        ((3,), 1, 129, "block"),
        ((2,), 2, 256, "block"),
        ((4,), 128, 128, "row"),
        ((1,), 7, 9, "tensor"),
    ],
)
def test_each_block_has_its_scale(rows, n, k, scaling):
    given, bias = blocked(rows, n, k), values(n)
    with cubek.capture() as seen:
        got = cubek.scaled_matmul(*given, bias=bias, activation="relu", **FP32)
    assert_rounds(got, (in_blocks(*given) + bias).relu(), torch.float32)
    assert [each.scaling for each in seen.calls] == [scaling]


def test_leading_axes_may_be_folded_in_the_scales_or_absent():
    a, b, a_scale, b_scale = given = blocked((2, 3))
    exact = in_blocks(*given)
    assert_rounds(cubek.scaled_matmul(a, b, a_scale.view(6, 3), b_scale), exact, torch.bfloat16)
    got = cubek.scaled_matmul(a[1, 2], b, a_scale[1, 2:], b_scale)
    assert_rounds(got, exact[1, 2], torch.bfloat16)


@pytest.mark.parametrize(("m", "k"), [(0, 300), (5, 0)])
def test_empty_operands(m, k):
    assert cubek.scaled_matmul(*blocked((m,), k=k), **FP32).equal(torch.zeros(m, 200))


def test_scales_get_their_gradients():
    a, b, a_scale, b_scale = blocked()
    both = a_scale.requires_grad_(), b_scale.requires_grad_()
    got, exact = cubek.scaled_matmul(a, b, *both, **FP32), in_blocks(a, b, *both)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), both) for y in (got, exact)))


def test_torch_compile_makes_one_graph_of_it():
    compiled = torch.compile(cubek.scaled_matmul, fullgraph=True, backend="eager")
    for rows in ((2, 3), (2, 5)):
        given = blocked(rows)
        assert_rounds(compiled(*given), in_blocks(*given), torch.bfloat16)
    torch.compiler.reset()


A, B, A_SCALE, B_SCALE = blocked()
ASK = {"quantize_input": True}


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((A, B, A_SCALE[:, 0], B_SCALE), {}, r"each row and 128 of K: \(5, 3\)"),
        ((A, B, A_SCALE, B_SCALE.t()), {}, r"b_scale has shape \(2, 3\).* or \(3, 2\)"),
        ((A, B, A_SCALE.half(), B_SCALE), {}, "a_scale is torch.float16"),
        ((A, B[None], A_SCALE, B_SCALE), {}, "b_scale has shape"),
        ((A.view(torch.int8), B.view(torch.int8), A_SCALE, B_SCALE), {}, "fp8 matrices"),
        ((A.float(), B, None, B_SCALE), {}, "ask to quantize_input"),
        ((A, B, None, B_SCALE), ASK, "an `a` of fp32"),
        ((A.float(), B, A_SCALE, B_SCALE), ASK, "give None"),
        ((A.float(), B.float(), None, B_SCALE), ASK, "one matrix of fp8"),
        ((A.float(), B, None, scales(200)), ASK, r"b_scale of \(3, 2\)"),
        ((A.float()[:, 1:], B, None, B_SCALE), ASK, "cannot be multiplied"),
        ((A.float(), B, None, B_SCALE), {"quantize_input": "no"}, "True or False"),
    ],
)
def test_bad_input_is_named(arguments, options, message):
    with pytest.raises(cubek.InputError, match=message):
        cubek.scaled_matmul(*arguments, **options)


@pytest.mark.parametrize(("m", "k"), [(1, 272), (8, 512), (6, 16)])
@pytest.mark.parametrize(
    ("epilogue", "out"), [("none", "fp16"), ("bias", "bf16"), ("bias", "fp32")]
)
def test_hopper_is_given_torchs_recipes_within_their_rules(monkeypatch, m, k, epilogue, out):
    calls = []

    def scaled_mm_v2(a, b, a_scales, a_recipe, _, b_scales, b_recipe, __, bias, dtype):
        (a_scale,), (b_scale,), steps = a_scales, b_scales, -(-k // 128)
        recipes = ScalingType.BlockWise1x128, ScalingType.BlockWise128x128
        assert [*a_recipe, *b_recipe] == [each.value for each in recipes]
        assert len(a) % 4 == 0 and a.stride(1) == b.stride(0) == 1
        assert (a_scale.shape, a_scale.stride()) == ((len(a), steps), (1, len(a)))
        assert (b_scale.shape, b_scale.stride()) == ((4, 2), (1, 4))
        assert bias is None or bias.dtype == dtype != torch.float32
        calls.append(dtype)
        return (in_blocks(a, b, a_scale, b_scale) + (0 if bias is None else bias)).to(dtype)

    monkeypatch.setattr(quantized_vendor, "_has_tensor_cores", lambda device, dtype: True)
    monkeypatch.setattr(quantized_vendor, "_has_block_recipes", lambda device: True)
    monkeypatch.setattr(torch_private, "scaled_mm_v2", scaled_mm_v2)
    problem = MatmulProblem(m, 144, k, "fp8", scaling="block", epilogue=epilogue, out_dtype=out)
    a, b, *both = given = blocked((m,), 144, k)
    dtype = getattr(torch, problem.out_type.torch_name)
    bias = values(144, dtype=dtype) if problem.has_bias else None
    got = vendor_for(problem)(a, b, bias, *(each.contiguous() for each in both))
    assert_rounds(got, in_blocks(*given) + (0 if bias is None else bias), dtype)
    assert calls == [dtype]


def torchs_arguments(operator, a, b, a_scale, b_scale):
    a_scale = a_scale.t().contiguous().t()
    if operator == "_scaled_mm":
        return a, b, a_scale, b_scale, None, None, torch.bfloat16
    padded = functional.pad(b_scale, (0, 0, 0, 1), value=torch.nan)
    return a, b, [a_scale], [4], [], [padded], [5], [], None, torch.bfloat16


@pytest.mark.parametrize("operator", ["_scaled_mm", "_scaled_mm_v2"])
def test_torchs_own_calls_are_captured_and_served(operator):
    given = blocked((4,), 256, 384)
    table = table_of("interpreter", PROBLEM, gpu_blueprint(PROBLEM))
    cubek.use(table, device="interpreter")
    hooks.serve(table)
    try:
        with cubek.capture() as seen:
            got = getattr(torch, operator)(*torchs_arguments(operator, *given))
    finally:
        hooks.serve(cubek.Table())
    assert (seen.calls, cubek.stats().exact) == ({PROBLEM: 1}, 1)
    assert_rounds(got, in_blocks(*given), torch.bfloat16)


def test_a_winner_serves_a_quantized_input_at_once_and_in_a_graph():
    x, (_, b, _, b_scale) = values(2, 2, 384), blocked((4,), 256, 384)
    a, a_scale = quantizer.by_torch(x, FP8)
    cubek.use(table_of("interpreter", PROBLEM, gpu_blueprint(PROBLEM)), device="interpreter")
    compiled = torch.compile(cubek.scaled_matmul, fullgraph=True, backend="eager")
    for call in (cubek.scaled_matmul, compiled):
        got = call(x, b, None, b_scale, **ASK)
        assert_rounds(got, in_blocks(a, b, a_scale, b_scale), torch.bfloat16)
    torch.compiler.reset()
    assert cubek.stats().exact == 2


def test_other_recipes_are_left_to_torch():
    arguments = list(torchs_arguments("_scaled_mm_v2", *blocked()))
    arguments[6] = [4]
    assert "1x128 by 128x128" in aten.READERS["_scaled_mm_v2"](*arguments)


def uneven(*shape, dtype):
    x = values(*shape) * 4.0 ** values(*shape[:-1], 1, seed=1)
    x[..., :128] = 0
    return x.to(dtype)


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e4m3fnuz])
def test_each_block_of_the_input_fills_the_range_of_fp8(dtype):
    x, largest = uneven(2, 3, 300, dtype=torch.bfloat16), torch.finfo(dtype).max
    a, a_scale = quantizer.by_torch(x, dtype)
    assert not a[..., :128].float().any() and (a_scale[..., 0] > 0).all()
    for step in (1, 2):
        block = x[..., 128 * step : 128 * step + 128].float()
        scale = block.abs().amax(-1, keepdim=True) / largest
        assert a_scale[..., step, None].equal(scale)
        assert a.float()[..., 128 * step : 128 * step + 128].equal(
            (block / scale).to(dtype).float()
        )
    b = B.float().to(dtype)
    got = cubek.scaled_matmul(x, b, None, B_SCALE, **ASK, **FP32)
    assert_rounds(got, in_blocks(a, b, a_scale, B_SCALE), torch.float32)


@pytest.mark.parametrize(
    ("device", "x"),
    [
        ("interpreter", uneven(2, 5, 300, dtype=torch.float32)),
        ("interpreter", uneven(3, 601, dtype=torch.float16)[:, 1::2]),
        ("interpreter", uneven(1, 131, dtype=torch.bfloat16)[0]),
        ("stand-in", uneven(7, 384, dtype=torch.bfloat16)),
    ],
)
def test_the_kernel_rounds_as_torch_does(monkeypatch, device, x):
    expected = quantizer.by_torch(x, FP8)
    monkeypatch.setattr(quantizer, "by_torch", lambda *_, **__: pytest.fail("torch served"))
    cubek.use(cubek.Table(), device=device)
    for got, wanted in zip(quantizer.quantized(x, B, None), expected, strict=True):
        assert got.float().equal(wanted.float())


def test_the_kernel_moves_sixteen_bytes_at_a_time_on_an_h100():
    from cubek.kernels.gpu.compiler import compile_variant

    variant = quantizer.variant_for(torch.bfloat16, FP8, 16)
    listing = compile_variant(find_device("h100").hardware, variant).asm["ptx"]
    assert "ld.global.v4" in listing and "st.global.v" in listing and "cvt.rn.satfinite" in listing


def test_a_kernel_that_fails_its_check_never_serves(monkeypatch):
    right = quantizer.variant_for(torch.float32, FP8, 4)
    wrong = replace(right, forms=(replace(right.forms[0], largest=224.0),))
    monkeypatch.setattr(quantizer, "variant_for", lambda *_: wrong)
    cubek.use(cubek.Table(), device="interpreter")
    x = values(3, 300)
    with pytest.warns(CubekWarning, match="torch quantizes the input"):
        assert quantizer.quantized(x, B, None)[1].equal(quantizer.by_torch(x, FP8)[1])
