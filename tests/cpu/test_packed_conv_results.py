"""`cpu_conv_packed` and `cpu_winograd` on every instruction set, at ragged sizes."""

import math
from dataclasses import replace
from random import Random

import pytest
import torch

from cubek import Blueprint, ConvProblem, Refusal
from cubek.autotune.measure.checker import Checker
from cubek.autotune.measure.operands import random_operands
from cubek.core.fields import EPILOGUES
from cubek.core.tiling import Size, TilingScheme
from cubek.kernels import selection
from cubek.kernels.cpu.device import CpuDevice
from cubek.kernels.cpu.filters import Filters
from cubek.kernels.layouts import arranged, layout_of, reading
from cubek.ops.conv.check import reference
from cubek.ops.conv.cpu import ROUTINES
from tests.cpu.conv_cases import edge_problems, random_problem
from tests.cpu.gemm_cases import HOST_ISAS, needs_vectors
from tests.cpu.packed_driver import built, fenced_launch
from tests.runtime.tables import table_of

pytestmark = [pytest.mark.torch, needs_vectors, pytest.mark.usefixtures("one_torch_thread")]

CONSTANT = {"layout": "channels_last", "out_layout": "auto", "weight_format": "packed"}
USUAL = ConvProblem(
    (2, 67, 11, 10), (40, 67, 3, 3), padding=1, epilogue="bias", residual=True, **CONSTANT
)


def sketch(isa, sums, tile=(3, 16), slivers=2, chunks=1, shares=(1, 2)):
    tiling = TilingScheme(Size(*tile, 8), Size(slivers, 1, chunks), Size(*shares, 1))
    strategy = "cpu_conv_packed" if sums == "direct" else "cpu_winograd"
    return Blueprint(op="conv", strategy=strategy, tiling=tiling, knobs={"isa": isa, "sums": sums})


def three_by_three(rng):
    channels, padding = rng.choice([64, 67, 88]), (rng.randint(0, 3), rng.randint(0, 1))
    return ConvProblem(
        (rng.randint(1, 2), channels, rng.randint(3, 13), rng.randint(3, 13)),
        (rng.choice([1, 16, 32, 37]), channels, 3, 3),
        padding=padding, extra_padding=rng.randint(0, 1), epilogue=rng.choice(EPILOGUES),
    )  # fmt: skip


@pytest.mark.parametrize(
    ("isa", "sums", "dtype", "tile", "count"),
    [
        ("avx512", "direct", "fp32", (8, 16), 30),
        ("avx512", "f4", "bf16", (3, 32), 8),
        ("avx2", "direct", "bf16", (4, 16), 20),
        ("avx2", "f2", "fp32", (3, 16), 8),
        ("neon", "direct", "fp16", (3, 16), 4),
        ("neon", "f4", "fp32", (3, 16), 3),
    ],
)
def test_any_sizes_and_blocks_pass_the_check_and_stay_inside_their_tensors(
    isa, sums, dtype, tile, count, tmp_path
):
    rng = Random(isa + sums)
    command = built(replace(USUAL, dtype=dtype), sketch(isa, sums, tile), tmp_path)
    edges = edge_problems()[:7] if sums == "direct" and count > 7 else []
    draw = random_problem if sums == "direct" else three_by_three
    for drawn in (*edges, *(draw(rng) for _ in range(count - len(edges)))):
        problem = replace(drawn, dtype=dtype, residual=rng.random() < 0.5, **CONSTANT)
        blocks = rng.choice([1, 2, 50]), rng.choice([1, 2, 5, 64])
        blueprint = sketch(isa, sums, tile, *blocks, (rng.randint(1, 3), rng.randint(1, 2)))
        layout = Filters(*ROUTINES[blueprint.strategy].filters(problem, blueprint))
        launch = reading(layout, fenced_launch(command, problem, blueprint))
        assert Checker(problem, "cpu").check(launch).fault is None, (problem, blueprint)


