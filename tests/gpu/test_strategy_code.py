"""Each strategy compiles for an H100 to code of its own, with what its name promises."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import triton

from cubek import MatmulProblem, Refusal
from cubek.core.blueprint import Schedule
from cubek.core.tiling import Size
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.kernels.gpu import audit, compiler
from cubek.kernels.gpu.catalogue import CATALOGUE
from cubek.kernels.gpu.launches import plan_launches
from tests.gpu.blueprints import sized
from tests.gpu.cubek_names import ACCELERATED, ALL, CONVOLUTIONS, PLAIN
from tests.gpu.machine_code import (
    H100,
    WATCHED,
    at_one_tiling,
    binary,
    compiled,
    machine_codes,
    opcodes,
    promised_opcodes,
)

pytestmark = pytest.mark.triton

PROBLEM = MatmulProblem(1024, 1024, 1024, "fp16")


@pytest.fixture
def every_strategy():
    return at_one_tiling(sized, PROBLEM, "matmul_pipelined", *ACCELERATED)


def test_our_names_are_cubeks_and_a_few_more():
    assert (len(set(ALL)), len(set(CONVOLUTIONS))) == (40, 18)
    more = {
        "matmul_pipelined",
        "cpu_gemm",
        "cpu_packed",
        "cpu_conv",
        "cpu_conv_phases",
        "cpu_conv_packed",
        "cpu_winograd",
        "cpu_depthwise",
        "vendor",
    }
    more |= {
        f"conv_{name}" for name in ("pipelined", "double_tma_cmma", "unit", "depthwise", "auto")
    }
    for op in ("grouped", "experts"):
        more |= {f"{op}_pipelined", f"{op}_tma", f"{op}_auto", f"cpu_{op}", f"cpu_{op}_packed"}
    assert set(selection.strategy_names()) == {*ALL, *CONVOLUTIONS, *more}


@pytest.mark.parametrize("strategy", ACCELERATED)
def test_the_machine_code_has_what_the_name_promises_and_nothing_it_rules_out(
    every_strategy, strategy
):
    blueprint, kernel, code = every_strategy[strategy]
    assert opcodes(code) & WATCHED == promised_opcodes(strategy)
    assert 32 * kernel.metadata.num_warps == blueprint.requires.threads
    assert blueprint.requires.threads == (256 if "specialized" in strategy else 128)
    tile_bytes = 64 * 64 * 2
    buffers = {"simple": 2, "ordered": 3}.get(strategy.split("_")[1], 4)
    assert buffers * tile_bytes <= kernel.metadata.shared <= blueprint.requires.shared_bytes
    H100.build(PROBLEM, blueprint)  # and it shows no trap


def test_no_two_of_the_thirty_two_are_the_same_machine_code(every_strategy):
    assert len({binary(kernel) for _, kernel, _ in every_strategy.values()}) == 33


def test_the_plain_strategies_use_no_tensor_core_and_differ():
    problem, kernels = MatmulProblem(1, 1024, 1024, b_layout="col"), []
    for strategy in PLAIN:
        blueprint = selection.infer(H100, problem, strategy.replace("double", "simple"))
        blueprint = replace(blueprint, strategy=strategy, pipeline_depth=1 + ("double" in strategy))
        kernels.append(compiled(problem, blueprint))
        assert kernels[-1].metadata.shared <= blueprint.requires.shared_bytes
    assert len(set(map(binary, kernels))) == len(PLAIN)
    codes = dict(zip(PLAIN, machine_codes(kernels), strict=True))
    assert [opcodes(code) & WATCHED for code in codes.values()] == [{"LDG"}] * len(PLAIN)
    assert "SHFL" in opcodes(codes["vecmat_plane_parallel"]) & opcodes(
        codes["matmul_simple_vecmat"]
    )
    assert not {"SHFL", "STS"} & opcodes(codes["matmul_naive"])


def test_what_gluon_spells_out_reaches_the_code():
    usual = sized(H100, PROBLEM, "matmul_double_async_cyclic_cmma", (128, 64, 64), 8)
    tiling = usual.tiling
    blueprints = [
        usual,
        replace(usual, knobs={"swizzle_bytes": 64}),
        replace(usual, pipeline_depth=3),
        replace(usual, tiling=replace(tiling, tile=Size(16, 32, 16), partition=Size(1, 2, 4))),
        replace(
            usual,
            tiling=replace(
                tiling, tile=Size(16, 32, 16), partition=Size(2, 1, 4), stage=Size(4, 2, 1)
            ),
        ),
        replace(usual, schedule=Schedule.PERSISTENT),
        replace(usual, schedule=Schedule.STREAM_K),
    ]
    assert usual.compiler_picks == ()
    forced = [selection.force(H100, PROBLEM, blueprint) for blueprint in blueprints]
    assert len({binary(compiled(PROBLEM, blueprint)) for blueprint in forced}) == len(forced)


@pytest.mark.parametrize(("k", "copy_bytes"), [(1024, 16), (1020, 8), (1022, 4)])
def test_loads_are_as_wide_as_vectorize_settles(k, copy_bytes):
    problem = replace(PROBLEM, k=k, b_layout="col")
    listing = H100.inspect(problem, sized(H100, problem, "matmul_simple_async_cyclic_mma")).listing
    sizes = re.findall(r"cp\.async\.c[ag]\.shared\.global\S* \[.*?\], \[.*?\], (\w+)", listing)
    assert {int(size, 0) for size in sizes} == {copy_bytes}


@pytest.mark.parametrize("strategy", ["matmul_double_tma_cmma", "matmul_specialized_tma_cmma"])
def test_a_persistent_kernel_fits_what_it_records(strategy):
    problem = MatmulProblem(8192, 8192, 4096, "bf16", b_layout="col")
    blueprint = sized(H100, problem, strategy, (128, 256, 64), 8, 3, schedule=Schedule.PERSISTENT)
    made = H100.inspect(problem, blueprint)
    assert made.shared_bytes <= blueprint.requires.shared_bytes
    assert made.spill_bytes == 0


@pytest.mark.parametrize(
    ("card", "dtype", "instruction"),
    [
        ("h100", "fp8", r"wgmma\S*e4m3"),
        ("h100", "int8", r"wgmma\S*s8"),
        ("l40s", "fp8", r"mma\.sync\S*e4m3"),
        ("a100", "int8", r"mma\.sync\S*s8"),
        ("b200", "fp8", r"tcgen05\.mma\S*f8"),
        ("mi300x", "int8", r"v_mfma_i32\S*i8"),
    ],
)
def test_eight_bit_inputs_reach_the_tensor_cores(card, dtype, instruction):
    device = find_device(card)
    problem = replace(PROBLEM, dtype=dtype, out_dtype="bf16", b_layout="col", scaling="row")
    blueprint = sized(device, problem, "matmul_pipelined", (64, 64, 128))
    made = device.inspect(problem, blueprint)
    assert re.search(instruction, made.listing)
    assert made.shared_bytes <= blueprint.requires.shared_bytes


@pytest.mark.parametrize("card", ["a100", "b200"])
def test_gluons_mma_compiles_for_other_cards(card):
    device = find_device(card)
    made = device.inspect(
        PROBLEM, sized(device, PROBLEM, "matmul_double_async_strided_mma", (64, 64, 64))
    )
    assert audit.marks(made.listing) == {"mma", "async"}


@pytest.mark.parametrize("card", CATALOGUE)
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_every_card_has_a_tensor_core_candidate_at_the_worst_alignment(card, dtype):
    problem = MatmulProblem(1001, 1001, 1001, dtype)
    blueprint = selection.infer(find_device(card), problem, "matmul_pipelined")
    assert blueprint.tiling.tile.k == 16


def test_identical_code_has_one_identity_and_other_code_another():
    def identity(**placement):
        problem = MatmulProblem(128, 64, 512, "fp16")
        return H100.build(problem, sized(H100, problem, "matmul_pipelined", **placement)).identity

    # With four stages in all, a second cube for each SM is never launched.
    one, two = (identity(schedule=Schedule.PERSISTENT, cubes_per_sm=each) for each in (1, 2))
    assert one == two
    assert len({one, identity(), identity(depth=3), identity(split_k=2), identity(split_k=4)}) == 5


@pytest.mark.parametrize(
    ("strategy", "lost", "trap"),
    [
        ("matmul_double_tma_cmma", "wgmma.mma_async", "silent fallback"),
        ("matmul_double_tma_cmma", "cp.async.bulk.tensor", "silent fallback"),
        ("matmul_specialized_tma_mma", "setmaxnreg", "ignored specialization"),
    ],
)
def test_a_kernel_that_lost_what_it_promised_is_refused_by_name(
    every_strategy, strategy, lost, trap
):
    blueprint, kernel, _ = every_strategy[strategy]
    copies = audit._BOX_COPY.findall(kernel.asm["ttgir"])
    assert set(copies) == {("64x64", "64x64")}
    broken = SimpleNamespace(
        metadata=kernel.metadata, asm={"ptx": kernel.asm["ptx"].replace(lost, "")}
    )
    planned = plan_launches(H100.hardware, PROBLEM, blueprint, PROBLEM.geometry).kernel
    with pytest.raises(
        Refusal, match=f"Triton {triton.__version__} miscompiles {strategy}: {trap}"
    ):
        compiler.refuse_traps(planned, broken)
