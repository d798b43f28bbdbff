"""Which arrangements a sweep is offered, and which are refused. Planning needs no compiler."""

from dataclasses import replace
from functools import cache

import pytest

from benchmarks.gpu import cases as card_cases
from cubek import Blueprint, ConvProblem, MatmulProblem, Refusal
from cubek.autotune.search.prior import knobs_of
from cubek.autotune.search.screen import Screen, was_screened
from cubek.core.blueprint import Schedule
from cubek.core.hardware import Origin
from cubek.core.routine import gather
from cubek.core.tiling import GlobalPartition, Level, ceil_div
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.kernels.gpu.device import GpuDevice
from cubek.kernels.gpu.launches import plan_launches
from cubek.kernels.gpu.planning import triton_release
from cubek.kernels.launch import Built
from cubek.ops.conv.gpu.routine import ROUTINES as GPU_CONV_ROUTINES
from cubek.ops.matmul.gpu import ROUTINES as GPU_ROUTINES
from cubek.runtime.dispatch.miniature import STAGES_EACH, miniature
from tests.gpu.blueprints import sized

H100 = find_device("h100")
TMA = "matmul_specialized_tma_cmma"
LARGE = MatmulProblem(4096, 4096, 4096, "bf16", b_layout="col")
DECODE = replace(LARGE, m=8)
FP8 = MatmulProblem(4096, 4096, 4096, "fp8", b_layout="col")
FNUZ = replace(FP8, dtype="fp8_fnuz")
LAYER = ConvProblem((64, 128, 28, 28), (128, 128, 3, 3), "fp16", padding=1, layout="channels_last")


@pytest.fixture(autouse=True)
def newest_triton(monkeypatch):
    monkeypatch.setattr(triton_release, "installed", lambda: (3, 9, 0))


@cache
def offered(card, problem):
    return [each.blueprint for each in selection.offer(find_device(card), problem).candidates]


@pytest.mark.parametrize(
    ("card", "problem", "words"),
    [
        ("h100", LARGE, "block=128x256x64 depth=4 persistent(1) consumers=cooperative store=tma"),
        ("h100", LARGE, "matmul_double_tma_cmma block=128x256x64 depth=4 persistent(1)"),
        ("h100", LARGE, "block=128x128x64 depth=6 consumers=ping_pong"),
        ("h100", LARGE, "block=128x256x64 cluster=2"),
        ("h100", DECODE, f"{TMA} block=8x64x128 depth=8 swapped=True reduction=in_launch"),
        ("h100", DECODE, "matmul_pipelined swapped=True dependent_launch=True"),
        ("h100", FP8, f"{TMA} block=128x128x128 consumers=cooperative"),
        ("h100", replace(FP8, precision="fast"), f"{TMA} block=128x256x128"),
        ("h100", replace(FP8, dtype="int8"), f"{TMA} block=128x256x128"),
        ("h100", LAYER, "specialized_tma_cmma consumers=ping_pong store=tma cluster=2"),
        ("b200", LARGE, f"{TMA} block=128x256x64 depth=6 persistent(1) cluster=2"),
        ("b200", FP8, f"{TMA} block=128x256x128"),
        ("b200", FP8, "matmul_double_tma_cmma block=128x256x128"),
        ("b200", LAYER, "specialized_tma_cmma cluster=2"),
        ("mi300x", FNUZ, "kpack=2 matrix_instr_nonkdim=16 waves_per_eu=2"),
    ],
    ids=str,
)  # fmt: skip
def test_a_sweep_is_offered(card, problem, words):
    assert any(set(words.split()) <= set(str(each).split()) for each in offered(card, problem))


def test_no_stage_of_the_best_for_a_few_rows_is_mostly_zeros():
    assert {each.tiling.elements(Level.STAGE).m for each in offered("h100", DECODE)[:8]} <= {8, 16}


def test_count_plans_and_global_partitions_are_offered_only_where_they_change_the_launch():
    def placed(problem):
        blueprints = offered("h100", problem)
        plans = {str(each.count_plan.kind) for each in blueprints}
        return plans, {each.tiling.global_partition for each in blueprints}

    plans, partitions = placed(LARGE)
    assert plans == {"flattened", "from_problem", "sm_first", "cube_first"}
    assert partitions == {GlobalPartition(), GlobalPartition(m=2), GlobalPartition(n=2)}
    assert placed(MatmulProblem(1, 1, 1, "fp16")) == ({"flattened"}, {GlobalPartition()})


