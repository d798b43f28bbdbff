"""Torch's calls for problems with scales, epilogues and 8-bit inputs."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import product

import pytest
import torch

import cubek
from cubek.autotune.measure.checker import Checker
from cubek.core.fields import EPILOGUES
from cubek.kernels import cuda, torch_private
from cubek.kernels.dtypes import DTYPE_NAMES, TORCH_DTYPES
from cubek.kernels.vendor import race_settings, vendor_for
from cubek.ops.matmul import quantized_vendor
from cubek.ops.matmul.problem import SCALINGS, MatmulProblem
from cubek.ops.matmul.quantized_vendor import Extras
from cubek.ops.matmul.vendor import vendor_launch
from tests.runtime.fused_operands import assert_rounds, in_float64, operands_of, values

pytestmark = pytest.mark.torch


@pytest.fixture
def card(monkeypatch):
    """Torch's two 8-bit calls on the CPU, held to the rules that they have on a card."""
    calls = []

    def check(a, b, multiple):
        assert a.stride(1) == b.stride(0) == 1
        assert all(size % multiple == 0 for size in (*b.shape, a.stride(0), b.stride(1)))
        assert a.data_ptr() % 16 == b.data_ptr() % 16 == 0

    def int_mm(a, b, out=None):
        check(a, b, 8)
        assert len(a) > 16
        calls.append("int8")
        sums = in_float64(a, b).int()
        return sums if out is None else out.copy_(sums)

    def scaled_mm(a, b, a_scale, b_scale, bias=None, *, out_dtype, use_fast_accum, out=None):
        check(a, b, 16)
        if a_scale.numel() * b_scale.numel() > 1:
            assert (a_scale.shape, b_scale.shape) == ((len(a), 1), (1, b.shape[1]))
            assert out_dtype == torch.bfloat16
        assert bias is None or bias.dtype == out_dtype != torch.float32
        calls.append("fast" if use_fast_accum else DTYPE_NAMES[a.dtype])
        sums = in_float64(a, b, bias, a_scale, b_scale).to(out_dtype)
        return sums if out is None else out.copy_(sums)

    monkeypatch.setattr(quantized_vendor, "_has_tensor_cores", lambda device, dtype: True)
    monkeypatch.setattr(torch_private, "int_mm", int_mm)
    monkeypatch.setattr(torch_private, "scaled_mm", scaled_mm)
    return calls


def every_kind(m, n, k, dtype, **fields):
    for epilogue, scaling, out in product(EPILOGUES, SCALINGS, ("fp16", "bf16", "fp32", "int32")):
        kind = {"epilogue": epilogue, "scaling": scaling, "out_dtype": out}
        if not (problem := MatmulProblem(m, n, k, dtype, **kind, **fields)).impossibility():
            yield problem


def assert_serves(problem):
    (a, b, fused), dtype = operands_of(problem), TORCH_DTYPES[problem.out_dtype]
    exact, launch = in_float64(a, b, *fused, problem.activation), vendor_for(problem)
    assert_rounds(launch(a, b, *given_extras(fused)), exact, dtype)
    out = torch.full(exact.shape, 77, dtype=dtype)
    assert launch(a, b, *given_extras(fused), out=out) is out
    assert_rounds(out, exact, dtype)


def test_a_plain_problem_is_torchs_matmul():
    assert vendor_for(MatmulProblem(3, 4, 5, "fp16")) is vendor_launch


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp8", "fp8_fnuz", "int8"])
@pytest.mark.parametrize("batch", [1, 3])
def test_every_kind_of_problem_is_right(dtype, batch):
    for problem in every_kind(5, 7, 19, dtype, batch=batch):
        assert_serves(problem)


@pytest.mark.parametrize("dtype", ["fp8", "fp8_fnuz", "int8"])
@pytest.mark.parametrize(("m", "layouts"), [(1, "row col"), (16, "col row"), (17, "row col")])
def test_a_card_is_called_within_its_rules(card, dtype, m, layouts):
    a_layout, b_layout = layouts.split()
    problems = list(every_kind(m, 32, 16, dtype, a_layout=a_layout, b_layout=b_layout))
    for problem in problems:
        assert_serves(problem)
    assert card == [dtype] * 2 * len(problems)


@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_what_a_card_does_not_take_is_widened(card, dtype):
    for shape, batch in [((32, 20, 16), 1), ((32, 16, 20), 1), ((32, 16, 16), 2)]:
        assert_serves(MatmulProblem(*shape, dtype, batch=batch, scaling="row"))
    assert not card


def test_fast_accumulation_is_raced_and_served_where_it_is_asked_for(card):
    problems = list(every_kind(4, 32, 16, "fp8", precision="fast"))
    for problem in problems:
        with race_settings(problem):
            assert_serves(problem)
    assert card == ["fast"] * 2 * len(problems)
    card.clear()
    a, b, _ = operands_of(problems[0])
    for strategy, fast in product((None, "vendor"), (True, False, True)):
        cubek.scaled_matmul(a, b, use_fast_accum=fast, strategy=strategy)
    assert card == ["fast", "fp8", "fast"] * 2


