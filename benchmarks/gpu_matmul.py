"""Llama-3-8B's matmuls in bf16, through `cubek.matmul`, beside cuBLAS through torch.

    python benchmarks/gpu_matmul.py [--device stand-in]

It sweeps, exports what the card measured as `table.json`, and takes fresh timings.
"""

import sys
from functools import partial
from pathlib import Path

# So that it runs from a checkout that is not installed.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from card_cases import TINY, llama_matmuls
from gpu_race import Call, Piece, argument_parser

import cubek
from cubek.core.codec import Json


def main() -> int:
    piece = Piece("matmul", argument_parser(__doc__, minutes=8).parse_args())
    problems = llama_matmuls() if piece.is_real else TINY[:1]
    piece.tune(problems)

    def measure(problem: cubek.MatmulProblem) -> Json:
        sides: dict[str, Call] = {
            "own": partial(cubek.matmul, strategy=piece.own(problem)),
            "served": cubek.matmul,
            "torch": torch.matmul,
        }
        return piece.race(problem, sides)

    piece.measure_problems(problems, measure)
    piece.compare({("own", "torch"): 1.0, ("served", "torch"): 1.08})
    return piece.finish("CUDA graphs and cuBLAS")


if __name__ == "__main__":
    sys.exit(main())
