"""A bundle holds the GPU's kernels, and the C modules that Triton would build to launch them."""

import gc
import subprocess
import time
from dataclasses import replace

import pytest
import torch

import cubek
from cubek import MatmulProblem, Table
from cubek.autotune.measure.operands import random_operands
from cubek.kernels.discovery import find_device
from cubek.ops.grouped.experts.check import reference
from tests.gpu.blueprints import sized
from tests.gpu.ragged_blueprints import SMALL_LAYER, small_layer
from tests.runtime.exported import export_bundle
from tests.runtime.locked_server import ROOT, serve_locked
from tests.runtime.tables import result, table_of

pytest.importorskip("triton")
pytestmark = [pytest.mark.torch, pytest.mark.triton]

ROWS = MatmulProblem(16, 32, 64, "fp16")
COLUMNS = replace(ROWS, a_layout="col")


def test_compiles_that_interrupt_each_others_parsing_all_succeed(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    device, left_out, usual = find_device("stand-in"), [], gc.get_threshold()
    blueprint = sized(device, COLUMNS, "matmul_pipelined")
    gc.callbacks.append(lambda *_: time.sleep(1e-4))  # each collection lets another thread in
    gc.set_threshold(100, 10**6)
    try:
        device.package([(replace(COLUMNS, m=m), blueprint) for m in (2, 3, 4, 16)], left_out.append)
    finally:
        gc.callbacks.pop()
        gc.set_threshold(*usual)
    assert left_out == []


def test_a_moved_bundle_serves_with_nothing_writable_and_no_compiler(tmp_path):
    device = find_device("stand-in")
    winners = {
        ROWS: sized(device, ROWS, "matmul_specialized_tma_cmma"),
        COLUMNS: sized(device, COLUMNS, "matmul_pipelined", split_k=2),
    }
    table = Table([device.hardware], [result(device.hardware, *each) for each in winners.items()])
    written = export_bundle(table, tmp_path / "tuned").json["bundle"]
    assert written["left_out"] == []
    moved = (tmp_path / "tuned").rename(tmp_path / "another name")

    libcuda = tmp_path / "libcuda.so.1"
    stub = ROOT / "tests" / "gpu" / "libcuda_stub.c"
    build = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{libcuda.name}", stub, "-o", libcuda]
    subprocess.run(build, check=True)

    # An odd M narrows the loads of a column-major A, which takes code that was never tuned.
    calls = [(16, "row"), (5, "row"), (16, "col"), (18, "col"), (7, "col")]
    step = {"device": "stand-in", "products": [(m, 32, 64, "fp16", each) for m, each in calls]}
    steps = [
        step | {"table": moved},
        step | {"table": moved / "table.json"},
        step | {"table": moved, "libcuda": libcuda},
    ]
    driver = {"TRITON_LIBCUDA_PATH": str(tmp_path), "LD_PRELOAD": str(libcuda)}
    interpreted, plain, launched = serve_locked(tmp_path / "home", steps, **driver)

    served = {"ours": [m for m, _ in calls], "warnings": [], "refused": []}
    assert interpreted == served | {"right": True}
    assert launched == served | {"launches": 2 + 3 * 2}
    assert (plain["ours"], plain["right"]) == ([], True)
    assert "failed to compile or load" in plain["warnings"][0]
    assert plain["refused"]


def test_a_bundle_serves_a_layer_of_another_length_after_its_first_check(tmp_path, monkeypatch):
    blueprint = small_layer(find_device("stand-in"))
    table = table_of("stand-in", SMALL_LAYER, blueprint, no_vendor=True)
    assert export_bundle(table, tmp_path / "tuned").json["bundle"]["left_out"] == []
    monkeypatch.setattr("cubek.kernels.gpu.device._compiled", None)
    problem = SMALL_LAYER.with_length(5)
    hidden, gate_up, down, index, weights, *_ = operands = random_operands(problem, "cpu")
    cubek.use(tmp_path / "tuned", device="stand-in")
    out = cubek.experts(hidden, gate_up.mT, down.mT, index, weights)
    assert cubek.stats().nearest == 1
    torch.testing.assert_close(out, reference(problem, out.dtype, *operands), rtol=0.02, atol=0.02)
