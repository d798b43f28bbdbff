"""The configs that are offered, and the replay that scores their order."""

import math

import pytest

from benchmarks.replay.engines import record_of, replay
from cubek.kernels.gpu.catalogue import CATALOGUE
from cubek.ops.engine.problem import EngineProblem
from cubek.ops.engine.space import blueprints


def values(knob, card, engine="sglang", kernel="moe", **fields):
    counts = (8, 2) if kernel == "moe" else (0, 0)
    problem = EngineProblem(engine, kernel, 1, 384, 1024, *counts, **fields)
    return {each.knobs.get(knob) for each in blueprints(problem, CATALOGUE[card])}


@pytest.mark.parametrize(
    ("card", "fields", "sizes"),
    [
        ("h100", {}, {32, 64, 128, 256}),
        ("h100", {"quantization": "fp8_w8a8", "block_n": 64, "block_k": 64}, {32, 64}),
        ("h100", {"quantization": "int4_w4a16", "block_k": 64}, {32, 64, 128}),
        ("h100", {"engine": "vllm", "quantization": "int4_w4a16", "block_k": 64}, {64, 128}),
        (
            "mi300x",
            {"kernel": "dense", "quantization": "fp8_w8a8", "block_n": 128, "block_k": 128},
            {128},
        ),
    ],
)
def test_a_block_of_k_suits_the_scales(card, fields, sizes):
    assert values("BLOCK_SIZE_K", card, **fields) == sizes


def test_only_amd_is_offered_its_knobs():
    assert (values("waves_per_eu", "h100"), values("waves_per_eu", "mi300x")) == ({None}, {0, 2})


def test_the_replay_hides_a_models_own_winners():
    def record(experts, n, block_m):
        row = dict.fromkeys(("scale_block", "k", "hidden", "top_k", "group_m", "warps"), "")
        row |= {"project": "vllm", "card": "h100", "kernel": "moe", "dtype": "16-bit"}
        row |= {"experts": experts, "n": n, "tokens": 1, "stages": ""}
        return record_of(row | {"block_m": block_m, "block_n": 16, "block_k": 32})

    one_model = [record(256, 256, 256), record(257, 512, 256)]
    assert [trials for _, trials in replay(one_model, True)] == [math.inf] * 2
    two_models = [one_model[0], record(160, 256, 256)]
    assert [trials for _, trials in replay(two_models, True)] == [1, 1]
