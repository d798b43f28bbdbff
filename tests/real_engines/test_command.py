"""From a model's config, through `cubek-tune engine`, to what the engine's own loaders return."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from cubek.core.trial import State
from cubek.db.store import Store
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.ops.engine import files
from cubek.ops.engine.driving import driver_for
from cubek.ops.engine.installed import installed
from cubek.ops.engine.names import card_names, file_names
from cubek.ops.engine.sglang_drivers import _SETTINGS
from cubek.ops.engine.space import blueprint_of
from tests.real_engines.cases import BLOCK_FP8, DENSE, ENGINE, LONG_K

MODEL = {
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "hidden_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "vocab_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}
TOKENS = (1, 16)
PROJECTION = replace(DENSE, n=256, k=256)
DEVICE = find_device("interpreter")
CARD = card_names(DEVICE.hardware)[0]


def tune(folder, *flags):
    command = [sys.executable, "-m", "cubek.cli.tune", "engine", ENGINE, "config.json", "--json"]
    command += ["-o", "my files", "--db", "store.db", "--device", DEVICE.name, "--trials", "3"]
    command += ["--tokens", ",".join(map(str, TOKENS)), *flags]
    environment = os.environ | {"CUBEK_LOCKS": str(folder), "PYTHONPATH": str(Path.cwd())}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def path_of(folder, problem):
    if problem.is_moe and ENGINE == "sglang":
        folder /= Path("my files", "configs", files.version_folder(DEVICE.compiler()))
    else:
        folder /= "my files"
    return folder / file_names(problem, DEVICE.hardware)[0]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """The user starts with entries whose K block is longer than the scales'."""
    folder = tmp_path_factory.mktemp("tuned")
    (folder / "config.json").write_text(json.dumps(MODEL))
    for problem in (BLOCK_FP8, PROJECTION):
        path_of(folder, problem).parent.mkdir(parents=True, exist_ok=True)
        path_of(folder, problem).write_text(json.dumps(dict.fromkeys(TOKENS, LONG_K)))
    report = tune(folder)
    entries = Store(folder / "store.db").table().entries
    return SimpleNamespace(folder=folder, report=report, results={x.problem: x for x in entries})


def written(tuned, problem):
    path = path_of(tuned.folder, problem)
    assert str(path) in tuned.report["files"]
    return files.read_entries(path)


@pytest.mark.parametrize("layer", [BLOCK_FP8, PROJECTION], ids=str)
@pytest.mark.parametrize("tokens", TOKENS)
def test_the_user_s_entry_races_if_it_is_right_and_is_replaced_if_not(tuned, layer, tokens):
    result, had = tuned.results[replace(layer, tokens=tokens)], blueprint_of(LONG_K)
    trials = Store(tuned.folder / "store.db").trials(
        result.device, result.problem, result.toolchain
    )
    states = {trial.blueprint: trial.state for trial in trials}
    lowers = ENGINE == "vllm" and layer.is_moe
    assert states.pop(had) == (State.OK if lowers else State.WRONG_RESULT)
    assert set(states.values()) == {State.OK}
    assert bool(result.timing_of(had)) == lowers
    assert lowers or written(tuned, layer)[tokens]["BLOCK_SIZE_K"] <= layer.block_k


def test_the_moe_loader_returns_our_entries_once_the_printed_line_is_run(tuned, monkeypatch):
    monkeypatch.setenv(*shlex.split(tuned.report["commands"][0])[1].split("=", 1))
    modules = driver_for(DEVICE, BLOCK_FP8).modules
    if ENGINE == "vllm":
        loader = modules[0]
        monkeypatch.setattr(loader, "get_device_name_as_file_name", lambda: CARD)
    else:
        loader = modules[1]
        monkeypatch.setattr(loader, "get_device_name", lambda: CARD)
        monkeypatch.setattr(loader, "get_exec", lambda: _SETTINGS)
    loader.get_moe_configs.cache_clear()
    shapes = (4, 256, 256), (4, 256, 128)
    for tokens, entry in written(tuned, BLOCK_FP8).items():
        found = loader.try_get_optimal_moe_config(
            *shapes, 2, "fp8_w8a8", tokens, block_shape=[128, 128]
        )
        assert found == entry


def test_the_dense_loader_returns_our_entries_once_the_printed_line_is_run(
    tuned, tmp_path, monkeypatch
):
    """The copy goes to a folder that stands for the package's, which stays as it was installed."""
    *copy, target = shlex.split(tuned.report["commands"][1])
    loader = driver_for(DEVICE, PROJECTION).modules[0]
    assert Path(target) == Path(loader.__file__).with_name("configs")
    (tmp_path / "configs").mkdir()
    subprocess.run([*copy, tmp_path / "configs"], check=True)
    monkeypatch.setattr(loader, "__file__", str(tmp_path / "loader.py"))
    name = "get_device_name_as_file_name" if ENGINE == "vllm" else "get_device_name"
    monkeypatch.setattr(loader, name, lambda: CARD)
    if ENGINE == "sglang":
        monkeypatch.setattr(loader, "_is_cuda", True)
    loader.get_w8a8_block_fp8_configs.cache_clear()
    assert loader.get_w8a8_block_fp8_configs(256, 256, 128, 128) == written(tuned, PROJECTION)


def test_a_second_run_resumes(tuned):
    before = written(tuned, BLOCK_FP8)
    report = tune(tuned.folder, "--kernel", "moe")
    assert [each["new_trials"] for each in report["results"]] == [0, 0]
    assert written(tuned, BLOCK_FP8) == before


def test_a_shipped_entry_is_offered_to_race():
    shipped = files.listing(installed(ENGINE).shipped("moe"), DEVICE.compiler())
    layer = replace(BLOCK_FP8, experts=512, n=256, k=2048, top_k=8, tokens=64)
    entries = files.entries_in(shipped, file_names(layer, DEVICE.hardware)[1], ENGINE)
    assert selection.incumbents(DEVICE, layer) == (blueprint_of(entries[64]),)


def test_make_gpu_rehearses_its_stage(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu.all", "--device=stand-in", "--only=engine"]
    subprocess.run([*command, "--folder", tmp_path], check=True)
    assert f"{ENGINE}, 2 token counts" in (tmp_path / "stand-in.md").read_text()
