"""Files that users already hold must open in every later release.

Never rewrite the samples beside this file: a new format adds its own. Their times are made up.
"""

from dataclasses import replace
from pathlib import Path

import pytest

import cubek
from cubek import Blueprint, ConvProblem, MatmulProblem
from cubek.core.blueprint import Requirements
from cubek.core.mapping import CountPlan, CubeOrder, OrderKind, PlanKind
from cubek.core.result import Finalist, Timing
from cubek.core.tiling import GlobalPartition, Size, TilingScheme
from cubek.core.toolchain import Toolchain
from cubek.core.trial import State, Trial
from cubek.core.usage import Usage
from cubek.db.store import Store
from tests.db.stocked import run_sql

SAMPLES = Path(__file__).parent
PROBLEM = MatmulProblem(256, 512, 1024, "bf16")
CONV = ConvProblem(
    (8, 64, 56, 40),
    (128, 32, 3, 5),
    "fp16",
    stride=(2, 1),
    padding=(1, 2),
    dilation=(1, 2),
    groups=2,
    layout="channels_last",
    weight_layout="contiguous",
    pass_="data_grad",
)
TOOLCHAIN = Toolchain(source="made-up", compiler="cc 1", torch="2.11", timing="made-up")
TMA = Blueprint(
    strategy="matmul_double_tma_cmma",
    tiling=TilingScheme(Size(16, 8, 16), Size(2, 4, 2), Size(2, 2, 1), GlobalPartition(2, 1, 3)),
    order=CubeOrder(OrderKind.SWIZZLE_COL, 4),
    count_plan=CountPlan(PlanKind.SM_FIRST, 0.25),
    pipeline_depth=4,
    requires=Requirements(
        device_kind="gpu",
        features=("tma",),
        dtype="bf16",
        align_bytes=16,
        shared_bytes=65536,
        threads=128,
    ),
)


@pytest.fixture
def store(tmp_path):
    run_sql(tmp_path / "old.db", (SAMPLES / "store_0001.sql").read_text())
    return Store(tmp_path / "old.db", create=False)


@pytest.fixture(params=["json", "module", "store"])
def table(request, tmp_path):
    if request.param == "store":
        return request.getfixturevalue("store").table()
    path = SAMPLES / "table_v1.json"
    if request.param == "module":
        literal = path.read_text()
        for word, python in (("null", "None"), ("true", "True"), ("false", "False")):
            literal = literal.replace(word, python)
        path = tmp_path / "tuned.py"
        path.write_text(f"from cubek import Table\n\ntable = Table.from_json({literal})\n")
    return cubek.load(path)


def test_devices(table):
    assert len(table) == 4
    assert [(d.id, d.kind, d.origin, d.workers, d.features) for d in table.devices.values()] == [
        ("made-up-cpu", "cpu", "simulated", 4, ("avx2",)),
        ("stand-in", "gpu", "simulated", 12, ("mma", "tma")),
    ]
    assert table.devices["stand-in"].shared_bytes == 100_000


def test_a_gpu_entry_with_its_evidence(table):
    hit = table.lookup(PROBLEM, "stand-in")
    assert (hit.match, hit.blueprint.split_k, hit.blueprint.atomic) == ("exact", 4, True)
    assert table.lookup(PROBLEM, "stand-in", deterministic=True).blueprint == TMA
    entry = hit.entry
    assert entry.finalists[0] == Finalist(TMA, Timing(50.0, 0.5, 4.0, 0.002))
    assert entry.vendor == Timing(100.0, 1.0, 2.0, 0.001)
    assert (entry.toolchain, entry.trials, entry.driver) == (TOOLCHAIN, 20, "1.2")


def test_a_contended_entry_still_goes_to_the_vendor(table):
    problem = MatmulProblem(8, 16, 32, batch=2, a_layout="col", precision="tf32")
    hit = table.lookup(problem, "stand-in")
    assert (hit.match, hit.blueprint.strategy, hit.entry.contended) == ("exact", "vendor", True)


def test_a_cpu_entry_that_barred_the_vendor(table):
    hit = table.lookup(MatmulProblem(48, 64, 80, b_layout="col", align_bytes=4), "made-up-cpu")
    assert (hit.match, hit.blueprint.strategy, hit.entry.no_vendor) == ("exact", "cpu_gemm", True)
    assert hit.blueprint.tiling == TilingScheme(Size(6, 16, 1), Size(11, 8, 256), Size(2, 2, 1))
    assert hit.blueprint.knobs == {"isa": "avx2", "pack": "b"}


def test_a_convolutions_entry(table):
    hit = table.lookup(CONV, "stand-in")
    assert (hit.match, hit.blueprint.op, hit.blueprint.strategy) == (
        "exact",
        "conv",
        "conv_pipelined",
    )
    requires = hit.blueprint.requires
    assert (requires.conv_pass, requires.max_k) == ("data_grad", 65536)
    assert requires.conv_layouts == "channels_last/contiguous/channels_last"


def test_a_convolutions_rows_are_found_by_their_keys(store):
    (trial,), (result,) = store.trials("stand-in", CONV, TOOLCHAIN), store.results("stand-in", CONV)
    assert trial == Trial(result.winner().blueprint, State.OK, "", (70.0,), (100.0,), 0.001)


def test_old_trials_are_found_by_their_keys(store):
    ok, *failed = store.trials("stand-in", PROBLEM, TOOLCHAIN)
    assert ok == Trial(TMA, State.OK, "", (50.0, 51.0), (100.0, 102.0), 0.002, contended=True)
    states = ["refused", "compile_error", "wrong_result", "timeout", "crash", "duplicate"]
    assert [(t.state, t.detail) for t in failed] == [(s, f"a made-up {s}") for s in states]


def test_an_old_store_keeps_a_result_for_each_toolchain(store):
    results = store.results("stand-in", PROBLEM)
    assert [result.toolchain.torch for result in results] == ["2.11", "2.10"]


def test_writing_to_an_old_store_replaces_its_rows_and_does_not_double_them(store):
    store.add_trial("stand-in", PROBLEM, TOOLCHAIN, again := Trial(TMA, State.TIMEOUT))
    store.put_result(replace(store.results("stand-in", PROBLEM)[0], trials=40))
    trials = store.trials("stand-in", PROBLEM, TOOLCHAIN)
    assert (len(trials), trials[0]) == (7, again)
    assert [result.trials for result in store.results("stand-in", PROBLEM)] == [40, 20]


def test_a_store_keeps_a_workloads_calls(tmp_path):
    run_sql(path := tmp_path / "old.db", (SAMPLES / "store_0004.sql").read_text())
    usage = Usage("/models/bert/shapes.toml", (PROBLEM, CONV), (24, 1), 9000, 1.5e9)
    assert Store(path, create=False).usages() == [usage]
    Store(path).put_usage(later := replace(usage, calls=(1, 1)))
    assert Store(path).usages() == [later]
