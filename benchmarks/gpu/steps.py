"""Whole steps under `cubek.optimize`, beside the same model without it.

    python -m benchmarks.gpu.steps llama [--device stand-in]     # Llama-3-8B, decoding in bf16
    python -m benchmarks.gpu.steps resnet [--device stand-in]    # ResNet-50, training in fp16

Each runs eagerly, eagerly in a CUDA graph, and compiled in a CUDA graph, where the "cubek" back end
stands beside Inductor's max-autotune. Problems that the store lacks are swept first.
"""

import copy
import gc
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor, nn

import cubek
from benchmarks.gpu.cases import RESNET_BATCH
from benchmarks.gpu.models import (
    Compiler,
    Llama,
    LlamaSizes,
    Step,
    decode_step,
    resnet,
    training_step,
)
from benchmarks.gpu.race import Piece, argument_parser, require_close
from benchmarks.gpu.reports import speeds
from cubek.autotune.measure import sampling
from cubek.core.codec import Json, encode
from cubek.core.problem import GemmProblem
from cubek.kernels.device import Card
from cubek.ops.conv.fields import DATA_GRAD, PASSES

MODES = ("eager", "graph", "compiled graph")
COMPILERS = ({"mode": "max-autotune-no-cudagraphs"}, {"backend": "cubek"})  # torch's, and ours
REHEARSED = ({"backend": "aot_eager"},) * 2
ROUNDS = 21
WARM_STEPS = 3  # in which torch compiles, cuDNN searches and the optimizer makes its state
MOST_ERROR = 0.2  # of the logits: rounding grows through dozens of random 16-bit layers
REQUIRED = {"llama": 1.05, "resnet": 1.0}
MINUTES = {"llama": 3, "resnet": 7.5}


@dataclass(frozen=True)
class Workload:
    name: str
    model: Callable[[], nn.Module]
    inputs: Callable[[], Tensor]
    step: Callable[[nn.Module, Tensor, Compiler], Step]


def workloads(name: str, is_real: bool) -> list[Workload]:
    if name == "llama":
        sizes = LlamaSizes() if is_real else LlamaSizes(1, 2, 1, 4, 8, 16, 4)
        return [
            Workload(f"batch {n}", partial(Llama, sizes, n), partial(torch.arange, n), decode_step)
            for n in ((1, 32) if is_real else (1,))
        ]
    batch, side = (RESNET_BATCH, 224) if is_real else (2, 8)
    model = resnet if is_real else partial(resnet, (1,), 8, 8)

    def images() -> Tensor:
        return torch.randn(batch, side, side, 3).permute(0, 3, 1, 2)

    return [Workload(f"batch {batch}", model, images, training_step)]


