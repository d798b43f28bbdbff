"""`devices`, `problems` and `candidates`."""

import re
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from cubek.core.blueprint import Blueprint
from cubek.kernels.launch import Compiled
from tests.autotune.planted import PlantedDevice
from tests.cli.commands import call

LARGE = "cubek-tune candidates --matmul 512x512x4096 --dtype bf16"


@pytest.mark.torch
@pytest.mark.triton
def test_devices_lists_what_is_present_simulated_and_absent():
    devices = {row["device"]: row for row in call("cubek-tune devices --json").json["devices"]}
    origins = [devices[name]["origin"] for name in ("cpu", "interpreter", "stand-in", "h100")]
    assert origins == ["probed", "simulated", "simulated", "catalogue"]
    assert devices["mi300x"]["arch"] == "gfx942"
    text = call("cubek-tune devices").out
    assert ["h100", "absent", "sm_90", "132", "80"] in [
        row.split()[:5] for row in text.splitlines()
    ]
    assert devices["cpu"]["id"] in text


def test_problems_merges_repeats_and_keeps_call_counts_beside_them():
    line = "cubek-tune problems --matmul 2x3x4 --matmul 2x3x4 --dtype half --b-layout col --batch 5"
    document = call(f"{line} --json").json
    defaults = {"op": "matmul", "align_bytes": 16, "precision": "ieee", "epilogue": "none"}
    given = {"m": 2, "n": 3, "k": 4, "batch": 5, "dtype": "fp16", "out_dtype": "fp16"}
    (problem,) = document["problems"]
    assert problem.items() >= (defaults | given | {"a_layout": "row", "b_layout": "col"}).items()
    assert document["calls"] == [2]
    assert "2x3x4 fp16 batch=5 b=col" in call(line).out


def test_candidates_come_by_estimate_with_the_refusals():
    document = call(f"{LARGE} --device a100 --json").json
    candidates = document["candidates"]
    estimates = [candidate["estimate_us"] for candidate in candidates]
    assert estimates == sorted(estimates)
    assert len(candidates) == document["total"] > 20
    assert Blueprint.from_json(candidates[0]["blueprint"]).strategy == candidates[0]["strategy"]
    refusals = {refusal["strategy"]: refusal["reason"] for refusal in document["refusals"]}
    assert "needs tma" in refusals["matmul_double_tma_cmma"]


def test_candidates_can_be_limited_to_a_few_of_one_strategy():
    done = call(f"{LARGE} --device h100 --strategy matmul_pipelined --limit 3")
    assert done.out.count("matmul_") == done.out.count("matmul_pipelined ") == 3
    assert "estimated, not measured" in done.out


@pytest.mark.parametrize("flag", ["", "--allow-atomics"])
def test_atomics_are_listed_only_when_allowed(flag):
    line = "cubek-tune candidates --matmul 16x64x8192 --dtype bf16 --device h100 --json"
    candidates = call(f"{line} --strategy matmul_pipelined {flag}").json["candidates"]
    assert any(Blueprint.from_json(c["blueprint"]).atomic for c in candidates) == bool(flag)


@pytest.mark.parametrize(
    ("options", "suffix", "mark"),
    [
        pytest.param("--device cpu", ".s", ".text", marks=pytest.mark.torch),
        pytest.param("--device h100 --dtype fp16", ".ptx", "sm_90", marks=pytest.mark.triton),
    ],
)
def test_dump_writes_each_listing(tmp_path, options, suffix, mark):
    line = f"cubek-tune candidates --matmul 16x32x32 {options} --limit 1 --json --dump"
    assert call(line, tmp_path / "new" / "folder").status == 0  # what it leaves is ours to replace
    (candidate,) = call(line, tmp_path / "new" / "folder").json["candidates"]
    (file,) = (tmp_path / "new" / "folder").iterdir()
    assert (file, file.suffix) == (Path(candidate["file"]), suffix)
    assert mark in file.read_text()
    assert candidate["registers"] > 0


@pytest.mark.triton
def test_compile_shows_what_each_candidate_takes():
    line = "cubek-tune candidates --matmul 16x32x32 --device h100 --dtype fp16 --limit 1 --compile"
    header, _, row = call(line).out.splitlines()[2:5]
    assert header.split()[-5:] == ["shared", "B", "registers", "spill", "B"]
    assert all(cell.isdigit() for cell in row.split()[-3:])


@pytest.fixture
def three_strategies(monkeypatch):
    """Near twins of x lead the estimates. Compiling y's best is refused."""
    names = [*(f"x/{n}" for n in range(30)), "y/best", "y/next", "z/best"]
    device = PlantedDevice(names, kind="gpu")

    def inspect(pool, device, problem, blueprint):
        made = Compiled("", ".ptx", 4096, 168, 24)
        outcome = ("refused", "too large") if blueprint.strategy == "y" else made
        return SimpleNamespace(result=lambda: outcome)

    monkeypatch.setattr("cubek.cli.candidates.find_device", lambda *_: device)
    monkeypatch.setattr("cubek.cli.candidates.BuildPool.inspect", inspect)


@pytest.mark.usefixtures("three_strategies")
def test_the_short_listing_starts_with_the_best_of_each_strategy():
    names = re.findall(r"name=(\S+)", call(LARGE).out)
    assert names == ["x/0", "y/best", "z/best", *(f"x/{n}" for n in range(1, 18))]
    assert re.findall(r"name=(\S+)", call(f"{LARGE} --limit 2").out) == ["x/0", "x/1"]


@pytest.mark.usefixtures("three_strategies")
def test_compile_takes_the_best_of_each_strategy_and_says_why_one_is_refused():
    listed = call(f"{LARGE} --compile --json").json["candidates"]
    assert [(c["strategy"], c["estimate_us"], c.get("spill_bytes")) for c in listed] == [
        ("x", 1.0, 24),
        ("y", 31.0, None),
        ("z", 33.0, 24),
    ]
    text = call(f"{LARGE} --compile").out
    assert re.search(r"name=z/best +33.0 +4096 +168 +24", text)
    assert re.search(r"name=y/best +refused: too large", text)


@pytest.mark.parametrize("program", ["cubek-tune", "cubek-run"])
def test_both_programs_give_the_packages_version(program):
    project = tomllib.loads(Path(__file__).parents[2].joinpath("pyproject.toml").read_text())
    done = call(f"{program} --version")
    assert (done.status, done.out) == (0, f"cubek-tune {project['project']['version']}\n")
