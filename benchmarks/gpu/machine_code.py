"""What the compiler's output shows of the candidates that a sweep opens with.

    python -m benchmarks.gpu.machine_code [--cards h100 b200] [--only llama ...] [--top 8]
        [--shapes N] [--report FILE]

It needs no card, and reads the output of this Python's Triton. `make gpu-code` runs it on the
oldest and the newest. `code_faults.py` has the checks.
"""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.gpu.cases import (
    block_fp8_matmuls,
    experts_layers,
    int4_matmuls,
    llama_matmuls,
    resnet_layers,
)
from benchmarks.gpu.code_faults import CHECKS, Faults, faults_of
from cubek.autotune.search.blueprints import BATCH, BlueprintSearch
from cubek.cli.display import print_table
from cubek.core.blueprint import Blueprint
from cubek.core.errors import Refusal
from cubek.core.fields import FULL_ALIGN_BYTES
from cubek.core.problem import GemmProblem
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.kernels.gpu.launches import Plan, plan_launches
from cubek.kernels.gpu.triton_private import UNSUITABLE
from cubek.ops.conv.problem import ConvProblem
from cubek.ops.grouped.problem import PASSES, GroupedProblem
from cubek.ops.matmul.problem import MatmulProblem

CARDS = ("h100", "b200")


def in_fp8(problems: Sequence[GemmProblem]) -> list[GemmProblem]:
    """As a quantized model runs them: with a scale for each row."""
    fields = {"dtype": "fp8", "out_dtype": "bf16", "scaling": "row"}
    return list(dict.fromkeys(replace(each.gemm, **fields) for each in problems))  # type: ignore[arg-type]


def in_other_formats() -> list[GemmProblem]:
    """One layer, for few rows and for many."""
    kinds = (
        ("int4", 128, False),
        ("int4", 128, True),
        ("int8", 0, False),
        ("fp8", 128, False),
        ("mxfp4", 32, False),
    )
    return [
        MatmulProblem(
            m, 6144, 4096, "bf16", weight_format=name, group_size=group, zero_points=zeros
        )
        for name, group, zeros in kinds
        for m in (16, 2048)
    ]


def experts_in_formats() -> list[GemmProblem]:
    """One layer for few tokens and for many, and gpt-oss's."""
    few, many = experts_layers()[:3:2]
    oss = replace(
        few,
        hidden=2880,
        intermediate=2880,
        experts=32,
        top_k=4,
        epilogue="bias_swigluoai",
        interleaved=True,
    )
    return [
        *(replace(each, weight_format="int4", group_size=128) for each in (few, many)),
        *(replace(each, weight_format="fp8", group_size=128) for each in (few, many)),
        replace(oss, weight_format="mxfp4", group_size=32),
        replace(oss, tokens=many.tokens, b_layout="row"),
    ]


GROUPS: dict[str, Callable[[], Sequence[GemmProblem]]] = {
    "llama": llama_matmuls,
    "llama-fp8": lambda: in_fp8(llama_matmuls()),
    "llama-block-fp8": block_fp8_matmuls,
    "llama-int4": int4_matmuls,
    "formats": in_other_formats,
    "experts": lambda: [each for each in experts_layers() if each.dtype == "bf16"],
    "experts-formats": experts_in_formats,
    "grouped": lambda: [GroupedProblem(32768, 1536, 2048, 128, "bf16", pass_=p) for p in PASSES],
    "k1000": lambda: list(dict.fromkeys(replace(each, k=1000) for each in llama_matmuls())),
    "resnet": lambda: [replace(each, dtype="bf16") for each in resnet_layers()],
    # Torch has no fp8 convolution, but a pointwise layer is a product.
    "resnet-fp8": lambda: in_fp8([each for each in resnet_layers() if each.is_pointwise]),
}


def launches_of(card: str, problem: GemmProblem, blueprint: Blueprint) -> Plan:
    return plan_launches(find_device(card).hardware, problem, blueprint, problem.geometry)


def opening(card: str, problem: GemmProblem) -> list[Blueprint]:
    """The first batch of a sweep into an empty store."""
    return BlueprintSearch(selection.offer(find_device(card), problem).candidates).ask(BATCH)


def check(card: str, case: tuple[GemmProblem, Blueprint]) -> Faults:
    try:
        return faults_of(find_device(card).hardware, launches_of(card, *case))
    except (Refusal, RuntimeError, *UNSUITABLE) as error:
        return dict.fromkeys(CHECKS, f"it does not compile: {error}")


def is_inherent(problem: GemmProblem, name: str) -> bool:
    """A pixel of three channels, such as a stem reads, is narrower than any whole vector."""
    is_narrow = isinstance(problem, ConvProblem) and (
        problem.group_inputs * problem.element_bytes < FULL_ALIGN_BYTES
    )
    return is_narrow and name == "loads"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=CARDS)
    parser.add_argument("--top", type=int, choices=range(1, BATCH + 1), default=BATCH)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=list(GROUPS),
        default=[each for each in GROUPS if each != "k1000"],
    )
    parser.add_argument("--shapes", type=int, help="only so many of each group")
    parser.add_argument("--report", type=Path, help="a JSON file of every candidate's faults")
    given = parser.parse_args()
    rows, report, failed = [], [], False
    with ProcessPoolExecutor() as pool:
        for card, group in ((card, group) for card in given.cards for group in given.only):
            problems, device = GROUPS[group]()[: given.shapes], find_device(card)
            batches = pool.map(partial(opening, card), problems)
            codes = {
                (problem, blueprint): device.code_key(problem, blueprint, problem.geometry)
                for problem, batch in zip(problems, batches, strict=True)
                for blueprint in batch[: given.top]
            }
            distinct = {code: case for case, code in codes.items()}
            checked = pool.map(partial(check, card), distinct.values())
            faults = dict(zip(distinct, checked, strict=True))
            passed = (sum(c not in faults[code] for code in codes.values()) for c in CHECKS)
            rows.append((card, group, len(problems), len(codes), len(distinct), *passed))
            for (problem, blueprint), code in codes.items():
                about = {"card": card, "problem": str(problem), "blueprint": str(blueprint)}
                report.append(about | faults[code])
                failed |= not all(is_inherent(problem, name) for name in faults[code])
                if faults[code]:
                    found = "; ".join(dict.fromkeys(faults[code].values()))
                    print(f"{card}: {problem}: {blueprint}: {found}", flush=True)
    print(f"\nCandidates that pass each check, on {device.compiler()}")
    counts = ("problems", "candidates", "kernels", *CHECKS)
    print_table(("card", "shapes", *(f">{name}" for name in counts)), rows)
    if given.report:
        given.report.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
