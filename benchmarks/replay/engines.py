"""How often a sweep's first trials have the block sizes that won in the engines' shipped files.

    python -m benchmarks.replay.engines WINNERS

WINNERS is a `.csv.gz` with a row for each entry of those files. Each model's shapes are left out in
turn, and the rest of that engine's rows stand for its installed files. The search is the sweep's
own, on a problem with no tuned neighbour. No times were recorded, so each trial is told that it
took as long as was estimated. That plays no part until the opening trials are over.
"""

import argparse
import csv
import gzip
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cubek.autotune.search.blueprints import BlueprintSearch
from cubek.autotune.sweep.tuner import DEFAULT_TRIALS
from cubek.cli.display import print_table
from cubek.core.hardware import Hardware
from cubek.core.trial import State, Trial
from cubek.kernels.gpu.catalogue import CATALOGUE
from cubek.ops.engine.names import Name
from cubek.ops.engine.prior import Prior
from cubek.ops.engine.problem import QUANTIZATIONS, EngineProblem
from cubek.ops.engine.space import BLOCKS
from cubek.ops.engine.votes import Voters, Winner, usual_top_k

MARKS = (8, 16, 24)
REQUIRED = {8: 0.75, 24: 0.9}
KNOBS = {
    **dict(zip(BLOCKS, ("block_m", "block_n", "block_k"), strict=True)),
    **{"GROUP_SIZE_M": "group_m", "num_warps": "warps", "num_stages": "stages"},
}
HIDDEN_SIZES = (7168, 5120, 4096, 2048)  # the first is also that of shapes which have none
USUAL_HIDDEN = 4096  # where it was not recorded


@dataclass(frozen=True)
class Record:
    problem: EngineProblem
    hardware: Hardware
    config: dict[str, int]

    @property
    def model(self) -> int:
        """The data names no models, so all with as many experts, or one hidden size, are one."""
        problem = self.problem
        if problem.is_moe:  # with or without shared experts fused in
            return {264: 256, 272: 256}.get(problem.experts, problem.experts // 2 * 2)
        return next((x for x in HIDDEN_SIZES if x in (problem.n, problem.k)), HIDDEN_SIZES[0])

    @property
    def winner(self) -> Winner:
        return Winner(Name.of(self.problem, self.hardware.name), self.problem.tokens, self.config)

    @property
    def blocks(self) -> tuple[int, int, int]:
        """As they are launched: vLLM's MoE launcher lowers K to the block of scales."""
        problem, (m, n, k) = self.problem, (self.config[name] for name in BLOCKS)
        is_lowered = problem.engine == "vllm" and problem.is_moe and problem.block_k
        return m, n, min(k, problem.block_k) if is_lowered else k


def record_of(row: dict[str, str]) -> Record | None:
    """None for a file of another kernel."""
    quantization = "none" if row["dtype"] == "16-bit" else row["dtype"]
    block_n, block_k = map(int, (row["scale_block"] or "0x0").split("x"))
    if quantization == "none" and block_k:
        quantization = "int8_w8a8"  # which vLLM leaves out of a name
    experts = int(row["experts"] or 0)
    if quantization not in QUANTIZATIONS or not (
        experts or (quantization == "fp8_w8a8" and block_k)
    ):
        return None
    problem = EngineProblem(
        *(row["project"], row["kernel"], int(row["tokens"]), int(row["n"])),
        k=int(row["k"] or row["hidden"] or USUAL_HIDDEN),
        experts=experts,
        top_k=int(row["top_k"] or usual_top_k(experts)),
        quantization=quantization,
        block_n=block_n,
        block_k=block_k,
    )
    config = {knob: int(row[column]) for knob, column in KNOBS.items() if row[column]}
    return Record(problem, CATALOGUE[row["card"]], config)


def trials_until(record: Record, voters: Voters) -> float:
    """How many trials it takes to reach the winner's blocks; infinite past the last mark."""
    candidates = Prior(record.problem, record.hardware, voters).candidates
    search = BlueprintSearch(list(candidates.values()))
    while batch := search.ask(min(DEFAULT_TRIALS, MARKS[-1]) - search.spent):
        for blueprint in batch:
            time = candidates[blueprint].estimate_us
            search.tell(Trial(blueprint, State.OK, samples_us=(time,), vendor_samples_us=(1.0,)))
            if tuple(blueprint.knobs[name] for name in BLOCKS) == record.blocks:
                return search.spent
    return math.inf


def replay(records: Sequence[Record], has_files: bool) -> Iterator[tuple[Record, float]]:
    kernels: dict[tuple[str, str], list[Record]] = defaultdict(list)
    for record in records:
        kernels[record.problem.engine, record.problem.kernel].append(record)
    for own in kernels.values():
        for model in sorted({each.model for each in own}):
            voters = Voters(each.winner for each in own if has_files and each.model != model)
            yield from ((each, trials_until(each, voters)) for each in own if each.model == model)


def shares(counts: Iterable[float]) -> dict[int, float]:
    counts = list(counts)
    return {mark: sum(count <= mark for count in counts) / len(counts) for mark in MARKS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("winners", type=Path)
    with gzip.open(parser.parse_args().winners, "rt") as file:
        rows = list(csv.DictReader(file))
    records = list(filter(None, map(record_of, rows)))
    print(f"{len(rows) - len(records):,} of {len(rows):,} rows are of other kernels")
    table, missed = [], False
    for has_files in (True, False):
        found = list(replay(records, has_files))
        for kernel in ("moe", "dense", "both"):
            if counts := [n for each, n in found if kernel in (each.problem.kernel, "both")]:
                reached = shares(counts)
                missed |= has_files and any(reached[x] < REQUIRED[x] for x in REQUIRED)
                start = "shipped files" if has_files else "the rule alone"
                table.append([start, kernel, len(counts), *(f"{x:.1%}" for x in reached.values())])
    print_table(("start", "kernel", ">winners", *(f">in {mark}" for mark in MARKS)), table)
    raise SystemExit(int(missed))


if __name__ == "__main__":
    main()
