"""From a real compile to a launch, against stand-ins for the driver."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks.gpu.cases import remaining_cases
from benchmarks.host import stub_card
from cubek import MatmulProblem, Refusal
from cubek.autotune.measure.checker import Checker
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from tests.gpu.blueprints import sized
from tests.gpu.scripts import run_script

pytestmark = [pytest.mark.torch, pytest.mark.triton]

ROOT = Path(__file__).parent.parent.parent
STAND_IN = find_device("stand-in")
PROBLEM = MatmulProblem(72, 40, 136, "bf16", batch=2, b_layout="col")


@pytest.mark.parametrize(
    ("strategy", "split_k"), [("matmul_pipelined", 2), ("matmul_double_tma_cmma", 1)]
)
def test_a_compiled_kernel_is_launched_with_what_it_was_compiled_for(strategy, split_k):
    blueprint = sized(STAND_IN, PROBLEM, strategy, split_k=split_k)
    launch = selection.prepare(STAND_IN, PROBLEM, blueprint, PROBLEM.geometry)
    assert Checker(PROBLEM, "cpu").check(launch).fault is None


def test_the_stand_in_catches_a_broken_promise_of_alignment():
    blueprint = sized(STAND_IN, PROBLEM, "matmul_pipelined", split_k=2)
    a = torch.zeros(2 * 72 * 140 + 1, dtype=torch.bfloat16)
    b = torch.zeros(2, 40, 136, dtype=torch.bfloat16).mT
    dense = PROBLEM.geometry
    with pytest.raises(RuntimeError, match="argument a is not"):
        selection.prepare(STAND_IN, PROBLEM, blueprint, dense)(a[1:], b)
    with pytest.raises(RuntimeError, match="argument a_lead is not"):
        selection.prepare(STAND_IN, PROBLEM, blueprint, replace(dense, a_lead=140))(a, b)


def test_a_catalogue_entry_launches_nothing():
    h100 = find_device("h100")
    with pytest.raises(Refusal, match="catalogue"):
        selection.prepare(h100, PROBLEM, sized(h100, PROBLEM, "matmul_pipelined"), PROBLEM.geometry)


def test_tritons_c_launcher_tells_the_driver_what_its_python_would(tmp_path):
    cases = [
        ["matmul_pipelined", 2],
        ["matmul_double_tma_cmma", 1],
        ["matmul_specialized_tma_cmma", 1],
        ["conv_double_tma_cmma", 1],
    ]
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu.real_launcher", json.dumps(cases)],
        env=stub_card.environment(tmp_path),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    # Each is a grid, then the threads: 2 x 2 tiles x 2 batches, split in two and reduced.
    matmuls = [[16, 1, 1, 128], [12, 1, 1, 128], [8, 1, 1, 128], [8, 1, 1, 256]]
    convolution = [[1, 1, 1, 128], [1, 1, 1, 128], [2, 1, 1, 128]]  # after a copy of each operand
    assert json.loads(done.stdout) == {"launches": matmuls + convolution, "tensor_maps": 6}


def gpu_check(report, *arguments):
    done = run_script("gpu.check", "--report", report, *arguments)
    return done, json.loads(report.read_text())["steps"]


def test_the_card_check_passes_on_the_stand_in(tmp_path):
    done, steps = gpu_check(tmp_path / "report.json", "--device", "stand-in")
    assert done.returncode == 0, done.stdout
    assert all(step["ok"] for step in steps.values())
    trials = [trial for step in steps.values() for trial in step.get("trials", ())]
    checked = {trial["blueprint"].split()[0] for trial in trials}
    assert any("store=tma" in trial["blueprint"] for trial in steps["arrangements"]["trials"])
    assert checked >= {"conv_pipelined", "conv_depthwise", "matmul_specialized_tma_cmma"}
    checked |= {each.strategy for listed in remaining_cases(STAND_IN).values() for each in listed}
    assert "specialized_tma_cmma" in checked
    assert checked >= {routine.name for routine in STAND_IN.routines() if routine.op == "matmul"}
    assert [row["own_us"] > 0 for row in steps["sweep"]["results"]] == [True] * 3


def test_the_card_check_goes_on_past_a_failure(tmp_path):
    done, steps = gpu_check(
        tmp_path / "report.json", "--device", "cuda:0", "--only", "probe", "timer"
    )
    assert done.returncode == 1
    assert list(steps) == ["probe", "timer"]
    assert all("there is no cuda:0" in step["fault"] for step in steps.values())
