"""The check of a layer of experts catches each single fault, and its trials vary the routing."""

from dataclasses import replace
from functools import wraps

import pytest
import torch

from cubek import ExpertsProblem, GroupedProblem
from cubek.autotune.measure.checker import Checker
from cubek.autotune.measure.operands import arranged_calls, random_calls
from cubek.kernels.layouts import Rows
from cubek.ops.grouped import routings
from cubek.ops.grouped.experts.check import reference

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("one_torch_thread")]

SIZES = (24, 256, 128, 6, 2)
DENSE = ExpertsProblem(*SIZES, "bf16", epilogue="bias_silu")
INT4 = ExpertsProblem(*SIZES, "bf16", weight_format="int4", group_size=32, zero_points=True)
CLAMPED = ExpertsProblem(*SIZES, "fp16", epilogue="bias_swigluoai", interleaved=True)


def fault_with(problem, spoil, computed=None):
    def launch(*operands, out):
        copies = [None if each is None else each.clone() for each in operands]
        spoil(copies)
        return out.copy_(reference(computed or problem, out.dtype, *copies))

    return Checker(problem, "cpu").check(launch).fault


def one(place, index, change):
    def spoil(operands):
        operands[place][index] = change(operands[place][index])

    return spoil


def to_tf32(place):
    return lambda operands: operands[place].view(torch.int32).bitwise_and_(-(2**13))


@pytest.mark.parametrize("problem", [DENSE, INT4, CLAMPED, replace(INT4, dtype="fp16")], ids=str)
def test_the_right_result_passes(problem):
    assert fault_with(problem, lambda operands: None) is None


@pytest.mark.parametrize(
    ("problem", "spoil"),
    [
        (DENSE, one(1, (0, 255, slice(200, 204)), torch.zeros_like)),
        (DENSE, one(2, (0, slice(124, 128), 7), torch.zeros_like)),
        (DENSE, one(3, (6, 0), lambda expert: expert + 1)),
        (DENSE, one(4, (0, 1), torch.zeros_like)),
        (DENSE, one(5, 0, lambda bias: bias.roll(1))),
        (DENSE, one(6, (0, 9), lambda bias: bias + 1)),
        (DENSE, lambda operands: operands[3].clamp_(0, 5)),
        (INT4, one(7, (130, 3), lambda scale: 2 * scale)),
        (INT4, one(8, (130, 3), lambda zero: zero + 1)),
        (INT4, one(9, (5, 2), lambda scale: 2 * scale)),
        (INT4, one(10, (5, 2), lambda zero: zero + 1)),
        (ExpertsProblem(*SIZES), to_tf32(0)),
    ],
)
def test_one_wrong_term_choice_bias_or_scale_is_caught(problem, spoil):
    assert fault_with(problem, spoil)


@pytest.mark.parametrize(
    "fields", [{"epilogue": "gelu"}, {"epilogue": "relu"}, {"interleaved": True}]
)
def test_another_gate_is_caught(fields):
    problem = ExpertsProblem(*SIZES, "bf16")
    assert fault_with(problem, lambda operands: None, ExpertsProblem(*SIZES, "bf16", **fields))


def test_the_checks_routing_has_an_empty_expert_and_an_overloaded_one():
    counts = torch.bincount(routings.lopsided(ExpertsProblem(64, 8, 8, 16, 2)).flatten())
    assert counts[1] == 0 and counts[0] >= 32


@pytest.mark.parametrize(("skew", "least", "most"), [(0, 1, 1.5), (0.5, 3, 5), (1.2, 7, 16)])
def test_timed_routings_differ_and_are_as_skewed_as_the_problem_says(skew, least, most):
    drawn = routings.typical(ExpertsProblem(2048, 8, 8, 64, 4, skew=skew))
    counts = torch.stack([torch.bincount(each.flatten(), minlength=64) for each in drawn])
    assert least <= float(counts.amax(1).float().mean()) / 128 <= most
    assert len(counts.argmax(1).unique()) > 4
    assert all(len(set(token)) == 4 for token in drawn[0].tolist())


def test_timed_calls_share_one_packed_copy_of_a_stack():
    problem = GroupedProblem(8, 16, 32, 4, weight_format="int4")
    calls = [operands for operands, _ in random_calls(problem, "cpu")]
    ready = arranged_calls(problem, Rows("int4"), calls)
    assert {each[1].data_ptr() for each in ready} == {ready[0][1].data_ptr()}
    assert ready[0][1].shape == (64, 16) and len({tuple(each[2].tolist()) for each in ready}) > 4


def test_a_launch_that_waits_for_the_host_is_timed_without_a_graph(monkeypatch):
    from cubek.autotune.measure.timers import timer_for
    from cubek.kernels.discovery import find_device
    from cubek.kernels.gpu.device import StandInCard
    from cubek.kernels.vendor import vendor_for

    problem, captured = GroupedProblem(8, 16, 32, 4), []
    monkeypatch.setattr(StandInCard, "capture", lambda _, work: captured.append(work) or float)
    timer, vendor = timer_for(find_device("stand-in"), problem), vendor_for(problem)
    waiting = wraps(vendor)(lambda *operands, **out: vendor(*operands, **out))
    waiting.waits_for_host = lambda device: True
    assert timer.sampler(waiting)() > 0 and not captured
    timer.sampler(vendor)
    assert len(captured) == 1
