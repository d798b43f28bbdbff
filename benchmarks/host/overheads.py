"""What a call costs besides its arithmetic, each figure beside its peer.

    python -m benchmarks.host.overheads [gpu] [cpu] [model] [graph] [lookup] [import]

The sides alternate in short bursts, and a ratio is the median of the rounds' ratios. The tables
are made up, so that a chosen kernel or the vendor serves.
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import astuple, replace
from functools import partial
from itertools import cycle
from pathlib import Path
from timeit import Timer
from typing import Any

import torch
from torch import nn
from torch._inductor import config as inductor_config
from torch.nn import functional

import cubek
from benchmarks.host import stub_card
from benchmarks.host.large_table import made_up
from cubek import Blueprint, ConvProblem, MatmulProblem, Table
from cubek.cli.display import print_table
from cubek.core.problem import GemmProblem
from cubek.core.result import Finalist, Result, Timing
from cubek.kernels import selection
from cubek.kernels.device import Device
from cubek.kernels.discovery import current_toolchain, find_device
from cubek.lookup.exporter import export

ROUNDS = 101
CALLS = 200  # in a burst
LAYERS, GRAPH_LAYERS = 8, 32
IMPORT_ROUNDS = 5
IMPORTED_ENTRIES = 100
NEW_ADDRESSES = 2**15  # more than the descriptors that are remembered

Row = tuple[str, ...]


def race(ours: Callable[[], float], peer: Callable[[], float], rounds: int) -> tuple[float, ...]:
    """Our median, the peer's, and the median ratio. The first round only warms up."""
    pairs = [(ours(), peer()) if turn % 2 else (peer(), ours())[::-1] for turn in range(rounds + 1)]
    columns = zip(*((a, b, a / b) for a, b in pairs[1:]), strict=True)
    return tuple(map(statistics.median, columns))


def burst(statement: str, setup: str = "pass", **names: Any) -> Callable[[], float]:
    timer = Timer(statement, setup, globals=names)
    return lambda: timer.timeit(CALLS) / CALLS * 1e6


def table_won_by(device: Device, problem: GemmProblem, ours: Blueprint, wins: bool = True) -> Table:
    entry = Result(
        device=device.hardware.id,
        problem=problem,
        toolchain=current_toolchain(device.hardware),
        finalists=(Finalist(ours, Timing(100.0 if wins else 400.0, 0.0)),),
        vendor=Timing(200.0, 0.0),
        trials=1,
    )
    return Table([device.hardware], [entry])


def gpu_rows() -> Iterator[Row]:
    from benchmarks.gpu.usual_matmul import USUAL, autotuned

    launches = ctypes.c_int.in_dll(stub_card.install(), "launch_count")
    device, problem = find_device("stand-in"), MatmulProblem(64, 128, 1024, "fp16")
    a, b = torch.zeros(64, 1024).half(), torch.zeros(1024, 128).half()
    # A cache hit costs the same with any number of configs above one.
    peer = autotuned(USUAL[-2:], do_bench=lambda *_, **__: [1.0] * 3)
    memory = a.new_zeros(a.numel() + 8 * NEW_ADDRESSES)
    moving = [memory.as_strided(a.shape, a.stride(), 8 * step) for step in range(NEW_ADDRESSES)]
    for name, strategy, split_k, steps, operands in (
        ("plain", "matmul_pipelined", 1, 1, [a]),
        ("TMA", "matmul_double_tma_cmma", 1, 1, [a]),
        ("TMA, A always at a new address", "matmul_double_tma_cmma", 1, 1, moving),
        ("split-K, one launch", "matmul_pipelined", 2, 1, [a]),
        ("split-K, two launches", "matmul_pipelined", 2, 2, [a]),
    ):
        offer = selection.offer(device, problem, strategy)
        blueprints = (candidate.blueprint for candidate in offer.candidates)
        winner = next(
            each for each in blueprints if (each.split_k, each.schedule) == (split_k, "tiled")
        )
        if steps == 2:
            knobs = {knob: value for knob, value in winner.knobs.items() if knob != "reduction"}
            winner = replace(winner, knobs=knobs)
        cubek.use(table_won_by(device, problem, winner), device="stand-in")
        sides = [
            burst("matmul(next(a), b)", matmul=matmul, a=cycle(operands), b=b)
            for matmul in (cubek.matmul, peer)
        ]
        peer(a, b)
        before = launches.value
        ours, theirs, ratio = race(sides[0], sides[1], ROUNDS)
        if launches.value - before != (ROUNDS + 1) * CALLS * (1 + steps):
            raise SystemExit(f"{name}: some calls did not reach the driver")
        yield name, f"{ours:.2f}", f"{theirs:.2f}", f"{ratio:.2f}x"


