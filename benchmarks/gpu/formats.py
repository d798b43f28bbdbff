"""Llama-3-8B's layers as quantized models ship them, through the public calls.

    python -m benchmarks.gpu.formats {int4,block_fp8} [--round N] [--device stand-in]

int4 in groups of 128, at M up to 16, stands beside torch's int4 call and beside cuBLAS on the same
weight in bf16. Block-scaled fp8 stands beside torch's scaled matmul, which is handed its scales
already in the order that it reads.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import cubek
from benchmarks.gpu.cases import block_fp8_matmuls, int4_matmuls
from benchmarks.gpu.race import Call, Piece, argument_parser
from benchmarks.gpu.reports import speeds
from cubek.autotune.measure.operands import random_operands
from cubek.core.codec import Json
from cubek.kernels import torch_private
from cubek.kernels.launch import Launch
from cubek.kernels.layouts import Weight, dequantized, reading
from cubek.kernels.vendor import vendor_for
from cubek.ops.matmul.quantized_vendor import BLOCK_RECIPES


@dataclass(frozen=True)
class _Held:
    """Stands for a layout, so that the timer makes each copy of the weight before it starts."""

    make: Callable[[Weight], Any]

    def pack(self, weight: Weight) -> Weight:
        return Weight(self.make(weight))


def _layer(make: Callable[[Weight], Any], call: Call) -> Launch:
    layout: Any = _Held(make)
    return reading(layout, lambda x, weight, *_, out=None: call(x, weight))


def race_int4(piece: Piece, problem: cubek.MatmulProblem) -> Json:
    group = problem.group_size

    def ours(strategy: cubek.Blueprint | None) -> Launch:
        call = partial(cubek.linear, strategy=strategy)

        def make(weight: Weight) -> cubek.QuantizedWeight:
            assert weight.scales is not None
            made = cubek.QuantizedWeight(weight.values, weight.scales, block=(1, group))
            # Its first call lays it out.
            call(weight.scales.new_zeros(problem.m, problem.k, dtype=torch.bfloat16), made)
            return made

        return _layer(make, call)

    def in_bf16(weight: Weight) -> Tensor:
        return dequantized(weight, "int4", group, torch.float32).bfloat16()

    sides = {"own": ours(piece.own(problem)), "served": ours(None), "torch": vendor_for(problem)}
    return piece.race_launches(problem, sides | {"bf16": _layer(in_bf16, functional.linear)})


def race_block_fp8(piece: Piece, problem: cubek.MatmulProblem) -> Json:
    a_scale, b_scale = random_operands(problem, piece.device.torch_device)[3:]
    ours = partial(cubek.scaled_matmul, a_scale=a_scale, b_scale=b_scale)
    of_a, of_b = ([each.t().contiguous().t()] for each in (a_scale, b_scale))

    def by_recipes(a: Tensor, b: Tensor) -> Tensor:
        a_recipe, b_recipe = BLOCK_RECIPES
        return torch_private.scaled_mm_v2(
            a, b, of_a, a_recipe, [], of_b, b_recipe, [], None, torch.bfloat16
        )

    vendor = by_recipes if piece.is_real else partial(ours, strategy="vendor")
    sides = {"own": partial(ours, strategy=piece.own(problem)), "served": ours, "torch": vendor}
    return piece.race(problem, sides)


FORMATS = {
    "int4": (
        int4_matmuls,
        race_int4,
        {("own", "bf16"): 2.5, ("own", "torch"): 1.0, ("served", "torch"): None},
    ),
    "block_fp8": (
        block_fp8_matmuls,
        race_block_fp8,
        {("own", "torch"): 1.0, ("served", "torch"): None},
    ),
}


def main() -> int:
    parser = argument_parser(__doc__, minutes=8)
    parser.add_argument("format", choices=list(FORMATS))
    given = parser.parse_args()
    listed, race, targets = FORMATS[given.format]
    piece = Piece(given.format, given, partial(speeds, targets))
    problems = listed()
    if not piece.is_real:
        problems = [problems[0].with_extents((2, 16, 256, 1))]
    piece.tune(problems)
    piece.measure_problems(problems, partial(race, piece))
    piece.print_times()
    return piece.finish("CUDA graphs, cuBLAS and torch's calls for a GPU")


if __name__ == "__main__":
    sys.exit(main())
