"""Teams, clusters, tensor memory, swapped operands and reductions in the launch, interpreted."""

from dataclasses import replace

import pytest
import torch
from triton.runtime import interpreter

from cubek import ConvProblem, MatmulProblem
from cubek.kernels import selection
from cubek.kernels.gpu.launches import plan_launches
from tests.gpu import conv_cases
from tests.gpu.arrangements import (
    BOXED,
    CASES,
    CLUSTER,
    EARLY,
    GATHERED,
    PING_PONG,
    STAYS,
    STREAM,
    Case,
    needs,
    needs_clusters,
    reuse_scratch,
    small,
)

pytestmark = [pytest.mark.torch, pytest.mark.triton, pytest.mark.usefixtures("one_torch_thread")]


@pytest.mark.parametrize("name", CASES)
def test_each_arrangement_is_right(name):
    if name == "fnuz":  # an older interpreter has no such type; its compile is tested on every one
        needs((3, 8, 0))
    assert CASES[name].fault() is None


LAYER = ConvProblem(
    (2, 8, 9, 10), (136, 8, 2, 2), "fp16", padding=1, layout="channels_last", epilogue="bias"
)
POINTWISE = ConvProblem((2, 40, 9, 10), (136, 40, 1, 1), "bf16", layout="channels_last")
BACKWARD = ConvProblem(
    (2, 136, 9, 10), (8, 136, 2, 2), "fp16", layout="channels_last", pass_="data_grad"
)
FILTERS = replace(LAYER, pass_="weight_grad")
STRIDED = replace(BACKWARD, stride=(2, 3))
CONTIGUOUS = ConvProblem((2, 8, 9, 10), (136, 8, 2, 2), "fp16")


@pytest.mark.parametrize(
    ("card", "problem", "strategy", "block", "planes", "knobs", "placement"),
    [
        ("h100", LAYER, "tma", (128, 128, 32), 8, {}, BOXED | EARLY),
        (
            "h100",
            replace(LAYER, weight=(40, 8, 2, 2), input=(3, 8, 7, 15)),
            "tma",
            (128, 64, 32),
            8,
            {},
            STREAM,
        ),
        ("h100", POINTWISE, "tma", (64, 128, 32), 4, PING_PONG, BOXED),
        ("h100", BACKWARD, "tma", (128, 128, 32), 8, CLUSTER, BOXED),
        ("h100", STRIDED, "tma", (64, 128, 32), 4, PING_PONG, STAYS),
        ("h100", CONTIGUOUS, "async_cyclic", (128, 128, 32), 8, {}, GATHERED),
        ("h100", FILTERS, "tma", (128, 64, 32), 8, {}, GATHERED),
        ("h100", FILTERS, "tma", (64, 128, 32), 8, {}, STREAM),
        ("b200", LAYER, "tma", (128, 128, 32), 4, CLUSTER, BOXED),
        ("b200", STRIDED, "tma", (128, 128, 32), 4, {}, STAYS),
        ("b200", CONTIGUOUS, "async_cyclic", (128, 128, 32), 4, {}, GATHERED),
    ],
    ids=str,
)
def test_convolutions_take_them_too(card, problem, strategy, block, planes, knobs, placement):
    needs_clusters(knobs)
    device, name = small(card), f"specialized_{strategy}_cmma"
    blueprint = conv_cases.sized(device, problem, name, block, planes, knobs, **placement)
    conv_cases.check(device, problem, blueprint)


@pytest.mark.parametrize("strategy", ["specialized_tma_cmma", "conv_pipelined"])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_convolution_of_few_pixels_swaps_its_operands(strategy, layout):
    problem = ConvProblem((1, 64, 4, 5), (72, 64, 2, 2), "fp16", layout=layout)
    device = small("h100")
    offered = (each.blueprint for each in selection.offer(device, problem, strategy).candidates)
    conv_cases.check(device, problem, next(each for each in offered if "swapped" in each.knobs))


def test_the_splits_are_added_in_one_order_whichever_ends_last(monkeypatch):
    problem = MatmulProblem(5, 24, 200, "fp32")
    placement = {"split_k": 5, "in_launch": True}
    launch = Case("h100", problem, "matmul_pipelined", (16, 16, 16), 2, {}, placement).launch()
    a, b = torch.randn(5, 200), torch.randn(200, 24)
    forwards, builder = launch(a, b), interpreter.InterpreterBuilder
    start = builder.set_grid_idx
    monkeypatch.setattr(
        builder, "set_grid_idx", lambda self, x, y, z: start(self, (3 * x + 1) % 10, y, z)
    )
    assert torch.equal(launch(a, b), forwards)
    torch.testing.assert_close(forwards, a @ b, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("byte", [0, 1, 255])
def test_a_ticket_works_in_memory_that_held_anything_and_again_after_that(monkeypatch, byte):
    reuse_scratch(monkeypatch, byte)
    assert CASES["swapped plain"].fault() is None


def test_a_reduction_in_the_launch_takes_no_other_launch():
    case, device = CASES["swapped"], small("h100")
    geometry = case.problem.geometry
    launches = plan_launches(device.hardware, case.problem, case.blueprint(device), geometry)
    assert (launches.steps, launches.zeroed) == ([launches.multiply], False)
