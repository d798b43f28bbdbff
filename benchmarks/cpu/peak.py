"""Large products through `cubek.matmul`, as a share of this CPU's measured FMA peak.

    python -m benchmarks.cpu.peak [MxNxK]...

The peak is a loop of independent FMAs on registers, on the same threads. It takes turns with the
product, whose time includes the call, the output's allocation and its page faults.
"""

import cubek
from benchmarks.cpu.limits import multiplier
from benchmarks.cpu.race import Side, argument_parser, race, summary, tune
from cubek.autotune.measure.operands import random_operands
from cubek.cli.display import print_table
from cubek.ops.matmul.problem import MatmulProblem, parse_shape

SHAPES = ("2048x2048x2048", "4096x4096x4096", "3000x5000x2500")


def main() -> None:
    arguments = argument_parser(__doc__, default=SHAPES).parse_args()
    problems = [MatmulProblem(*parse_shape(shape)) for shape in arguments.sources]
    shapes = [f"--matmul={shape}" for shape in arguments.sources]
    tuned = tune([shapes], arguments.db, arguments.trials)
    rows, shares = [], {}
    spin, spun = multiplier()
    for problem in problems:
        a, b = random_operands(problem, "cpu")[:2]
        tuned.use_ours(problem)
        sides = {
            "ours": Side(tuned.ours, cubek.matmul, (a, b)),
            "peak": Side(tuned.ours, spin, ()),
        }
        times = race(sides, arguments.rounds)
        ours, peak = problem.operations / times["ours"] / 1e3, spun / times["peak"] / 1e3
        shares[problem] = ours / peak
        rows.append((problem, f"{ours:.0f}", f"{peak:.0f}", f"{ours / peak:.1%}"))
    print(tuned.heading(), end="\n\n")
    print_table(("problem", ">ours GFLOP/s", ">peak GFLOP/s", ">share"), rows)
    print(f"\nown kernels, over the peak: {summary(shares)}")


if __name__ == "__main__":
    main()
