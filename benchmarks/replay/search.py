"""How near the search comes to the best, replaying spaces that others timed on real cards.

    python -m benchmarks.replay.search SPACES [--seeds 40] [--held-out]

SPACES holds one `.csv.gz` for each space: knobs, then `time_ms`. Regret is the best time found over
the best recorded, as a geomean over spaces and seeds. The prior is the GPU estimate, which the
`triton-matmul-*` spaces have; `--held-out` fits its constants without the space that it scores.
"""

import argparse
import csv
import gzip
import itertools
import math
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.replay import estimate
from cubek.autotune import search
from cubek.cli.display import print_table
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.kernels.gpu.planning import cost
from cubek.ops.matmul.problem import MatmulProblem

MARKS = (25, 50, 100)
NOT_KNOBS = ("time_ms", "status", "compile_s")


@dataclass(frozen=True)
class Recording:
    name: str
    candidates: list[dict[str, int]]
    times_ms: list[float]  # infinite where it failed
    compiles_s: list[float]
    prior: list[float | None] | None = None


def read(path: Path) -> Recording:
    with gzip.open(path, "rt") as file:
        rows = list(csv.DictReader(file))
    return Recording(
        path.name.split(".")[0],
        [{name: int(row[name]) for name in row if name not in NOT_KNOBS} for row in rows],
        [float(row["time_ms"] or "inf") for row in rows],
        [float(row["compile_s"]) for row in rows if row.get("compile_s")],
    )


def with_priors(folder: Path, recordings: list[Recording], held_out: bool) -> list[Recording]:
    spaces = estimate.scored_spaces(folder)
    fits = estimate.held_out_fits(folder, spaces) if held_out else {}
    informed = []
    for recording in recordings:
        if space := spaces.get(recording.name):
            estimates = space.estimates_us(fits.get(recording.name, cost.FITTED))
            prior = [estimates.get(estimate.config_of(knobs)) for knobs in recording.candidates]
            informed.append(replace(recording, prior=prior))
    return informed


def regrets(recording: Recording, method: str, batch: int, trials: int, seed: int) -> list[float]:
    """After each trial."""
    times = dict(zip(map(id, recording.candidates), recording.times_ms, strict=True))
    found: list[float] = []

    def measure(knobs: dict[str, int]) -> float | None:
        found.append(times[id(knobs)])
        return found[-1] if found[-1] < math.inf else None

    search(recording.candidates, measure, trials, seed, recording.prior, method=method, batch=batch)
    best = min(recording.times_ms)
    return [each / best for each in itertools.accumulate(found, min)]


def score(
    recordings: Sequence[Recording], method: str, batch: int, trials: int, seeds: int
) -> list[str | None]:
    with ProcessPoolExecutor() as pool:
        spaces = [
            list(pool.map(partial(regrets, each, method, batch, trials), range(seeds), chunksize=5))
            for each in recordings
        ]

    def geomean(runs: Sequence[list[float]], mark: int) -> float:
        return statistics.geometric_mean(run[mark - 1] for run in runs)

    every = [run for runs in spaces for run in runs]
    means = [f"{geomean(every, mark):.3f}" if mark <= trials else None for mark in MARKS]
    return [*means, f"{max(geomean(runs, trials) for runs in spaces):.3f}"]


def choice_s(trials: int = 100) -> float:
    """What choosing one trial among 100,000 candidates takes, set-up and fitting included."""
    grid = itertools.product([2**power for power in range(10)], repeat=5)
    candidates = [dict(zip("abcde", values, strict=True)) for values in grid]
    start = time.perf_counter()
    search(candidates, lambda knobs: sum(40 / v + v / 9 for v in knobs.values()), trials)
    return (time.perf_counter() - start) / trials


def compile_s(count: int = 5) -> float:
    """The median for this machine to compile a likely H100 kernel."""
    device, problem = find_device("h100"), MatmulProblem(2048, 1024, 512, "fp16")
    seconds = []
    for candidate in selection.offer(device, problem).candidates[: 50 * count : 50]:
        start = time.perf_counter()
        device.build(problem, candidate.blueprint)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spaces", type=Path)
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument("--held-out", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        choosing, compiling = choice_s(), compile_s()
    recordings = list(map(read, sorted(arguments.spaces.glob("*.csv.gz"))))
    informed = with_priors(arguments.spaces, recordings, arguments.held_out)
    runs = {
        "random": (recordings, "random", 1, 100),
        "model": (recordings, "model", 1, 100),
        "model, batches of 8": (recordings, "model", 8, 100),
        "the prior alone": (informed, "exhaustive", 1, 50),
        "model with the prior": (informed, "model", 1, 50),
        "model with the prior, batches of 8": (informed, "model", 8, 50),
    }
    rows = [(name, len(run[0]), *score(*run, arguments.seeds)) for name, run in runs.items()]
    marks = (f">{mark} trials" for mark in MARKS)
    print_table(("search", ">spaces", *marks, ">worst space at the end"), rows)
    recorded = statistics.median(each for space in recordings for each in space.compiles_s)
    print(
        f"\nChoosing a trial among 100,000 takes {choosing * 1e3:.0f} ms: "
        f"{choosing / compiling:.3f} of a compile here ({compiling:.2f} s), and "
        f"{choosing / recorded:.3f} of the median recorded one ({recorded:.2f} s)"
    )


if __name__ == "__main__":
    main()
