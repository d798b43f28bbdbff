"""Sweep files and bundles of each released version. Never rewrite the samples beside this file."""

import shutil
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import pytest

import cubek
from cubek import ConvProblem, MatmulProblem
from cubek.core.codec import digest
from cubek.db.store import Store
from cubek.lookup.bundle import binaries_of
from cubek.lookup.exporter import export
from cubek.workloads.sources import read_source
from tests.db.stocked import run_sql

SAMPLES = Path(__file__).parent
UP = MatmulProblem(1, 512, 256, "bf16", b_layout="col", epilogue="bias_silu")
BATCHED = MatmulProblem(48, 64, 80, batch=3, a_layout="col", align_bytes=4, precision="tf32")
SCALED = MatmulProblem(4, 128, 64, "fp8", out_dtype="fp16", b_layout="col", scaling="row")
STEM = ConvProblem(
    (8, 64, 56, 40),
    (128, 32, 3, 5),
    "bf16",
    stride=(2, 1),
    padding=(1, 2),
    dilation=(1, 2),
    groups=2,
    layout="channels_last",
    weight_layout="contiguous",
)
# No machine code: a bundle's reader checks only that a file has the hash in its name.
BINARIES = {".so": b"library", ".cubin": b"kernel", ".json": b"{}"}


@pytest.mark.parametrize("name", ["sweep_v1.toml", "sweep_v1.csv"])
def test_a_sweep_file_of_version_1_opens_whole(name):
    works = read_source(str(SAMPLES / name), {})
    assert [(work.problem, work.calls, work.labels, bool(work.ranges)) for work in works] == [
        (UP, 32, ("up",), False),
        (replace(UP, m=16), 32, ("up",), False),
        (BATCHED, 1, (), False),
        (SCALED, 1, (), True),
        (replace(SCALED, m=16), 1, (), True),
        (STEM, 2, ("stem",), False),
        (replace(STEM, pass_="data_grad"), 2, ("stem",), False),
    ]


INT4 = MatmulProblem(1, 512, 256, "bf16", weight_format="int4", group_size=64, zero_points=True)
WITH_FORMATS = [
    INT4,
    MatmulProblem(8, 512, 256, "fp16", weight_format="mxfp4", group_size=32),
    MatmulProblem(16, 512, 256, weight_format="packed", epilogue="bias"),
    MatmulProblem(32, 512, 256, "fp8", b_layout="col", scaling="block"),
]


@pytest.mark.parametrize("name", ["sweep_v1_weights.toml", "sweep_v1_weights.csv"])
def test_a_sweep_file_with_weight_formats_opens_whole(name):
    assert [work.problem for work in read_source(str(SAMPLES / name), {})] == WITH_FORMATS


def test_a_table_with_weight_formats_opens_whole_and_lends_within_a_format():
    table = cubek.load(SAMPLES / "table_v1_weights.json")
    assert [entry.problem for entry in table.entries] == WITH_FORMATS
    for problem in WITH_FORMATS:
        hit = table.lookup(replace(problem, m=2 * problem.m))
        assert (hit.match, hit.entry.problem, hit.blueprint.is_vendor) == (
            "nearest",
            problem,
            False,
        )
    for other in ({"group_size": 32}, {"zero_points": False}, {"weight_format": "int8"}):
        assert table.lookup(replace(INT4, **other)).match == "default"


def test_a_store_finds_weight_formats_by_their_keys(tmp_path):
    run_sql(tmp_path / "old.db", (SAMPLES / "store_0003_weights.sql").read_text())
    store = Store(tmp_path / "old.db", create=False)
    for entry in cubek.load(SAMPLES / "table_v1_weights.json").entries:
        assert store.results("stand-in", entry.problem) == [entry]


LAYER = cubek.ExpertsProblem(1, 256, 128, 8, 2, "bf16", skew=1.2)
GATED = {"epilogue": "bias_swigluoai", "interleaved": True}
WITH_EXPERTS = [
    LAYER,
    replace(LAYER, tokens=4),
    cubek.ExpertsProblem(16, 256, 128, 8, 4, "bf16", **GATED, weight_format="mxfp4", group_size=32),
    cubek.GroupedProblem(64, 32, 48, 4, "bf16"),
    cubek.GroupedProblem(64, 32, 48, 4, "bf16", pass_="weight_grad"),
]


@pytest.mark.parametrize("name", ["sweep_v1_experts.toml", "sweep_v1_experts.csv"])
def test_a_sweep_file_with_experts_opens_whole(name):
    assert [work.problem for work in read_source(str(SAMPLES / name), {})] == WITH_EXPERTS


def test_a_table_with_experts_opens_whole_and_keeps_its_keys(tmp_path):
    table = cubek.load(SAMPLES / "table_v1_experts.json")
    *ours, engines = problems = [entry.problem for entry in table.entries]
    assert set(ours) == set(WITH_EXPERTS[1:])
    assert str(engines) == "vllm moe n=768 k=2048 experts=128 top_k=8 bf16 tokens=16"
    # A store finds its rows by these.
    assert " ".join(map(digest, problems)) == (
        "633414602fd52635 6bf8b1f2fc17fe92 e3f8b8784c0aa585 d150fd73af503b41 325bf2be9f38e854"
    )
    hit = table.lookup(replace(LAYER, tokens=3, skew=0.5))
    assert (hit.match, hit.blueprint.strategy) == ("nearest", "made_up")
    export(table, tmp_path / "tuned.csv")
    with pytest.warns(cubek.CubekWarning, match="engine"):
        assert [work.problem for work in read_source(str(tmp_path / "tuned.csv"))] == ours


def test_a_bundle_of_version_1_opens_whole(tmp_path):
    shutil.copy(SAMPLES / "bundle_v1.json", tmp_path / "bundle.json")
    shutil.copy(SAMPLES / "table_v1.json", tmp_path / "table.json")
    (tmp_path / "binaries").mkdir()
    for suffix, content in BINARIES.items():
        (tmp_path / "binaries" / (sha256(content).hexdigest() + suffix)).write_bytes(content)

    bundle = cubek.load(tmp_path)
    assert bundle.entries == cubek.load(SAMPLES / "table_v1.json").entries
    cpu, gpu = binaries_of(bundle, "made-up-cpu"), binaries_of(bundle, "stand-in")
    assert (cpu.build.source, cpu.build.compiler) == ("made-up", "cc 1")
    assert (gpu.build.source, gpu.build.compiler) == ("made-up too", "triton 1")
    assert [file.read_bytes() for file in cpu.find("a library")] == [b"library"]
    assert [file.read_bytes() for file in gpu.find("a kernel")] == [b"kernel", b"{}"]
