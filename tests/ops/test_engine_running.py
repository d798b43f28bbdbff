"""What runs an engine's kernels, as far as it needs no engine. `make test-engines` has the rest."""

import re
from dataclasses import replace

import pytest
import torch

from cubek.core.errors import InputError
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.ops.engine import substitutes
from cubek.ops.engine.check import rotation_sizes
from cubek.ops.engine.installed import MODULES, SERIES, installed
from cubek.ops.engine.operands import Scaled, allocate, fill, lopsided_routing
from cubek.ops.engine.problem import EngineProblem

pytestmark = [pytest.mark.torch, pytest.mark.triton]

LAYER = EngineProblem("vllm", "moe", 40, 128, 512, 12, 2)
BLOCK_FP8 = replace(LAYER, quantization="fp8_w8a8", block_n=128, block_k=128)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays out a release that fails if it is imported."""

    def lay_out(engine, version):
        site = tmp_path / f"{engine}-{version}"
        names = (*MODULES[engine, "moe"], *MODULES[engine, "dense"], f"{engine}.__init__")
        for file in (site / f"{name.replace('.', '/')}.py" for name in names):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"raise SystemExit('{version}')")
        (record := site / f"{engine}-{version}.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {engine}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(site)
        return site

    return lay_out


@pytest.mark.parametrize("ending", [".0", ".2+rocm7", ".1.dev3+g1a2b"])
@pytest.mark.parametrize("engine", SERIES)
def test_an_engine_is_found_without_an_import(install, engine, ending):
    site, found = install(engine, SERIES[engine] + ending), installed(engine)
    assert found.version == SERIES[engine] + ending
    assert found.shipped("moe") != found.shipped("dense")
    assert found.shipped("moe").is_relative_to(site / engine)


@pytest.mark.parametrize("version", ["0.35.1", "0.360.0", "1.36.0"])
def test_another_version_is_refused_by_name(install, version):
    install("vllm", version)
    with pytest.raises(
        InputError, match=re.escape(f"drive vLLM {version}; install 'vllm==0.36.*'")
    ):
        selection.own_code(find_device("interpreter"), LAYER)


def test_a_release_that_moved_a_kernel_is_refused_by_name(install):
    install("sglang", "1.0.9")
    installed("sglang").files("dense")[0].unlink()
    with pytest.raises(InputError, match=r"cannot drive SGLang 1\.0\.9: no .*fp8_kernel\.py"):
        installed("sglang")


def test_a_missing_engine_is_refused(monkeypatch):
    monkeypatch.setattr("sys.path", [])
    with pytest.raises(InputError, match="SGLang is not installed"):
        installed("sglang")


def test_results_go_stale_with_the_engine_s_code(install):
    device, sources = find_device("interpreter"), set()
    for version in ("0.36.0", "0.36.1"):
        install("vllm", version)
        sources.add(selection.own_code(device, LAYER).source)
    assert len(sources) == 2


@pytest.mark.parametrize(
    ("device", "problem", "reason"),
    [
        ("cpu", LAYER, "tune it on a GPU"),
        ("a100", BLOCK_FP8, "has no fp8"),
        ("h100", replace(LAYER, quantization="fp8_w8a16"), "cannot be tuned"),
    ],
)
def test_what_cannot_run_is_refused_before_a_sweep(install, device, problem, reason):
    install("vllm", "0.36.0")
    with pytest.raises(InputError, match=reason):
        selection.own_code(find_device(device), problem)


def test_the_check_has_empty_and_overloaded_experts():
    ids = lopsided_routing(LAYER, torch.Generator().manual_seed(0)).ids
    counts = ids.flatten().bincount()
    assert (counts == 0).sum() >= LAYER.experts // 3
    assert counts[-1] >= 4 * LAYER.rows
    assert (ids[:, 0] != ids[:, 1]).all()


def test_scales_differ_from_each_block_to_the_next():
    operands = allocate(BLOCK_FP8, find_device("h100").hardware, "cpu")
    fill(operands, torch.Generator().manual_seed(0))
    scales = operands.weights[0].scales
    assert scales.shape == (12, 2, 4)
    assert (scales[..., 1:] != scales[..., :-1]).all()


def test_packed_values_are_read_low_half_first():
    codes, scales = torch.tensor([[0x80, 0x9F]], dtype=torch.uint8), torch.tensor([[1.0, 2.0]])
    assert Scaled(codes, scales, (1, 2), packed=True).exact().tolist() == [[-8, 0, 14, 2]]


def test_the_sort_pads_each_expert_to_whole_blocks():
    places, owners, used = (torch.empty(size, dtype=torch.int32) for size in (8, 4, 1))
    substitutes.sort_by_expert(torch.tensor([[2, 0], [2, 3], [0, 2]]), 4, 2, places, owners, used)
    assert (places.tolist(), owners.tolist()) == ([1, 4, 0, 2, 5, 6, 3, 6], [0, 2, 2, 3])
    assert used.item() == 8


@pytest.mark.parametrize("tokens", [1, 64, 4096])
@pytest.mark.parametrize("weight_bytes", [2**23, 2**30])
def test_a_graph_reads_more_weights_than_the_cache_holds(tokens, weight_bytes):
    problem, l2_bytes = replace(LAYER, tokens=tokens), 50 * 2**20
    calls, copies = rotation_sizes(problem, weight_bytes, l2_bytes)
    assert calls * weight_bytes * min(problem.rows, 1) >= 2 * l2_bytes
    assert 2 * l2_bytes <= copies * weight_bytes <= weight_bytes + 8 * l2_bytes
