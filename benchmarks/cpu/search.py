"""How soon a sweep has a winner as good as trying every candidate would find.

    python -m benchmarks.cpu.search [MxNxK]...

Each side is one whole command for all the shapes, with an empty store and an empty kernel cache.
Their winners are then timed afresh, in many short turns, since they differ by less than the
machine drifts.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable

import cubek
from benchmarks.cpu.race import Tuned, argument_parser, summary, tune
from cubek.autotune.measure import sampling
from cubek.autotune.measure.operands import random_operands
from cubek.cli.display import print_table
from cubek.core.blueprint import Blueprint
from cubek.ops.matmul.problem import MatmulProblem, parse_shape

SHAPES = ("1x2048x1024", "8x1024x1024", "96x768x768", "300x200x500", "512x1024x512", "700x35x2048")
TRIVIAL = "8x8x8"
TRIALS = (4, 8, 16, 32)
RACE_S, SAMPLE_S = 2.0, 2e-3


def from_cold(arguments: list[str], db: str | None, trials: int | None) -> Tuned:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["CUBEK_CACHE"] = cache
        try:
            return tune([arguments], db, trials)
        finally:
            del os.environ["CUBEK_CACHE"]


def slowdown(problem: MatmulProblem, found: Blueprint, best: Blueprint) -> float:
    a, b = random_operands(problem, "cpu")[:2]

    def sampler(blueprint: Blueprint) -> Callable[[], float]:
        def sample() -> float:
            cubek.matmul(a, b, blueprint)
            start, calls = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < SAMPLE_S:
                cubek.matmul(a, b, blueprint)
                calls += 1
            return elapsed / calls

        sample()
        return sample

    ratios, turns = [], sampling.rounds([sampler(found), sampler(best)])
    deadline = time.perf_counter() + RACE_S
    while time.perf_counter() < deadline:
        ours, theirs = next(turns)
        ratios.append(ours / theirs)
    return statistics.median(ratios)


def main() -> None:
    given = argument_parser(__doc__, default=SHAPES).parse_args()
    problems = [MatmulProblem(*parse_shape(shape)) for shape in given.sources]
    shapes = [f"--matmul={shape}" for shape in given.sources]
    budgets = [given.trials] if given.trials else TRIALS
    searches = {trials: from_cold(shapes, None, trials) for trials in budgets}
    everything = from_cold([*shapes, "--search=exhaustive"], given.db, None)
    best = {problem: everything.ours.lookup(problem).blueprint for problem in problems}
    rows = []
    for trials, searched in searches.items():
        speeds = {p: 1 / slowdown(p, searched.ours.lookup(p).blueprint, best[p]) for p in problems}
        share = searched.tuning_s / everything.tuning_s
        rows.append((trials, f"{searched.tuning_s:.1f}", f"{share:.3f}x", summary(speeds, 3)))
    candidates = sum(entry.trials for entry in everything.ours.entries)
    least_s = from_cold([f"--matmul={TRIVIAL}"], None, 1).tuning_s
    print(f"{everything.heading()} for all {candidates:,} candidates")
    print(f"one trial of {TRIVIAL}, the least that any sweep takes: {least_s:.1f} s", end="\n\n")
    print_table((">trials", ">seconds", ">share", "speed over the exhaustive winners"), rows)


if __name__ == "__main__":
    main()
