"""How our best candidate's estimate compares with the vendor's recorded times in bf16.

    python -m benchmarks.replay.estimate_times TIMES [--sample 6]

TIMES is a `.csv.gz` with the columns card, dtype, m, n, k and time_us: one linear layer a row.
The weights' shapes are dealt into two halves. Each card's `cost.Memory` is fitted on one, and the
ratios are of a sample of the other. Quantized rows are left out, since they include quantizing.
"""

import argparse
import csv
import gzip
import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cubek.cli.display import print_table
from cubek.core.hardware import Hardware
from cubek.core.routine import gather
from cubek.kernels.gpu.catalogue import CATALOGUE, MIB
from cubek.kernels.gpu.planning import cost
from cubek.ops.matmul.gpu import ROUTINES as GPU_ROUTINES
from cubek.ops.matmul.problem import MatmulProblem

SAMPLE = 6
FLOOR_ROWS = 16  # one row goes to another of the vendor's kernels
DECODE_ROWS, PREFILL_ROWS = 64, 512
# The recordings took turns among this many copies of a weight, except on the A100.
COPIES = 6
TINY, CACHED, SMALL, MIDDLING, BIG = "to 2 MiB", "in L2", "to 16 MiB", "to 64 MiB", "larger"
PREFILL, LARGE = f"M to {PREFILL_ROWS}", "larger M"
KINDS = (TINY, CACHED, SMALL, MIDDLING, BIG, PREFILL, LARGE)


@dataclass(frozen=True)
class Recorded:
    hardware: Hardware
    problem: MatmulProblem
    time_us: float

    @property
    def kind(self) -> str:
        """At few rows, by the weight's size. We time and estimate with a cold L2."""
        weight = self.problem.n * self.problem.k * self.problem.element_bytes
        if self.problem.m > DECODE_ROWS:
            return PREFILL if self.problem.m <= PREFILL_ROWS else LARGE
        if weight <= 2 * MIB:
            return TINY
        if self.hardware.id != "a100" and COPIES * weight <= self.hardware.l2_bytes:
            return CACHED
        return SMALL if weight <= 16 * MIB else MIDDLING if weight <= 64 * MIB else BIG

    def estimate_us(self) -> float:
        return gather(GPU_ROUTINES.values(), self.hardware, self.problem).candidates[0].estimate_us


def read(path: Path) -> dict[str, list[Recorded]]:
    cards = defaultdict(list)
    with gzip.open(path, "rt") as file:
        for row in csv.DictReader(file):
            if row["dtype"] == "bfloat16":
                m, n, k = (int(row[axis]) for axis in "mnk")
                problem = MatmulProblem(m, n, k, "bf16", b_layout="col")
                cards[row["card"]].append(
                    Recorded(CATALOGUE[row["card"]], problem, float(row["time_us"]))
                )
    return cards


def halves(rows: Sequence[Recorded]) -> tuple[list[Recorded], list[Recorded]]:
    """By weight, since a weight's times at neighbouring M are nearly the same measurement."""
    weights = sorted({(row.problem.n, row.problem.k) for row in rows})
    fitted = set(random.Random(0).sample(weights, len(weights) // 2))
    return (
        [row for row in rows if (row.problem.n, row.problem.k) in fitted],
        [row for row in rows if (row.problem.n, row.problem.k) not in fitted],
    )


def drawn(rows: Sequence[Recorded], kind: str, count: int) -> list[Recorded]:
    """A sample, since each estimate lists every candidate."""
    members = [row for row in rows if row.kind == kind]
    return random.Random(0).sample(members, min(count, len(members)))


def fit_memory(rows: Sequence[Recorded], sample: int) -> cost.Memory:
    """The share is the slope of time over bytes; the start is what tiny and small products lack."""
    hardware = rows[0].hardware
    streamed = [row for row in rows if row.kind in (MIDDLING, BIG) and row.problem.m <= 16]
    us_per_byte, _ = statistics.linear_regression(
        [row.problem.operand_bytes for row in streamed], [row.time_us for row in streamed]
    )
    brief = drawn(rows, TINY, sample) + drawn(rows, SMALL, sample)
    lack_us = statistics.median(row.time_us - row.estimate_us() for row in brief)
    return cost.Memory(
        # Tiny weights stayed in L2, which on a card with slow memory saves more than a start.
        round(max(0.0, cost.memory_of(hardware).start_us + lack_us), 1),
        round(1 / (us_per_byte * hardware.memory_gb_per_s * 1e3), 2),
    )


def spread(ratios: Sequence[float]) -> str | None:
    if not ratios:
        return None
    return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.1f}-{max(ratios):.1f})"


def compare(path: Path, sample: int = SAMPLE) -> None:
    ratios, fits = {}, []
    for card, rows in sorted(read(path).items()):
        fitted, held_out = halves(rows)
        ratios[card] = {
            kind: [row.estimate_us() / row.time_us for row in drawn(held_out, kind, sample)]
            for kind in KINDS
        }
        least = min(
            (row for row in rows if row.problem.m == FLOOR_ROWS),
            key=lambda row: row.problem.operations,
        )
        floors = f"{least.time_us:.1f}", f"{least.estimate_us():.1f}"
        fits.append((card, *floors, fit_memory(fitted, sample), cost.memory_of(least.hardware)))
    print(f"Estimate over recorded time, held out: geomean (range) of {sample} rows")
    print_table(
        (f"weight, M to {DECODE_ROWS}", *(f">{card}" for card in ratios)),
        ((kind, *(spread(found[kind]) for found in ratios.values())) for kind in KINDS),
    )
    print()
    print_table(("card", ">floor, us", ">its estimate", "fitted", "shipped"), fits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path)
    parser.add_argument("--sample", type=int, default=SAMPLE, help="rows of each card and kind")
    given = parser.parse_args()
    compare(given.times, given.sample)


if __name__ == "__main__":
    main()
