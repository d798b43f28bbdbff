"""What compiles with a fault is planned otherwise, or not offered. No test here compiles."""

import pytest

from cubek import MatmulProblem
from cubek.core.blueprint import Schedule
from cubek.core.routine import Candidate, routines_of
from cubek.core.tiling import Level, Size
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.kernels.gpu.launches import plan_launches
from cubek.kernels.gpu.planning import triton_release
from cubek.kernels.gpu.planning.kernel import BlockSettings
from cubek.ops.grouped.experts.problem import ExpertsProblem
from cubek.ops.grouped.problem import GroupedProblem
from tests.gpu.blueprints import sized

H100 = find_device("h100")
IN_BLOCKS = MatmulProblem(8192, 4096, 4096, "fp8", scaling="block", b_layout="col")
LAYER = ExpertsProblem(4096, 2048, 768, 128, 8, "bf16")


def offered(card, problem, strategy, block, planes):
    settings = BlockSettings(Size(*block), planes)
    found = routines_of("gpu")[strategy].survey_at(find_device(card).hardware, problem, settings)
    return [each.blueprint for each in found if isinstance(each, Candidate)]


@pytest.fixture
def fencing_triton(monkeypatch):
    monkeypatch.setattr(triton_release, "installed", lambda: triton_release.FENCES_COPIES)


@pytest.mark.parametrize(("rows", "registers"), [(128, (40, 232)), (256, (56, 224))])
def test_a_loader_has_registers_for_the_addresses_of_its_rows_scales(rows, registers):
    strategy, block = "matmul_specialized_tma_cmma", (rows, 128, 128)
    assert offered("h100", IN_BLOCKS, strategy, block, 8)
    blueprint = sized(H100, IN_BLOCKS, strategy, block, 8)
    kernel = plan_launches(H100.hardware, IN_BLOCKS, blueprint, IN_BLOCKS.geometry).kernel
    assert (kernel.loader_registers, kernel.team_registers) == registers


@pytest.mark.usefixtures("fencing_triton")
@pytest.mark.parametrize(
    ("card", "block", "planes", "schedule", "fits"),
    [
        ("b200", (64, 64, 128), 2, Schedule.TILED, False),
        ("b200", (64, 128, 128), 4, Schedule.PERSISTENT, False),
        ("b200", (64, 128, 128), 4, Schedule.TILED, True),
        ("b200", (128, 128, 128), 8, Schedule.PERSISTENT, True),
        ("l40s", (64, 128, 128), 4, Schedule.TILED, True),
    ],
)
def test_copies_beside_block_scales_count_for_more_registers(card, block, planes, schedule, fits):
    found = offered(card, IN_BLOCKS, "matmul_pipelined", block, planes)
    assert any(each.schedule == schedule for each in found) == fits


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("format", ["int4", "int8"])
def test_each_thread_loads_a_whole_vector_of_the_row_unless_k_is_short(format, dtype):
    def shares(k):
        """Each candidate's threads, and the bytes of A that one of them loads in a step."""
        problem = MatmulProblem(1, 1024, k, dtype, weight_format=format)
        for each in selection.offer(H100, problem, "vecmat_plane_parallel").candidates:
            block, threads = (
                each.blueprint.tiling.elements(Level.STAGE),
                each.blueprint.requires.threads,
            )
            yield threads, problem.element_bytes * block.k // threads

    assert {threads for threads, _ in shares(4096)} == {64, 128, 256}
    assert min(size for k in (264, 4096) for _, size in shares(k)) == 16
    assert min(size for _, size in shares(256)) < 16


@pytest.mark.parametrize(("depth", "fits"), [(32, True), (64, False)])
def test_a_deep_step_of_mma_sync_counts_the_operands_that_are_fetched_early(depth, fits):
    problem = GroupedProblem(32768, 1536, 2048, 128, "bf16")
    assert bool(offered("b200", problem, "grouped_tma", (64, 128, depth), 2)) == fits


@pytest.mark.parametrize(("depth", "stays"), [(32, True), (64, False)])
def test_a_weight_gradient_of_many_loads_has_no_registers_to_stay(depth, stays):
    problem = GroupedProblem(32768, 1536, 2048, 128, "bf16", pass_="weight_grad")
    found = offered("h100", problem, "grouped_pipelined", (128, 128, depth), 4)
    assert found and any(each.schedule == Schedule.PERSISTENT for each in found) == stays


@pytest.mark.usefixtures("fencing_triton")
@pytest.mark.parametrize(
    ("card", "strategy", "least"),
    [("b200", "experts_tma", 3), ("b200", "experts_pipelined", 2), ("h100", "experts_tma", 2)],
)
def test_gathered_rows_beside_boxes_take_three_stages_for_tcgen05(card, strategy, least):
    routine, settings = routines_of("gpu")[strategy], BlockSettings(Size(64, 256, 64), 4)
    hardware = find_device(card).hardware
    kernels = routine.microkernel.candidates(hardware, routine.item(LAYER), settings)
    assert min(kernel.depth for kernel in kernels) == least