@pytest.mark.parametrize(
    ("card", "problem"),
    [("h100", LARGE), ("h100", DECODE), ("h100", LAYER), ("b200", FP8), ("mi300x", LARGE)],
    ids=str,
)
def test_whatever_is_offered_can_be_forced_and_planned(card, problem):
    device = find_device(card)
    for blueprint in offered(card, problem)[:: 1 + len(offered(card, problem)) // 150]:
        stored = Blueprint.from_json(blueprint.to_json())
        assert selection.force(device, problem, stored) == blueprint
        assert plan_launches(device.hardware, problem, stored, problem.geometry).steps


def test_a_listing_of_every_strategy_keeps_the_best_estimates():
    for sizes in ((11, 2184, 4248), (2011, 6272, 3512)):
        problem = MatmulProblem(*sizes, "bf16", b_layout="col")
        routines = [each for each in H100.routines() if each.op == "matmul"]
        alone = (gather([each], H100.hardware, problem).candidates[:1] for each in routines)
        best = min(each.estimate_us for first in alone for each in first)
        assert selection.offer(H100, problem).candidates[0].estimate_us <= 1.05 * best


def test_an_older_triton_is_offered_no_cluster_and_refuses_one(monkeypatch):
    paired = next(each for each in offered("h100", LARGE) if "cluster" in each.knobs)
    monkeypatch.setattr(triton_release, "installed", lambda: (3, 7, 1))
    candidates = selection.offer(H100, LARGE, TMA).candidates
    assert not any("cluster" in each.blueprint.knobs for each in candidates)
    with pytest.raises(Refusal, match=r"a cluster needs Triton 3\.8\.0"):
        selection.force(H100, LARGE, paired)


@pytest.mark.parametrize(
    ("strategy", "planes", "knobs", "change", "reason"),
    [
        (TMA, 4, {"consumers": "ping_pong"}, {}, "several stages"),
        (TMA, 4, {"consumers": "cooperative"}, {}, "8 planes"),
        (
            TMA,
            8,
            {"consumers": "rivals"},
            {},
            "cannot be 'rivals'; use cooperative or ping_pong, or leave it out",
        ),
        (TMA, 8, {"cluster": 4}, {}, "cluster cannot be 4"),
        (TMA, 8, {"cluster": 2}, {"split_k": 2}, "cannot split K"),
        (TMA, 8, {"store": "tma"}, {"schedule": Schedule.STREAM_K}, "partial sums"),
        (TMA, 8, {"reduction": "in_launch"}, {}, "split_k of 2 to 16"),
        (TMA, 8, {"reduction": "in_launch"}, {"split_k": 2, "atomic": True}, "not atomic"),
        (TMA, 8, {"swapped": True}, {}, "at most 64 rows"),
        ("matmul_specialized_cyclic_cmma", 8, {"cluster": 2}, {}, "needs TMA"),
        ("matmul_pipelined", 8, {"store": "tma"}, {}, "only specialized"),
        ("matmul_pipelined", 8, {"cluster": 2}, {}, "its knobs are"),
        ("matmul_pipelined", 8, {"kpack": 2}, {}, "kpack must be left out"),
    ],
)
def test_a_knob_that_would_do_nothing_or_harm_is_refused(strategy, planes, knobs, change, reason):
    usual = sized(H100, LARGE, strategy, (128, 128, 64), planes)
    with pytest.raises(Refusal, match=reason):
        selection.force(H100, LARGE, replace(usual, knobs=usual.knobs | knobs, **change))


def test_an_older_triton_is_offered_int8_on_blackwell_only_where_it_compiles(monkeypatch):
    monkeypatch.setattr(triton_release, "installed", lambda: (3, 6, 0))
    offer = selection.offer(find_device("b200"), replace(FP8, dtype="int8"))
    assert {each.blueprint.strategy for each in offer.candidates} == {"matmul_pipelined"}
    assert offer.candidates[0].blueprint.tiling.elements(Level.STAGE).m >= 128
    assert "needs Triton 3.8.0" in str(dict(offer.refusals)["matmul_double_tma_cmma"])


@pytest.mark.parametrize("problem", [LARGE, DECODE, LAYER], ids=str)
def test_no_two_candidates_read_the_same(problem):
    assert len(set(map(str, offered("h100", problem)))) == len(offered("h100", problem))


@pytest.mark.parametrize(
    ("tuned", "call"),
    [
        (LARGE, replace(LARGE, m=256)),
        (LARGE, replace(LARGE, m=8, n=128)),
        (LAYER, LAYER),
        (LAYER, replace(LAYER, input=(1, 128, 7, 7))),
    ],
    ids=str,
)
def test_a_first_check_gives_each_persistent_cube_four_stages(tuned, call):
    wanted = {"consumers": "ping_pong", "cluster": 2}.items()
    blueprint = next(each for each in offered("h100", tuned) if wanted <= each.knobs.items())
    small = miniature(H100, call, blueprint, call.geometry)
    crowded = replace(small.geometry, least_stages=STAGES_EACH)
    step = plan_launches(H100.hardware, small.problem, blueprint, crowded).multiply
    (m, n, *_), work = step.integers, step.variant.forms[0]
    assert ceil_div(m, work.block_m) * ceil_div(n, work.block_n) >= 4 * step.grid[0]
    assert H100.code_key(small.problem, blueprint, crowded) == H100.code_key(
        call, blueprint, call.geometry
    )


def test_an_a100_refuses_a_dependent_launch():
    with pytest.raises(Refusal, match="sm_90 or later"):
        sized(find_device("a100"), LARGE, "matmul_pipelined", dependent_launch=True)


@pytest.mark.parametrize(
    ("tuned", "call", "cause"),
    [
        (LARGE, replace(LARGE, n=4097), "alignment"),
        (LAYER, replace(LAYER, layout="contiguous", weight_layout="contiguous"), "layout"),
        (LAYER, replace(LAYER, weight=(128, 64, 3, 3), groups=2), "call"),
    ],
    ids=str,
)
def test_a_lookup_never_lends_a_tma_store_to_an_output_that_it_cannot_write(tuned, call, cause):
    boxed = next(each for each in offered("h100", tuned) if "store" in each.knobs)
    assert boxed.refusal(call, H100.hardware).cause == cause


def test_the_search_sees_a_strategys_axes():
    usual = sized(H100, LARGE, TMA)

    def differing(strategy):
        ours, theirs = knobs_of(usual), knobs_of(replace(usual, strategy=strategy))
        return {name for name in ours if ours[name] != theirs[name]}

    assert differing("matmul_specialized_tma_mma") == {"product"}
    assert differing("matmul_double_tma_cmma") == {"buffering"}
    for names in (GPU_ROUTINES, GPU_CONV_ROUTINES):
        points = {repr(knobs_of(replace(usual, strategy=name))) for name in names}
        assert len(points) == len(names)


def test_a_sweep_screens_out_a_serialized_kernel():
    blueprint, screen = sized(H100, LARGE, TMA), Screen({}, list)
    assert screen(blueprint, Built("sound")) is None
    trial = screen(blueprint, Built("slow", serialized=True))
    assert (trial.state, "serializes" in trial.detail, was_screened(trial)) == (
        "refused",
        True,
        True,
    )


@pytest.mark.parametrize("card", ["h100", "b200"])
def test_the_card_check_gives_each_cube_that_stays_several_stages(card):
    device = GpuDevice(card, replace(find_device(card).hardware, origin=Origin.PROBED))
    knobs, staying = set(), set()
    for problem, blueprints in card_cases.arranged_cases(device).items():
        for blueprint in blueprints:
            knobs |= blueprint.knobs.keys()
            if blueprint.schedule == Schedule.PERSISTENT:
                staying.add(blueprint.strategy)
                x, y, z = blueprint.mapping(problem.gemm, device.hardware).counts
                assert x * y * z >= 2 * device.hardware.workers * blueprint.cubes_per_sm
    assert knobs >= {"cluster", "store", "swapped", "reduction", "dependent_launch"}
    assert staying >= {*card_cases.LIKELIEST[:3], "specialized_tma_cmma"}