def problems_of(workload: Workload) -> list[GemmProblem]:
    """From a run on meta tensors, since the card must stay unused until the sweep is over."""
    found: list[GemmProblem] = []
    trains = workload.step is training_step

    def note(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        x, shape = inputs[0], tuple(layer.weight.shape)
        if isinstance(layer, nn.Conv2d):
            window: dict[str, Any] = {"stride": layer.stride, "padding": layer.padding}
            conv = cubek.ConvProblem(x.shape, shape, "fp16", layout="channels_last", **window)
            passes = (each for each in PASSES if x.requires_grad or each != DATA_GRAD)
            found.extend(replace(conv, pass_=each) for each in passes)
        elif not trains:  # a classifier is under a thousandth of a step, and is left to torch
            n, k = shape
            found.append(cubek.MatmulProblem(len(x), n, k, "bf16", b_layout="col"))

    with torch.device("meta"):
        model = workload.model()
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.register_forward_pre_hook(note)
        model(workload.inputs())
    return list(dict.fromkeys(found))


@lru_cache(maxsize=1)
def built(workload: Workload, place: str) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    with torch.device(place):
        return workload.model(), workload.inputs()


def twin(model: nn.Module) -> nn.Module:
    """It shares the weights, so that neither side has them in a better place."""
    return copy.deepcopy(model, {id(t): t for t in (*model.parameters(), *model.buffers())})


def wall_us(card: Card, step: Callable[[], object]) -> float:
    card.synchronize()
    start = time.perf_counter()
    step()
    card.synchronize()
    return (time.perf_counter() - start) * 1e6


@dataclass(frozen=True)
class Side:
    sampler: sampling.Sampler
    logits: Tensor
    own_calls: int  # of one step

    @classmethod
    def of(cls, step: Step, card: Card, in_graph: bool, warm_steps: int) -> "Side":
        for _ in range(warm_steps):
            step()
        last: deque[Tensor] = deque(maxlen=1)

        def kept() -> None:
            last.append(step())

        # A replay makes no call, but a capture does: either way, one step is counted.
        cubek.stats(reset=True)
        sampler = card.capture(kept) if in_graph else partial(wall_us, card, kept)
        sampler()
        stats = cubek.stats()
        return cls(sampler, last[0].clone(), stats.exact + stats.nearest)


def measure(piece: Piece, case: tuple[str, Workload, str]) -> Json:
    (side, workload, mode), card, table = case, piece.device.card, piece.table
    assert card is not None
    if side == "own":
        barred = (replace(entry, no_vendor=True) for entry in table.entries)
        table = cubek.Table(table.devices.values(), barred)
    torch.compiler.reset()
    gc.collect()  # the last row's twins refer to themselves
    piece.use(table)
    compilers = (COMPILERS if piece.is_real else REHEARSED) if "compiled" in mode else ({}, {})
    model, inputs = built(workload, piece.device.torch_device)
    models = {"torch": twin(model), side: cubek.optimize(twin(model))}
    steps = {
        name: workload.step(each, inputs, compiler)
        for (name, each), compiler in zip(models.items(), compilers, strict=True)
    }
    warm = WARM_STEPS if piece.is_real else 1
    sides = {name: Side.of(step, card, "graph" in mode, warm) for name, step in steps.items()}
    rounds = sampling.rounds([each.sampler for each in sides.values()])
    timings = sampling.summarize(list(islice(rounds, ROUNDS if piece.is_real else 1)), (0, 0))
    if sides["torch"].own_calls or (side == "own" and not sides[side].own_calls):
        raise RuntimeError("a side did not run the kernels that it stands for")
    return {
        "us": {f"{name} {mode}": each.time_us for name, each in zip(sides, timings, strict=True)},
        "timings": dict(zip(sides, map(encode, timings), strict=True)),
        "own_calls": sides[side].own_calls,
        "error": require_close(side, sides[side].logits, sides["torch"].logits, MOST_ERROR),
    }


def main() -> int:
    parser = argument_parser(__doc__, minutes=0)
    parser.add_argument("model", choices=list(REQUIRED))
    parser.add_argument("--deepen", action="store_true", help="go on with searches cut short")
    given = parser.parse_args()
    given.minutes = given.minutes or MINUTES[given.model]
    required = {"served": REQUIRED[given.model], "own": None}
    targets = {
        (f"{side} {mode}", f"torch {mode}"): least if "graph" in mode else None
        for (side, least), mode in product(required.items(), MODES)
    }
    piece = Piece(given.model, given, partial(speeds, targets))
    works = workloads(given.model, piece.is_real)
    problems = list(dict.fromkeys(problem for work in works for problem in problems_of(work)))
    torch.backends.cudnn.benchmark = True
    piece.tune(problems, deepen=given.deepen)
    trials = sum(piece.results[each].trials for each in problems if each in piece.results)
    piece.report["untuned"] = untuned = [str(p) for p in problems if p not in piece.results]
    cases = {
        f"{work.name}, {mode}, {side}": (side, work, mode)
        for side, work, mode in product(("served", "own"), works, MODES)
    }
    piece.measure(cases, partial(measure, piece), lambda name: trials)
    piece.print_times()
    if untuned:
        print(f"{len(untuned)} of {len(problems)} problems are not tuned yet")
    return piece.finish("CUDA graphs, Inductor (aot_eager stood in), cuBLAS and cuDNN")


if __name__ == "__main__":
    sys.exit(main())
