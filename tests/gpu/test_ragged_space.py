"""What is offered and refused for grouped products and layers of experts, with no compile."""

import random
from dataclasses import replace

import pytest

from cubek.autotune.search.prior import knobs_of
from cubek.core.blueprint import Schedule
from cubek.core.errors import Refusal
from cubek.core.tiling import Level
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.kernels.gpu.catalogue import CATALOGUE
from cubek.kernels.gpu.launches import plan_launches
from cubek.ops.grouped.experts.problem import ExpertsProblem
from cubek.ops.grouped.problem import GroupedProblem
from tests.gpu.ragged_blueprints import down, ragged

H100 = find_device("h100")
LAYER = ExpertsProblem(512, 2048, 768, 128, 8, "bf16")
FORWARD = GroupedProblem(4096, 1536, 2048, 128, "bf16")
WEIGHTS = (
    {"b_layout": "row"},
    {"b_layout": "col", "precision": "tf32"},
    {"weight_format": "mxfp4", "group_size": 32},
    {"weight_format": "int8", "group_size": 16, "zero_points": True},
)


def variants(problem, blueprint):
    steps = plan_launches(H100.hardware, problem, blueprint, problem.geometry).steps
    return [step.variant for step in steps]


@pytest.mark.parametrize("seed", range(24))
def test_any_sizes_have_candidates_which_are_accepted_as_they_were_offered(seed):
    pick = random.Random(seed).choice
    device, dtype = find_device(pick(list(CATALOGUE))), pick(["fp32", "bf16", "fp16"])
    sizes = [pick([1, 7, 16, 24, 33, 96]) for _ in range(3)]
    problem = (
        ExpertsProblem(*sizes, 4, 2, dtype, **pick(WEIGHTS)),
        GroupedProblem(*sizes, 4, dtype, **pick(WEIGHTS)),
        GroupedProblem(*sizes, 4, dtype, pass_="weight_grad"),
    )[seed % 3]
    offered = selection.offer(device, problem).candidates
    for candidate in (offered[0], pick(offered), offered[-1]):
        assert selection.appraise(device, problem, candidate.blueprint) == candidate


def test_the_two_products_are_tuned_apart_and_compiled_once_each():
    offered = [each.blueprint for each in selection.offer(H100, LAYER).candidates]
    first = offered[0].tiling, offered[0].pipeline_depth, offered[0].schedule
    alike = [b for b in offered if (b.tiling, b.pipeline_depth, b.schedule) == first]
    alike = [
        b for b in alike if b.strategy == offered[0].strategy and "dependent_launch" in b.knobs
    ]
    sorts, firsts, seconds, sums = map(set, zip(*(variants(LAYER, b) for b in alike), strict=True))
    assert (len(sorts), len(firsts), len(sums)) == (1, 1, 1) and len(seconds) > 20
    knobs = [knobs_of(each) for each in offered]
    for name in ("n", "k", "threads", "depth", "down_n", "down_k", "down_planes", "down_depth"):
        assert len({each[name] for each in knobs}) > 1


@pytest.mark.parametrize(
    "problem", [LAYER, FORWARD, replace(FORWARD, pass_="weight_grad")], ids=str
)
def test_a_winner_serves_any_number_of_rows_with_the_code_that_a_bundle_holds(problem):
    blueprint = selection.infer(H100, problem, f"{problem.op}_auto")

    def codes(lengths):
        sized = [problem.with_length(length) for length in lengths]
        assert not any(blueprint.refusal(each, H100.hardware) for each in sized)
        return {v for each in sized for v in variants(each, selection.force(H100, each, blueprint))}

    held = codes(problem.telling_lengths([64]))
    assert codes([*range(1, 140, 3), 4099, 10**6]) == held
    assert len(held) == (5 if problem is LAYER else 1)  # a layer has two sorts


def test_few_tokens_get_short_stages_and_many_get_tall_ones():
    def rows(tokens):
        blueprint = selection.infer(H100, LAYER.with_length(tokens), "experts_auto")
        return blueprint.tiling.elements(Level.STAGE).m, blueprint.knobs["down_m"]

    assert (rows(4), rows(8192)) == ((16, 16), (128, 128))


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (replace(LAYER, intermediate=772), "aligned to 16"),
        (replace(LAYER, hidden=2052), "aligned to 16"),
        (replace(LAYER, experts=1025), "1,024 groups"),
        (replace(LAYER, hidden=2**23), "columns in all"),
    ],
    ids=str,
)
def test_a_lookup_sees_what_either_product_cannot_run(other, reason):
    blueprint = ragged(H100, LAYER, "pipelined", **down(tma=True))
    assert reason in blueprint.refusal(other, H100.hardware).reason
    with pytest.raises(Refusal, match=reason):
        selection.force(H100, other, blueprint)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"split_k": 2}, "no split_k"),
        ({"schedule": Schedule.STREAM_K}, "stream_k"),
        ({"knobs": {}}, "down_m must be one of"),
        ({"knobs": down(depth=True)}, "down_depth must be one of"),
        ({"knobs": down(tma=1)}, "down_tma must be true or false"),
        ({"knobs": down(dependent_launch=True)}, "takes no prefix"),
        ({"knobs": down(colour="red")}, "in its second product, its knobs are"),
        ({"knobs": down(256, 256, 256, 8, 8)}, "in its second product, needs .* shared memory"),
    ],
    ids=str,
)
def test_a_forced_field_that_cannot_take_effect_is_refused(change, reason):
    with pytest.raises(Refusal, match=reason):
        selection.force(H100, LAYER, replace(ragged(H100, LAYER, "pipelined"), **change))


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (replace(LAYER, b_layout="row"), "both halves"),
        (replace(LAYER, dtype="fp32"), "IEEE"),
        (replace(FORWARD, pass_="weight_grad"), "next group's rows"),
    ],
    ids=str,
)
def test_tma_says_why_it_cannot_serve(problem, reason):
    with pytest.raises(Refusal, match=reason):
        selection.infer(H100, problem, f"{problem.op}_tma")
