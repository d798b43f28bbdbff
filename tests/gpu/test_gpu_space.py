"""What the GPU's routines offer and refuse. Planning needs no compiler."""

from dataclasses import replace

import pytest

from cubek import Blueprint, MatmulProblem, Refusal
from cubek.core.blueprint import Schedule
from cubek.core.mapping import CountPlan
from cubek.core.tiling import Level, Size
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.kernels.gpu.catalogue import CATALOGUE
from cubek.kernels.gpu.launches import plan_launches
from cubek.kernels.gpu.planning.staging import StagedMatmul
from tests.gpu.blueprints import sized

H100 = find_device("h100")
SQUARE = MatmulProblem(1024, 1024, 1024, "fp16")


def configurations(problem, strategy):
    return {
        (str(b.tiling.elements(Level.STAGE)), b.requires.threads // 32, b.pipeline_depth)
        for b in (c.blueprint for c in selection.offer(H100, problem, strategy).candidates)
    }


@pytest.mark.parametrize(
    ("rows", "winners"),
    [
        (1, {("16x32x128", 2, 5)}),
        (16, {("16x32x128", 2, 5)}),
        (17, {("64x32x128", 4, 5)}),
        (256, {("64x32x128", 4, 5)}),
        (
            4096,
            {("128x128x64", 4, depth) for depth in (3, 4, 5)}
            | {("64x256x64", 4, 4), ("128x256x64", 8, 3), ("256x128x64", 8, 4)},
        ),
    ],
)
def test_the_space_holds_the_winners_that_others_measured_on_an_h100(rows, winners):
    problem = MatmulProblem(rows, 4096, 4096, "bf16", b_layout="col")
    assert winners <= configurations(problem, "matmul_pipelined")


def test_a_block_with_fewer_vectors_than_threads_is_not_offered_but_can_be_forced():
    problem = MatmulProblem(8, 1024, 1000, "bf16", b_layout="col")
    offered = configurations(problem, "matmul_pipelined")
    assert {("64x16x64", 4, 6), ("64x16x128", 8, 6)} <= offered
    assert ("64x16x64", 8, 6) not in offered
    assert ("64x16x64", 8, 6) in configurations(problem, "matmul_double_tma_cmma")
    forced = sized(H100, problem, "matmul_pipelined", (64, 16, 64), 8, 6)
    assert forced.refusal(problem, H100.hardware) is None


def test_the_default_settings_come_first():
    default = StagedMatmul.settings(H100.hardware)[0]
    assert (default.block, default.planes) == (Size(128, 128, 64), 4)


@pytest.mark.parametrize("card", CATALOGUE)
@pytest.mark.parametrize(
    "problem",
    [SQUARE, MatmulProblem(1, 1, 1), MatmulProblem(3, 7, 1001, "bf16", batch=70000)],
    ids=str,
)
def test_every_candidate_fits_its_device_and_can_be_forced(card, problem):
    device = find_device(card)
    candidates = selection.offer(device, problem, atomics=True).candidates
    assert candidates
    for candidate in candidates[:: len(candidates) // 25 + 1]:
        blueprint = Blueprint.from_json(candidate.blueprint.to_json())
        assert blueprint.requires.shared_bytes <= device.hardware.shared_bytes
        assert selection.force(device, problem, blueprint) == candidate.blueprint
        grid = blueprint.mapping(problem, device.hardware).grid
        assert all(
            side <= limit for side, limit in zip(grid, device.hardware.max_grid, strict=True)
        )


def test_small_m_is_offered_split_k_and_atomics_only_on_request():
    problem = MatmulProblem(16, 4096, 4096, "bf16")
    plain = [c.blueprint for c in selection.offer(H100, problem, "matmul_pipelined").candidates]
    allowed = selection.offer(H100, problem, "matmul_pipelined", atomics=True).candidates
    assert any(blueprint.split_k > 1 for blueprint in plain)
    assert not any(blueprint.atomic for blueprint in plain)
    assert any(candidate.blueprint.atomic for candidate in allowed)


@pytest.mark.parametrize(
    ("card", "problem", "cause"),
    [
        ("a100", SQUARE, "feature"),
        ("mi300x", SQUARE, "feature"),
        ("h100", replace(SQUARE, k=1001), "alignment"),
        ("h100", replace(SQUARE, align_bytes=8), "alignment"),
        ("h100", MatmulProblem(1024, 1024, 1024), "precision"),
    ],
)
def test_tma_is_refused_with_the_reason(card, problem, cause):
    offer = selection.offer(find_device(card), problem, "matmul_double_tma_cmma")
    assert offer.candidates == ()
    assert [refusal.cause for _, refusal in offer.refusals] == [cause]


@pytest.mark.parametrize(
    ("card", "strategy", "reason"),
    [
        ("a100", "matmul_simple_cyclic_cmma", "so it is matmul_simple_cyclic_mma"),
        ("b200", "matmul_simple_cyclic_cmma", "written for wgmma"),
        ("mi300x", "matmul_simple_cyclic_mma", "needs mma_sync"),
        ("l40s", "matmul_specialized_cyclic_mma", "needs specialization"),
        ("h100", "vecmat_unit_perpendicular", "M must be 1"),
    ],
)
def test_a_name_that_a_device_cannot_honour_is_refused_with_the_reason(card, strategy, reason):
    with pytest.raises(Refusal, match=reason):
        selection.infer(find_device(card), SQUARE, strategy)


@pytest.mark.parametrize("layouts", [("row", "row"), ("row", "col"), ("col", "col")])
@pytest.mark.parametrize("sizes", [(8, 8, 8), (40, 24, 32), (200, 8, 8), (8, 8, 200)])
def test_no_strategy_refuses_a_problem_for_being_small(sizes, layouts):
    problem = MatmulProblem(*sizes, "fp16", a_layout=layouts[0], b_layout=layouts[1])
    refused = {name for name, _ in selection.offer(H100, problem).refusals}
    assert refused == {"vecmat_plane_parallel", "vecmat_unit_perpendicular"}


def test_a_loader_that_would_be_cyclic_on_its_tile_is_refused():
    cyclic = sized(H100, SQUARE, "matmul_simple_cyclic_mma", (32, 32, 32))
    with pytest.raises(Refusal, match="strided loading is cyclic loading"):
        selection.force(H100, SQUARE, replace(cyclic, strategy="matmul_simple_strided_mma"))


def test_no_candidate_is_a_tile_that_is_known_to_spill():
    problem = MatmulProblem(8192, 4096, 2048, "fp16")
    for candidate in selection.offer(find_device("a100"), problem).candidates:
        block = candidate.blueprint.tiling.elements(Level.STAGE)
        assert block.m * block.n <= 128 * candidate.blueprint.requires.threads


def test_stream_k_and_persistent_cubes_are_offered_where_they_can_gain():
    def schedules(*sizes):
        offer = selection.offer(H100, MatmulProblem(*sizes, "bf16"), "matmul_double_tma_cmma")
        return {candidate.blueprint.schedule for candidate in offer.candidates}

    assert schedules(2304, 2048, 4096) == {"tiled", "persistent", "stream_k"}
    assert schedules(64, 64, 64) == {"tiled"}


def test_a_blueprint_says_what_the_compiler_picks():
    assert sized(H100, SQUARE, "matmul_pipelined").compiler_picks == (
        "tile",
        "partition",
        "swizzle",
    )


def test_a_blueprint_that_fits_an_h100_is_refused_on_an_a100_whatever_it_claims():
    a100 = find_device("a100")
    blueprint = sized(H100, SQUARE, "matmul_pipelined", (32, 256, 128), 4, 4)
    assert blueprint.refusal(SQUARE, a100.hardware).cause == "shared_memory"
    modest = replace(blueprint, requires=replace(blueprint.requires, shared_bytes=1))
    with pytest.raises(Refusal, match="166,912"):
        selection.force(a100, SQUARE, modest)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"pipeline_depth": 1}, "pipeline_depth"),
        ({"pipeline_depth": 99}, "pipeline_depth"),
        ({"split_k": 10**6}, "split_k"),
        ({"count_plan": CountPlan()}, "ignores the order"),
        ({"knobs": {"waves": 2}}, "knob"),
        ({"schedule": Schedule.STREAM_K, "split_k": 2}, "shares out the work itself"),
        ({"tiling": None}, "needs a tiling"),
    ],
)
def test_a_field_that_would_do_nothing_or_harm_is_refused(change, reason):
    with pytest.raises(Refusal, match=reason):
        selection.force(H100, SQUARE, replace(sized(H100, SQUARE, "matmul_pipelined"), **change))


