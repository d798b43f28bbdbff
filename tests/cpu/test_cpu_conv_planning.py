"""The CPU's candidates for a convolution, their scratch memory, and blueprints from outside."""

from dataclasses import replace
from itertools import product
from random import Random

import pytest

from cubek.core.blueprint import Blueprint, Requirements
from cubek.core.errors import Cause, Refusal
from cubek.core.mapping import CubeOrder, OrderKind
from cubek.core.tiling import Size
from cubek.kernels import selection
from cubek.kernels.cpu.compiler import ELEMENTS
from cubek.kernels.cpu.device import CpuDevice, probe
from cubek.ops.conv.cpu import ROUTINES
from cubek.ops.conv.fields import FORMATS
from cubek.ops.conv.problem import ConvProblem
from cubek.workloads.sources import read_source
from tests.cpu.conv_cases import conv_blueprint, depthwise_blueprint, random_problem, small_tiles

pytestmark = pytest.mark.torch

FEATURES = [("avx512", "avx2"), ("avx2",), ("neon",)]
ALONG_N, ALONG_K, ACROSS_CHANNELS, ACROSS_POSITIONS = small_tiles(["avx2"])
DENSE = ConvProblem((1, 64, 28, 28), (64, 64, 3, 3), padding=1)
DEPTHWISE = ConvProblem((1, 64, 28, 28), (64, 1, 3, 3), padding=1, groups=64)


def cpu_with(features=("avx2",), workers=2):
    return CpuDevice(replace(probe(), features=features, workers=workers, l2_bytes=2**20))


def what_runs(device, problem, blueprint):
    plan = ROUTINES[blueprint.strategy].plan(
        problem, blueprint, problem.geometry, device.hardware.workers
    )
    return device.build_key(problem, blueprint), plan


def tiled(blueprint, **levels):
    return replace(blueprint, tiling=replace(blueprint.tiling, **levels))


def knobbed(blueprint, **knobs):
    return replace(blueprint, knobs=blueprint.knobs | knobs)


@pytest.mark.parametrize("features", FEATURES, ids="+".join)
def test_any_convolution_has_candidates_that_differ_and_that_the_routine_takes_back(features):
    rng = Random(features[0])
    for problem in (DENSE, DEPTHWISE, *(random_problem(rng) for _ in range(12))):
        problem = replace(problem, dtype=rng.choice(ELEMENTS))
        device = cpu_with(features, workers=rng.choice([1, 2, 7, 16]))
        candidates = selection.offer(device, problem).candidates
        assert {each.blueprint.strategy for each in candidates} == {
            "cpu_conv",
            *["cpu_depthwise"] * problem.is_depthwise,
        }
        launches = {what_runs(device, problem, each.blueprint) for each in candidates}
        assert len(launches) == len(candidates), problem
        for candidate in candidates[:: len(candidates) // 10 + 1]:
            assert 0 < candidate.estimate_us < float("inf")
            stored = Blueprint.from_json(candidate.blueprint.to_json())
            assert selection.force(device, problem, stored) == candidate.blueprint


@pytest.mark.parametrize("layout", FORMATS)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_planned_scratch_stays_under_the_input_plus_the_weight(layout, dtype):
    works = (w for s in ("resnet50", "mobilenet-v2") for w in read_source(s, {"layout": layout}))
    problems = [
        replace(work.problem, dtype=dtype)
        for work in works
        if isinstance(work.problem, ConvProblem)
    ]
    greedy = [
        conv_blueprint(tile, partition=Size(64, 64, 512), shares=Size(4, 4, splits))
        for tile in (ALONG_N, ALONG_K)
        for splits in (1, 16)
    ]
    for problem in problems:
        x, weight, _ = problem.tensors
        direct = [depthwise_blueprint(ACROSS_CHANNELS)] * problem.is_depthwise
        for blueprint, threads in product(greedy + direct, (1, 2, 256)):
            planned = ROUTINES[blueprint.strategy].scratch_bytes(problem, blueprint, threads)
            assert 0 < planned < (x.elements + weight.elements) * problem.element_bytes, problem


@pytest.mark.parametrize(
    ("problem", "features", "causes"),
    [
        (replace(DEPTHWISE, pass_="data_grad"), ("avx2",), [Cause.CALL] * 2),
        (replace(DEPTHWISE, pass_="weight_grad"), ("neon",), [Cause.CALL] * 2),
        (DEPTHWISE, (), [Cause.FEATURE] * 2),
        (DENSE, ("avx2",), [None, Cause.CALL]),
    ],
)
def test_what_the_cpu_cannot_run_has_a_reason(problem, features, causes):
    refusals = dict(selection.offer(cpu_with(features), problem).refusals)
    got = [getattr(refusals.get(name), "cause", None) for name in ("cpu_conv", "cpu_depthwise")]
    assert got == causes


CONV, DIRECT = conv_blueprint(ALONG_N), depthwise_blueprint(ACROSS_POSITIONS)
LAST = replace(DEPTHWISE, layout="channels_last")
REFUSED = {
    "a gathered input left unpacked": (DENSE, knobbed(CONV, pack="a"), Cause.CALL),
    "a weight that lies the other way": (LAST, knobbed(CONV, pack="a"), Cause.LAYOUT),
    "a split of many outputs": (
        replace(DENSE, input=(8, 64, 28, 28)), replace(CONV, split_k=2), Cause.GRID
    ),
    "a pipeline": (DENSE, replace(CONV, pipeline_depth=3), Cause.BLUEPRINT),
    "the other kernel's knob": (DENSE, knobbed(CONV, across="channels"), Cause.BLUEPRINT),
    "a matmul's blueprint": (DENSE, replace(CONV, op="matmul"), Cause.BLUEPRINT),
    "an absent ISA": (DEPTHWISE, knobbed(DIRECT, isa="neon"), Cause.FEATURE),
    "several channels in a group": (DENSE, DIRECT, Cause.CALL),
    "channels that lie apart": (DEPTHWISE, depthwise_blueprint(ACROSS_CHANNELS), Cause.LAYOUT),
    "part of a vector of positions": (LAST, tiled(DIRECT, tile=Size(9, 1, 1)), Cause.BLUEPRINT),
    "part of a vector of channels": (LAST, knobbed(DIRECT, across="channels"), Cause.BLUEPRINT),
    "too many registers": (LAST, tiled(DIRECT, tile=Size(64, 1, 1)), Cause.BLUEPRINT),
    "an unknown direction": (LAST, knobbed(DIRECT, across="taps"), Cause.BLUEPRINT),
    "a direct cache block": (LAST, tiled(DIRECT, partition=Size(2, 1, 1)), Cause.BLUEPRINT),
    "a direct split": (LAST, replace(DIRECT, split_k=2), Cause.BLUEPRINT),
    "a direct order": (
        LAST, replace(DIRECT, order=CubeOrder(OrderKind.SWIZZLE_ROW, 8)), Cause.BLUEPRINT
    ),
    "a vast grid": (LAST, tiled(DIRECT, stage=Size(2**40, 1, 1)), Cause.THREADS),
}  # fmt: skip


@pytest.mark.parametrize(("problem", "blueprint", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_blueprint_that_cannot_run_as_it_says_is_refused(problem, blueprint, cause):
    with pytest.raises(Refusal) as raised:
        selection.force(cpu_with(), problem, replace(blueprint, requires=Requirements()))
    assert raised.value.cause == cause
