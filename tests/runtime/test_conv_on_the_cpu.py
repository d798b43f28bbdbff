"""Convolutions served by our CPU kernels, whose gradients torch computes."""

from dataclasses import replace

import pytest
from hypothesis import given, settings

import cubek
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.ops.conv.fields import FORMATS
from cubek.runtime.single_run import rehearse
from tests.autotune.conv_cases import conv_problems
from tests.runtime.conv_operands import LAYER, assert_is_torchs, ours, serve, tensors_of
from tests.runtime.tables import table_of

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:Using padding='same'")]

ALL = (True, True, True)


@pytest.fixture(scope="module")
def blueprint():
    """One for every problem, since each register tile takes a second to compile."""
    inferred = selection.infer(find_device("cpu"), LAYER, "cpu_conv")
    return replace(inferred, knobs={**inferred.knobs, "pack": "ab"})


@settings(max_examples=60)
@given(problem=conv_problems(["fp32"], ["forward"]))
def test_results_and_gradients_are_torchs_in_values_and_format(runs, blueprint, problem):
    runs.clear()
    assert_is_torchs(problem, tensors_of(problem, ALL), blueprint)
    assert [run.problem.pass_ for run in runs] == ["forward"]


@pytest.mark.parametrize("layout", FORMATS)
def test_a_winner_serves_its_problem_and_a_nearby_one(runs, layout):
    tuned = replace(LAYER, layout=layout, epilogue="bias_relu")
    winner = selection.infer(find_device("cpu"), tuned, "cpu_conv")
    serve([tuned], blueprints=[winner])
    problems = [tuned, replace(tuned, input=(3, 4, 9, 7))]
    for problem in problems:
        assert_is_torchs(problem, tensors_of(problem, ALL))
    assert runs == [(problem, winner) for problem in problems]


@pytest.mark.parametrize("strategy", ["cpu_conv_phases", "cpu_depthwise", "cpu_gemm"])
def test_a_named_strategy_that_cannot_run_the_forward_pass_is_refused(strategy):
    with pytest.raises(cubek.Refusal, match=f"{strategy} cannot run"):
        ours(LAYER, *tensors_of(LAYER, ALL), strategy)


def test_a_rehearsal_takes_any_pass():
    device, gradient = find_device("cpu"), replace(LAYER, pass_="weight_grad")
    table = table_of("cpu", LAYER, selection.infer(device, LAYER, "cpu_conv"))
    for problem, served in ((LAYER, ("cpu_conv", "exact")), (gradient, ("vendor", "default"))):
        run = rehearse(device, problem, table, None, print)
        assert (run.plan.blueprint.strategy, run.plan.match, run.verdict.fault) == (*served, None)
    with pytest.raises(cubek.Refusal, match="forward"):
        rehearse(device, gradient, table, "cpu_conv", print)
