"""Every strategy and schedule gives the right result, in the interpreter or on Gluon's stand-in."""

import json
from dataclasses import replace
from math import prod

import pytest
from typer.testing import CliRunner

from cubek import MatmulProblem
from cubek.autotune.measure.checker import Checker
from cubek.cli.run import cli
from cubek.core.blueprint import Schedule
from cubek.core.mapping import CountPlan, CubeOrder, PlanKind
from cubek.core.tiling import GlobalPartition, Size
from cubek.kernels import selection
from cubek.kernels.gpu.device import InterpreterDevice
from cubek.kernels.gpu.launches import plan_launches
from tests.gpu.blueprints import sized
from tests.gpu.cubek_names import ACCELERATED, ALL, PLAIN

pytestmark = [pytest.mark.torch, pytest.mark.triton, pytest.mark.usefixtures("one_torch_thread")]

DEVICE = InterpreterDevice()
# One of each walk and transport.
WALKS = [
    "matmul_pipelined",
    "matmul_double_unit",
    "matmul_simple_tma_mma",
    "matmul_double_tma_mma",
    "matmul_double_async_cyclic_cmma",
    "matmul_ordered_double_cmma",
    "matmul_specialized_tma_cmma",
    "matmul_specialized_cyclic_mma",
]


def fault(problem, blueprint, device=DEVICE):
    launch = selection.prepare(device, problem, blueprint, problem.geometry)
    return Checker(problem, "cpu").check(launch).fault


def run_command(*arguments):
    options = ["--device", "interpreter", "--dtype", "fp16", "--json"]
    done = CliRunner().invoke(cli, ["matmul", *arguments, *options], catch_exceptions=False)
    assert done.exit_code == 0
    return json.loads(done.stdout)


@pytest.mark.parametrize("strategy", ALL)
def test_each_of_the_forty_gives_torchs_answer_through_the_command(strategy):
    rows = 1 if strategy.startswith("vecmat") else 3 if strategy in PLAIN else 20
    ran = run_command(f"{rows}x24x40", "--strategy", strategy)
    assert ran["error"] < 5e-4
    assert ran["strategy"] == strategy or (
        strategy == "matmul_auto" and ran["strategy"] != "vendor"
    )


def test_a_forced_strategy_is_shown_as_such(tmp_path):
    blueprint = sized(DEVICE, MatmulProblem(20, 24, 40, "fp16"), "matmul_specialized_tma_mma")
    (tmp_path / "blueprint.json").write_text(json.dumps(blueprint.to_json()))
    ran = run_command("20x24x40", "--blueprint", str(tmp_path / "blueprint.json"))
    assert (ran["strategy"], ran["error"] < 5e-4) == ("matmul_specialized_tma_mma_forced", True)


@pytest.mark.parametrize("strategy", ACCELERATED)
def test_each_accelerated_strategy_is_right_on_column_major_batches_of_many_steps(strategy):
    problem = MatmulProblem(24, 40, 152, "bf16", batch=2, a_layout="col", b_layout="col")
    deep = "async" in strategy or "tma" in strategy or "specialized" in strategy
    depth = 3 if deep and "simple" not in strategy else None
    assert fault(problem, sized(DEVICE, problem, strategy, (64, 64, 32), depth=depth)) is None


@pytest.mark.parametrize(
    ("strategy", "sizes"),
    [
        ("matmul_simple_strided_mma", (67, 35, 33)),
        ("matmul_double_hybrid_cmma", (67, 35, 33)),
        ("matmul_ordered_double_mma", (67, 35, 33)),
        ("matmul_specialized_strided_cmma", (66, 34, 38)),
    ],
)
def test_narrow_vectors_are_right(strategy, sizes):
    problem = MatmulProblem(*sizes, "fp16")
    assert fault(problem, sized(DEVICE, problem, strategy, (64, 64, 32))) is None