def test_a_deep_pipeline_is_refused_where_nothing_can_be_pipelined():
    deep, odd = sized(H100, SQUARE, "matmul_pipelined", depth=3), replace(SQUARE, k=1001)
    assert deep.refusal(odd, H100.hardware).cause == "alignment"
    with pytest.raises(Refusal, match="aligned to 4 bytes"):
        selection.force(H100, odd, deep)


def test_a_tiling_that_the_compiler_would_not_follow_is_refused():
    blueprint = sized(H100, SQUARE, "matmul_pipelined", (64, 64, 32))
    other = replace(
        blueprint.tiling, tile=Size(16, 8, 16), partition=Size(2, 4, 2), stage=Size(2, 2, 1)
    )
    with pytest.raises(Refusal, match="tile 16x64x16, partition 1x1x2 and stage 4x1x1"):
        selection.force(H100, SQUARE, replace(blueprint, tiling=other))


def test_m_is_not_part_of_the_compiled_form():
    blueprint = sized(H100, SQUARE, "matmul_pipelined", split_k=2)
    problems = [replace(SQUARE, m=m) for m in range(1, 300)]
    variants = {
        step.variant
        for problem in problems
        for step in plan_launches(H100.hardware, problem, blueprint, problem.geometry).steps
    }
    assert sorted(each.kernel.name for each in variants) == ["multiply_kernel", "reduce_kernel"]
