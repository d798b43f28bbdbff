"""The memory that a CPU kernel takes beyond its operands. Linux with glibc only.

    python -m benchmarks.cpu.scratch [SUITE_OR_FILE...]

Each figure is the growth of peak resident memory during one call, with the operands and the output
already in place.

With no argument, it measures growing matmuls whose operands are both packed, each in a fresh
process. Otherwise it measures the sources' forward convolutions in each memory format, by the
candidate that plans the most memory, and fails unless each stays under its input plus its weight.
"""

import argparse
import ctypes
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from benchmarks.cpu.conv import forward_calls
from cubek.autotune.measure.operands import random_calls
from cubek.cli.display import print_table
from cubek.core.blueprint import Blueprint
from cubek.core.problem import GemmProblem
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.ops.conv.cpu import ROUTINES
from cubek.ops.conv.fields import FORMATS
from cubek.ops.conv.problem import ConvProblem
from cubek.ops.matmul.problem import MatmulProblem

SIDES = (1024, 2048, 4096, 8192)
KIB, MIB = 2**10, 2**20


def peak_bytes() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * KIB


def growth_bytes(call: Callable[[], object]) -> int:
    ctypes.CDLL(None).malloc_trim(0)  # freed memory that stayed resident would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_bytes()
    call()
    return peak_bytes() - before


def ready_call(problem: GemmProblem, blueprint: Blueprint) -> Callable[[], object]:
    launch = selection.prepare(find_device("cpu"), problem, blueprint, problem.geometry)
    operands, out = random_calls(problem, "cpu")[0]
    return partial(launch, *operands, out=out.zero_())


def matmul_bytes(problem: MatmulProblem, strategy: str) -> int:
    return growth_bytes(ready_call(problem, selection.infer(find_device("cpu"), problem, strategy)))


def show_matmuls() -> None:
    rows = []
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for side in SIDES:
            problem = MatmulProblem(side, side, side, a_layout="col", b_layout="col")
            ours, torch = fresh.map(matmul_bytes, [problem] * 2, ("cpu_gemm", "vendor"))
            sizes = (f"{size / MIB:.1f}" for size in (problem.operand_bytes, ours, torch))
            rows.append((problem, *sizes, f"{ours / torch:.2f}x"))
    print_table(("problem", ">operands MiB", ">ours MiB", ">torch MiB", ">ours / torch"), rows)


def conv_bytes(problem: ConvProblem) -> tuple[int, int]:
    """What the hungriest candidate plans, and what it takes."""
    device = find_device("cpu")
    planned = {
        each.blueprint: ROUTINES[each.blueprint.strategy].scratch_bytes(
            problem, each.blueprint, device.hardware.workers
        )
        for each in selection.offer(device, problem).candidates
    }
    if not planned:
        raise SystemExit(f"none of our kernels runs {problem}")
    hungriest = max(planned, key=planned.__getitem__)
    call = ready_call(problem, hungriest)
    call()  # the library's code and the threads' stacks are no part of the figure
    return planned[hungriest], growth_bytes(call)


def show_convolutions(sources: list[str]) -> None:
    rows, shares = [], {}
    for problem in (each for layout in FORMATS for each in forward_calls(sources, layout)):
        x, weight, _ = problem.tensors
        bound, taken = (x.elements + weight.elements) * problem.element_bytes, conv_bytes(problem)
        shares[problem] = max(taken) / bound
        sizes = (f"{size / KIB:,.0f}" for size in (bound, *taken))
        rows.append((problem, *sizes, f"{shares[problem]:.1%}"))
    if not rows:
        raise SystemExit("no forward convolution to measure")
    print_table(("problem", ">input + weight KiB", ">planned KiB", ">measured KiB", ">share"), rows)
    worst = max(shares, key=shares.__getitem__)
    print(f"\nat most {shares[worst]:.1%} of the input plus the weight, at {worst}")
    if shares[worst] >= 1:
        raise SystemExit("that is over the bound")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", metavar="SUITE_OR_FILE")
    if sources := parser.parse_args().sources:
        show_convolutions(sources)
    else:
        show_matmuls()


if __name__ == "__main__":
    main()
