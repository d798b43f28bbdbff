"""Our CPU kernels, through `cubek.matmul`, beside torch.matmul and numpy's OpenBLAS.

    python benchmarks/cpu_matmul.py SUITE_OR_FILE...

It tunes into a scratch store, then takes fresh timings: the same threads and operands for every
side, sides alternating, call overhead and allocation included.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import cubek
from cubek.autotune.operands import random_operands
from cubek.cli.display import print_table
from cubek.core.matmul import MatmulProblem
from cubek.runtime.sources import read_table
from cubek.workloads.sources import merge, read_source

PAUSE_S = 0.25  # each side's idle threads spin for a while, and would slow the next
WARM_S = 0.02
SAMPLE_S = 0.06


def time_us(matmul: Callable[[Any, Any], Any], a: Any, b: Any) -> float:
    """The median call of one burst, after a pause and a warm-up."""
    time.sleep(PAUSE_S)
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < WARM_S:
        matmul(a, b)
        calls += 1
    together = max(1, int(1e-3 * calls / elapsed))
    samples: list[float] = []
    while len(samples) < 2 or sum(samples) < SAMPLE_S:
        start = time.perf_counter()
        for _ in range(together):
            matmul(a, b)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) / together * 1e6


def compare(
    problem: MatmulProblem, ours: cubek.Table, served: cubek.Table, rounds: int
) -> dict[str, float]:
    a, b, _ = random_operands(problem, "cpu")[0]
    if ours.lookup(problem).blueprint.is_vendor:
        raise SystemExit(f"none of our kernels runs {problem}")
    cubek.use(ours)
    torch.testing.assert_close(cubek.matmul(a, b), a @ b, rtol=1e-4, atol=1e-4 * problem.k**0.5)
    sides: list[tuple[str, cubek.Table, Callable[[Any, Any], Any], Any, Any]] = [
        ("ours", ours, cubek.matmul, a, b),
        ("torch", ours, torch.matmul, a, b),
        ("numpy", ours, np.matmul, a.numpy(), b.numpy()),
        ("served", served, cubek.matmul, a, b),
    ]
    samples: dict[str, list[float]] = {side[0]: [] for side in sides}
    for turn in range(rounds):
        for name, table, matmul, lhs, rhs in sides[turn % 4 :] + sides[: turn % 4]:
            cubek.use(table)
            matmul(lhs, rhs)
            samples[name].append(time_us(matmul, lhs, rhs))
    return {name: statistics.median(times) for name, times in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", metavar="SUITE_OR_FILE")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--db", help="a store to tune into and keep, in place of a scratch one")
    arguments = parser.parse_args()
    works = merge(work for source in arguments.sources for work in read_source(source))

    with tempfile.TemporaryDirectory() as scratch:
        store = arguments.db or str(Path(scratch, "tuning.db"))
        sweep = [sys.executable, "-m", "cubek.cli.tune", "sweep", *arguments.sources]
        start = time.perf_counter()
        subprocess.run([*sweep, "--device", "cpu", "--db", store], check=True, stdout=sys.stderr)
        tuning_s = time.perf_counter() - start
        served = read_table(store)
    barred = (replace(entry, no_vendor=True) for entry in served.entries)
    ours = cubek.Table(served.devices.values(), barred)

    threads = torch.get_num_threads()
    with threadpool_limits(threads, user_api="blas"):
        times = {w.problem: compare(w.problem, ours, served, arguments.rounds) for w in works}
    ratios = {
        "own kernels, over torch": {p: t["torch"] / t["ours"] for p, t in times.items()},
        "own kernels, over the best library": {
            p: min(t["torch"], t["numpy"]) / t["ours"] for p, t in times.items()
        },
        "as served, over torch": {p: t["torch"] / t["served"] for p, t in times.items()},
    }
    blas = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
    libraries = ", ".join(
        f"{p['internal_api']} {p['version']} {p.get('architecture')}" for p in blas
    )
    print(
        f"{next(iter(served.devices))}, {threads} threads; torch {torch.__version__}; {libraries}"
    )
    print(f"tuning took {tuning_s:.0f} s\n")
    print_table(
        (
            "problem",
            ">ours us",
            ">torch us",
            ">numpy us",
            ">served us",
            ">/torch",
            ">/best",
            ">served",
        ),
        (
            [problem, *(f"{us:,.1f}" for us in t.values())]
            + [f"{by_problem[problem]:.2f}x" for by_problem in ratios.values()]
            for problem, t in times.items()
        ),
    )
    print()
    for name, by_problem in ratios.items():
        worst = min(by_problem, key=by_problem.__getitem__)
        mean = statistics.geometric_mean(by_problem.values())
        print(f"{name}: geomean {mean:.2f}x; worst {by_problem[worst]:.2f}x at {worst}")


if __name__ == "__main__":
    main()
