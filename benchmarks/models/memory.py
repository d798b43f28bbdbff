"""Peak memory of a language model under `freeze`, beside the plain model's. It needs Linux.

    pip install transformers
    python -m benchmarks.models.memory [--model NAME] [--dtype bfloat16]... [--table FILE]

Each figure comes from a fresh process that loads the model, reads a prompt and generates. Nothing
is timed: without `--table`, each problem gets the blueprint that is estimated to be best.
"""

import argparse
import json
import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
import transformers

import cubek
from cubek.cli.display import print_table
from cubek.core.result import Finalist, Result, Timing
from cubek.kernels import selection
from cubek.kernels.discovery import current_toolchain, find_device
from cubek.runtime.intercept.hollow import is_hollow

PROMPT, NEW_TOKENS = 47, 4
MOST_RATIO = 1.15


class Use(NamedTuple):
    imports_mib: float
    peak_mib: float
    frozen_layers: int


def peak_mib() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def load(name: str, dtype: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def generate(model: Any) -> None:
    prompt = torch.arange(100, 100 + PROMPT)[None]
    model.generate(prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False)


def write_estimated_table(name: str, dtype: str, file: str) -> None:
    cubek.use(cubek.Table())
    with cubek.capture() as seen:
        generate(cubek.optimize(load(name, dtype), freeze=True))
    cpu, entries = find_device("cpu"), []
    for problem in seen.calls:
        if getattr(problem, "weight_format", ""):
            best = Finalist(selection.infer(cpu, problem, "matmul_auto"), Timing(100.0, 0.0))
            entries.append(
                Result(
                    device=cpu.hardware.id, problem=problem, finalists=(best,), trials=1,
                    toolchain=current_toolchain(cpu.hardware), vendor=Timing(200.0, 0.0),
                )
            )  # fmt: skip
    Path(file).write_text(json.dumps(cubek.Table([cpu.hardware], entries).to_json()))


def measure(name: str, dtype: str, table: str | None) -> Use:
    transformers.AutoModelForCausalLM.from_config  # noqa: B018  (it is imported at first use)
    imports_mib, model = peak_mib(), load(name, dtype)
    if table:
        cubek.use(table)
        cubek.optimize(model, freeze=True)
    generate(model)
    return Use(imports_mib, peak_mib(), sum(map(is_hollow, model.parameters())))


def afresh(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", action="append", choices=("bfloat16", "float16", "float32"))
    parser.add_argument("--table", help="a tuned table of the model's problems")
    given, rows, ratios = parser.parse_args(), [], []
    for dtype in given.dtype or ("bfloat16", "float32"):
        with TemporaryDirectory() as scratch:
            table = given.table or str(Path(scratch, "estimated.json"))
            if not given.table:
                afresh(write_estimated_table, given.model, dtype, table)
            plain, frozen = (afresh(measure, given.model, dtype, each) for each in (None, table))
        ratios.append(frozen.peak_mib / plain.peak_mib)
        net = (frozen.peak_mib - frozen.imports_mib) / (plain.peak_mib - plain.imports_mib)
        sizes = (f"{each.peak_mib:.0f}" for each in (plain, frozen))
        rows.append([dtype, frozen.frozen_layers, *sizes, f"{ratios[-1]:.2f}x", f"{net:.2f}x"])
    headers = ("dtype", ">frozen layers", ">plain MiB", ">frozen MiB", ">ratio", ">less imports")
    print_table(headers, rows)
    if max(ratios) > MOST_RATIO:
        raise SystemExit(f"freezing took more than {MOST_RATIO}x the plain model's memory")


if __name__ == "__main__":
    main()
