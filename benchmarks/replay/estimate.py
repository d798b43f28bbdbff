"""How well `estimate` ranks configurations that others timed on real cards.

    python -m benchmarks.replay.estimate SPACES [TIMES]
    python -m benchmarks.replay.estimate --trials gpu_results/DEVICE_ID.trials.json.gz

SPACES holds `triton-matmul-MxNxK_CARD.csv.gz` and `by_shape/`. Each of the former is scored with
constants fitted on all the other files, and with those that ship, which are fitted on every file.
The score is the best time among the ten configurations that the estimate ranks first,
over the best time recorded. Configurations that differ only in GROUP_M count as one.

With TIMES, it goes on to set the estimate beside the vendor's times, as `estimate_times.py` does.
`--trials` scores it on our own kernels' trials, which `make gpu` leaves.
"""

import argparse
import csv
import gzip
import math
import random
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from benchmarks.gpu import trials as gpu_trials
from benchmarks.replay import estimate_times
from cubek.cli.display import print_table
from cubek.core.errors import Refusal
from cubek.core.hardware import GIB, Hardware, Origin
from cubek.core.microkernel import KernelEstimate
from cubek.core.tiling import Size
from cubek.kernels import selection
from cubek.kernels.discovery import device_for
from cubek.kernels.gpu.catalogue import CATALOGUE, MIB, describe_gpu
from cubek.kernels.gpu.planning import cost
from cubek.kernels.gpu.planning.kernel import BlockSettings
from cubek.kernels.gpu.planning.placement import Placement
from cubek.kernels.gpu.planning.product import StageProduct
from cubek.kernels.gpu.planning.staging import StagedMatmul
from cubek.ops.matmul.gpu import ROUTINES as GPU_ROUTINES
from cubek.ops.matmul.problem import MatmulProblem, parse_shape

TOP = 10
TOP_OF_TRIED = 4  # a sweep tries only a few dozen
V100 = replace(
    describe_gpu("V100", "sm_70", 80, 32 * GIB, 6 * MIB, shared_bytes=98304),
    features=("mma",),
    matrix_tflops=125.0,
    memory_gb_per_s=900.0,
)
# Round figures from what is known of the hardware, and from no file: every fit starts here.
GUESS = cost.Constants(2.0, 0.4, 0.03, 0.002, 250e3, 45e3, 30e3, 16.0, 3.0, 0.01, 60e3)
CARDS = {"v100": V100, **CATALOGUE}

Config = tuple[int, ...]  # block M, N and K, warps, stages
Row = dict[str, str]


@dataclass(frozen=True)
class Space:
    hardware: Hardware
    problem: MatmulProblem
    times_us: dict[Config, float]  # infinite where it failed
    counts: dict[Config, KernelEstimate]  # of those that planning would offer

    @classmethod
    def of(cls, hardware: Hardware, problem: MatmulProblem, rows: list[Row]) -> "Space":
        times: dict[Config, float] = defaultdict(lambda: math.inf)
        for row in rows:
            config = config_of(row)
            times[config] = min(times[config], float(row["time_ms"] or "inf") * 1e3)
        counted = {config: count(hardware, problem, config) for config in times}
        return cls(
            hardware, problem, dict(times), {c: counts for c, counts in counted.items() if counts}
        )

    def estimates_us(self, fit: cost.Constants) -> dict[Config, float]:
        """Without memory's start, which is fitted to other recordings and ranks nothing."""
        start_us = cost.memory_of(self.hardware).start_us
        return {
            config: cost.time_us(self.hardware, self.problem, counts, fit) - start_us
            for config, counts in self.counts.items()
        }

    def regret(self, picks: list[Config]) -> float:
        return min(self.times_us[config] for config in picks) / min(self.times_us.values())


def config_of(row: Mapping[str, str | int]) -> Config:
    """A file that never varies BLOCK_M leaves it out."""
    knobs = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages")
    return tuple(int(row.get(knob, 16)) for knob in knobs)


def count(hardware: Hardware, problem: MatmulProblem, config: Config) -> KernelEstimate | None:
    routine, (m, n, k, warps, stages) = GPU_ROUTINES["matmul_pipelined"], config
    task = routine.item(problem)
    product = StageProduct.of(hardware, task, BlockSettings(Size(m, n, k), warps))
    if isinstance(product, Refusal):
        return None
    kernel = StagedMatmul.around(hardware, task, product, max(1, stages))
    if kernel.copies == "none":
        kernel = replace(kernel, depth=1)
    counts = routine.count(hardware, kernel, Placement())
    fits = counts.shared_bytes <= hardware.shared_bytes and not cost.spills(hardware, counts)
    return counts if fits else None


def read(path: Path) -> tuple[Hardware, list[Row]]:
    with gzip.open(path, "rt") as file:
        return CARDS[path.name.split("_")[-1].split(".")[0]], list(csv.DictReader(file))


def scored_spaces(folder: Path) -> dict[str, Space]:
    spaces = {}
    for path in sorted(folder.glob("triton-matmul-*.csv.gz")):
        hardware, rows = read(path)
        problem = MatmulProblem(*parse_shape(re.split("[-_]", path.name)[2]), "fp16")
        spaces[path.name.split(".")[0]] = Space.of(hardware, problem, rows)
    return spaces


def as_compiled(m: int, n: int, k: int) -> MatmulProblem:
    """Triton's JIT loads scalars unless a size is a multiple of 16, as we do if it is odd."""
    return MatmulProblem(m, n | (n % 16 > 0), k | (k % 16 > 0), "fp16")