def test_a_depthwise_weight_is_laid_out_for_its_own_kernel():
    problem = replace(USUAL, weight=(134, 1, 3, 3), groups=67, residual=False)
    blueprint = selection.infer(device := CpuDevice(), problem, "conv_auto")
    launch = selection.prepare(device, problem, blueprint, problem.geometry)
    assert blueprint.strategy == "cpu_depthwise" and layout_of(launch)
    assert Checker(problem, "cpu").check(launch).fault is None
    with pytest.raises(Refusal, match="no residual"):
        selection.force(device, replace(problem, residual=True), blueprint)


def prepared(problem, sums):
    blueprint = sketch(HOST_ISAS[-1], sums)
    return selection.prepare(CpuDevice(), problem, blueprint, problem.geometry)


@pytest.mark.parametrize("sums", ["direct", "f4"])
def test_what_is_not_finite_reaches_only_the_outputs_that_read_it(sums):
    problem = replace(USUAL, epilogue="bias_relu")
    launch, (x, *others) = prepared(problem, sums), random_operands(problem, "cpu")
    x[0, 3, 4, 4], x[0, 19, 10, 9], x[1, 0, 0, 5] = math.nan, math.inf, -math.inf
    expected = reference(problem, torch.float32, x, *others)
    assert int(expected.isnan().sum()) == 9 * 40 and expected.isinf().any()
    # The residual's own memory may take the result.
    found = launch(*arranged(layout_of(launch), (x, *others)), out=others[-1])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize("sums", ["direct", "f4"])
def test_threads_that_help_each_other_give_the_same_bits(sums):
    problem = replace(USUAL, input=(1, 64, 24, 24), weight=(80, 64, 3, 3))
    launch, results, checker = prepared(problem, sums), [], Checker(problem, "cpu")

    def recorded(*operands, out):
        results.append(launch(*operands, out=out).clone())

    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        assert checker.measure_error(reading(launch.layout, recorded)).fault is None
    assert all(torch.equal(results[0], each) for each in results)


@pytest.mark.parametrize(
    ("fields", "sums", "tile", "reason"),
    [
        ({"weight_format": "", "residual": False}, "direct", (3, 16), "laid out ahead"),
        ({"stride": 2}, "f2", (3, 16), "no stride"),
        ({"input": (1, 8, 5, 5), "weight": (8, 8, 3, 3)}, "f2", (3, 16), "16 input channels"),
        ({"input": (1, 32, 5, 5), "weight": (8, 32, 3, 3)}, "f4", (3, 16), "64 input channels"),
        ({}, "f3", (3, 16), "two knobs"),
        ({}, "direct", (2, 16), "3 to 8 rows"),
        ({}, "direct", (8, 64), "does not hold"),
    ],
)
def test_what_it_cannot_run_is_refused_with_the_reason(fields, sums, tile, reason):
    with pytest.raises(Refusal, match=reason):
        selection.force(CpuDevice(), replace(USUAL, **fields), sketch(HOST_ISAS[-1], sums, tile))


def test_a_winner_is_not_lent_to_a_layer_with_too_few_channels_for_it():
    table = table_of("cpu", USUAL, selection.force(CpuDevice(), USUAL, sketch(HOST_ISAS[-1], "f4")))
    more, fewer = (USUAL.with_extents((2, channels, 11, 10, 40)) for channels in (64, 60))
    assert not table.lookup(more).blueprint.is_vendor
    assert table.lookup(fewer).blueprint.is_vendor


@pytest.mark.parametrize(
    ("channels", "side", "sums"), [(64, 56, "f4"), (256, 14, "f2"), (512, 4, "direct")]
)
def test_the_estimate_weighs_fewer_products_against_a_larger_weight(channels, side, sums):
    problem = replace(USUAL, input=(1, channels, side, side), weight=(channels, channels, 3, 3))
    device = CpuDevice(replace(CpuDevice().hardware, l2_bytes=2**20))
    assert selection.infer(device, problem, "conv_auto").knobs["sums"] == sums
