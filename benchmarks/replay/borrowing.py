"""What a lookup loses on shapes left out, replayed from times that others took on real cards.

    python -m benchmarks.replay.borrowing SPACES

SPACES holds `by_shape/`. Each sound block becomes a table, less one shape, which is then looked up.
The loss is the recorded time of the answer over that shape's best. An answer that failed on the
card counts as the slowest that ran.
"""

import argparse
import math
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from benchmarks.replay.estimate import Row, as_compiled, read, sound_blocks
from cubek import Blueprint, MatmulProblem, Table
from cubek.autotune.search.blueprints import FINALISTS
from cubek.cli.display import print_table
from cubek.core.hardware import Hardware
from cubek.core.result import Finalist, Result, Timing
from cubek.core.tiling import Size, TilingScheme
from cubek.core.toolchain import Toolchain

RECORDED = Toolchain(source="recorded", compiler="triton 3.2", torch="", timing="recorded")


class Shape(NamedTuple):
    problem: MatmulProblem
    times_us: dict[Blueprint, float]  # of those that ran, fastest first

    @property
    def winner(self) -> Blueprint:
        return next(iter(self.times_us))

    def loss(self, chosen: Blueprint) -> float:
        return self.times_us.get(chosen, max(self.times_us.values())) / self.times_us[self.winner]


def blueprint_of(row: Row) -> Blueprint:
    m, n, k = (int(row[f"BLOCK_{axis}"]) for axis in "MNK")
    return Blueprint(
        strategy="matmul_pipelined",
        tiling=TilingScheme(Size(16, 8, 16), Size(m // 16, n // 8, k // 16), Size(1, 1, 1)),
        knobs={knob: row[knob] for knob in ("GROUP_M", "num_warps", "num_stages")},
    )


def shape_of(sizes: tuple[int, int, int], rows: list[Row]) -> Shape:
    ran = sorted((row for row in rows if row["time_ms"]), key=lambda row: float(row["time_ms"]))
    times: dict[Blueprint, float] = {}
    for row in ran:
        times.setdefault(blueprint_of(row), float(row["time_ms"]) * 1e3)
    return Shape(as_compiled(*sizes), times)


def nearest_winner(_: Hardware, others: list[Shape], problem: MatmulProblem) -> Blueprint:
    def place(of: MatmulProblem) -> list[float]:
        return [math.log(size) for size in (of.m, of.n, of.k)]

    return min(others, key=lambda other: math.dist(place(other.problem), place(problem))).winner


Chooser = Callable[[Hardware, list[Shape], MatmulProblem], Blueprint]


def lookup_among(raced: Callable[[Shape, list[Shape]], Iterable[Blueprint]]) -> Chooser:
    """`raced` says which of a shape's times its entry holds. No vendor's time was recorded."""

    def choose(hardware: Hardware, others: list[Shape], problem: MatmulProblem) -> Blueprint:
        entries = (
            Result(
                device=hardware.id,
                problem=shape.problem,
                toolchain=RECORDED,
                finalists=tuple(
                    Finalist(each, Timing(shape.times_us[each], 0.0))
                    for each in dict.fromkeys(raced(shape, others))
                    if each in shape.times_us
                ),
                vendor=Timing(shape.times_us[shape.winner], 0.0),
                trials=len(shape.times_us),
                no_vendor=True,
            )
            for shape in others
        )
        hit = Table([hardware], entries).lookup(problem)
        assert hit.match == "nearest"
        return hit.blueprint

    return choose


def finalists(shape: Shape, _: list[Shape]) -> list[Blueprint]:
    return list(shape.times_us)[:FINALISTS]


def finalists_and_winners(shape: Shape, others: list[Shape]) -> list[Blueprint]:
    return [*finalists(shape, others), *(other.winner for other in others)]


CHOOSERS = {
    "the nearest shape's winner": nearest_winner,
    "lookup, from each shape's four best": lookup_among(finalists),
    "lookup, with the winners timed on each other": lookup_among(finalists_and_winners),
}


def losses(hardware: Hardware, blocks: list[list[Shape]], choose: Chooser) -> list[float]:
    return [
        shape.loss(
            choose(hardware, [s for s in block if s.problem != shape.problem], shape.problem)
        )
        for block in blocks
        for shape in block
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spaces", type=Path)
    cards = {}
    for path in sorted(parser.parse_args().spaces.glob("by_shape/*.csv.gz")):
        hardware, rows = read(path)
        cards[hardware] = [[shape_of(*each) for each in b.items()] for b in sound_blocks(rows)]
    table = []
    for name, choose in CHOOSERS.items():
        by_card = [losses(hardware, blocks, choose) for hardware, blocks in cards.items()]
        every = [loss for each in by_card for loss in each]
        means = (f"{statistics.geometric_mean(each):.3f}" for each in (*by_card, every))
        table.append((name, *means, f"{max(every):.2f}"))
    counts = (f">{card.name} ({sum(map(len, blocks))})" for card, blocks in cards.items())
    print_table(("choice", *counts, ">all", ">worst"), table)


if __name__ == "__main__":
    main()