def sound_blocks(rows: list[Row]) -> list[dict[tuple[int, int, int], list[Row]]]:
    """Shapes with the same configurations, where there are 20 and none has over 7 stages."""
    shapes, blocks = defaultdict(list), defaultdict(list)
    for row in rows:
        shapes[int(row["M"]), int(row["N"]), int(row["K"])].append(row)
    for shape, tried in shapes.items():
        blocks[frozenset(tuple(row.values())[3:9] for row in tried)].append(shape)
    return [
        {shape: shapes[shape] for shape in members}
        for configs, members in blocks.items()
        if len(members) >= 20 and all(int(config[-1]) <= 7 for config in configs)
    ]


def sampled_spaces(folder: Path) -> list[list[Space]]:
    files = []
    for path in sorted(folder.glob("by_shape/*.csv.gz")):
        hardware, rows = read(path)
        shapes = (each for block in sound_blocks(rows) for each in block.items())
        spaces = (Space.of(hardware, as_compiled(*shape), tried) for shape, tried in shapes)
        files.append([space for space in spaces if space.counts])
    return files


def thinned(space: Space) -> Space:
    """Its fastest configurations and an even sample of the rest, which is enough to fit on."""
    ranked = sorted(space.counts, key=space.times_us.__getitem__)
    kept = ranked[:100] + ranked[100 :: len(ranked) // 200 + 1]
    return replace(space, counts={config: space.counts[config] for config in kept})


def loss(space: Space, fit: cost.Constants) -> float:
    """Squared error of log times. Fast configurations weigh most, and ranking more than scale."""
    best = min(space.times_us.values())
    pairs = [(space.times_us[config], us) for config, us in space.estimates_us(fit).items()]
    errors = [(math.log(us / real), best / real) for real, us in pairs if real < math.inf]
    weight = sum(share for _, share in errors)
    offset = sum(error * share for error, share in errors) / weight
    return sum((error - offset) ** 2 * share for error, share in errors) / weight + 0.2 * offset**2


def fit_constants(files: list[list[Space]]) -> cost.Constants:
    """Coordinate descent by ever smaller factors. Every file weighs the same."""

    def total(fit: cost.Constants) -> float:
        return sum(statistics.fmean(loss(space, fit) for space in spaces) for spaces in files)

    fit, least = GUESS, total(GUESS)
    for factor in (1.6, 1.6, 1.3, 1.3, 1.15, 1.15, 1.07):
        for name in asdict(fit):
            for change in (factor, 1 / factor):
                tried = replace(fit, **{name: float(f"{getattr(fit, name) * change:.3g}")})
                if tried.overlap >= 1 and (found := total(tried)) < least * 0.9995:
                    fit, least = tried, found
                    break
    return fit


def held_out_fits(folder: Path, spaces: dict[str, Space]) -> dict[str, cost.Constants]:
    """For each space, the constants fitted on all the other files; under "", on every file."""
    sampled, thin = sampled_spaces(folder), {name: thinned(each) for name, each in spaces.items()}
    return {
        name: fit_constants([*sampled, *([thin[other]] for other in thin if other != name)])
        for name in [*spaces, ""]
    }


def score(space: Space, fit: cost.Constants) -> float:
    estimates = space.estimates_us(fit)
    return space.regret(sorted(estimates, key=estimates.__getitem__)[:TOP])


def score_trials(path: Path) -> None:
    """Today's estimate of each blueprint that was timed, and that planning still admits."""
    replay, rows, figures = gpu_trials.read(path), [], []
    device = device_for(replay.hardware)
    for problem, trials in replay.trials.items():
        pairs = []
        for trial in trials:
            with suppress(Refusal):
                estimate_us = selection.appraise(device, problem, trial.blueprint).estimate_us
                pairs += [(estimate_us, trial.time_us)] if trial.time_us else []
        if pairs:
            times = [us for _, us in sorted(pairs, key=lambda pair: pair[0])]
            scale = statistics.geometric_mean(estimate / us for estimate, us in pairs)
            figures.append((min(times[:TOP_OF_TRIED]) / min(times), scale))
            rows.append((str(problem), len(pairs), *(f"{each:.3f}" for each in figures[-1])))
    means = (f"{statistics.geometric_mean(column):.3f}" for column in zip(*figures, strict=True))
    headers = ("problem", ">timed", f">best of the top {TOP_OF_TRIED}", ">estimate over time")
    print_table(headers, [*rows, ("geomean", "", *means)])
    if replay.hardware.origin == Origin.SIMULATED:
        print("These are a rehearsal's trials, whose times mean nothing.")


def score_spaces(folder: Path) -> None:
    spaces = scored_spaces(folder)
    fits = held_out_fits(folder, spaces)
    rows, scores, draws = [], [], random.Random(0)
    for name, space in spaces.items():
        chance = (space.regret(draws.sample(list(space.times_us), TOP)) for _ in range(200))
        scores.append(
            (score(space, fits[name]), score(space, cost.FITTED), statistics.median(chance))
        )
        rows.append((name, len(space.times_us), *(f"{each:.3f}" for each in scores[-1])))
    means = (f"{statistics.geometric_mean(column):.3f}" for column in zip(*scores, strict=True))
    headers = ("space", ">configs", ">held out", ">shipped", ">10 at random")
    print_table(headers, [*rows, ("geomean", "", *means)])
    print(f"\nFitted on every file: {fits['']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spaces", type=Path, nargs="?")
    parser.add_argument("times", type=Path, nargs="?")
    parser.add_argument("--trials", type=Path)
    given = parser.parse_args()
    if not (given.spaces or given.trials):
        parser.error("name SPACES or --trials")
    if given.spaces:
        score_spaces(given.spaces)
    if given.times:
        estimate_times.compare(given.times)
    if given.trials:
        score_trials(given.trials)


if __name__ == "__main__":
    main()
