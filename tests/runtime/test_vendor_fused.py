"""Torch's calls for problems with scales, epilogues and 8-bit inputs."""

from itertools import product

import pytest
import torch

from cubek.core.fields import EPILOGUES
from cubek.core.matmul import SCALINGS, MatmulProblem
from cubek.core.routine import operation_refusal
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.kernels.launch import Fused
from cubek.kernels.vendor import eight_bit
from cubek.kernels.vendor.launcher import vendor_for, vendor_launch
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

    def scaled_mm(a, b, a_scale, b_scale, bias=None, *, out_dtype, out=None):
        check(a, b, 16)
        if a_scale.numel() * b_scale.numel() > 1:
            assert (a_scale.shape, b_scale.shape) == ((len(a), 1), (1, b.shape[1]))
            assert out_dtype == torch.bfloat16
        assert bias is None or bias.dtype == out_dtype != torch.float32
        calls.append("fp8")
        sums = in_float64(a, b, bias, a_scale, b_scale).to(out_dtype)
        return sums if out is None else out.copy_(sums)

    monkeypatch.setattr(eight_bit, "_has_tensor_cores", lambda device, dtype: True)
    monkeypatch.setattr(torch, "_int_mm", int_mm)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    return calls


def every_kind(m, n, k, dtype, **fields):
    for epilogue, scaling, out in product(EPILOGUES, SCALINGS, ("fp16", "bf16", "fp32", "int32")):
        kind = {"epilogue": epilogue, "scaling": scaling, "out_dtype": out}
        if not operation_refusal(problem := MatmulProblem(m, n, k, dtype, **kind, **fields)):
            yield problem


def assert_serves(problem):
    (a, b, fused), dtype = operands_of(problem), TORCH_DTYPES[problem.out_dtype]
    exact, launch = in_float64(a, b, *fused, problem.activation), vendor_for(problem)
    assert_rounds(launch(a, b, None, fused), exact, dtype)
    out = torch.full(exact.shape, 77, dtype=dtype)
    assert launch(a, b, out, fused) is out
    assert_rounds(out, exact, dtype)


def test_a_plain_problem_is_torchs_matmul():
    assert vendor_for(MatmulProblem(3, 4, 5, "fp16")) is vendor_launch


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp8", "int8"])
@pytest.mark.parametrize("batch", [1, 3])
def test_every_kind_of_problem_is_right(dtype, batch):
    for problem in every_kind(5, 7, 19, dtype, batch=batch):
        assert_serves(problem)


@pytest.mark.parametrize("dtype", ["fp8", "int8"])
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


def test_a_misaligned_view_is_copied_for_the_card(card):
    a, b = values(20, 33, dtype=torch.int8)[:, 1:], values(32, 8, dtype=torch.int8)
    assert_rounds(vendor_for(MatmulProblem(20, 8, 32, "int8"))(a, b), in_float64(a, b), torch.int32)
    assert card == ["int8"]


@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_torchs_own_shape_rules_accept_the_calls(monkeypatch, dtype):
    monkeypatch.setattr(eight_bit, "_has_tensor_cores", lambda device, dtype: True)
    for problem in every_kind(20, 32, 16, dtype):
        a, b, fused = operands_of(problem)
        fused = Fused(*(None if each is None else each.to("meta") for each in fused))
        got = vendor_for(problem)(a.to("meta"), b.to("meta"), None, fused)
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
        assert_rounds(vendor_for(problem)(a.view(*leading, 16), b, given, fused), exact, out.dtype)


def test_int8_sums_are_exact_past_fp32s_24_bits():
    a = torch.full((1, 4097), 127, dtype=torch.int8)
    assert vendor_for(MatmulProblem(1, 1, 4097, "int8"))(a, a.t()).item() == 4097 * 127 * 127
