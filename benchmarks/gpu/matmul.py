"""Llama-3-8B's matmuls, through `cubek.matmul`, beside cuBLAS through torch.

    python -m benchmarks.gpu.matmul [--fp8] [--round N] [--device stand-in]

It runs `cubek-tune sweep` and `export`, serves from that table, and takes fresh timings. They are
in bf16; or in fp8 with a scale for each operand, beside cuBLASLt through `torch._scaled_mm`.
"""

import sys
from dataclasses import replace
from functools import partial

import torch

import cubek
from benchmarks.gpu.cases import TINY, llama_matmuls
from benchmarks.gpu.race import Call, Piece, argument_parser
from benchmarks.gpu.reports import speeds
from cubek.core.types import TYPES

TARGETS = {("own", "torch"): 1.0, ("served", "torch"): 1.08}


def in_fp8(piece: Piece, problems: list[cubek.MatmulProblem]) -> list[cubek.MatmulProblem]:
    kinds = [name for name in piece.device.hardware.features if name in TYPES]
    if not kinds:
        raise SystemExit(f"{piece.device.hardware.name} has no fp8")
    return [replace(each, dtype=kinds[0], scaling="tensor") for each in problems]


def sides_of(piece: Piece, problem: cubek.MatmulProblem) -> dict[str, Call]:
    ours: partial[torch.Tensor] = partial(cubek.matmul)
    vendor: Call = torch.matmul
    if problem.in_type.has_short_sums:
        a, b = (torch.tensor(each, device=piece.device.torch_device) for each in (0.5, 0.25))
        ours = partial(cubek.scaled_matmul, a_scale=a, b_scale=b)
        vendor = partial(torch._scaled_mm, scale_a=a, scale_b=b, out_dtype=torch.bfloat16)
    return {"own": partial(ours, strategy=piece.own(problem)), "served": ours, "torch": vendor}


def main() -> int:
    parser = argument_parser(__doc__, minutes=8)
    parser.add_argument("--fp8", action="store_true")
    given = parser.parse_args()
    piece = Piece("fp8" if given.fp8 else "matmul", given, partial(speeds, TARGETS))
    problems = llama_matmuls() if piece.is_real else TINY[:1]
    if given.fp8:
        problems = in_fp8(piece, problems)
    piece.tune(problems, suite="llama3-8b" if piece.is_real and not given.fp8 else None)
    piece.measure_problems(problems, lambda problem: piece.race(problem, sides_of(piece, problem)))
    piece.print_times()
    return piece.finish("CUDA graphs and cuBLAS")


if __name__ == "__main__":
    sys.exit(main())
