"""What `cubek-tune verify` costs beside a sweep on the CPU, and whether noise fails it.

    python -m benchmarks.cpu.verify [SUITE_OR_FILE]... [--matmul MxNxK]... [--repeats N]

Each figure is a whole command's wall time. The sweep starts with an empty kernel cache, and so does
the first verify, as after an upgrade. The later ones find their kernels compiled.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cubek
from cubek.core.result import Finalist, Result
from cubek.lookup.exporter import export

PLANTED_SLOWDOWN = 1.5


@dataclass(frozen=True)
class Run:
    seconds: float
    failed: bool
    rows: list[dict[str, Any]]


def run(cache: Path, *arguments: object) -> Run:
    command = [sys.executable, "-m", "cubek.cli.tune", *map(str, arguments), "--json"]
    environment = os.environ | {"CUBEK_CACHE": str(cache)}
    start = time.perf_counter()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode not in (0, 1) or not done.stdout:
        raise SystemExit(done.stderr)
    print(f"{arguments[0]}: {seconds:.1f} s, exit {done.returncode}", file=sys.stderr)
    return Run(seconds, done.returncode == 1, json.loads(done.stdout).get("results", []))


def flattered(entry: Result) -> Result:
    """As if our kernels had once been faster, so that today's read as a slowdown."""
    finalists = (
        Finalist(f.blueprint, replace(f.timing, time_us=f.timing.time_us / PLANTED_SLOWDOWN))
        for f in entry.finalists
    )
    return replace(entry, finalists=tuple(finalists))


def verdicts(runs: list[Run]) -> str:
    counts = Counter(row["verdict"] for each in runs for row in each.rows)
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", metavar="SUITE_OR_FILE", help="demo by default")
    parser.add_argument("--matmul", action="append", default=[], metavar="MxNxK")
    parser.add_argument("--trials", type=int, help="the sweep's own default, if not given")
    parser.add_argument("--repeats", type=int, default=10, help="of verify; 2 or more")
    given = parser.parse_args()
    if given.repeats < 2:
        parser.error("--repeats must be 2 or more")
    wanted = [*given.sources, *(f"--matmul={shape}" for shape in given.matmul)] or ["demo"]
    wanted += [] if given.trials is None else [f"--trials={given.trials}"]

    with tempfile.TemporaryDirectory() as scratch:
        names = ("tuning.db", "tuned.json", "planted.json", "sweep-cache", "verify-cache")
        store, tuned, planted, swept, cache = (Path(scratch, name) for name in names)
        sweep = run(swept, "sweep", *wanted, "--device", "cpu", "--db", store)
        run(swept, "export", tuned, "--db", store)
        gate = ("--device", "cpu", "--fail-slower", "5%")
        runs = [run(cache, "verify", tuned, *gate) for _ in range(given.repeats)]
        table = cubek.load(tuned)
        export(cubek.Table(table.devices.values(), map(flattered, table.entries)), planted)
        slowed = run(cache, "verify", planted, *gate)
        smallest = min(table.entries, key=lambda entry: entry.problem.operations)
        export(cubek.Table(table.devices.values(), [smallest]), planted)
        alone = run(cache, "verify", planted, *gate)

    trials = sum(row["new_trials"] for row in sweep.rows)
    cold_s, warm_s = runs[0].seconds, statistics.median(each.seconds for each in runs[1:])
    ratios = [row["ratio"] for each in runs for row in each.rows if row["ratio"]]
    print(f"{next(iter(table.devices))}; torch {smallest.toolchain.torch}")
    print(f"sweep: {sweep.seconds:.1f} s for {len(table)} problems and {trials} trials")
    print(f"verify, compiling again: {cold_s:.1f} s, {cold_s / sweep.seconds:.3f}x the sweep")
    print(f"verify, kernels cached: {warm_s:.1f} s, {warm_s / sweep.seconds:.3f}x the sweep")
    print(f"verify of the smallest entry alone, mostly start-up: {alone.seconds:.1f} s")
    print(
        f"unchanged toolchain: {sum(each.failed for each in runs)} of {len(runs)} runs failed "
        f"--fail-slower 5% (entries: {verdicts(runs)})"
    )
    if ratios:
        print(f"their times over the stored ones: {min(ratios):.2f}x to {max(ratios):.2f}x")
    print(
        f"our kernels made to look {PLANTED_SLOWDOWN}x slower: exit {int(slowed.failed)} "
        f"(entries: {verdicts([slowed])})"
    )


if __name__ == "__main__":
    main()
