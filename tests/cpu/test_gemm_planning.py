"""The CPU's candidates, and what it makes of blueprints from outside."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cubek
from cubek.core.blueprint import Blueprint, Requirements
from cubek.core.errors import Cause, Refusal
from cubek.core.fields import MAX_EXTENT
from cubek.core.mapping import CountPlan, CubeOrder, OrderKind, PlanKind
from cubek.core.tiling import GlobalPartition, Size
from cubek.kernels import selection
from cubek.kernels.cpu import compiler
from cubek.kernels.cpu.compiler import ISAS
from cubek.kernels.cpu.device import CpuDevice, probe
from cubek.kernels.cpu.microkernel import BlockedGemm, RegisterTile
from cubek.ops.matmul.problem import MatmulProblem
from tests.cpu.gemm_cases import FLOAT_ISAS, HOST_ISAS, blueprint_of, first_tile, needs_vectors

pytestmark = pytest.mark.torch

FEATURES = [("avx512", "avx2"), ("avx2",), ("neon",)]
GOOD = blueprint_of(first_tile(next(iter(HOST_ISAS), "neon")))
TILE, ISA = GOOD.tiling.tile, GOOD.knobs["isa"]


def cpu_with(features, **fields):
    return CpuDevice(replace(probe(), features=features, **fields))


def tiled(**levels):
    return replace(GOOD, tiling=replace(GOOD.tiling, **levels))


@pytest.mark.parametrize("features", FEATURES, ids="+".join)
def test_the_default_setting_is_first_and_suits_a_large_square(features):
    hardware, problem = cpu_with(features).hardware, MatmulProblem(1024, 1024, 1024)
    default = BlockedGemm.settings(hardware)[0]
    assert default.tile == RegisterTile.settings(hardware)[0]
    best = BlockedGemm.best(hardware, problem, default)
    assert best == next(BlockedGemm.candidates(hardware, problem, default))
    assert (best.tile.isa.name, best.tile.along_k) == (features[0], False)
    assert best.tile.registers > 0.75 * best.tile.isa.registers
    assert best.block.n * best.block.k * 4 <= hardware.l2_bytes


@pytest.mark.parametrize(
    ("features", "l1_kb", "l2_kb"), [(FEATURES[0], 48, 1280), (FEATURES[1], 32, 512)]
)
@pytest.mark.parametrize(("m", "along_k"), [(8, True), (64, False)])
def test_a_bf16_weight_is_worth_transposing_for_64_rows(features, l1_kb, l2_kb, m, along_k):
    device = cpu_with(
        features,
        workers=2,
        l1_bytes=l1_kb * 1024,
        l2_bytes=l2_kb * 1024,
        memory_gb_per_s=20,
        vector_tflops=0.2,
    )
    first = selection.infer(
        device, MatmulProblem(m, 2048, 2048, "bf16", b_layout="col"), "cpu_gemm"
    )
    assert (first.tiling.tile.k > 1) == along_k


_SIZES = st.integers(1, 70) | st.integers(1, 20_000) | st.just(MAX_EXTENT)
_LAYOUTS = st.sampled_from(["row", "col"])


@settings(max_examples=40)
@given(
    st.builds(
        MatmulProblem, _SIZES, _SIZES, _SIZES, st.sampled_from(compiler.ELEMENTS),
        batch=st.sampled_from([1, 1, 3, 500]), a_layout=_LAYOUTS, b_layout=_LAYOUTS,
    ).filter(lambda problem: problem.m * problem.n * problem.batch < 2**36),
    st.sampled_from([*FEATURES, ("avx512", "avx512bf16")]),
    st.sampled_from([1, 2, 7, 16]),
    st.sampled_from([2**17, 2**20, 2**24]),
)  # fmt: skip
def test_any_shape_has_candidates_that_the_routine_takes_back(problem, features, threads, l2):
    device = cpu_with(features, workers=threads, l2_bytes=l2)
    candidates = selection.offer(device, problem).candidates
    assert candidates
    for candidate in candidates[:: len(candidates) // 20 + 1]:
        assert 0 < candidate.estimate_us < float("inf")
        stored = Blueprint.from_json(candidate.blueprint.to_json())
        assert selection.force(device, problem, stored) == candidate.blueprint


@pytest.mark.parametrize(
    ("features", "dtype", "cause"),
    [
        (("avx2",), "int8", Cause.DTYPE),
        ((), "fp32", Cause.FEATURE),
    ],
)
def test_what_the_cpu_cannot_run_has_a_reason(features, dtype, cause):
    offered = selection.offer(cpu_with(features), MatmulProblem(8, 8, 8, dtype))
    assert not offered.candidates
    assert {refusal.cause for _, refusal in offered.refusals} == {cause}


BAD_BLUEPRINTS = {
    "no tiling": replace(GOOD, tiling=None),
    "no knobs": replace(GOOD, knobs={}),
    "an extra knob": replace(GOOD, knobs=GOOD.knobs | {"flags": "-Ofast"}),
    "a flag for an ISA": replace(GOOD, knobs={"isa": f"{ISA} -DMR=99", "pack": "ab"}),
    "C for a packing": replace(GOOD, knobs={"isa": ISA, "pack": "ab\n#error"}),
    "numbers for knobs": replace(GOOD, knobs={"isa": 512, "pack": True}),
    "an absent ISA": blueprint_of(first_tile(next(i for i in FLOAT_ISAS if i not in HOST_ISAS))),
    "too many rows": tiled(tile=Size(13, ISAS[ISA].lanes, 1)),
    "too many registers": tiled(tile=Size(6, 640, 1)),
    "part of a vector": tiled(tile=Size(2, TILE.n + 1, 1)),
    "an odd depth": tiled(tile=Size(2, TILE.n, 3)),
    "a vast tile": tiled(tile=Size(10**30, TILE.n, 1)),
    "a vast block": tiled(partition=Size(2**20, 2**20, 2**20)),
    "a block past 64 bits": replace(
        tiled(partition=Size(2**70, 1, 1)), knobs={"isa": ISA, "pack": "none"}
    ),
    "a vast grid": tiled(stage=Size(2**40, 2**40, 1)),
    "a vast split": replace(GOOD, split_k=2**64),
    "atomics": replace(GOOD, split_k=2, atomic=True),
    "a pipeline": replace(GOOD, pipeline_depth=3),
    "an order": replace(GOOD, order=CubeOrder(OrderKind.SWIZZLE_ROW, 8)),
    "a count plan": replace(GOOD, count_plan=CountPlan(PlanKind.FLATTENED)),
    "a global partition": tiled(global_partition=GlobalPartition(m=2)),
    "a GPU's strategy": replace(GOOD, strategy="matmul_pipelined"),
    "a float for rows": tiled(tile=Size(2.0, TILE.n, 1)),
    "a fractional block": tiled(partition=Size(2, 2, 1.5)),
    "a NaN block": tiled(partition=Size(float("nan"), 2, 2)),
    "a fractional split": replace(GOOD, split_k=1.5),
    "a tuple for a tile": tiled(tile=(2, TILE.n, 1)),
    "text for a tiling": replace(GOOD, tiling="6x64x1"),
    "None for knobs": replace(GOOD, knobs=None),
}


@needs_vectors
@pytest.mark.parametrize("blueprint", BAD_BLUEPRINTS.values(), ids=BAD_BLUEPRINTS)
def test_a_bad_blueprint_is_refused_before_it_reaches_the_compiler(blueprint, monkeypatch):
    monkeypatch.setattr(compiler.Compiler, "library", lambda *_: pytest.fail("it was compiled"))
    with pytest.raises(Refusal, match="cannot run 5x7x65 fp32: "):
        cubek.matmul(torch.ones(5, 65), torch.ones(65, 7), blueprint)


@needs_vectors
@pytest.mark.parametrize(
    ("changes", "problem", "cause"),
    [
        (
            {"knobs": {"isa": ISA, "pack": "b"}},
            MatmulProblem(8, 8, 8, a_layout="col"),
            Cause.LAYOUT,
        ),
        (
            {"knobs": {"isa": ISA, "pack": "a"}},
            MatmulProblem(8, 8, 8, b_layout="col"),
            Cause.LAYOUT,
        ),
        ({"knobs": {"isa": ISA, "pack": "b"}}, MatmulProblem(8, 8, 8, "fp16"), Cause.DTYPE),
        ({"split_k": 2}, MatmulProblem(4096, 4096, 64), Cause.GRID),
    ],
)
def test_requirements_are_worked_out_afresh_and_not_believed(changes, problem, cause):
    claims_nothing = replace(GOOD, requires=Requirements(), **changes)
    with pytest.raises(Refusal) as raised:
        selection.force(CpuDevice(), problem, claims_nothing)
    assert raised.value.cause == cause
