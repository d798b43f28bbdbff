"""The fused bias and activations, against float64, on every ISA that can be run or emulated."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cubek.core.errors import Cause
from cubek.core.fields import EPILOGUES
from cubek.core.tiling import Size
from cubek.kernels import selection
from cubek.kernels.cpu.device import CpuDevice
from cubek.ops.matmul.problem import MatmulProblem
from tests.cpu.gemm_cases import (
    FLOAT_ISAS,
    Case,
    blueprint_of,
    both_forms,
    cases,
    needs_vectors,
    tile_name,
)
from tests.cpu.gemm_driver import Driver
from tests.runtime.fused_operands import in_float64, values

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("one_torch_thread")]


@pytest.fixture(scope="module", params=both_forms(FLOAT_ISAS), ids=tile_name)
def driver(request, tmp_path_factory):
    form = request.param
    tile = replace(form, rows=2, cols=3 if form.along_k else 2 * form.isa.lanes)  # quick to build
    return Driver(tile, tmp_path_factory.mktemp("driver"), fused=True)


def assert_accurate(got, sums, activation):
    exact = sums if activation == "none" else getattr(torch.nn.functional, activation)(sums)
    assert ((got - exact).abs() <= 2.5e-7 * sums.abs().clamp(min=1)).all()


def assert_right(driver, case):
    """The sums and the bias are exact, so all the error is the activation's."""
    (a, b), problem = case.operands(), case.problem
    a[: problem.batch if case.geometry.a_batch else 1] /= 64
    bias = (values(problem.n) * 16).round() / 16 if problem.has_bias else None
    for answer in driver.run(case, a, b, bias):
        assert answer.status == 0
        assert_accurate(answer.out, in_float64(a, b, bias), problem.activation)


def activated(driver, points, activation):
    problem = MatmulProblem(1, len(points), 1, epilogue=activation)
    case = Case(problem, blueprint_of(driver.tile), problem.geometry)
    return driver.run(case, torch.ones(1, 1), points)[0].out[0]


@settings(max_examples=20)
@given(data=st.data(), epilogue=st.sampled_from(EPILOGUES[1:]))
def test_any_case_is_right_and_touches_nothing_past_an_edge(driver, data, epilogue):
    case = data.draw(cases(driver.tile))
    assert_right(driver, replace(case, problem=replace(case.problem, epilogue=epilogue)))


@pytest.mark.parametrize("splits", [1, 3])
def test_it_is_applied_once_over_blocks_shares_and_batches(driver, splits):
    blueprint = blueprint_of(driver.tile, partition=Size(2, 1, 2), shares=Size(2, 2, splits))
    for epilogue in EPILOGUES[1:]:
        problem = MatmulProblem(13, 83, 101, batch=2, epilogue=epilogue)
        assert_right(driver, Case(problem, blueprint, problem.geometry))


@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_an_activation_is_accurate_over_all_of_fp32(driver, activation):
    far = torch.logspace(-38, 38, 2000)
    points = torch.cat([torch.linspace(-8, 8, 20001), torch.linspace(-110, 110, 2001), far, -far])
    got = activated(driver, points, activation)
    assert_accurate(got, points.double(), activation)
    near = (points.abs() < 3) & (points.abs() > 1e-30)
    exact = getattr(torch.nn.functional, activation)(points[near].double())
    torch.testing.assert_close(got[near].double(), exact, rtol=6e-7, atol=0)


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu"])
def test_nan_and_infinities_come_out_as_in_torch(driver, activation):
    points = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, 3e38, -3e38, -torch.nan]).repeat(3)
    # In float64, since torch's fp32 GELU of infinity depends on the length of the tensor.
    expected = getattr(torch.nn.functional, activation)(points.double()).float()
    got = activated(driver, points, activation)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@needs_vectors
@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_eight_bit_inputs_are_refused_for_their_dtype(dtype):
    offered = selection.offer(CpuDevice(), MatmulProblem(8, 8, 8, dtype, scaling="row"))
    refusal = dict(offered.refusals)["cpu_gemm"]
    assert (refusal.cause, offered.candidates) == (Cause.DTYPE, ())
    assert f"not {dtype}" in refusal.reason