@pytest.mark.parametrize(
    ("hip", "capability", "taken"),
    [
        (None, (8, 0), ["int8"]),
        (None, (9, 0), ["fp8", "int8"]),
        ("7.0", (9, 0), []),
        ("7.0", (9, 4), ["fp8_fnuz", "int8"]),
        ("7.0", (9, 5), ["fp8", "int8"]),
    ],
)
def test_a_card_multiplies_only_its_own_kind_of_fp8(monkeypatch, hip, capability, taken):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(cuda, "capability", lambda device: capability)
    names, device = ("fp8", "fp8_fnuz", "int8"), torch.device("cuda")
    assert [
        n for n in names if quantized_vendor._has_tensor_cores(device, TORCH_DTYPES[n])
    ] == taken


@pytest.fixture
def cublaslt(monkeypatch):
    """`_addmm_activation` with a card's activations. Gives the shape of A in each call."""
    calls = []

    def addmm_activation(bias, a, b, *, use_gelu=False, out=None):
        calls.append(tuple(a.shape))
        sums = torch.addmm(bias, a, b)
        if use_gelu:
            sums = torch.nn.functional.gelu(sums, approximate="tanh")
        else:
            sums = sums.fmax(torch.zeros(()))
        return sums if out is None else out.copy_(sums)

    monkeypatch.setattr(torch_private, "addmm_activation", addmm_activation)
    return calls


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_a_race_is_against_the_fused_call_wherever_that_is_right(cublaslt, epilogue):
    problem = MatmulProblem(6, 16, 24, epilogue=epilogue)
    with race_settings(problem):
        assert Checker(problem, "cpu").check(vendor_for(problem)).fault is None
    assert cublaslt == [(6, 24)] * 2 * (epilogue == "bias_relu")


@pytest.mark.parametrize("racing", [False, True])
@pytest.mark.parametrize(("leading", "m"), [((2, 3), 6), ((6,), 6), ((), 1)])
def test_a_bias_is_fused_whatever_the_leading_axes(racing, leading, m):
    problem = MatmulProblem(m, 16, 24, epilogue="bias_relu")
    a, b, fused = operands_of(problem)
    exact = in_float64(a, b, *fused, "relu").view(*leading, 16)
    for out in (None, torch.empty(exact.shape)):
        with race_settings(problem) if racing else nullcontext(), cubek.capture() as seen:
            got = vendor_for(problem)(a.view(*leading, 24), b, *given_extras(fused), out=out)
        assert out is None or got is out
        assert_rounds(got, exact, torch.float32)
        assert seen.calls == {replace(problem, epilogue="bias_relu" if racing else "bias"): 1}


def test_the_vendor_that_serves_keeps_nan_and_has_gradients(cublaslt):
    problem = MatmulProblem(6, 16, 24, epilogue="bias_relu")
    with race_settings(problem):
        pass
    a, b, fused = operands_of(problem)
    x, bias = a.view(2, 3, 24), fused.bias.requires_grad_()
    x[0, 0, 0] = torch.nan
    for y in (
        vendor_for(problem)(x, b, *given_extras(fused)),
        cubek.linear(x, b.t(), bias, "relu"),
    ):
        expected = torch.relu(x @ b + bias)
        torch.testing.assert_close(y, expected, equal_nan=True)
        torch.testing.assert_close(*(torch.autograd.grad(z[1].sum(), bias) for z in (y, expected)))
    assert not cublaslt


def test_a_misaligned_view_is_copied_for_the_card(card):
    a, b = values(20, 33, dtype=torch.int8)[:, 1:], values(32, 8, dtype=torch.int8)
    assert_rounds(vendor_for(MatmulProblem(20, 8, 32, "int8"))(a, b), in_float64(a, b), torch.int32)
    assert card == ["int8"]


@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_torchs_own_shape_rules_accept_the_calls(monkeypatch, dtype):
    monkeypatch.setattr(quantized_vendor, "_has_tensor_cores", lambda device, dtype: True)
    for problem in every_kind(20, 32, 16, dtype):
        a, b, fused = operands_of(problem)
        fused = Extras(*(None if each is None else each.to("meta") for each in fused))
        got = vendor_for(problem)(a.to("meta"), b.to("meta"), *given_extras(fused))
        assert (got.shape, got.dtype) == ((20, 32), TORCH_DTYPES[problem.out_dtype])


@pytest.mark.parametrize(("dtype", "scaling"), [("fp32", "none"), ("fp8", "row"), ("int8", "row")])
@pytest.mark.parametrize(("leading", "m"), [((2, 3), 6), ((), 1)])
@pytest.mark.parametrize("on_card", [False, True])
def test_leading_axes_fold_into_m(request, dtype, scaling, leading, m, on_card):
    if on_card:
        request.getfixturevalue("card")
    problem = MatmulProblem(m, 16, 16, dtype, epilogue="bias_silu", scaling=scaling)
    a, b, fused = operands_of(problem)
    exact = in_float64(a, b, *fused, "silu").view(*leading, 16)
    out = torch.empty(exact.shape, dtype=TORCH_DTYPES[problem.out_dtype])
    for given in (None, out):
        assert_rounds(
            vendor_for(problem)(a.view(*leading, 16), b, *given_extras(fused), out=given),
            exact,
            out.dtype,
        )


def test_int8_sums_are_exact_past_fp32s_24_bits():
    a = torch.full((1, 4097), 127, dtype=torch.int8)
    assert vendor_for(MatmulProblem(1, 1, 4097, "int8"))(a, a.t()).item() == 4097 * 127 * 127


def given_extras(fused):
    return fused if fused.a_scale is not None else fused[:1]
