"""What each arrangement compiles to, on cards that are absent."""

import re
from dataclasses import replace
from functools import cache

import pytest

from cubek import ConvProblem, MatmulProblem, Refusal
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.kernels.gpu import audit, compiler
from cubek.kernels.gpu.launches import plan_launches
from cubek.kernels.gpu.planning import triton_release
from tests.gpu import conv_cases
from tests.gpu.arrangements import BOXED, CASES, CLUSTER, STAYS, TMA, needs_clusters
from tests.gpu.blueprints import sized
from tests.gpu.machine_code import machine_codes

pytestmark = [pytest.mark.torch, pytest.mark.triton]

H100, B200, MI300X = map(find_device, ("h100", "b200", "mi300x"))
LLAMA = MatmulProblem(4096, 4096, 4096, "bf16", b_layout="col")
FP8 = MatmulProblem(4096, 4096, 4096, "fp8", b_layout="col")
FENCES = triton_release.is_at_least(triton_release.FENCES_COPIES)


def compiled(device, problem, blueprint):
    launches = plan_launches(device.hardware, problem, blueprint, problem.geometry)
    device.audit(launches)
    kernel = compiler.compile_variant(device.hardware, launches.multiply.variant)
    assert kernel.metadata.shared <= blueprint.requires.shared_bytes
    assert 32 * kernel.metadata.num_warps == blueprint.requires.threads
    return kernel


@cache
def of_case(name):
    case = CASES[name]
    device = find_device(case.card)
    return compiled(device, case.problem, case.blueprint(device))


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("cooperative along N", r"m64n64k16"),
        ("cooperative mma", r"bar\.sync\s+2, 128"),
        ("TMA store", r"cp\.async\.bulk\.tensor\.2d\.global\.shared"),
        ("ping-pong", r"m64n128k16"),
        ("cluster", r"cp\.async\.bulk\.tensor\S*multicast::cluster"),
        ("swapped", r"m64n8k16"),
        ("swapped ring", r"m64n16k16"),
        ("swapped plain", r"m64n16k16"),
        ("fp8 swapped", r"m64n8k32\.f32\.e4m3"),
        ("int8", r"m64n128k32\.s32\.s8"),
        ("tensor memory", r"tcgen05\.alloc.*, 256;"),  # two buffers of 128 columns
        ("tensor memory idle split", r"tcgen05\.alloc.*, 256;"),  # one of 256
        ("tensor memory copies", r"tcgen05\.mma\S*kind::f16"),
        ("tensor memory swapped", r"tcgen05\.mma\S*kind::f16"),
        ("tensor memory int8", r"tcgen05\.mma\S*kind::i8"),
        ("two cubes turned", r"tcgen05\.mma\.cta_group::2"),
    ],
)
def test_it_fits_what_it_records_and_has_its_instruction(name, pattern):
    assert re.search(pattern, of_case(name).asm["ptx"])


@pytest.mark.parametrize("name", ["swapped", "swapped ring", "swapped plain", "tensor memory"])
def test_a_dependent_launch_is_asked_for_and_awaited(name):
    kernel = of_case(name)
    assert kernel.metadata.launch_pdl
    assert "griddepcontrol.wait" in kernel.asm["ptx"]
    assert not of_case("ping-pong").metadata.launch_pdl


def test_resident_cubes_fit_one_sm_together():
    kernel = of_case("resident")
    made = compiler.describe(kernel)
    assert 4 * made.registers * 32 * kernel.metadata.num_warps <= 65536
    assert not made.spill_bytes


@pytest.mark.parametrize(
    ("block", "planes", "resident"), [((128, 128, 32), 8, 2), ((128, 64, 32), 4, 4)]
)
def test_resident_cubes_whose_sums_would_not_assemble_or_would_spill_are_refused(
    block, planes, resident
):
    alone = sized(H100, LLAMA, TMA, block, planes)
    with pytest.raises(Refusal, match="too few registers"):
        selection.force(H100, LLAMA, replace(alone, knobs=alone.knobs | {"resident": resident}))


def test_promoted_halves_take_turns_in_one_set_of_registers():
    made = compiler.describe(of_case("block scales by halves"))
    assert (made.spill_bytes, made.serialized) == (0, False)


def test_only_the_first_cube_of_a_cluster_sends_b():
    """Only it waits for both cubes' readers, so a Triton that had each send half would race."""
    assert [each["block_size"] for each in of_case("cluster").metadata.tensordesc_meta[:2]] == [
        [64, 32],
        [128, 32],
    ]


