"""Each weight format on the CPU, through `cubek.linear`, beside its peer.

    pip install onnx onnxruntime
    python -m benchmarks.cpu.weights [FORMAT...] [--heads]

The rows are the linear layers of SmolLM2-135M and Llama-3.2-1B, at M of 1, 8, 64 and 512. It tunes
them, then takes fresh timings of our own kernels, with the sides alternating. The bandwidth rows
rotate over copies of the weight, beside the fastest of seven ways to read as many bytes from
memory; and beside a bare C loop that is called for each weight's worth of them, and only reads.
In the others every side repeats a call on one weight.
"""

import argparse
import copy
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import cubek
from benchmarks.cpu import limits, peers
from benchmarks.cpu.peers import Call
from benchmarks.cpu.race import PAUSE_S, Side, Tuned, race, summary, tune
from cubek.autotune.measure.operands import cold_bytes
from cubek.cli.display import print_table
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.ops.matmul.problem import MatmulProblem
from cubek.ops.matmul.weights import PackedWeight
from cubek.workloads.toml_file import write_sweep_file
from cubek.workloads.work import Work

LAYERS = (
    *((576, 576), (192, 576), (1536, 576), (576, 1536)),
    *((2048, 2048), (512, 2048), (8192, 2048), (2048, 8192)),
)
HEADS = ((49152, 576), (128256, 2048))
ROWS = (1, 8, 64, 512)
GROUP = 128
FORMATS: dict[str, dict[str, Any]] = {
    "bf16": {"dtype": "bf16"},
    "bf16-packed": {"dtype": "bf16", "weight_format": "packed"},
    "int8": {"dtype": "bf16", "weight_format": "int8"},
    "int4": {"dtype": "bf16", "weight_format": "int4", "group_size": GROUP},
    "int4-fp32": {"dtype": "fp32", "weight_format": "int4", "group_size": GROUP},
    "fp8": {"dtype": "bf16", "weight_format": "fp8", "group_size": GROUP},
    "mxfp4": {"dtype": "bf16", "weight_format": "mxfp4", "group_size": 32},
    "fp32-packed": {"dtype": "fp32", "weight_format": "packed"},
}
_AGAINST_OUR_FP32 = 64  # rows, from which bf16 should cost no more than fp32
_OURS = "ours"
_FAR_BYTES = 4 * cold_bytes(2)  # more than a sweep can afford, so that no cache keeps any
_memory = cache(limits.Memory)


def in_fp32(problem: MatmulProblem) -> list[MatmulProblem]:
    """Its fp32 twin, where one is timed beside it."""
    is_dense = problem.dtype == "bf16" and not problem.has_quantized_weight
    wanted = is_dense and problem.m >= _AGAINST_OUR_FP32
    return [replace(problem, dtype="fp32", out_dtype="")] * wanted


def operands(problem: MatmulProblem) -> tuple[Tensor, Any, Tensor, Tensor | None]:
    """The input, the weight as we take it, and its values and scales."""
    (m, n, k, _), format = problem.extents, problem.weight_format
    x = torch.randn(m, k).to(TORCH_DTYPES[problem.dtype])
    if not problem.has_quantized_weight:
        values = (torch.randn(n, k) / k**0.5).to(x.dtype)
        return x, PackedWeight.of(values) if format else values, values, None
    if format == "int8":
        values = torch.randint(-127, 128, (n, k), dtype=torch.int8)
    elif format == "fp8":
        values = (100 * torch.randn(n, k)).clamp(-448, 448).to(torch.float8_e4m3fn)
    else:
        values = torch.randint(16, (n, k), dtype=torch.uint8)
    largest = k**0.5 * values.float().max()
    scales = ((torch.rand(n, problem.groups) + 0.5) / largest).bfloat16().float()
    block = (1, problem.group_size or k)
    return x, cubek.QuantizedWeight(values, scales, format=format, block=block), values, scales


def rivals(
    problem: MatmulProblem, x: Tensor, weight: Any, values: Tensor, scales: Any
) -> dict[str, list[Call]]:
    """By the peer's name, its calls. The fastest counts."""
    match problem.weight_format, problem.dtype:
        case "int8", _:
            return {"torch's int8 call": [peers.torch_int8(x, values, scales)]}
        case "int4", "bf16":
            return {"torch's int4 call": [peers.torch_int4(x, values, scales, GROUP)]}
        case "int4", _:
            return {"MatMulNBits": [peers.onnx_int4(x, values, scales, GROUP)]}
        case "fp8" | "mxfp4", _:  # torch has no call for these, so models are dequantized
            return {"torch's bf16": [partial(functional.linear, x, weight.dequantize(x.dtype))]}
        case _, "fp32":
            return {"MKL or oneDNN, packed": peers.torch_packed(x, values)}
    return {"torch's bf16": [partial(functional.linear, x, values)]}