@pytest.mark.parametrize("strategy", PLAIN)
def test_each_plain_strategy_is_right_on_odd_column_major_sizes_with_k_split(strategy):
    rows = 1 if strategy.startswith("vecmat") else 2
    depth = 11 if strategy in ("matmul_naive", "vecmat_unit_perpendicular") else 75
    problem = MatmulProblem(rows, 9, depth, "fp32", a_layout="col", b_layout="col")
    shallow = selection.infer(DEVICE, replace(problem, k=7), strategy)
    assert fault(problem, replace(shallow, split_k=2)) is None


def test_a_matrix_times_a_vector_takes_a_plane_for_each_row():
    problem = MatmulProblem(11, 1, 70, "bf16")
    blueprint = selection.infer(DEVICE, problem, "vecmat_plane_parallel")
    assert (blueprint.tiling.stage.n, blueprint.requires.max_n) == (1, 1)
    assert fault(problem, blueprint) is None


@pytest.mark.parametrize("strategy", WALKS)
@pytest.mark.parametrize(
    "placement",
    [
        {"schedule": Schedule.PERSISTENT},
        {"schedule": Schedule.STREAM_K},
        {
            "split_k": 2,
            "global_partition": GlobalPartition(1, 2, 1),
            "count_plan": CountPlan(PlanKind.SM_FIRST, 1),
        },
    ],
    ids=["persistent", "stream-K", "partitioned"],
)
def test_a_cube_of_several_stages_is_right(strategy, placement):
    device = InterpreterDevice()
    device.hardware = replace(device.hardware, workers=2)
    problem = MatmulProblem(8, 72, 88, "fp16")  # 3 stages of 3 steps, on 2 cubes
    assert fault(problem, sized(device, problem, strategy, **placement), device) is None


@pytest.mark.parametrize("cubes", [1, 3, 5, 7, 64])
def test_stream_k_is_right_and_repeatable_wherever_it_cuts(cubes):
    device = InterpreterDevice()
    device.hardware = replace(device.hardware, workers=cubes)
    problem = MatmulProblem(20, 16, 72, "fp32", batch=2)
    blueprint = sized(
        device, problem, "matmul_pipelined", (16, 16, 16), 2, schedule=Schedule.STREAM_K
    )
    assert not blueprint.atomic
    assert fault(problem, blueprint, device) is None


@pytest.mark.parametrize("strategy", ["matmul_pipelined", "matmul_specialized_strided_cmma"])
def test_a_cut_stage_is_finished_in_strips(strategy):
    device = InterpreterDevice()
    device.hardware = replace(device.hardware, workers=3)  # runs of 2 steps cut both stages
    problem = MatmulProblem(72, 200, 136, "fp16", epilogue="bias")  # the last strip is ragged
    blueprint = sized(device, problem, strategy, (128, 128, 64), schedule=Schedule.STREAM_K)
    launches = plan_launches(device.hardware, problem, blueprint, problem.geometry)
    assert launches.reduce.grid == (2, 4, 1)
    assert fault(problem, blueprint, device) is None


def test_a_gluon_kernel_follows_a_forced_grid_of_planes_and_swizzle():
    problem = MatmulProblem(24, 40, 72, "fp16")
    usual = sized(DEVICE, problem, "matmul_simple_cyclic_mma", (64, 64, 32))
    tiling = replace(usual.tiling, partition=Size(4, 2, 2), stage=Size(1, 4, 1))
    assert fault(problem, replace(usual, tiling=tiling, knobs={"swizzle_bytes": 32})) is None


def test_a_grid_past_65535_is_spread():
    problem = MatmulProblem(16, 16, 16, "fp16", batch=70000)
    blueprint = sized(
        DEVICE,
        problem,
        "matmul_pipelined",
        (16, 16, 16),
        2,
        order=CubeOrder(),
        count_plan=CountPlan(),
    )
    mapping = blueprint.mapping(problem, DEVICE.hardware)
    assert (mapping.kind, prod(mapping.grid)) == (PlanKind.SPREAD, 70000)
    assert max(mapping.grid[1:]) <= 65535
