"""Shapes that a range's table has never seen, beside the same shapes tuned for themselves.

    python -m benchmarks.cpu.borrowing [--matmul 1..1024x768x768]... [--seed N]

It sweeps each range, in both layouts of B, and draws sizes from it that got no point. Those are
tuned into another store. Then `cubek.matmul` is timed afresh under each table, sides alternating.
"""

import argparse
import random
import statistics
from collections.abc import Iterable

import torch

import cubek
from benchmarks.cpu.race import Side, race, tune
from cubek import MatmulProblem, Table
from cubek.autotune.measure.operands import random_operands
from cubek.cli.display import print_table
from cubek.cli.problem_options import typed_works
from cubek.ops.matmul.problem import LAYOUTS
from cubek.workloads.ranges import ShapeRange

RANGES = ("1..1024x768x768", "1..2048x512x128")


def unseen(shapes: ShapeRange, table: Table, count: int, seed: int) -> list[MatmulProblem]:
    """Sizes drawn evenly by ratio."""
    draws = random.Random(f"{seed} {shapes}")
    drawn = (
        shapes.at({a: round(s.low * (s.high / s.low) ** draws.random()) for a, s in shapes.spans})
        for _ in range(20 * count)
    )
    fresh = [p for p in dict.fromkeys(drawn) if table.lookup(p).match != "exact"]
    return sorted(problem.gemm for problem in fresh[:count])


def sweeps(shapes: Iterable[str]) -> list[str]:
    return [word for shape in shapes for word in ("--matmul", shape)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matmul", action="append", metavar="RANGE")
    parser.add_argument("--shapes", type=int, default=6, help="from each range and layout")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    texts = given.matmul or RANGES
    ranged = tune([[*sweeps(texts), "--b-layout", layout] for layout in LAYOUTS], None)
    problems = [
        problem
        for layout in LAYOUTS
        for text in texts
        for shapes in typed_works("matmul", text, {"b_layout": layout})[0].ranges
        for problem in unseen(shapes, ranged.served, given.shapes, given.seed)
    ]
    if not problems:
        raise SystemExit("no size is left unseen; give a wider range")
    typed = {p: f"{p.m}x{p.n}x{p.k}" for p in problems}
    each = tune(
        [
            [*sweeps(typed[p] for p in problems if p.b_layout == layout), "--b-layout", layout]
            for layout in LAYOUTS
        ],
        None,
    )
    rows, losses, gains = [], [], []
    for problem in problems:
        operands = random_operands(problem, "cpu")[:2]
        borrowed = Side(ranged.served, cubek.matmul, operands)
        sides = {
            "borrowed": borrowed,
            "tuned": borrowed._replace(table=each.served),
            "torch": borrowed._replace(function=torch.matmul),
        }
        times = race(sides, given.rounds)
        losses.append(times["borrowed"] / times["tuned"])
        gains.append(times["torch"] / times["borrowed"])
        lent = ranged.served.lookup(problem).blueprint
        rows.append([problem, lent, *(f"{us:,.1f}" for us in times.values()), f"{losses[-1]:.2f}x"])
    print(f"{ranged.heading()}, for {len(ranged.served)} points")
    print_table(("problem", "lent", ">borrowed us", ">tuned us", ">torch us", ">loss"), rows)
    mean = statistics.geometric_mean
    print(f"\nborrowed over tuned: geomean {mean(losses):.3f}x; worst {max(losses):.2f}x")
    print(f"borrowed, speed over torch: geomean {mean(gains):.2f}x; worst {min(gains):.2f}x")
    print(f"the table's own figure: {next(iter(ranged.served.loss.values()))}")


if __name__ == "__main__":
    main()