def fastest(
    calls: dict[str, list[Call]], tuned: Tuned, rounds: int, pause_s: float
) -> dict[str, float]:
    """The microseconds of each name's fastest call."""
    sides = {
        f"{name}/{at}": Side(tuned.ours, call, ())
        for name, some in calls.items()
        for at, call in enumerate(some)
    }
    times = race(sides, rounds, pause_s)
    return {name: min(times[f"{name}/{at}"] for at in range(len(calls[name]))) for name in calls}


def compare(
    problem: MatmulProblem, tuned: Tuned, rounds: int
) -> Iterator[tuple[str, float, float]]:
    """Each peer's name and microseconds, and ours."""
    x, weight, values, scales = operands(problem)
    tuned.use_ours(problem)
    calls = rivals(problem, x, weight, values, scales)
    ours = cubek.linear(x, weight).float()
    for call in (each for some in calls.values() for each in some):
        if not (torch.as_tensor(call()).float() - ours).norm() < 0.01 * ours.norm():
            raise SystemExit(f"{problem}: the results differ")
    for twin in in_fp32(problem):
        calls["our fp32"] = [partial(cubek.linear, *operands(twin)[:2])]
    calls[_OURS] = [partial(cubek.linear, x, weight)]
    time.sleep(PAUSE_S)  # for any threads that setting up has left spinning
    best = fastest(calls, tuned, rounds, PAUSE_S * ("MatMulNBits" in calls))  # it has own threads
    ours_us = best.pop(_OURS)
    yield from ((name, us, ours_us) for name, us in best.items())
    if problem.m == 1 and problem.dtype == "bf16" and problem.b_type.name in ("bf16", "int8"):
        yield from from_memory(x, weight, values.nbytes, tuned, rounds)


def from_memory(
    x: Tensor, weight: Any, size: int, tuned: Tuned, rounds: int
) -> Iterator[tuple[str, float, float]]:
    copies = [copy.deepcopy(weight) for _ in range(_FAR_BYTES // size + 1)]
    for each in copies:
        cubek.linear(x, each)
    turns, memory = cycle(copies), _memory(_FAR_BYTES)
    calls = {
        "read bandwidth": memory.readers(),
        "a bare read": memory.readers_in_turn(size),
        _OURS: [lambda: cubek.linear(x, next(turns))],
    }
    best = fastest(calls, tuned, rounds, 0)
    yield "read bandwidth", best["read bandwidth"] * size / _FAR_BYTES, best[_OURS]
    yield "a bare read", best["a bare read"], best[_OURS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=", ".join(FORMATS))
    parser.add_argument("--heads", action="store_true", help="time the output layers too")
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    parser.add_argument("--trials", type=int, help="the sweep's own default, if not given")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--db", help="a store to tune into and keep, in place of a scratch one")
    given = parser.parse_args()
    if unknown := set(given.formats) - FORMATS.keys():
        parser.error(f"unknown format {min(unknown)}")
    rows = [
        (name, MatmulProblem(m, n, k, b_layout="col", **FORMATS[name]))
        for name in given.formats or FORMATS
        for n, k in LAYERS + HEADS * given.heads
        for m in given.rows
    ]
    problems = dict.fromkeys(each for _, p in rows for each in (p, *in_fp32(p)))
    with tempfile.TemporaryDirectory() as folder:
        write_sweep_file(file := Path(folder, "layers.toml"), list(map(Work, problems)))
        tuned = tune([[str(file)]], given.db, given.trials)
    ratios: dict[tuple[str, str], dict[MatmulProblem, float]] = defaultdict(dict)
    lines = []
    with torch.inference_mode():
        for name, problem in rows:
            for peer, peer_us, ours_us in compare(problem, tuned, given.rounds):
                ratios[name, peer][problem] = ratio = peer_us / ours_us
                lines.append([problem, peer, f"{peer_us:,.1f}", f"{ours_us:,.1f}", f"{ratio:.2f}x"])
    print(tuned.heading(), end="\n\n")
    print_table(("problem", "peer", ">peer us", ">ours us", ">speed"), lines)
    print()
    for (name, peer), by_problem in ratios.items():
        print(f"{name}, over {peer}: {summary(by_problem)}")


if __name__ == "__main__":
    main()
