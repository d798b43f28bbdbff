"""What the compiler's output shows of the candidates that an H100's sweep opens with.

    python benchmarks/gpu_code.py [--top 8] [--only llama k1000 resnet] [--report FILE]

It needs no card. Each must have no spills, global loads of 16 bytes or by TMA, and a full pipeline.
"""

import argparse
import json
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

# So that it runs from a checkout that is not installed.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from card_cases import llama_matmuls, resnet_layers

from cubek.autotune.ordering import BATCH, BlueprintSearch
from cubek.cli.display import print_table
from cubek.core.blueprint import Blueprint
from cubek.core.problem import GemmProblem
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.kernels.gpu import compiler
from cubek.kernels.gpu.planning.kernel import GpuKernel
from cubek.kernels.gpu.planning.strategy import Buffering, Transport
from cubek.kernels.gpu.signature import plan_launches
from cubek.kernels.gpu.steps import Launches
from cubek.kernels.launch import Geometry

H100 = find_device("h100")
CHECKS = ("spills", "loads", "pipeline")
VECTOR_BYTES = 16
GROUPS: dict[str, Callable[[], Sequence[GemmProblem]]] = {
    "llama": llama_matmuls,
    "k1000": lambda: list(dict.fromkeys(replace(each, k=1000) for each in llama_matmuls())),
    "resnet": resnet_layers,
}

Faults = dict[str, str]  # by check

_LOAD = re.compile(r"ld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s")
_COPY = re.compile(r"cp\.async\.c[ag]\.shared\.global\S* \[.*?\], \[.*?\], (\w+)")
_RING = re.compile(r"local_alloc.*memdesc<(\d+)(?:x\d+){2,}xb?f16")
_REQUEST = re.compile(r"async_(?:tma_)?copy_global_to_local")
_WAIT = re.compile(r"async_wait.*num = (\d+)")
_PRODUCT = re.compile(r"warp_group_dot |tt\.dot ")


def load_fault(ptx: str) -> str | None:
    widths = {int(lanes or 1) * int(bits) // 8 for lanes, bits in _LOAD.findall(ptx)}
    widths |= {int(size, 0) for size in _COPY.findall(ptx)}
    if "cp.async.bulk.tensor" in ptx:
        widths.add(VECTOR_BYTES)
    least = min(widths, default=0)
    return f"loads of {least} bytes" if least < VECTOR_BYTES else None


def _main_loop(ttgir: str) -> tuple[str, str]:
    """What precedes the innermost loop that multiplies, and its body."""
    lines = ttgir.splitlines()
    inside = next(at for at, line in enumerate(lines) if _PRODUCT.search(line))
    start = max(at for at in range(inside) if "scf.for" in lines[at])
    margin = lines[start][: -len(lines[start].lstrip())]
    end = next(at for at in range(inside, len(lines)) if lines[at].startswith(margin + "}"))
    return "\n".join(lines[:start]), "\n".join(lines[start:end])


def pipeline_fault(kernel: GpuKernel, ttgir: str) -> str | None:
    """Both operands have a ring, all stages but one are asked for ahead, and no wait drains it."""
    strategy, depth = kernel.task.strategy, kernel.depth
    if strategy.transport == Transport.SYNC or depth == 1:  # there are no asynchronous stages
        return None
    before, body = _main_loop(ttgir)
    # Triton gives an operand one buffer fewer where the stage in use is in registers.
    held = 0 if strategy.needs_gluon else min(2, body.count("local_load"))
    rings = sorted(int(count) for count in _RING.findall(ttgir))
    if rings != [depth - 1] * held + [depth] * (2 - held):
        return f"rings of {rings or 'no'} buffers for {depth} stages"
    if strategy.buffering == Buffering.SPECIALIZED:  # its loaders run until the ring is full
        return "its loaders wait for their copies" if _WAIT.search(ttgir) else None
    if (ahead := len(_REQUEST.findall(before)) // 2) < depth - 1 or not _REQUEST.search(body):
        return f"{ahead} stages asked for ahead, not {depth - 1}"
    if strategy.transport != Transport.TMA:
        groups = before.count("async_commit_group") // ahead  # of one stage
        if (left := min(map(int, _WAIT.findall(body))) // groups) < depth - 2:
            return f"a wait leaves {left} stages in flight, not {depth - 2}"
    return None


def faults_of(launches: Launches) -> Faults:
    """Loads and pipeline are the multiplying kernel's. No launch of the call may spill."""
    compiled = [compiler.compile_variant(H100.hardware, step.variant) for step in launches.steps]
    spilled = max(compiler.describe(each).spill_bytes or 0 for each in compiled)
    found = (
        f"{spilled} bytes spilled" if spilled else None,
        load_fault(compiled[0].asm["ptx"]),
        pipeline_fault(launches.kernel, compiled[0].asm["ttgir"]),
    )
    return {check: fault for check, fault in zip(CHECKS, found, strict=True) if fault}


def launches_of(problem: GemmProblem, blueprint: Blueprint) -> Launches:
    return plan_launches(H100.hardware, problem, blueprint, Geometry.dense(problem))


def opening(problem: GemmProblem) -> list[Blueprint]:
    """The first batch of a sweep into an empty store."""
    return BlueprintSearch(selection.offer(H100, problem).candidates).ask(BATCH)


def _check(case: tuple[GemmProblem, Blueprint]) -> Faults:
    return faults_of(launches_of(*case))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--top", type=int, choices=range(1, BATCH + 1), default=BATCH)
    parser.add_argument("--only", nargs="+", choices=list(GROUPS), default=list(GROUPS))
    parser.add_argument("--report", type=Path, help="a JSON file of every candidate's faults")
    given = parser.parse_args()
    rows, report = [], []
    with ProcessPoolExecutor() as pool:
        for group in given.only:
            problems = GROUPS[group]()
            codes = {
                (problem, blueprint): H100.code_key(problem, blueprint, Geometry.dense(problem))
                for problem, batch in zip(problems, pool.map(opening, problems), strict=True)
                for blueprint in batch[: given.top]
            }
            distinct = {code: case for case, code in codes.items()}
            faults = dict(zip(distinct, pool.map(_check, distinct.values()), strict=True))
            passed = (sum(c not in faults[code] for code in codes.values()) for c in CHECKS)
            rows.append((group, len(problems), len(codes), len(distinct), *passed))
            for (problem, blueprint), code in codes.items():
                report.append({"problem": str(problem), "blueprint": str(blueprint)} | faults[code])
                if faults[code]:
                    print(f"{problem}: {blueprint}: {'; '.join(faults[code].values())}", flush=True)
    print(f"\n{H100.compiler()}, for {H100.hardware.name}")
    headers = (">problems", ">candidates", ">kernels", ">no spills", ">vector loads", ">pipeline")
    print_table(("shapes", *headers), rows)
    if given.report:
        given.report.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    return int(any(check in each for each in report for check in CHECKS))


if __name__ == "__main__":
    sys.exit(main())
