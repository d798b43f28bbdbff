"""ResNet-50's layers in fp16, channels-last, through `cubek.conv2d`, beside cuDNN's benchmark mode.

    python -m benchmarks.gpu.conv [--round N] [--device stand-in]

These are the forward passes. `steps.py resnet` times the gradients, in a training step.
"""

import sys
from functools import partial
from typing import Any

import torch

import cubek
from benchmarks.gpu.cases import TINY_CONV, resnet_layers
from benchmarks.gpu.race import Call, Piece, argument_parser
from benchmarks.gpu.reports import speeds
from cubek.core.codec import Json

TARGETS = {("own", "torch"): 0.9, ("served", "torch"): None}


def main() -> int:
    given = argument_parser(__doc__, minutes=4.5).parse_args()
    piece = Piece("conv", given, partial(speeds, TARGETS))
    problems = resnet_layers() if piece.is_real else [TINY_CONV]
    torch.backends.cudnn.benchmark = True
    piece.tune(problems)

    def measure(layer: cubek.ConvProblem) -> Json:
        window: dict[str, Any] = {"stride": layer.stride, "padding": layer.padding}
        sides: dict[str, Call] = {
            "own": partial(cubek.conv2d, **window, strategy=piece.own(layer)),
            "served": partial(cubek.conv2d, **window),
            "torch": partial(torch.nn.functional.conv2d, **window),
        }
        return piece.race(layer, sides)

    piece.measure_problems(problems, measure)
    piece.print_times()
    return piece.finish("CUDA graphs and cuDNN")


if __name__ == "__main__":
    sys.exit(main())
