"""What served each call, and why."""

import re
import warnings
from dataclasses import replace
from weakref import WeakSet

import pytest
import torch

import cubek
from cubek import ConvProblem, MatmulProblem
from cubek.core.result import Timing
from cubek.kernels.discovery import find_device
from cubek.runtime.dispatch import tally
from cubek.runtime.intercept import doors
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
    assert (cubek.stats().vendor, len(cubek.stats().misses)) == (39, 10)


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


def test_each_call_that_torch_served_has_a_reason():
    for problem, times in ((PROBLEM, 9), (LOST, 4), (STALE, 5), (FAR, 1)):
        call(problem, times)
    call(PROBLEM, 6, "vendor")
    a, b = torch.ones(8, 16), torch.ones(16, 24)
    cubek.matmul(a.bfloat16(), b.bfloat16())
    cubek.matmul(a.double(), b.double())
    for left in (a.t().contiguous().t(), a.t().contiguous().t(), torch.ones(8, 32)[:, ::2]):
        cubek.matmul(left, b)
    cubek.linear(a, b.t(), torch.ones(24))
    cubek.matmul(a.to_sparse(), b)
    stats = cubek.stats()
    assert stats.reasons == {
        "torch was named": 6,
        "stale": 5,
        "torch won": 4,
        "another memory format": 3,
        "another dtype": 2,
        "too far from any entry": 1,
        "another bias or activation": 1,
        "sparse, nested or opaque tensors": 1,
    }
    assert sum(stats.reasons.values()) == stats.vendor + stats.stale
    assert stats.summary.startswith("our kernels served 9 of 32 calls, and torch 23 (torch was")


def test_a_layer_that_is_tuned_at_another_length_is_not_blamed_on_its_neighbours_bias():
    hardware, neighbour = find_device("cpu").hardware, replace(FAR, epilogue="bias")
    entries = [result(hardware, each, cpu_blueprint()) for each in (PROBLEM, neighbour)]
    cubek.use(cubek.Table([hardware], entries))
    call(FAR, 1)
    assert cubek.stats().reasons == {"too far from any entry": 1}


def test_a_table_with_nothing_for_the_device_is_a_reason():
    warnings.filterwarnings("ignore", "nothing is tuned for")
    hardware = replace(find_device("cpu").hardware, id="another")
    cubek.use(cubek.Table([hardware], [result(hardware, PROBLEM, cpu_blueprint())]))
    call(PROBLEM)
    assert cubek.stats().reasons == {"another device or thread count": 1}
    cubek.use(cubek.Table())
    call(PROBLEM)
    assert cubek.stats().reasons == {"nothing is tuned": 1}


@torch.no_grad()
def test_layers_of_one_shape_share_a_row_and_one_that_is_left_alone_keeps_its_reason(monkeypatch):
    monkeypatch.setattr(doors, "_roots", WeakSet())  # other tests' models may await collection
    linear, hardware = torch.nn.Linear, find_device("cpu").hardware
    won = MatmulProblem(8, 16, 16, b_layout="col", epilogue="bias")
    cubek.use(cubek.Table([hardware], [result(hardware, won, cpu_blueprint())]))
    model = cubek.optimize(torch.nn.Sequential(linear(16, 16), linear(16, 16), linear(16, 900)))
    model(torch.ones(8, 16))
    cubek.matmul(torch.ones(1, 2), torch.ones(2, 3))
    first, far, other = cubek.stats(reset=True).layers
    assert (first.names, first.problems, first.ours, first.reasons) == (("0", "1"), {won: 2}, 2, {})
    assert (far.names, far.reasons) == (("2",), {"too far from any entry": 1})
    assert (other.names, other.label) == ((), str(MatmulProblem(1, 3, 2)))
    model(torch.ones(8, 16))
    model.bfloat16()[0](torch.ones(8, 16).bfloat16())
    assert str(cubek.stats()).splitlines()[1:] == [
        "  0 and 1 like it: our kernels served 2 of 3 calls, and torch 1 (another dtype: 1)",
        "  2: left to torch, uncounted (too far from any entry)",
    ]
    assert cubek.stats(torch.nn.ModuleDict({"up": linear(16, 16)})).layers[0].names == ("up",)
