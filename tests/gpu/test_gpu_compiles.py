"""Real compiles for cards that are absent: instructions, shared memory and spills."""

import re
from dataclasses import replace

import pytest

from cubek import MatmulProblem, Refusal
from cubek.core.blueprint import Schedule
from cubek.core.mapping import CountPlan, CubeOrder, OrderKind, PlanKind
from cubek.core.tiling import GlobalPartition
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.kernels.gpu.planning import triton_release
from tests.gpu.arrangements import needs
from tests.gpu.blueprints import sized

pytestmark = pytest.mark.triton

LLAMA = MatmulProblem(4096, 4096, 4096, "bf16", b_layout="col")
MATRIX = ("mma.sync", "wgmma.mma_async", "tcgen05.mma", "v_mfma")
WATCHED = (*MATRIX, "cp.async.cg", "cp.async.bulk.tensor")


def instructions(compiled):
    return {name for name in WATCHED if name in compiled.listing}


def machine_code(compiled):
    return re.sub(r"(?m)^\s*(\.loc|\.file|//|\.b8).*$", "", compiled.listing)


@pytest.mark.parametrize(
    ("card", "strategy", "expected"),
    [
        ("a100", "matmul_pipelined", {"mma.sync", "cp.async.cg"}),
        ("h100", "matmul_pipelined", {"wgmma.mma_async", "cp.async.cg"}),
        ("b200", "matmul_pipelined", {"tcgen05.mma", "cp.async.cg"}),
        ("mi300x", "matmul_pipelined", {"v_mfma"}),
        ("h100", "matmul_double_tma_cmma", {"wgmma.mma_async", "cp.async.bulk.tensor"}),
        ("b200", "matmul_double_tma_cmma", {"tcgen05.mma", "cp.async.bulk.tensor"}),
        ("a100", "matmul_simple_unit", set()),
        ("h100", "matmul_simple_unit", set()),
    ],
)
def test_each_family_has_its_instructions_fits_and_does_not_spill(card, strategy, expected):
    device = find_device(card)
    tile = ((64, 64, 16), 4) if "unit" in strategy else ((128, 128, 64), 8, 2 + (card != "mi300x"))
    if (card, strategy) == ("b200", "matmul_pipelined"):
        needs(triton_release.FENCES_COPIES)
    blueprint = sized(device, LLAMA, strategy, *tile)
    compiled = device.inspect(LLAMA, blueprint)
    assert instructions(compiled) == expected
    assert compiled.shared_bytes <= blueprint.requires.shared_bytes <= device.hardware.shared_bytes
    assert compiled.spill_bytes == 0


@pytest.mark.parametrize("card", ["a100", "h100", "b200", "mi300x"])
@pytest.mark.parametrize("strategy", ["matmul_pipelined", "matmul_simple_unit"])
def test_ieee_fp32_never_becomes_tf32(card, strategy):
    device, problem = find_device(card), MatmulProblem(1024, 1024, 1024)
    compiled = device.inspect(problem, sized(device, problem, strategy, (64, 64, 16)))
    assert not re.search("[tx]f32", machine_code(compiled))
    # AMD's fp32 matrix instruction is IEEE.
    assert instructions(compiled) & set(MATRIX) == ({"v_mfma"} if card == "mi300x" else set())


def test_the_first_choice_for_an_h100_does_not_spill():
    """test_opening_code.py has fewer rows, and more."""
    device, problem = find_device("h100"), replace(LLAMA, m=256)
    assert device.inspect(problem, selection.infer(device, problem, "matmul_auto")).spill_bytes == 0


def test_tf32_is_used_where_the_caller_allows_it():
    device, problem = find_device("h100"), MatmulProblem(1024, 1024, 1024, precision="tf32")
    blueprint = sized(device, problem, "matmul_pipelined", (64, 64, 32))
    compiled = device.inspect(problem, blueprint)
    assert re.search(r"wgmma\.mma_async\S*tf32", compiled.listing)
    assert compiled.shared_bytes <= blueprint.requires.shared_bytes
    assert (
        blueprint.refusal(replace(problem, precision="ieee"), device.hardware).cause == "precision"
    )


def test_k_of_1000_keeps_wide_asynchronous_loads():
    device, problem = find_device("h100"), MatmulProblem(1000, 1000, 1000, "fp16")
    compiled = device.inspect(
        problem, sized(device, problem, "matmul_pipelined", (128, 128, 64), 4, 3)
    )
    assert "cp.async.cg" in compiled.listing
    assert "ld.global" not in compiled.listing
    assert (compiled.shared_bytes, compiled.spill_bytes) == (98304, 0)


@pytest.mark.parametrize("card", ["a100", "h100", "b200", "mi300x"])
@pytest.mark.parametrize(
    "problem",
    [
        MatmulProblem(1001, 1001, 1001, "fp16", a_layout="col"),
        MatmulProblem(16, 4096, 4096, "bf16", batch=2),
    ],
    ids=str,
)
def test_the_recorded_shared_memory_bounds_the_real_one(card, problem):
    device = find_device(card)
    blueprint = selection.infer(device, problem, "matmul_auto")
    compiled = device.inspect(problem, blueprint)
    assert compiled.shared_bytes <= blueprint.requires.shared_bytes
    assert instructions(compiled) & set(MATRIX)


def test_a_kernel_that_compiles_too_large_is_refused():
    device = find_device("h100")
    blueprint = sized(device, LLAMA, "matmul_pipelined", (64, 64, 64), 4, 3)
    device.hardware = replace(device.hardware, shared_bytes=32768)
    with pytest.raises(Refusal, match="49,152 bytes of shared memory"):
        device.build(LLAMA, blueprint)


def test_every_field_of_a_blueprint_changes_the_code():
    device, problem = find_device("h100"), MatmulProblem(512, 512, 512, "fp16")
    changes = [
        {},
        {"block": (64, 64, 32)},
        {"planes": 8},
        {"depth": 3},
        {"split_k": 2},
        {"split_k": 2, "atomic": True},
        {"order": CubeOrder()},
        {"order": CubeOrder(OrderKind.COL_MAJOR)},
        {"order": CubeOrder(OrderKind.SWIZZLE_COL, 8)},
        {"order": CubeOrder(), "count_plan": CountPlan()},
        {"count_plan": CountPlan(PlanKind.SM_FIRST, 1)},
        {"global_partition": GlobalPartition(2, 1, 1)},
        {"schedule": Schedule.PERSISTENT},
        {"schedule": Schedule.STREAM_K},
    ]
    blueprints = [sized(device, problem, "matmul_pipelined", **change) for change in changes]
    codes = {machine_code(device.inspect(problem, blueprint)) for blueprint in blueprints}
    assert len(codes) == len(changes)
