"""The CPU's grouped kernels under the sweep's own check, at ragged sizes and any blocking."""

import random
from dataclasses import replace

import pytest
import torch

from cubek import Blueprint, ExpertsProblem, GroupedProblem, Refusal
from cubek.autotune.measure.checker import Checker
from cubek.autotune.measure.operands import random_operands
from cubek.core.tiling import Size, TilingScheme
from cubek.kernels import selection
from cubek.kernels.cpu.compiler import ISAS
from cubek.kernels.cpu.device import CpuDevice
from cubek.ops.grouped.experts.problem import EPILOGUES
from tests.cpu.gemm_cases import HOST_ISAS, needs_vectors

pytestmark = [pytest.mark.torch, needs_vectors]

SIZES = (1, 3, 7, 16, 17, 40, 70, 130)
INT4 = {"weight_format": "int4", "group_size": 32, "zero_points": True}
# The type, the weight's fields, and what the tile's vectors run along or where it decodes.
BUILDS = [
    ("fp32", {}, "k"),
    ("bf16", {}, "n"),
    ("bf16", INT4, "registers"),
    ("fp32", {"weight_format": "mxfp4", "group_size": 32}, "cache"),
]


def sketch(op, isa, way, draw):
    lanes, threads = ISAS[isa].lanes, Size(1, draw.choice((1, 2, 5)), 1)
    partition = Size(draw.randint(1, 3), draw.randint(1, 3), draw.choice((1, 2, 32)))
    if way in "kn":
        tile = Size(2, 3, lanes) if way == "k" else Size(2, lanes, 1)
        name, knobs = f"cpu_{op}", {"pack": draw.choice(("a", "ab"))}
    else:
        tile = Size(2, 2 * lanes, 8)
        name, knobs = f"cpu_{op}_packed", {"decode": way, "fetch": 1, "panel": 32}
    tiling = TilingScheme(tile, partition, threads)
    return Blueprint(op=op, strategy=name, tiling=tiling, knobs={"isa": isa, **knobs})


def some_problem(op, dtype, weight, draw):
    width = (lambda: 16 * draw.randint(1, 6)) if weight else lambda: draw.choice(SIZES)
    groups, rows = draw.choice((1, 3, 9)), draw.choice(SIZES)
    fields = {"b_layout": draw.choice(("row", "col")), **weight}
    if op == "grouped":
        pass_ = "forward" if weight else draw.choice(("forward", "weight_grad"))
        return GroupedProblem(
            rows, width(), draw.choice(SIZES), groups, dtype, pass_=pass_, **fields
        )
    fields |= {"epilogue": draw.choice(EPILOGUES), "interleaved": draw.random() < 0.5}
    return ExpertsProblem(rows, width(), width(), groups, min(groups, 2), dtype, **fields)


@pytest.mark.parametrize("op", ["grouped", "experts"])
@pytest.mark.parametrize("turn", range(len(BUILDS)))
def test_any_blocking_of_any_problem_passes_the_check(op, turn):
    (dtype, weight, way), draw, passed = BUILDS[turn], random.Random(turn), 0
    isa = HOST_ISAS[(turn + (op == "experts")) % len(HOST_ISAS)]
    while passed < 14:
        problem, blueprint = some_problem(op, dtype, weight, draw), sketch(op, isa, way, draw)
        try:
            launch = selection.prepare(CpuDevice(), problem, blueprint, problem.geometry)
        except Refusal as refusal:
            assert "needs b_layout" in str(refusal)
            continue
        assert Checker(problem, "cpu").check(launch).fault is None, (problem, str(blueprint))
        passed += 1


def launch_of(problem, threads=2):
    blueprint = sketch(problem.op, HOST_ISAS[0], "k", random.Random(0))
    tiling = replace(blueprint.tiling, stage=Size(1, threads, 1))
    blueprint = replace(blueprint, tiling=tiling, knobs=blueprint.knobs | {"pack": "ab"})
    return selection.prepare(CpuDevice(), problem, blueprint, problem.geometry)


def test_a_layer_gives_the_same_bits_on_any_number_of_threads():
    problem = ExpertsProblem(70, 96, 40, 9, 3)
    operands, before = random_operands(problem, "cpu"), torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        alone, *others = (launch_of(problem, threads)(*operands) for threads in (1, 2, 3, 8))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(alone, each) for each in others)


def test_offsets_that_fall_or_pass_the_end_are_clamped():
    problem = GroupedProblem(12, 5, 7, 4)
    a, b, *_ = random_operands(problem, "cpu")
    wild, tame = (torch.tensor(ends).int() for ends in ([-3, 9, 4, 2**30], [0, 9, 9, 12]))
    launch = launch_of(problem)
    assert torch.equal(launch(a, b, wild, None, None), launch(a, b, tame, None, None))


def test_a_weights_gradient_over_more_rows_than_are_kept_packed():
    problem = GroupedProblem(2**19, 3, 4, 1, pass_="weight_grad")
    assert Checker(problem, "cpu").check(launch_of(problem)).fault is None


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (GroupedProblem(8, 24, 32, 2, weight_format="int8"), "16 columns at a time"),
        (ExpertsProblem(8, 32, 8, 2, 1, weight_format="int8"), "16 columns at a time"),
    ],
)
def test_a_quantized_stack_whose_matrices_share_a_strip_is_refused(problem, reason):
    offer = selection.offer(CpuDevice(), problem)
    assert not offer.candidates and any(reason in str(why) for _, why in offer.refusals)