@pytest.mark.parametrize(
    ("strategy", "problem", "placement"),
    [
        ("matmul_double_tma_cmma", LLAMA, STAYS),
        (TMA, LLAMA, BOXED),
        (TMA, replace(FP8, precision="fast", out_dtype="fp32"), BOXED),
        ("matmul_double_tma_cmma", replace(FP8, precision="fast", out_dtype="fp32"), STAYS),
    ],
    ids=str,
)
def test_four_stages_of_the_largest_block_fit_a_cube_that_stays(strategy, problem, placement):
    block = (128, 256, 128 // problem.element_bytes)
    blueprint = sized(H100, problem, strategy, block, 8, 4, **placement)
    made = compiler.describe(compiled(H100, problem, blueprint))
    assert (made.spill_bytes, made.serialized) == (0, False)


@pytest.mark.parametrize("strategy", [TMA, "matmul_double_tma_cmma"])
def test_fp8_sums_are_promoted_unless_the_caller_allows_otherwise(strategy):
    def kernel(problem):
        return compiled(H100, problem, sized(H100, problem, strategy, (128, 128, 128), 8, 3))

    codes = machine_codes([kernel(FP8), kernel(replace(FP8, precision="fast"))])
    promoted, fast = (len(re.findall(r"\bFADD\b", "\n".join(code))) for code in codes)
    assert promoted >= 64 and fast == 0


@pytest.mark.parametrize("device", [H100, B200], ids=["h100", "b200"])
def test_a_convolution_takes_a_cluster_and_a_tma_store(device):
    needs_clusters(CLUSTER)
    problem = ConvProblem((8, 64, 14, 14), (128, 64, 3, 3), "bf16", layout="channels_last")
    shape = ((128, 128, 64), 4, CLUSTER)
    blueprint = conv_cases.sized(device, problem, "specialized_tma_cmma", *shape, **BOXED)
    ptx = compiled(device, problem, blueprint).asm["ptx"]
    assert "cp.async.bulk.tensor.4d.global.shared" in ptx and "multicast::cluster" in ptx


def test_serialized_wgmmas_are_seen_as_the_disassembler_shows_them():
    blueprint = sized(H100, LLAMA, "matmul_pipelined", (256, 256, 32), 8)
    assert H100.build(LLAMA, blueprint).serialized
    kernels = compiled(H100, LLAMA, blueprint), of_case("fp8 swapped"), of_case("int8")
    codes = machine_codes(kernels)  # which holds `ends_a_group` to the listing
    assert set(re.findall(r"\b([A-Z])GMMA\b", repr(codes))) == set("HIQ")


@pytest.mark.parametrize("placement", [{}, STAYS], ids=["tiled", "persistent"])
@pytest.mark.parametrize("problem", [LLAMA, FP8], ids=str)
def test_hopper_has_the_proxy_fence_on_every_triton(problem, placement):
    blueprint = sized(H100, problem, "matmul_pipelined", (128, 128, 64), 8, 3, **placement)
    ptx = compiled(H100, problem, blueprint).asm["ptx"]
    assert audit.marks(ptx) == {"wgmma", "async"} and audit.fence_trap(ptx) is None
    trap = audit.fence_trap(ptx.replace("fence.proxy.async", "nop"))
    assert trap.startswith("missing fence") and ("Triton 3.7.1 mends" in trap) != FENCES


@pytest.mark.parametrize("align_bytes", [4, 8])  # test_gpu_compiles.py has 2 and 16
def test_an_h100_has_a_tensor_core_kernel_for_every_alignment(align_bytes):
    problem = replace(LLAMA, m=512, align_bytes=align_bytes)
    blueprint = selection.infer(H100, problem, "matmul_auto")
    assert audit.marks(H100.inspect(problem, blueprint).listing) & {"wgmma", "mma"}


@pytest.mark.skipif(FENCES, reason="this Triton has the fence")
def test_blackwell_refuses_a_kernel_without_the_fence_and_is_not_offered_one():
    blueprint = sized(B200, LLAMA, "matmul_double_tma_cmma", (128, 128, 64), 8, 3)
    with pytest.raises(Refusal, match=r"missing fence.*Triton 3\.7\.1 mends"):
        B200.build(LLAMA, replace(blueprint, strategy="matmul_pipelined"))
    offered = selection.offer(B200, LLAMA, "matmul_pipelined").candidates
    assert offered and not any("tcgen05" in each.blueprint.requires.features for each in offered)


def test_an_mi300x_multiplies_its_own_fp8():
    problem = replace(FP8, dtype="fp8_fnuz")
    blueprint = sized(MI300X, problem, "matmul_pipelined", (64, 64, 128))
    assert re.search(r"v_mfma_f32\S*fp8_fp8", MI300X.inspect(problem, blueprint).listing)


def test_each_of_amds_knobs_changes_the_code():
    plain = sized(MI300X, LLAMA, "matmul_pipelined", (64, 64, 32))
    knobs = [{}, {"matrix_instr_nonkdim": 16}, {"kpack": 2}, {"waves_per_eu": 4}]
    forced = [selection.force(MI300X, LLAMA, replace(plain, knobs=each)) for each in knobs]
    assert len({MI300X.build(LLAMA, each).identity for each in forced}) == len(knobs)
    assert "v_mfma_f32_16x16" in MI300X.inspect(LLAMA, forced[1]).listing
