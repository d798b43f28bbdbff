"""Grouped products and layers of experts on the interpreter, against the check and odd routings."""

from dataclasses import replace

import pytest
import torch

from cubek.autotune.measure.checker import Checker
from cubek.kernels import selection
from cubek.kernels.gpu.device import InterpreterDevice
from cubek.ops.grouped import check as grouped_check
from cubek.ops.grouped.experts import check as experts_check
from cubek.ops.grouped.experts.problem import ExpertsProblem
from cubek.ops.grouped.problem import GroupedProblem
from tests.gpu.ragged_blueprints import down, ragged

pytestmark = [pytest.mark.torch, pytest.mark.triton]

STAYS = {"stays": True}
EARLY = {"dependent_launch": True}
TALL = {"block": (64, 32, 32), "planes": 4}
SWAPPED = {"block": (16, 64, 32), "planes": 4, "swapped": True}
INT4 = {"weight_format": "int4", "group_size": 32}


def grouped(dtype="bf16", sizes=(70, 40, 72, 4), **fields):
    return GroupedProblem(*sizes, dtype, **fields)


def layer(dtype="bf16", sizes=(9, 40, 24, 3, 2), **fields):
    return ExpertsProblem(*sizes, dtype, **fields)


def launch_of(problem, transport="pipelined", **settings):
    device = InterpreterDevice()
    device.hardware = replace(device.hardware, workers=2)
    blueprint = ragged(device, problem, transport, **settings)
    return selection.prepare(device, problem, blueprint, problem.geometry)


@pytest.mark.parametrize(
    ("problem", "transport", "settings"),
    [
        (grouped(b_layout="col"), "tma", STAYS | EARLY),
        (grouped("fp16"), "tma", TALL | STAYS),
        (grouped("fp32", (37, 35, 19, 3)), "pipelined", {}),
        (grouped(**INT4, zero_points=True), "pipelined", SWAPPED | STAYS),
        (grouped("fp32", weight_format="int8"), "pipelined", TALL | STAYS),
        (grouped(sizes=(70, 33, 20, 4), pass_="weight_grad"), "pipelined", STAYS | EARLY),
        (layer(epilogue="bias_silu"), "tma", STAYS | EARLY | down(tma=True, cubes_per_sm=1)),
        (layer("fp16", epilogue="bias_swigluoai", b_layout="row", interleaved=True), "tma", STAYS),
        (layer("fp32", (5, 19, 21, 3, 3), epilogue="gelu", b_layout="row"), "pipelined", STAYS),
        (layer(sizes=(9, 72, 40, 3, 2), **INT4, zero_points=True), "tma", SWAPPED | STAYS),
        (layer("fp16", epilogue="bias_relu", weight_format="int8"), "pipelined", STAYS),
        (layer(weight_format="mxfp4", group_size=32, interleaved=True), "pipelined", STAYS),
        (layer(weight_format="fp8", group_size=32), "pipelined", STAYS),
    ],
    ids=str,
)
def test_it_passes_the_check(problem, transport, settings):
    assert Checker(problem, "cpu").check(launch_of(problem, transport, **settings)).fault is None


def integers(operand, generator):
    values = torch.randint(-2, 3, (operand.elements,), generator=generator).float()
    return values.as_strided(operand.shape, operand.strides)


@pytest.mark.parametrize("pass_", ["forward", "weight_grad"])
@pytest.mark.parametrize("ends", [(-5, 30, 12, 2**31 - 1), (9, -(2**31), 9, 20), (0, 0, 0, 0)])
def test_each_end_is_held_between_the_one_before_and_the_last_row(pass_, ends):
    problem, generator = grouped("fp32", (40, 16, 16, 4), pass_=pass_), torch.Generator()
    a, b = (integers(each, generator) for each in problem.operands[:2])
    offs, size = torch.tensor(ends, dtype=torch.int32), problem.result.elements
    room = torch.full((3, size), torch.nan)
    out = launch_of(problem, **STAYS)(a, b, offs, out=room[1].view(problem.result.shape))
    assert torch.equal(out, grouped_check.reference(problem, torch.float32, a, b, offs))
    assert room[::2].isnan().all()


def test_a_choice_of_no_expert_adds_nothing_and_a_repeated_one_adds_twice():
    """The sort takes two strips of these choices, and so does the sum of each token's."""
    problem, generator = layer("fp32", (15, 16, 8, 9, 9), epilogue="relu"), torch.Generator()
    hidden, gate_up, downs = (integers(each, generator) for each in problem.operands[:3])
    named = torch.tensor([0, 2, 2, -1, 9, 2**32, -(2**32) + 1])
    index = named[torch.randint(len(named), (15, 9), generator=generator)]
    weights = torch.where((index == 0) | (index == 2), 0.5, torch.nan)
    operands = (hidden, gate_up, downs, index, weights, *[None] * 6)
    expected = experts_check.reference(problem, torch.float32, *operands)
    assert torch.equal(launch_of(problem, **STAYS, **down(cubes_per_sm=1))(*operands), expected)