def cpu_rows() -> Iterator[Row]:
    device = find_device("cpu")
    x, w, bias = torch.randn(4, 16), torch.randn(16, 16), torch.randn(16)
    image, filters = torch.randn(1, 4, 6, 6), torch.randn(16, 4, 3, 3)
    product = MatmulProblem(4, 16, 16)
    layer = replace(product, b_layout="col")
    conv = ConvProblem(image.shape, filters.shape, padding=1, epilogue="bias")
    cases: list[tuple[str, GemmProblem, Any, Any, tuple[Any, ...]]] = [
        ("matmul", product, cubek.matmul, torch.matmul, (x, w)),
        ("linear", layer, cubek.linear, functional.linear, (x, w)),
        ("linear, bias", replace(layer, epilogue="bias"), cubek.linear, functional.linear,
         (x, w, bias)),
        ("conv2d, bias", conv, cubek.conv2d, functional.conv2d, (image, filters, bias, 1, 1)),
        ("conv2d, bias, pairs", conv, cubek.conv2d, functional.conv2d,
         (image, filters, bias, (1, 1), (1, 1), (1, 1))),
    ]  # fmt: skip
    for name, problem, ours, peer, arguments in cases:
        blueprint = selection.infer(device, problem, f"{problem.op}_auto")
        for wins in (False, True):
            cubek.use(table_won_by(device, problem, blueprint, wins))
            sides = [burst("f(*arguments)", f=f, arguments=arguments) for f in (ours, peer)]
            ours_us, torch_us, ratio = race(sides[0], sides[1], ROUNDS)
            stats = cubek.stats()
            if stats.vendor if wins else stats.exact:
                raise SystemExit(f"{name}: the wrong side served")
            numbers = (ours_us, torch_us, (ratio - 1.05) * torch_us)
            yield name, "ours" if wins else "vendor", *(f"{each:.2f}" for each in numbers)


