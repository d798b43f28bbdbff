"""Llama-3-8B's matmuls beside two other tuners: Inductor's max-autotune and `@triton.autotune`.

    python -m benchmarks.gpu.tuners [--device stand-in]

Run `matmul.py` first: our kernels are its winners, and our tuning time is that of its whole
commands. A peer's is that of its first call on each shape. Each tuner keeps its compiles from
shape to shape.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._inductor import list_mode_options
from torch._inductor.utils import run_and_get_code

import cubek
from benchmarks.gpu.cases import TINY, llama_matmuls
from benchmarks.gpu.race import Call, Piece, argument_parser
from benchmarks.gpu.reports import Figure, Rows, speeds
from benchmarks.gpu.usual_matmul import USUAL, autotuned
from cubek.autotune.measure.operands import random_operands
from cubek.core.codec import Json
from cubek.kernels.gpu.simulation import StandInDriver

PEERS = ("inductor", "autotune")
TARGETS = {"own": 1.05, "served": None}

Returned = TypeVar("Returned")


def product(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def max_autotuned(piece: Piece, a: Tensor, b: Tensor) -> Call:
    """The race makes the CUDA graphs, as for every side. A CPU has no Triton templates."""
    options: dict[str, Any] = list_mode_options("max-autotune-no-cudagraphs") | {
        "max_autotune_gemm_backends": "TRITON" if piece.is_real else "ATEN",
    }
    compiled = torch.compile(product, fullgraph=True, dynamic=False, options=options)
    _, sources = run_and_get_code(compiled, a, b)  # this also forgets the shape before
    if any("extern_kernels." in source for source in sources) == piece.is_real:
        raise RuntimeError("Inductor did not keep to the back end that it was given")
    return compiled


def usual_matmul(piece: Piece) -> Call:
    if piece.is_real:
        return autotuned()

    def run_once(launch: Callable[[], object], quantiles: list[float]) -> list[float]:
        launch()
        return list(quantiles)

    smallest, driver = autotuned(USUAL[-2:], run_once), StandInDriver(piece.device.hardware)

    def stood_in(a: Tensor, b: Tensor) -> Tensor:
        with driver.active():
            return smallest(a, b)

    return stood_in


def timed(piece: Piece, work: Callable[[], Returned]) -> tuple[Returned, float]:
    assert piece.device.card is not None
    piece.device.card.synchronize()
    start, returned = time.monotonic(), work()
    piece.device.card.synchronize()
    return returned, round(time.monotonic() - start, 2)


def figures(rows: Rows) -> list[Figure]:
    if not rows:
        return []
    own_s, *peers_s = (
        sum(row["tuning_s"][tuner] for row in rows.values()) for tuner in ("own", *PEERS)
    )
    targets = {(side, peer): least for side, least in TARGETS.items() for peer in PEERS}
    return speeds(targets, rows) + [
        Figure(
            name=f"our tuning time, beside {peer}'s",
            value=own_s,
            rows=len(rows),
            target=seconds,
            in_seconds=True,
        )
        for peer, seconds in zip(PEERS, peers_s, strict=True)
    ]


def main() -> int:
    piece = Piece("tuners", argument_parser(__doc__, minutes=5).parse_args(), figures)
    problems = llama_matmuls() if piece.is_real else TINY[:1]
    piece.tune(problems, deepen=False)
    usual = usual_matmul(piece)

    def measure(problem: cubek.MatmulProblem) -> Json:
        a, b = random_operands(problem, piece.device.torch_device)[:2]
        compiled, inductor_s = timed(piece, partial(max_autotuned, piece, a, b))
        _, autotune_s = timed(piece, partial(usual, a, b))
        # A row that is raced again finds the peers' caches full, so their first times stand.
        seconds = piece.rows.get(str(problem), {}).get("tuning_s") or {
            "inductor": inductor_s,
            "autotune": autotune_s,
        }
        sides: dict[str, Call] = {
            "own": partial(cubek.matmul, strategy=piece.own(problem)),
            "served": cubek.matmul,
            "inductor": compiled,
            "autotune": usual,
            "torch": torch.matmul,
        }
        own_s = piece.tuning.seconds[str(problem)]
        return piece.race(problem, sides) | {"tuning_s": seconds | {"own": own_s}}

    piece.measure_problems(problems, measure)
    piece.print_times()
    return piece.finish("CUDA graphs, Inductor's Triton templates and Triton's do_bench")


if __name__ == "__main__":
    sys.exit(main())
