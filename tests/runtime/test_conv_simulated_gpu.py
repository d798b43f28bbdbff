"""Convolutions and their gradients served by the GPU kernels, through the interpreter."""

from dataclasses import replace

import pytest

import cubek
from cubek import ConvProblem
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.ops.conv.fields import PASSES
from tests.runtime.conv_operands import LAYER, all_passes, assert_is_torchs, tensors_of
from tests.runtime.tables import result

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.torch,
    pytest.mark.triton,
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]

ALL = (True, True, True)


@pytest.mark.parametrize(
    ("strategy", "problem"),
    [
        ("conv_pipelined", replace(LAYER, dtype="fp16", stride=2, epilogue="bias_relu")),
        ("conv_unit", ConvProblem((1, 4, 7), (6, 2, 2), groups=2, padding="same")),
        ("conv_depthwise", replace(LAYER, weight=(4, 1, 3, 3), groups=4, layout="channels_last")),
    ],
    ids=str,
)
def test_a_named_strategy_runs_every_pass(runs, monkeypatch, strategy, problem):
    monkeypatch.setattr("cubek.ops.conv.vendor.precision", lambda: "ieee")
    cubek.use(cubek.Table(), device="interpreter")
    assert_is_torchs(problem, tensors_of(problem, ALL), strategy)
    ran = [(run.problem.pass_, run.blueprint.strategy) for run in runs]
    assert ran == [(pass_, strategy) for pass_ in PASSES]


def test_each_pass_is_served_by_its_own_winner(runs):
    device, layer = find_device("interpreter"), replace(LAYER, dtype="bf16", layout="channels_last")
    won = [(each, selection.infer(device, each, "conv_pipelined")) for each in all_passes(layer)]
    entries = [result(device.hardware, *pair) for pair in won]
    cubek.use(cubek.Table([device.hardware], entries), device="interpreter")
    assert_is_torchs(layer, tensors_of(layer, ALL))
    assert runs == won
