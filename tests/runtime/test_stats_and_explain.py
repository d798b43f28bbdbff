"""What served each call, and why."""

import re
import warnings
from dataclasses import replace

import pytest
import torch

import cubek
from cubek import ConvProblem, MatmulProblem
from cubek.core.result import Timing
from cubek.kernels.discovery import find_device
from cubek.runtime.dispatch import tally
from cubek.workloads.sources import read_source
from cubek.workloads.work import Work
from tests.runtime.tables import PROBLEM, cpu_blueprint, result

pytestmark = pytest.mark.torch

NEAR, LOST, STALE, FAR = (replace(PROBLEM, m=m) for m in (9, 100, 1000, 20000))


@pytest.fixture(autouse=True)
def table(fresh_runtime):
    warnings.filterwarnings("ignore", ".*is stale")
    hardware, winner = find_device("cpu").hardware, cpu_blueprint()
    old = result(hardware, STALE, winner)
    entries = [
        result(hardware, PROBLEM, winner),
        result(hardware, LOST, winner, vendor=Timing(4.0, 0.0)),
        replace(old, toolchain=replace(old.toolchain, torch="1.0")),
    ]
    cubek.use(cubek.Table([hardware], entries))


def call(problem, times=1, strategy=None):
    for _ in range(times):
        cubek.matmul(torch.ones(problem.m, problem.k), torch.ones(problem.k, problem.n), strategy)


def test_each_call_is_counted_once_until_a_reset():
    for problem, times in ((PROBLEM, 2), (NEAR, 3), (LOST, 4), (STALE, 5), (FAR, 1)):
        call(problem, times)
    call(NEAR, 7, "cpu_gemm")
    cubek.matmul(*torch.ones(2, 2, 2, dtype=torch.float64))
    assert cubek.stats(reset=True) == cubek.Stats(2, 3, 6, 5, 7, {NEAR: 3, FAR: 1})
    call(PROBLEM)
    assert cubek.stats() == cubek.Stats(exact=1)


def test_misses_and_their_gradients_read_back_as_a_sweep_file(tmp_path):
    x = torch.ones(2, 4, 9, 8).contiguous(memory_format=torch.channels_last)
    w, bias = torch.ones(6, 2, 3, 2, requires_grad=True), torch.ones(6)
    for _ in range(2):
        cubek.conv2d(x, w, bias, stride=(2, 1), groups=2, activation="relu").sum().backward()
    cubek.linear(torch.ones(3, 5, dtype=torch.bfloat16), torch.ones(7, 5, dtype=torch.bfloat16))
    stats = cubek.stats()
    assert [(getattr(p, "pass_", p.dtype), calls) for p, calls in stats.misses.items()] == [
        ("forward", 2),
        ("weight_grad", 2),
        ("bf16", 1),
    ]
    stats.write_misses(path := tmp_path / "misses.toml")
    options = {"dtype": "fp16", "epilogue": "gelu", "b_layout": "row", "layout": "contiguous"}
    assert read_source(str(path), options) == [Work(*each) for each in stats.misses.items()]
    with pytest.raises(cubek.InputError, match=r"\.toml"):
        stats.write_misses(tmp_path / "misses.csv")


def test_endless_misses_are_counted_but_not_all_kept(monkeypatch):
    monkeypatch.setattr(tally, "_MOST_TALLIES", 10)
    for n in range(1, 40):
        call(MatmulProblem(1, n, 1))
    assert (cubek.stats().vendor, len(cubek.stats().misses)) == (39, 9)


@pytest.mark.parametrize(
    ("problem", "served", "words"),
    [
        (PROBLEM, "exact", "by cpu_gemm .*10.0 us in its race, and torch 100.0 us"),
        (NEAR, "nearest", "not tuned.* races of 8x24x16"),
        (LOST, "vendor", "by torch: our best took 10.0 us in its race, and torch 4.0 us"),
        (STALE, "stale", r"stale \(torch 1.0 is now .*verify"),
        (ConvProblem((1, 2, 5), (2, 2, 3)), "vendor", "no entry"),
    ],
)
def test_explain_gives_the_reason_and_counts_no_call(problem, served, words):
    explanation = cubek.explain(problem)
    assert explanation.served == served and re.search(words, str(explanation))
    assert cubek.stats() == cubek.Stats()
