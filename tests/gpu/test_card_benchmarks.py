"""The benchmarks that wait for a card must not be found broken on one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.torch, pytest.mark.triton]

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def rehearse(folder, script, *arguments):
    command = [sys.executable, BENCHMARKS / script, *arguments, "--folder", folder, "--minutes=30"]
    done = subprocess.run([*command, "--device", "stand-in"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "its times mean nothing" in done.stdout
    name = arguments[0] if arguments else script.removeprefix("gpu_").removesuffix(".py")
    report = json.loads((folder / "stand-in" / f"{name}.json").read_text())
    assert (report["rehearsal"], report["missing"]) == (True, [])
    return report


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    rehearse(made := tmp_path_factory.mktemp("card"), "gpu_matmul.py")
    return made


def test_a_second_run_keeps_the_rows_of_the_first(folder):
    first = json.loads((folder / "stand-in" / "matmul.json").read_text())
    assert list(first["ratios"]) == ["own over torch", "served over torch"]
    assert rehearse(folder, "gpu_matmul.py")["rows"] == first["rows"]


@pytest.mark.parametrize(
    ("command", "rows"),
    [
        ("gpu_conv.py", 1),
        ("gpu_tuners.py", 1),
        ("gpu_next_shape.py", 2),
        ("gpu_steps.py llama", 6),
    ],
)
def test_each_piece_fills_its_rows(folder, command, rows):
    assert len(rehearse(folder, *command.split())["rows"]) == rows
