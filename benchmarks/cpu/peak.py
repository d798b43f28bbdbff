"""Large products through `cubek.matmul`, as a share of this CPU's measured FMA peak.

    python -m benchmarks.cpu.peak [MxNxK]...

The peak is a loop of independent FMAs on registers, on the same threads. It takes turns with the
product, whose time includes the call, the output's allocation and its page faults.
"""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import cubek
from benchmarks.cpu.race import Side, argument_parser, race, summary, tune
from cubek.autotune.measure.operands import random_operands
from cubek.cli.display import print_table
from cubek.core.errors import Refusal
from cubek.kernels.cpu.compiler import ISAS, find_compiler
from cubek.kernels.cpu.device import probe
from cubek.ops.matmul.problem import MatmulProblem, parse_shape

SHAPES = ("2048x2048x2048", "4096x4096x4096", "3000x5000x2500")
STEPS = 5_000_000

SOURCE = """
typedef float vec __attribute__((vector_size(LANES * 4)));
static volatile vec in = {0.5f, -0.25f}, out;
void spin(long steps, int threads) {
#pragma omp parallel num_threads(threads)
    {
        vec sums[SUMS], x = in, y = in;
        _Pragma("GCC unroll 32") for (int i = 0; i < SUMS; i++) sums[i] = in;
        for (long step = 0; step < steps; step++)
            _Pragma("GCC unroll 32") for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * x + y;
        _Pragma("GCC unroll 32") for (int i = 0; i < SUMS; i++) out = sums[i];
    }
}
"""


def peak_loop(folder: Path) -> tuple[Callable[[], object], int]:
    """A call that does nothing but FMAs, and its operations."""
    compiler, isa, threads = find_compiler(), ISAS[probe().features[0]], torch.get_num_threads()
    if isinstance(compiler, Refusal) or not compiler.openmp:
        raise SystemExit("this needs GCC with OpenMP")
    sums, library = isa.registers - 4, folder / "peak.so"
    flags = f"-O2 -ffp-contract=fast -fopenmp -fPIC -shared -DLANES={isa.lanes} -DSUMS={sums}"
    command = [*compiler.command, *isa.flags, *flags.split(), "-x", "c", "-", "-o", str(library)]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    spin = ctypes.CDLL(str(library)).spin
    return lambda: spin(ctypes.c_long(STEPS), threads), 2 * STEPS * sums * isa.lanes * threads


def main() -> None:
    arguments = argument_parser(__doc__, default=SHAPES).parse_args()
    problems = [MatmulProblem(*parse_shape(shape)) for shape in arguments.sources]
    shapes = [f"--matmul={shape}" for shape in arguments.sources]
    tuned = tune([shapes], arguments.db, arguments.trials)
    rows, shares = [], {}
    with tempfile.TemporaryDirectory() as folder:
        spin, spun = peak_loop(Path(folder))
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
