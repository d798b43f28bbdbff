"""How loading, a miss and memory grow with a table. Its entries are made up.

    python -m benchmarks.host.large_table

Loading stands beside `json.loads` of the same file, and a miss beside one scan for the nearest.
"""

import json
import math
import random
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import cast

import cubek
from cubek import MatmulProblem, Table
from cubek.cli.display import print_table
from cubek.core.result import Finalist, Result, Timing
from cubek.core.toolchain import Toolchain
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.lookup.exporter import export

ENTRIES = (1_000, 10_000, 100_000)
FINALISTS = 5
MISSES = 300
ENDLESS = 20_000  # new shapes, which is more than a table remembers


def shapes(seed: int) -> Iterator[MatmulProblem]:
    draws = random.Random(seed)
    while True:
        m, n, k = (int(2 ** draws.uniform(0, top)) for top in (14, 10, 10))
        yield MatmulProblem(m, 16 * n, 16 * k, "bf16")


def made_up(count: int) -> Table:
    device, draws = find_device("h100"), random.Random(0)
    offer = selection.offer(device, MatmulProblem(512, 4096, 4096, "bf16"))
    blueprints = [candidate.blueprint for candidate in offer.candidates[:300]]
    toolchain = Toolchain(source="made-up", compiler="", torch="", timing="made-up")
    problems: set[MatmulProblem] = set()
    for problem in shapes(seed=1):
        problems.add(problem)
        if len(problems) == count:
            break

    def timing() -> Timing:
        return Timing(round(draws.uniform(50, 100), 2), 0.25, 4.5, 0.0017)

    entries = (
        Result(
            device=device.hardware.id,
            problem=problem,
            toolchain=toolchain,
            finalists=tuple(Finalist(b, timing()) for b in draws.sample(blueprints, FINALISTS)),
            vendor=timing(),
            trials=32,
        )
        for problem in sorted(problems)
    )
    return Table([device.hardware], entries)


def seconds(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def look_up(table: Table, problems: Iterator[MatmulProblem], count: int) -> None:
    for problem in islice(problems, count):
        table.lookup(problem)


def scan(table: Table, problem: MatmulProblem) -> Result:
    def place(of: MatmulProblem) -> tuple[float, ...]:
        return math.log(of.m), math.log(of.n), math.log(of.k)

    here = place(problem)
    return min(
        table.entries, key=lambda entry: math.dist(place(cast(MatmulProblem, entry.problem)), here)
    )


def row(count: int, path: Path) -> list[str]:
    export(made_up(count), path)
    parse_s = seconds(lambda: json.loads(path.read_bytes()))
    tables: list[Table] = []
    load_s = seconds(lambda: tables.append(cubek.load(path)))
    miss_s = seconds(partial(look_up, tables[0], shapes(seed=2), MISSES)) / MISSES
    scan_s = seconds(partial(scan, tables[0], next(shapes(seed=2))))
    return [
        *(f"{count:,}", f"{path.stat().st_size / 2**20:.1f}"),
        *(f"{load_s:.2f}", f"{load_s / parse_s:.1f}x"),
        *(f"{miss_s * 1e3:.2f}", f"{miss_s / scan_s:.3f}x"),
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = [row(count, Path(folder, "table.json")) for count in ENTRIES]
    print_table((">entries", ">MiB", ">load s", ">/ json.loads", ">miss ms", ">/ scan"), rows)
    table, problems = made_up(ENTRIES[0]), shapes(seed=3)
    tracemalloc.start()
    for turn in (1, 2, 3):
        look_up(table, problems, ENDLESS // 2)
        peak_mib = tracemalloc.get_traced_memory()[1] / 2**20
        print(f"peak memory after {turn * ENDLESS // 2:,} new shapes: {peak_mib:.1f} MiB")


if __name__ == "__main__":
    main()
