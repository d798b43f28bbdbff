"""However many shapes arrive, serving compiles a few variants and keeps a bounded amount."""

import gc
import sys
import time
from collections import Counter
from dataclasses import replace
from functools import lru_cache

import pytest
import torch

import cubek
from cubek import ConvProblem, MatmulProblem
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.kernels.gpu.device import InterpreterDevice
from cubek.lookup import table
from cubek.runtime.dispatch import planner, serving, tally
from tests.gpu import conv_cases
from tests.gpu.blueprints import sized
from tests.runtime.tables import PROBLEM, cpu_blueprint, result, table_for_any_shape
from tests.runtime.test_use_serving import one_warning

pytestmark = pytest.mark.torch

HALF = MatmulProblem(64, 32, 64, "fp16")
# Every remainder by 16 at both ends, and each side of every power of two between.
LENGTHS = sorted(
    {*range(1, 34), *range(8176, 8193)}
    | {2**power + step for power in range(6, 13) for step in (-1, 0, 1, 4)}
)


@pytest.fixture
def loaded(monkeypatch):
    """The variants that the interpreter is asked for. They compute nothing."""
    pytest.importorskip("triton")
    variants = set()

    def load(self, variant, grid):
        variants.add(variant)
        return lambda *arguments: None

    monkeypatch.setattr(InterpreterDevice, "load", load)
    return variants


def serve_on_a_gpu(strategy="matmul_pipelined", a_layout="row", **placement):
    tuned = replace(HALF, a_layout=a_layout)
    blueprint = sized(find_device("interpreter"), tuned, strategy, **placement)
    cubek.use(table_for_any_shape("interpreter", HALF, blueprint), device="interpreter")


def multiply(m, a_layout="row"):
    a = torch.empty(m, 64).half() if a_layout == "row" else torch.empty(64, m).half().t()
    cubek.matmul(a, torch.empty(64, 32).half())


@pytest.mark.triton
@pytest.mark.parametrize(
    ("strategy", "placement", "a_layout", "variants"),
    [
        ("matmul_pipelined", {"split_k": 2}, "row", 1),
        ("matmul_pipelined", {"split_k": 2}, "col", 3),  # wide loads, narrow loads and one row
        ("matmul_simple_cyclic_cmma", {}, "row", 1),
        ("matmul_simple_cyclic_cmma", {}, "col", 2),
    ],
)
def test_lengths_up_to_8192_time_nothing_and_need_at_most_three_variants(
    runs, loaded, monkeypatch, strategy, placement, a_layout, variants
):
    serve_on_a_gpu(strategy, a_layout, **placement)
    with monkeypatch.context() as barred:
        barred.setattr(time, "perf_counter", None)
        barred.setattr(time, "perf_counter_ns", None)
        for m in LENGTHS:
            multiply(m, a_layout)
    assert {run.problem.m for run in runs} >= set(LENGTHS[1:])
    assert sum("reduce" not in str(variant.kernel) for variant in loaded) == variants
    assert sum("reduce" in str(variant.kernel) for variant in loaded) == len(placement)


@pytest.mark.triton
def test_past_the_most_builds_torch_serves_what_needs_another(runs, loaded, monkeypatch):
    monkeypatch.setattr(planner, "MOST_BUILDS", 1)
    serve_on_a_gpu()
    with one_warning("1 kernels have been built, so torch serves"):
        for m, a_layout in ((8, "row"), (16, "col"), (17, "col"), (9, "row")):
            multiply(m, a_layout)
    assert ([run.problem.m for run in runs], len(loaded)) == ([8, 9], 1)


def blocks_in_use():
    """Python's allocations, less those of every function cache that has a limit."""
    cached = type(lru_cache(len))
    # What was imported while tests were collected is frozen, and not among the collector's objects.
    modules = [module for name, module in sys.modules.items() if name.startswith("cubek.")]
    named = [each for module in modules for each in vars(module).values()]
    members = [each for kind in named if isinstance(kind, type) for each in vars(kind).values()]
    for function in [
        each for each in (*gc.get_objects(), *named, *members) if type(each) is cached
    ]:
        if function.cache_info().maxsize and function.__module__.startswith("cubek."):
            function.cache_clear()
    sys._clear_type_cache()
    gc.collect()
    return sys.getallocatedblocks()


def assert_keeps_no_more(serve, monkeypatch):
    """Anything kept for each shape would take at least one block of its own."""
    shapes, served, prepare = 160, Counter(), selection.prepare

    def counting_prepare(device, problem, *rest):
        served[problem.op] += 1
        return prepare(device, problem, *rest)

    monkeypatch.setattr(serving, "REMEMBERED_CALLS", 8)
    monkeypatch.setattr(tally, "_MOST_TALLIES", 8)
    monkeypatch.setattr(table, "_REMEMBERED_HITS", 8)
    monkeypatch.setattr(selection, "prepare", counting_prepare)
    for size in range(300, 332):
        serve(size)
    before = blocks_in_use()
    served.clear()
    for size in range(332, 332 + shapes):
        serve(size)
    assert served == {"matmul": shapes, "conv": shapes}
    assert blocks_in_use() - before < shapes / 2


def test_the_cpu_keeps_nothing_for_each_new_shape(monkeypatch):
    device, conv = find_device("cpu"), ConvProblem((1, 4, 3, 300), (8, 4, 3, 3))
    winners = {PROBLEM: cpu_blueprint(), conv: selection.infer(device, conv, "conv_auto")}
    entries = [result(device.hardware, *each, no_vendor=True) for each in winners.items()]
    cubek.use(cubek.Table([device.hardware], entries))

    def serve(size):
        cubek.matmul(torch.empty(size, size + 1), torch.empty(size + 1, size % 50 + 2))
        cubek.linear(torch.empty(size, 16), torch.empty(24, 16))  # which torch serves
        cubek.conv2d(torch.empty(1, 4, 3, size), torch.empty(8, 4, 3, 3))

    assert_keeps_no_more(serve, monkeypatch)


@pytest.mark.triton
@pytest.mark.usefixtures("no_first_checks")
def test_a_gpu_keeps_nothing_for_each_new_shape(loaded, monkeypatch):
    device, conv = find_device("interpreter"), ConvProblem((1, 8, 3, 300), (8, 8, 3, 3), "fp16")
    winners = {
        replace(HALF, a_layout="col"): sized(device, HALF, "matmul_pipelined"),
        conv: conv_cases.sized(device, conv, "conv_pipelined"),
    }
    entries = [result(device.hardware, *each, no_vendor=True) for each in winners.items()]
    cubek.use(cubek.Table([device.hardware], entries), device="interpreter")

    def serve(size):
        multiply(size, "col")
        cubek.conv2d(torch.empty(1, 8, 3, size).half(), torch.empty(8, 8, 3, 3).half())

    assert_keeps_no_more(serve, monkeypatch)
