"""The memory that a CPU matmul takes beyond its operands, as the problem grows. Linux only.

    python benchmarks/cpu_scratch.py

Each figure is the growth of a fresh process's peak resident memory during one call, with the
operands and the output already in place. Both operands are column-major, so both are packed.
"""

import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from cubek.cli.display import print_table
from cubek.core.matmul import MatmulProblem

SIDES = (1024, 2048, 4096, 8192)
MIB = 2**20


def peak_bytes() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def scratch_bytes(problem: MatmulProblem, strategy: str) -> int:
    from cubek.autotune.operands import random_operands
    from cubek.kernels import selection
    from cubek.kernels.discovery import find_device
    from cubek.kernels.launch import Geometry

    device = find_device("cpu")
    blueprint = selection.infer(device, problem, strategy)
    launch = selection.prepare(device, problem, blueprint, Geometry.dense(problem))
    a, b, out = random_operands(problem, "cpu")[0]
    out.zero_()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_bytes()
    launch(a, b, out)
    return peak_bytes() - before


def main() -> None:
    rows = []
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for side in SIDES:
            problem = MatmulProblem(side, side, side, a_layout="col", b_layout="col")
            ours, torch = fresh.map(scratch_bytes, [problem] * 2, ("cpu_gemm", "vendor"))
            sizes = (f"{size / MIB:.1f}" for size in (problem.operand_bytes, ours, torch))
            rows.append((problem, *sizes, f"{ours / torch:.2f}x"))
    print_table(("problem", ">operands MiB", ">ours MiB", ">torch MiB", ">ours / torch"), rows)


if __name__ == "__main__":
    main()
