"""Two models' layers of experts, through `cubek.experts`, beside the layer made of F.grouped_mm.

    python -m benchmarks.gpu.experts [--moe-times moe_times.csv.gz] [--round N] [--device stand-in]

Where torch reads the offsets back from the card, no graph can hold its layer, so that side is timed
by the wall clock. `--moe-times` names SGLang's recorded times, with the columns card, dtype,
tokens, hidden, intermediate, top_k, experts, tp, routing and time_us. Those of its "balanced"
routing stand beside ours with as many rows for each expert. They include choosing the top k, and
ours do not.
"""

import csv
import gzip
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import cubek
from benchmarks.gpu.cases import experts_layers
from benchmarks.gpu.race import Piece, argument_parser
from benchmarks.gpu.reports import Figure, Rows, speeds
from cubek.autotune.measure.timers import timer_for
from cubek.core.codec import Json
from cubek.kernels.launch import Launch
from cubek.kernels.vendor import race_settings, vendor_for
from cubek.ops.grouped.experts.problem import ExpertsProblem

TARGETS = {"bf16": 1.0, "fp16": 1.5}

_SIZES = ("tokens", "hidden", "intermediate", "experts", "top_k")


def recorded_us(path: Path, card: str) -> dict[str, float]:
    """By the name of each bf16 layer that one card of this name ran whole."""
    found = {}
    try:
        with gzip.open(path, "rt", encoding="utf-8-sig", newline="") as file:
            for row in csv.DictReader((line.replace(" ", "").lower() for line in file), restval=""):
                is_even = (row["dtype"], row["routing"]) == ("bfloat16", "balanced")
                if is_even and float(row["tp"]) == 1 and row["card"] in card.lower():
                    tokens, hidden, inner, experts, top_k = (round(float(row[n])) for n in _SIZES)
                    layer = ExpertsProblem(tokens, hidden, inner, experts, top_k, "bf16")
                    found[str(layer)] = float(row["time_us"])
    except (OSError, EOFError, KeyError, TypeError, ValueError) as error:
        raise SystemExit(
            f"cannot read {path} ({error!r}); give moe_times.csv.gz unchanged"
        ) from None
    return found


def figures(recorded: dict[str, float], rows: Rows) -> list[Figure]:
    found = []
    for dtype, target in TARGETS.items():
        its = {name: row for name, row in rows.items() if row["dtype"] == dtype}
        for figure in speeds({("own", "torch"): target, ("served", "torch"): None}, its):
            found.append(replace(figure, name=f"{figure.name} in {dtype}"))
    if ratios := {n: recorded[n] / row["even_us"] for n, row in rows.items() if n in recorded}:
        found.append(Figure.geomean("own over SGLang's recorded times", ratios, None))
    return found


def race(piece: Piece, problem: ExpertsProblem) -> Json:
    def ours(strategy: cubek.Blueprint | None, chosen: Tensor | None = None) -> Launch:
        def launch(
            x: Tensor,
            first: Tensor,
            down: Tensor,
            index: Tensor,
            weights: Tensor,
            *_: Any,
            out: Any = None,
        ) -> Tensor:
            index = index if chosen is None else chosen
            return cubek.experts(x, first.mT, down.mT, index, weights, strategy=strategy)

        return launch

    own, slots = piece.own(problem), problem.tokens * problem.top_k
    with race_settings(problem):  # in which torch's layer skips what only an absent expert needs
        sides = {"own": ours(own), "served": ours(None), "torch": vendor_for(problem)}
        row = piece.race_launches(problem, sides)
    in_turn = torch.arange(slots, device=piece.device.torch_device) % problem.experts
    (even,) = timer_for(piece.device, problem).race([ours(own, in_turn.view(problem.tokens, -1))])
    return row | {"dtype": problem.dtype, "even_us": even.time_us}


def main() -> int:
    parser = argument_parser(__doc__, minutes=8)
    parser.add_argument("--moe-times", type=Path, help="SGLang's recorded times, to stand beside")
    given = parser.parse_args()
    recorded: dict[str, float] = {}
    piece = Piece("experts", given, partial(figures, recorded))
    problems = experts_layers() if piece.is_real else [ExpertsProblem(2, 16, 8, 2, 1, "bf16")]
    if given.moe_times:
        recorded |= recorded_us(given.moe_times, card := piece.device.hardware.name)
        if not recorded.keys() & map(str, problems):
            print(f"{given.moe_times} has no time for these layers on {card}")
    piece.tune(problems)
    piece.measure_problems(problems, partial(race, piece))
    piece.print_times()
    return piece.finish("CUDA graphs and F.grouped_mm's kernels for a GPU")


if __name__ == "__main__":
    sys.exit(main())
