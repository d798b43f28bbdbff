"""The checks of machine code: what a sweep opens with passes, and bad code fails."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks.gpu import code_faults
from cubek import ConvProblem, MatmulProblem
from cubek.core.blueprint import Schedule
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.kernels.gpu import compiler
from tests.gpu import blueprints, conv_cases

pytestmark = [pytest.mark.torch, pytest.mark.triton]


H100 = find_device("h100")


@pytest.fixture
def code(monkeypatch):
    from benchmarks.gpu import machine_code

    return machine_code


@pytest.mark.parametrize(
    ("card", "m", "k", "dtype"),
    [
        ("h100", 1, 4096, "bf16"),
        ("h100", 64, 1000, "bf16"),
        ("h100", 4096, 4096, "bf16"),
        ("h100", 512, 4096, "fp8"),
        ("b200", 8, 4096, "fp8"),
        ("b200", 4096, 4096, "bf16"),
    ],
)
def test_the_first_candidates_pass_every_check(code, card, m, k, dtype):
    problem = MatmulProblem(m, 6144, k, dtype, b_layout="col")
    first = code.opening(card, problem)[:2]  # `make gpu-code` checks the rest
    assert [code.check(card, (problem, each)) for each in first] == [{}] * 2


@pytest.mark.parametrize(
    "problem",
    [
        MatmulProblem(16, 6144, 4096, "bf16", weight_format="int4", group_size=128),
        MatmulProblem(2048, 6144, 4096, "fp8", b_layout="col", scaling="block"),
    ],
    ids=str,
)
def test_the_first_candidate_of_a_format_passes_every_check(code, problem):
    assert code.check("h100", (problem, code.opening("h100", problem)[0])) == {}


@pytest.mark.parametrize(
    ("problem", "block"),
    [
        (MatmulProblem(2048, 6144, 4096, "bf16", weight_format="int8"), (128, 256, 64)),
        (MatmulProblem(8, 28672, 4096, "bf16", b_layout="col"), (8, 128, 128)),
    ],
    ids=["codes are decoded in pairs", "few sums are rounded after their wait"],
)
def test_swapped_teams_that_stay_neither_spill_nor_stall(code, problem, block):
    strategy, how = "matmul_specialized_tma_cmma", {"schedule": Schedule.PERSISTENT}
    blueprint = blueprints.sized(H100, problem, strategy, block, 8, 3, {"swapped": True}, **how)
    assert code.check("h100", (problem, blueprint)) == {}


def test_a_crowded_team_works_out_its_stores_offsets_for_each_stage(code):
    problem = MatmulProblem(512, 28672, 4096, "fp8", b_layout="col", scaling="block")
    strategy, block = "matmul_specialized_tma_cmma", (256, 128, 128)
    blueprint = blueprints.sized(H100, problem, strategy, block, 8, 4, schedule=Schedule.STREAM_K)
    assert code.check("h100", (problem, blueprint)) == {}


def test_a_convolution_that_takes_a_through_registers_is_found_and_never_opens(code):
    problem = ConvProblem((64, 128, 28, 28), (128, 128, 3, 3), "fp16", padding=1)
    slow = conv_cases.sized(H100, problem, "conv_double_tma_cmma", (128, 128, 64), 8)
    assert code.check("h100", (problem, slow))["operands"] == "A passes through registers"
    opening = code.opening("h100", problem)
    assert slow.strategy not in {each.strategy for each in opening}
    assert code.check("h100", (problem, opening[0])) == {}


def test_lockstep_consumers_and_a_full_wait_are_found(code):
    problem = MatmulProblem(1024, 1024, 1024, "bf16", b_layout="col")
    teams = blueprints.sized(H100, problem, "matmul_specialized_tma_cmma", (128, 128, 64), 8, 4)
    lockstep = selection.force(H100, problem, replace(teams, knobs={"swizzle_bytes": 128}))
    assert code.check("h100", (problem, lockstep)) == {"main loop": "a barrier of 256 threads"}
    launches = code.launches_of("h100", problem, teams)
    sound = compiler.machine_code(
        compiler.compile_variant(H100.hardware, launches.multiply.variant)
    )
    assert len(code_faults.product_loops(sound)) == 2
    assert code_faults.main_loop_fault(launches.kernel, sound) is None
    draining = sound.replace("gsb0, 0x1", "gsb0, 0x0")
    assert code_faults.main_loop_fault(launches.kernel, draining) == "a wait for every wgmma"


@pytest.mark.parametrize(
    ("strategy", "block", "schedule"),
    [
        ("matmul_specialized_strided_cmma", (64, 256, 64), Schedule.TILED),
        ("matmul_specialized_cyclic_cmma", (256, 128, 64), Schedule.PERSISTENT),
        ("matmul_specialized_cyclic_cmma", (128, 256, 64), Schedule.STREAM_K),
    ],
)
def test_loaders_of_many_lines_spill_nothing_while_they_wait(code, strategy, block, schedule):
    problem = MatmulProblem(512, 4096, 1000, "bf16", b_layout="col")
    blueprint = blueprints.sized(H100, problem, strategy, block, 8, 3, schedule=schedule)
    assert code.check("h100", (problem, blueprint)) == {}


def test_tiles_that_are_held_ahead_are_not_spilled_for_occupancy(code):
    problem = MatmulProblem(1, 4096, 1000, "bf16", b_layout="col")
    blueprint = blueprints.sized(H100, problem, "matmul_double_vecmat", (1, 8, 256), 2)
    assert code.check("h100", (problem, blueprint)) == {}


@pytest.mark.parametrize(
    ("strategy", "block", "depth", "stride", "faults"),
    [
        ("specialized_tma_cmma", (128, 256, 32), 4, 1, {}),
        ("conv_pipelined", (256, 64, 16), 6, 2, {"loads": "loads of 8 bytes"}),  # B is that small
    ],
    ids=["finishing a large stage", "a stack frame that nothing uses"],
)
def test_a_convolution_under_stream_k_spills_nothing(code, strategy, block, depth, stride, faults):
    shapes = (64, 256, 14, 14), (256, 256, 3, 3)
    problem = ConvProblem(*shapes, "fp16", stride=stride, padding=1, layout="channels_last")
    made = conv_cases.sized(H100, problem, strategy, block, 8, schedule=Schedule.STREAM_K)
    blueprint = selection.force(H100, problem, replace(made, pipeline_depth=depth))
    assert code.check("h100", (problem, blueprint)) == faults


def test_a_real_spill_is_found_beside_a_declared_frame(code):
    problem = MatmulProblem(1, 4096, 1000, "bf16", b_layout="col")
    blueprint = blueprints.sized(H100, problem, "matmul_double_vecmat", (1, 8, 256), 2)
    variant = replace(code.launches_of("h100", problem, blueprint).multiply.variant, registers=48)
    real = compiler.compile_variant(H100.hardware, variant)
    asm = {"cubin": real.asm["cubin"], "ptx": real.asm["ptx"] + "__local_depot0"}
    framed = SimpleNamespace(metadata=real.metadata, asm=asm)
    assert compiler.describe(framed).spill_bytes == compiler.describe(real).spill_bytes > 0


def test_narrow_loads_and_a_missing_pipeline_are_found(code):
    def pipelined(problem):
        blueprint = selection.infer(H100, problem, "matmul_pipelined")
        launches = code.launches_of("h100", problem, blueprint)
        compiled = compiler.compile_variant(H100.hardware, launches.multiply.variant)
        return launches.kernel, compiled.asm

    kernel, asm = pipelined(MatmulProblem(2048, 2048, 2048, "bf16"))
    assert code_faults.load_fault(asm["ptx"], asm["ttgir"]) is None
    assert code_faults.pipeline_fault(kernel, asm["ttgir"]) is None
    for k, size in ((2044, 8), (2047, 2)):  # copied, and through registers
        _, narrow = pipelined(MatmulProblem(2048, 2048, k, "bf16"))
        assert code_faults.load_fault(narrow["ptx"], narrow["ttgir"]) == f"loads of {size} bytes"
    synchronous = asm["ttgir"].replace("async_copy_global_to_local", "load")
    assert "0 stages asked for ahead" in code_faults.pipeline_fault(kernel, synchronous)
