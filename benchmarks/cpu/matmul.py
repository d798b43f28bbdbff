"""Our CPU kernels, through `cubek.matmul`, beside torch.matmul and numpy's OpenBLAS.

    python -m benchmarks.cpu.matmul SUITE_OR_FILE...

It tunes into a scratch store, then takes fresh timings: the same threads and operands for every
side, sides alternating, call overhead and allocation included.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import cubek
from benchmarks.cpu.race import Side, Tuned, argument_parser, race, slowest_served, summary, tune
from cubek.autotune.measure.operands import random_operands
from cubek.cli.display import print_table
from cubek.ops.matmul.problem import MatmulProblem
from cubek.workloads.sources import read_source
from cubek.workloads.toml_file import write_sweep_file
from cubek.workloads.work import Work, merge


def compare(problem: MatmulProblem, tuned: Tuned, rounds: int) -> dict[str, float]:
    a, b = random_operands(problem, "cpu")[:2]
    tuned.use_ours(problem)
    torch.testing.assert_close(cubek.matmul(a, b), a @ b, rtol=1e-4, atol=1e-4 * problem.k**0.5)
    sides = {
        "ours": Side(tuned.ours, cubek.matmul, (a, b)),
        "torch": Side(tuned.ours, torch.matmul, (a, b)),
        "numpy": Side(tuned.ours, np.matmul, (a.numpy(), b.numpy())),
        "served": Side(tuned.served, cubek.matmul, (a, b)),
    }
    return race(sides, rounds)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--max-gflop", type=float, default=50, help="larger rows are left out")
    arguments = parser.parse_args()
    works = merge(work for source in arguments.sources for work in read_source(source))
    works = [work for work in works if work.problem.operations < arguments.max_gflop * 1e9]
    problems = [work.problem for work in works if isinstance(work.problem, MatmulProblem)]
    if not problems:
        raise SystemExit("no matmul to time")
    with tempfile.TemporaryDirectory() as folder:
        write_sweep_file(kept := Path(folder, "kept.toml"), list(map(Work, problems)))
        tuned = tune([[str(kept)]], arguments.db, arguments.trials)
    with threadpool_limits(torch.get_num_threads(), user_api="blas"):
        times = {problem: compare(problem, tuned, arguments.rounds) for problem in problems}
    ratios = {
        "own kernels, over torch": {p: t["torch"] / t["ours"] for p, t in times.items()},
        "own kernels, over the best library": {
            p: min(t["torch"], t["numpy"]) / t["ours"] for p, t in times.items()
        },
        "as served, over torch": {p: t["torch"] / t["served"] for p, t in times.items()},
    }
    blas = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
    libraries = (f"{p['internal_api']} {p['version']} {p.get('architecture')}" for p in blas)
    print(tuned.heading(*libraries), end="\n\n")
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
        print(f"{name}: {summary(by_problem)}")
    print(slowest_served(times))


if __name__ == "__main__":
    main()