def model_rows() -> Iterator[Row]:
    """Eight tiny layers, so that the time is nearly all the host's."""
    device, x = find_device("cpu"), torch.randn(4, 16)
    layer = MatmulProblem(4, 16, 16, b_layout="col", epilogue="bias")
    blueprint = selection.infer(device, layer, "matmul_auto")
    cases = {
        "ours serves": table_won_by(device, layer, blueprint),
        "torch serves; ours wins another size": table_won_by(
            device, replace(layer, m=4096), blueprint
        ),
        "torch wins the layer": table_won_by(device, layer, blueprint, wins=False),
    }
    for name, table in cases.items():
        cubek.use(table)
        for trains in (False, True):
            plain = nn.Sequential(*(nn.Linear(16, 16) for _ in range(LAYERS)))
            statement = "model(x).sum().backward()" if trains else "model(x)"
            sides = [
                burst(statement, model=m, x=x) for m in (cubek.optimize(deepcopy(plain)), plain)
            ]
            with torch.set_grad_enabled(trains):
                ours_us, torch_us, ratio = race(sides[0], sides[1], ROUNDS // 5)
            numbers = (ours_us / LAYERS, torch_us / LAYERS, ratio)
            yield name, "training" if trains else "inference", *(f"{each:.2f}" for each in numbers)


def graph_rows() -> Iterator[Row]:
    """A compiled chain of tiny layers, beside the nodes that Inductor would run."""
    device, x = find_device("cpu"), torch.randn(4, 16)
    unpacked = MatmulProblem(4, 16, 16, b_layout="col", epilogue="bias")
    for layer in (unpacked, replace(unpacked, weight_format="packed", rival="mkl")):
        cubek.use(table_won_by(device, layer, selection.infer(device, layer, "matmul_auto")))
        torch.compiler.reset()
        plain = nn.Sequential(*(nn.Linear(16, 16) for _ in range(GRAPH_LAYERS))).eval()
        compiled = partial(torch.compile, options={"freezing": layer is not unpacked})
        models = (compiled(deepcopy(plain), backend=each) for each in ("cubek", "inductor"))
        sides = [burst("model(x)", model=each, x=x) for each in models]
        with torch.no_grad(), inductor_config.patch(freezing=layer is not unpacked):
            ours_us, torch_us, ratio = race(sides[0], sides[1], ROUNDS // 5)
        if cubek.stats().vendor or not cubek.stats().exact:
            raise SystemExit(f"{layer}: the wrong side served")
        numbers = (ours_us / GRAPH_LAYERS, torch_us / GRAPH_LAYERS, ratio)
        yield str(layer), *(f"{each:.2f}" for each in numbers)


def lookup_rows() -> Iterator[Row]:
    device = find_device("h100")
    problems: tuple[GemmProblem, ...] = (
        MatmulProblem(64, 4096, 4096, "bf16"),
        ConvProblem((8, 64, 56, 56), (128, 64, 3, 3), "fp16", padding=1),
    )
    for problem in problems:
        best = selection.infer(device, problem, f"{problem.op}_auto")
        table = table_won_by(device, problem, best)
        fields = problem.field_values
        hits = {fields: table.lookup(problem)}
        names = {"problem": problem, "fields": fields, "replace": replace, "astuple": astuple}
        # Objects are made before the clock starts, and a new one is looked up only once.
        for name, made in (
            ("the same object", ("problem", "fields")),
            ("an equal new one", ("replace(problem)", "astuple(problem)")),
        ):
            ours, peer = (
                Timer(
                    f"for key in keys: {find}",
                    f"keys = [{key} for _ in range({CALLS})]",
                    globals=names | {"table": table, "hits": hits},
                )
                for find, key in zip(("table.lookup(key)", "hits[key]"), made, strict=True)
            )
            ours_s, peer_s, ratio = race(partial(ours.timeit, 1), partial(peer.timeit, 1), ROUNDS)
            times = (f"{each / CALLS * 1e9:.0f}" for each in (ours_s, peer_s))
            yield problem.op, name, *times, f"{ratio:.2f}x"


def import_rows() -> Iterator[Row]:
    """Each sample is a whole new interpreter, its start-up included."""
    with tempfile.TemporaryDirectory() as folder:
        export(table := made_up(IMPORTED_ENTRIES), path := Path(folder, "table.json"))
        # As after an install, both sides find their bytecode.
        variables = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}

        def milliseconds(program: str) -> float:
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", program], env=variables, check=True)
            return (time.perf_counter() - start) * 1e3

        for match, problem in (
            ("exact", table.entries[0].problem),
            ("nearest", MatmulProblem(100, 1024, 1024, "bf16")),
        ):
            program = f"import cubek; cubek.load({str(path)!r}).lookup(cubek.{problem!r})"
            sides = (partial(milliseconds, each) for each in (program, "import torch"))
            ours, peer, ratio = race(next(sides), next(sides), IMPORT_ROUNDS)
            yield match, f"{ours:.0f}", f"{peer:.0f}", f"{ratio:.3f}x"


PARTS = {
    "gpu": (gpu_rows, ("winner", ">cubek.matmul us", ">@triton.autotune us", ">ratio")),
    "cpu": (cpu_rows, ("call", "served by", ">cubek us", ">torch us", ">over 1.05x torch, us")),
    "model": (model_rows, ("layers", "mode", ">optimized us a layer", ">plain us", ">ratio")),
    "graph": (graph_rows, ("problem", ">our node us", ">Inductor's us", ">ratio")),
    "lookup": (lookup_rows, ("problem", "key", ">lookup ns", ">dict ns", ">ratio")),
    "import": (import_rows, ("match", ">import, load, lookup ms", ">import torch ms", ">ratio")),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART")
    parser.add_argument("--on-the-stub", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"unknown part {min(unknown)!r}; use {', '.join(PARTS)}")
    for part in options.parts:
        if part == "gpu" and not options.on_the_stub:
            with tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, "-m", "benchmarks.host.overheads", part, "--on-the-stub"]
                subprocess.run(command, env=stub_card.environment(Path(folder)), check=True)
        else:
            rows, headers = PARTS[part]
            print_table(headers, rows())
            print(flush=True)


if __name__ == "__main__":
    main()
