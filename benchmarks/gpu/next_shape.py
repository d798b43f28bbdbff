"""The time to tune one more shape, on 16 cores, after `matmul.py` has filled store and caches.

    python -m benchmarks.gpu.next_shape [--device stand-in]

Some shapes are timed inside a running sweep, and some as a whole command, start-up included.
They go into a copy of the store, so each is tuned from its first trial.
"""

import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu.cases import TINY
from benchmarks.gpu.race import Piece, argument_parser, until
from benchmarks.gpu.reports import Figure, Rows
from benchmarks.gpu.tuning import CUBEK_TUNE, ROOT
from cubek.autotune.sweep.run import sweep
from cubek.autotune.sweep.tuner import Observer, Options
from cubek.autotune.workers.build_pool import BuildPool
from cubek.autotune.workers.local_executor import LocalExecutor
from cubek.cli.display import print_table
from cubek.core.codec import Json
from cubek.core.problem import Problem
from cubek.db.store import Store
from cubek.kernels.device import Device
from cubek.ops.matmul.problem import MatmulProblem

CORES = 16
REQUIRED_S = 10.0
IN_A_SWEEP, AS_A_COMMAND = "in a sweep", "as a command"
# Other models' layers. The first only starts the sweep's workers.
SHAPES = (
    (48, 4096, 4096),
    (24, 5120, 5120),
    (3000, 11008, 4096),
    (384, 3584, 18944),
    (4, 8192, 8192),
    (1024, 13824, 5120),
)


class Stopwatch(Observer):
    """Times each problem's visit in a sweep."""

    def __init__(self) -> None:
        self.seconds: dict[Problem, float] = {}
        self._starts: dict[Problem, float] = {}

    def note(self, message: str) -> None:
        print(message, file=sys.stderr)

    def advanced(self, device: Device, problem: Problem, share: float) -> None:
        start = self._starts.setdefault(problem, time.monotonic())
        if share == 1:
            self.seconds[problem] = round(time.monotonic() - start, 2)


def figures(rows: Rows) -> list[Figure]:
    ways = {
        way: {name: row["seconds"] for name, row in rows.items() if row["way"] == way}
        for way in (IN_A_SWEEP, AS_A_COMMAND)
    }
    return [
        Figure.geomean(f"one more shape {way}", seconds, REQUIRED_S, in_seconds=True)
        for way, seconds in ways.items()
        if seconds
    ]


def command_seconds(piece: Piece, problem: MatmulProblem, store: Path) -> float:
    command = [*CUBEK_TUNE, "sweep", "--db", str(store)]
    command += ["--matmul", f"{problem.m}x{problem.n}x{problem.k}", "--dtype", problem.dtype]
    command += ["--b-layout", problem.b_layout, "--device", piece.device.name]
    start = time.monotonic()
    subprocess.run([*command, "--trials", str(piece.trials)], cwd=ROOT, check=True, stdout=2)
    return round(time.monotonic() - start, 2)


def main() -> int:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    piece = Piece("next_shape", argument_parser(__doc__, minutes=2).parse_args(), figures)
    if not piece.tuning.store.exists():
        raise SystemExit(f"there is no {piece.tuning.store}; run matmul.py first")
    shapes = SHAPES if piece.is_real else [(m, TINY[0].n, TINY[0].k) for m in (1, 3, 4)]
    opener, *rest = (replace(TINY[0], m=m, n=n, k=k) for m, n, k in shapes)
    ways = {each: AS_A_COMMAND if at % 2 else IN_A_SWEEP for at, each in enumerate(rest)}

    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "store.db")
        with (
            closing(sqlite3.connect(piece.tuning.store)) as old,
            closing(sqlite3.connect(copy)) as new,
        ):
            old.backup(new)
        done = {name for name, row in piece.rows.items() if "fault" not in row}
        swept = [each for each in rest if ways[each] == IN_A_SWEEP and str(each) not in done]
        stopwatch = Stopwatch()
        if swept:
            executor, options = (
                LocalExecutor(piece.device, BuildPool()),
                Options(trials=piece.trials),
            )
            with until(piece.deadline):
                sweep([opener, *swept], [executor], Store(copy), options, stopwatch)
        tuned = {entry.problem for entry in Store(copy).table().entries}

        def measure(problem: MatmulProblem) -> Json:
            if ways[problem] == AS_A_COMMAND:
                return {"way": AS_A_COMMAND, "seconds": command_seconds(piece, problem, copy)}
            if problem not in tuned:
                raise RuntimeError("the sweep did not finish it")
            return {"way": IN_A_SWEEP, "seconds": stopwatch.seconds[problem]}

        cases = {str(each): each for each in (*swept, *rest)}
        piece.measure(cases, measure, lambda name: piece.trials)

    rows = piece.measured
    print_table(("row", "way", ">seconds"), ((n, r["way"], r["seconds"]) for n, r in rows.items()))
    print(f"On {piece.report['cores']} cores:")
    return piece.finish("CUDA graphs")


if __name__ == "__main__":
    sys.exit(main())
