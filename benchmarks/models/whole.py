"""Whole models on the CPU: captured, swept and optimized, beside the same model in eager torch.

    pip install transformers
    python -m benchmarks.models.whole [--model NAME]... [--batch 1] [--tokens 128] [--db FILE]

The models come from the Hugging Face hub. Inputs are random, with a fixed seed.
"""

import argparse
import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import cubek
from benchmarks.cpu.race import tune
from cubek.cli.display import print_table

MODELS = {
    "distilbert/distilbert-base-uncased": "AutoModel",
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "microsoft/resnet-50": "AutoModelForImageClassification",
}
MOST_ERROR = 1e-4  # norm of the difference over norm of eager's output


def inputs_for(model: Any, batch: int, tokens: int) -> torch.Tensor:
    draws = torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        return torch.randn(batch, 3, 224, 224, generator=draws)
    return torch.randint(model.config.vocab_size, (batch, tokens), generator=draws)


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def paired(
    eager: Callable[[], object], ours: Callable[[], object], rounds: int
) -> list[list[float]]:
    """Eager's and our seconds in each round, each going first in every other one."""
    return [
        [seconds(eager), seconds(ours)] if turn % 2 else [seconds(ours), seconds(eager)][::-1]
        for turn in range(rounds)
    ]


@torch.inference_mode()
def measure(name: str, given: argparse.Namespace, scratch: Path) -> tuple[float, list[object]]:
    eager = getattr(transformers, MODELS.get(name, "AutoModel")).from_pretrained(name).eval()
    inputs, shapes = inputs_for(eager, given.batch, given.tokens), scratch / "shapes.toml"
    with cubek.capture() as seen:
        expected = eager(inputs)[0]
    seen.write(shapes)
    tuned = tune([[str(shapes)]], given.db)
    cubek.use(tuned.served)
    # The twin shares the weights, so that neither side has them in a better place.
    shared = {id(each): each for each in (*eager.parameters(), *eager.buffers())}
    model = cubek.optimize(copy.deepcopy(eager, shared))
    error = max(float((model(inputs)[0] - expected).norm() / expected.norm()) for _ in range(2))
    if not error <= MOST_ERROR:
        raise SystemExit(f"{name}: the outputs differ by {error:.2g}")
    cubek.stats(reset=True)
    times = paired(partial(eager, inputs), partial(model, inputs), given.rounds)
    stats = cubek.stats()
    ratio = statistics.median(theirs / ours for theirs, ours in times)
    medians = (f"{statistics.median(side) * 1e3:.1f}" for side in zip(*times, strict=True))
    served = (stats.exact + stats.nearest) // given.rounds
    return ratio, [name, *medians, f"{ratio:.2f}x", served, f"{error:.1e}", f"{tuned.tuning_s:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", metavar="NAME")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--db", help="a store to tune into and keep, in place of a scratch one")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results = [measure(name, given, Path(scratch)) for name in given.model or MODELS]
    ratios, rows = zip(*results, strict=True)
    print(f"{torch.get_num_threads()} threads; torch {torch.__version__}")
    headers = ("model", ">eager ms", ">ours ms", ">speed", ">our calls", ">error", ">tuning s")
    print_table(headers, rows)
    print(f"\ngeomean {statistics.geometric_mean(ratios):.2f}x; worst {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
