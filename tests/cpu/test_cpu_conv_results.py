"""The CPU's convolutions against torch in float64, through the launcher that serves them."""

from dataclasses import replace
from random import Random

import pytest
import torch

from cubek.core.errors import Refusal
from cubek.core.tiling import Size
from cubek.kernels import selection
from cubek.kernels.cpu.device import CpuDevice
from cubek.ops.conv.cpu.depthwise import DepthwiseTile
from cubek.ops.conv.fields import FORMATS
from cubek.ops.conv.problem import ConvProblem
from tests.cpu.conv_cases import (
    assert_convolves,
    cases_for,
    conv_blueprint,
    depthwise_blueprint,
    form_name,
    launched,
    operands_of,
    random_problem,
    small_tiles,
    sums_in_float64,
)
from tests.cpu.gemm_cases import HOST_ISAS, needs_vectors

pytestmark = [pytest.mark.torch, needs_vectors, pytest.mark.usefixtures("one_torch_thread")]

each_form = pytest.mark.parametrize("tile", small_tiles(HOST_ISAS[:1]), ids=form_name)


def layer_for(tile, shares):
    """A fused problem that `tile` can run, and a blueprint that cuts it into `shares`."""
    depthwise = isinstance(tile, DepthwiseTile)
    groups = 40 if depthwise else 1
    problem = ConvProblem(
        (2, 40, 9, 19), (40, 40 // groups, 3, 3), padding=1, groups=groups,
        layout="channels_last", epilogue="bias",
    )  # fmt: skip
    return problem, (depthwise_blueprint if depthwise else conv_blueprint)(tile, shares=shares)


@each_form
def test_any_convolution_is_exact_and_in_its_memory_format(tile):
    cases = [case for case in cases_for(tile, 250) if case[0].is_fused]  # so one library serves
    for problem, blueprint in cases:
        operands = operands_of(problem)
        got = launched(problem, blueprint, *operands)
        assert got.stride() == problem.tensors[2].strides
        assert_convolves(got, problem, operands, blueprint)


@each_form
def test_the_bits_of_a_result_do_not_depend_on_the_threads(tile):
    problem, blueprint = layer_for(tile, Size(3, 2, 2))
    generator = torch.Generator().manual_seed(0)
    operands = [each.normal_(generator=generator) for each in operands_of(problem)]
    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(launched(problem, blueprint, *operands))
    assert all(torch.equal(results[0], result) for result in results[1:])
    exact = sums_in_float64(problem, *operands)
    torch.testing.assert_close(results[0].double(), exact, rtol=0, atol=1e-4)


@each_form
def test_a_nan_reaches_only_the_outputs_whose_windows_hold_it(tile):
    problem, blueprint = layer_for(tile, Size(1, 1, 1))
    x, weight, bias = operands_of(problem)
    x[0, -1, 4, -1] = x[1, 0, 0, 0] = torch.nan  # in memory, each is beside another row's padding
    got = launched(problem, blueprint, x, weight, bias)
    assert torch.equal(got.isnan(), sums_in_float64(problem, x, weight, bias).isnan())


@pytest.mark.parametrize("layout", FORMATS)
@pytest.mark.parametrize(
    ("weight", "groups"),
    [((64, 64, 1, 1), 1), ((64, 64, 3, 3), 1), ((64, 1, 3, 3), 64)],
    ids=["pointwise", "3x3", "depthwise"],
)
def test_a_borrowed_blueprint_runs_whatever_its_requirements_admit(layout, weight, groups):
    device, rng = CpuDevice(), Random(0)
    tuned = ConvProblem((1, 64, 28, 28), weight, groups=groups, layout=layout)
    blueprint = selection.infer(device, tuned, "conv_auto")
    depthwise, admitted = blueprint.strategy == "cpu_depthwise", 0
    for _ in range(150):
        problem = random_problem(rng, depthwise=depthwise and rng.random() < 0.7, fused=False)
        for each in (problem, replace(problem, layout=layout, weight_layout="same")):
            if isinstance(blueprint.refusal(each, device.hardware), Refusal):
                continue
            operands, admitted = operands_of(each), admitted + 1
            assert_convolves(launched(each, blueprint, *operands), each, operands, blueprint)
    assert admitted >= 10
