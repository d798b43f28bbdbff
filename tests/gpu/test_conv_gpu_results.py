"""Convolutions give torch's answer, in the interpreter or on Gluon's stand-in."""

import json
from dataclasses import replace
from random import Random

import pytest
import torch
from typer.testing import CliRunner

from cubek import ConvProblem
from cubek.cli.run import cli
from cubek.core.blueprint import Schedule
from cubek.core.fields import EPILOGUES
from cubek.kernels import selection
from cubek.kernels.gpu.device import InterpreterDevice
from cubek.ops.conv.fields import FORMATS, PASSES
from tests.gpu.conv_cases import by_torch, check, sized
from tests.gpu.cubek_names import CONVOLUTIONS

pytestmark = [pytest.mark.torch, pytest.mark.triton, pytest.mark.usefixtures("one_torch_thread")]

DEVICE = InterpreterDevice()
SPEC = "input=1x8x4x5,weight=12x8x2x1,padding=1"
# One of each way to load, in turn.
LOADERS = ("conv_pipelined", "conv_double_tma_cmma", "simple_async_cyclic_mma", "conv_unit")
WINDOWS = ("usual", "strided", "whole input", "wide padding", "same")


def drawn_axis(rng, window, most_taps):
    """Size, taps, stride, padding and dilation."""
    taps, dilation = rng.randint(1, most_taps), rng.choice([1, 1, 2])
    span = (taps - 1) * dilation + 1
    if window == "whole input":
        return most_taps, most_taps, rng.randint(1, 2), 0, 1
    if window == "wide padding":
        return rng.randint(1, 2), taps, rng.randint(2, 3), span + 1, dilation
    stride = rng.randint(2, 3) if window == "strided" else 1
    return span + rng.randint(0, 3), taps, stride, rng.randint(0, span // 2), dilation


def drawn_problem(seed, pass_, dtype, depthwise=False):
    rng, window = Random(f"{seed} {pass_}"), WINDOWS[seed % len(WINDOWS)]
    rank = 1 + seed % 3
    axes = [drawn_axis(rng, window, 3 if axis < 2 and rank < 3 else 2) for axis in range(rank)]
    sizes, taps, stride, padding, dilation = zip(*axes, strict=True)
    groups = rng.choice([3, 8]) if depthwise else rng.choice([1, 1, 2])
    channels = 1 if depthwise else (1, 3, 8, 3, 1, 20, 3)[seed % 7]
    filters = rng.choice([1, 1, 2] if depthwise else [1, 5, 16])
    return ConvProblem(
        (rng.randint(1, 2), groups * channels, *sizes),
        (groups * filters, channels, *taps),
        dtype,
        stride=stride,
        padding="same" if window == "same" else padding,
        dilation=dilation,
        groups=groups,
        layout=FORMATS[seed // 4 % 2],
        weight_layout=rng.choice(["same", "same", *FORMATS]),
        pass_=pass_,
        epilogue=rng.choice(EPILOGUES),
    )


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("seed", range(10))
def test_any_convolution_is_torchs(seed, pass_):
    strategy = LOADERS[seed % len(LOADERS)]
    dtype = "fp32" if strategy == "conv_unit" else ("fp16", "bf16")[seed % 3 == 0]
    problem = drawn_problem(seed, pass_, dtype)
    check(DEVICE, problem, sized(DEVICE, problem, strategy))


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("seed", range(2, 7))
def test_any_depthwise_convolution_is_torchs(seed, pass_):
    problem = drawn_problem(seed, pass_, ("fp32", "fp16")[seed % 2], depthwise=True)
    block = (32, 1, 32) if pass_ == "weight_grad" else (32, 32, 3)
    check(DEVICE, problem, sized(DEVICE, problem, "conv_depthwise", block))


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(
    "placement",
    [
        {"split_k": 2},
        {"split_k": 2, "atomic": True},
        {"schedule": Schedule.PERSISTENT},
        {"schedule": Schedule.STREAM_K},
    ],
    ids=["split", "atomic", "persistent", "stream-K"],
)
def test_work_that_is_shared_out_adds_up(placement, pass_):
    device = InterpreterDevice()
    device.hardware = replace(device.hardware, workers=2)
    problem = ConvProblem(
        (2, 24, 71), (40, 24, 3), "fp16", stride=2, padding=1, pass_=pass_, epilogue="bias_relu"
    )
    check(device, problem, sized(device, problem, "conv_pipelined", **placement))


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("layout", FORMATS)
@pytest.mark.parametrize("strategy", LOADERS[:2])
def test_a_cut_stage_is_finished_in_strips(strategy, layout, pass_):
    device = InterpreterDevice()
    device.hardware = replace(device.hardware, workers=5)
    problem = ConvProblem(
        (2, 72, 35), (72, 72, 3), "fp16", padding=1, layout=layout, pass_=pass_, epilogue="bias"
    )
    blueprint = sized(device, problem, strategy, (128, 128, 32), schedule=Schedule.STREAM_K)
    check(device, problem, blueprint)


def test_a_nan_in_a_first_layer_reaches_only_the_outputs_whose_windows_hold_it():
    """Loading two pixels at once would multiply one past the window by zero."""
    problem = ConvProblem((1, 3, 24), (8, 3, 7), "fp16", stride=2, padding=3)
    x, weight, out = (torch.ones(each.shape, dtype=torch.float16) for each in problem.pass_tensors)
    x[0, 0, 4] = x[0, 2, 19] = torch.nan
    blueprint = sized(DEVICE, problem, "conv_pipelined")
    selection.prepare(DEVICE, problem, blueprint, problem.geometry)(x, weight, out=out)
    assert torch.equal(out.isnan(), by_torch(problem, x, weight, None).isnan())


def run_command(*arguments):
    options = ["--device", "interpreter", "--dtype", "fp16", "--json"]
    done = CliRunner().invoke(cli, ["conv", SPEC, *arguments, *options], catch_exceptions=False)
    assert done.exit_code == 0
    return json.loads(done.stdout)


@pytest.mark.parametrize("strategy", CONVOLUTIONS)
def test_each_of_the_eighteen_gives_torchs_answer_through_the_command(strategy):
    ran = run_command("--strategy", strategy)
    assert (ran["strategy"], ran["error"] < 5e-4) == (strategy, True)


def test_a_forced_convolution_is_shown_by_its_algorithm(tmp_path):
    problem = ConvProblem((1, 8, 4), (8, 8, 1), "fp16")
    blueprint = sized(DEVICE, problem, "simple_sync_cyclic_mma")
    (tmp_path / "blueprint.json").write_text(json.dumps(blueprint.to_json()))
    ran = run_command("--blueprint", str(tmp_path / "blueprint.json"))
    assert (ran["strategy"], ran["error"] < 5e-4) == ("simple_sync_cyclic_forced", True)
    with pytest.raises(ValueError, match="--strategy simple_sync_cyclic_cmma"):
        run_command("--strategy", "simple_sync_cyclic_forced")
