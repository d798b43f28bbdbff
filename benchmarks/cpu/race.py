"""What the CPU benchmarks share: a real sweep, then fresh timings with the sides alternating."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

import cubek
from cubek.core.problem import GemmProblem
from cubek.runtime.sources.store import read_table

PAUSE_S = 0.25  # each side's idle threads spin for a while, and would slow the next
WARM_S = 0.02
SAMPLE_S = 0.06

Raced = TypeVar("Raced", bound=GemmProblem)


@dataclass(frozen=True)
class Tuned:
    served: cubek.Table
    ours: cubek.Table  # the same results, with the vendor barred from winning
    tuning_s: float

    def use_ours(self, problem: GemmProblem) -> None:
        if self.ours.lookup(problem).blueprint.is_vendor:
            raise SystemExit(f"none of our kernels runs {problem}")
        cubek.use(self.ours)

    def heading(self, *libraries: str) -> str:
        device = f"{next(iter(self.served.devices))}, {torch.get_num_threads()} threads"
        words = "; ".join((device, f"torch {torch.__version__}", *libraries))
        return f"{words}\ntuning took {self.tuning_s:.0f} s"


class Side(NamedTuple):
    table: cubek.Table
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


def argument_parser(description: str, default: Sequence[str] = ()) -> argparse.ArgumentParser:
    """It takes suites and files, or else shapes, of which there is a `default`."""
    parser = argparse.ArgumentParser(description=description)
    if default:
        parser.add_argument("sources", nargs="*", default=default, metavar="MxNxK")
    else:
        parser.add_argument("sources", nargs="+", metavar="SUITE_OR_FILE")
    parser.add_argument("--trials", type=int, help="the sweep's own default, if not given")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--db", help="a store to tune into and keep, in place of a scratch one")
    return parser


def tune(sweeps: Sequence[Sequence[str]], db: str | None, trials: int | None = None) -> Tuned:
    """Run `cubek-tune sweep` with each list of arguments, into one store."""
    with tempfile.TemporaryDirectory() as scratch:
        store = db or str(Path(scratch, "tuning.db"))
        sweep = [sys.executable, "-m", "cubek.cli.tune", "sweep", "--device", "cpu", "--db", store]
        sweep += [f"--trials={trials}"] if trials else []
        start = time.perf_counter()
        for arguments in sweeps:
            subprocess.run([*sweep, *arguments], check=True, stdout=sys.stderr)
        tuning_s = time.perf_counter() - start
        served = read_table(store)
    barred = (replace(entry, no_vendor=True) for entry in served.entries)
    return Tuned(served, cubek.Table(served.devices.values(), barred), tuning_s)


def time_us(
    function: Callable[..., Any], arguments: tuple[Any, ...], pause_s: float = PAUSE_S
) -> float:
    """The median call of one burst, after a pause and a warm-up."""
    time.sleep(pause_s)
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < WARM_S:
        function(*arguments)
        calls += 1
    together = max(1, int(1e-3 * calls / elapsed))
    samples: list[float] = []
    while len(samples) < 2 or sum(samples) < SAMPLE_S:
        start = time.perf_counter()
        for _ in range(together):
            function(*arguments)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) / together * 1e6


def race(sides: Mapping[str, Side], rounds: int, pause_s: float = PAUSE_S) -> dict[str, float]:
    """Each side's median microseconds."""
    samples = take_turns(sides, rounds, pause_s)
    return {name: statistics.median(times) for name, times in samples.items()}


def take_turns(sides: Mapping[str, Side], rounds: int, pause_s: float) -> dict[str, list[float]]:
    """Each side's microseconds in each round. Each round starts with another side."""
    names = list(sides)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            table, function, arguments = sides[name]
            cubek.use(table)
            function(*arguments)
            samples[name].append(time_us(function, arguments, pause_s))
    return samples


def slowest_served(times: Mapping[Raced, Mapping[str, float]]) -> str:
    """Against the promise: at most 1.05 times torch's time, plus 4 us."""
    used = {problem: t["served"] / (1.05 * t["torch"] + 4) for problem, t in times.items()}
    worst, over = max(used, key=used.__getitem__), sum(share > 1 for share in used.values())
    return (
        f"as served, {over} of {len(used)} take longer than 1.05x torch plus 4 us; "
        f"the worst takes {used[worst]:.2f} of that, at {worst}"
    )


def summary(ratios: Mapping[Raced, float], digits: int = 2) -> str:
    worst = min(ratios, key=ratios.__getitem__)
    mean = statistics.geometric_mean(ratios.values())
    return f"geomean {mean:.{digits}f}x; worst {ratios[worst]:.{digits}f}x at {worst}"
