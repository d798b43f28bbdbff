"""What the card's benchmarks share: a store, a report that resumes, a deadline, and fresh races."""

import argparse
import json
import os
import signal
import statistics
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from card_cases import is_real
from gpu_check import save
from torch import Tensor

import cubek
from cubek.autotune.builds import BuildPool
from cubek.autotune.local import LocalExecutor
from cubek.autotune.operands import random_operands
from cubek.autotune.sweep import sweep
from cubek.autotune.timers import timer_for
from cubek.autotune.tuning import DEFAULT_TRIALS, Observer, Options
from cubek.cli.display import print_table
from cubek.core.codec import Json, encode
from cubek.core.problem import GemmProblem, Problem
from cubek.core.result import Result
from cubek.db.store import Store
from cubek.kernels.device import Device
from cubek.kernels.discovery import find_device
from cubek.kernels.launch import UNFUSED, Fused, Launch
from cubek.lookup.writing import export

MOST_ERROR = 0.01  # between two sides' 16-bit results, as a share of the norm
REHEARSAL = "This was a rehearsal: its times mean nothing. Unrehearsed: "

_SWEEP_SHARE = 0.6  # of a piece's time
_SWEEP_LIMIT = 0.8  # a budget is only an aim, so the sweep is stopped here

Call = Callable[[Tensor, Tensor], Tensor]
Case = TypeVar("Case")
Sides = tuple[str, str]  # ours, and the peer's


def argument_parser(description: str | None, minutes: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cuda:0", help="stand-in rehearses, on tiny shapes")
    parser.add_argument(
        "--folder", type=Path, default=Path("gpu_results"), help="for the store and the reports"
    )
    parser.add_argument("--minutes", type=float, default=minutes, help="run it again to go on")
    parser.add_argument("--trials", type=int, help="for each problem")
    return parser


@contextmanager
def until(deadline: float) -> Iterator[None]:
    """Interrupt the block as Ctrl-C would, which a sweep survives with its trials stored."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, max(1e-3, deadline - time.monotonic()))
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


class Stopwatch(Observer):
    """Adds the seconds of each of a sweep's visits to `seconds`, by problem."""

    def __init__(self, seconds: dict[str, float], added: Callable[[], None]) -> None:
        self._seconds, self._added = seconds, added
        self._starts: dict[Problem, float] = {}

    def note(self, message: str) -> None:
        print(message, file=sys.stderr)

    def advanced(self, device: Device, problem: Problem, share: float) -> None:
        start = self._starts.setdefault(problem, time.monotonic())
        if share == 1:
            spent = self._seconds.get(str(problem), 0) + time.monotonic() - start
            self._seconds[str(problem)] = round(spent, 2)
            del self._starts[problem]
            self._added()


def _read(path: Path) -> Json:
    return dict(json.loads(path.read_text(encoding="utf-8"))) if path.exists() else {}


class Piece:
    """One benchmark. Its report is saved after each row, and a later run adds the rest."""

    def __init__(self, name: str, given: argparse.Namespace) -> None:
        self._start, self._seconds = time.monotonic(), 60 * given.minutes
        self.deadline = self._start + self._seconds
        self.device = find_device(given.device)
        self.is_real = is_real(self.device)
        self.trials: int = given.trials or (DEFAULT_TRIALS if self.is_real else 1)
        self.folder: Path = given.folder.resolve() / self.device.hardware.id
        self.folder.mkdir(parents=True, exist_ok=True)
        self.store = self.folder / "store.db"
        # So that every tuner's time starts from empty caches.
        os.environ.setdefault("TRITON_CACHE_DIR", str(self.folder / "caches/triton"))
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(self.folder / "caches/inductor"))
        warnings.simplefilter("error", cubek.CubekWarning)  # each means that torch served instead

        toolchain = encode(self.device.toolchain())
        self._path = self.folder / f"{name}.json"
        earlier = _read(self._path)
        if earlier.get("toolchain", toolchain) != toolchain:
            raise SystemExit(f"{self._path} is of another toolchain; name a new --folder")
        self.rows: dict[str, Json] = earlier.get("rows", {})
        self.tuning_s: dict[str, float] = _read(self.folder / "tuning_s.json")
        self._wanted: list[str] = []
        self.report: Json = {
            "hardware": encode(self.device.hardware),
            "driver": self.device.driver,
            "toolchain": toolchain,
            "cores": len(os.sched_getaffinity(0)),
            "rehearsal": not self.is_real,
            "rows": self.rows,
        }

    def sweep(self, problems: Sequence[Problem], store: Store, budget_s: float) -> None:
        """Call this before the card is used here: a sweep waits on any other process that has."""
        stopwatch = Stopwatch(
            self.tuning_s, lambda: save(self.folder / "tuning_s.json", self.tuning_s)
        )
        options = Options(trials=self.trials, budget_s=budget_s)
        executor = LocalExecutor(self.device, BuildPool())
        self.report["sweep_errors"] = sweep(problems, [executor], store, options, stopwatch).errors

    def tune(self, problems: Sequence[GemmProblem], deepen: bool = True) -> None:
        """Sweep, export and serve. Without `deepen`, problems that have a result are left alone."""
        store = Store(self.store)
        tried = {entry.problem: entry.trials for entry in store.table().entries}
        if due := [
            each for each in problems if tried.get(each, 0) < (self.trials if deepen else 1)
        ]:
            with until(self._start + _SWEEP_LIMIT * self._seconds):
                self.sweep(due, store, _SWEEP_SHARE * self._seconds)
        self.table = store.table()
        self.results: dict[Problem, Result] = {each.problem: each for each in self.table.entries}
        export(self.table, self.folder / "table.json")
        self.device.activate()
        self.use(self.table)

    def use(self, table: cubek.Table) -> None:
        cubek.use(table, device=None if self.is_real else self.device.name)

    def own(self, problem: GemmProblem) -> cubek.Blueprint:
        """Our best kernel inside a graph, whether or not it beat the vendor."""
        if not (best := self.results[problem].own(captured=True)):
            raise RuntimeError("none of our kernels passed")
        return best.blueprint

    def race(self, problem: GemmProblem, sides: Mapping[str, Call]) -> Json:
        """Check each side against "torch", then time them in turn, in graphs, with L2 cold."""
        a, b, _ = random_operands(problem, self.device.torch_device)[0]
        expected = sides["torch"](a, b)
        errors = {name: require_close(name, call(a, b), expected) for name, call in sides.items()}
        del a, b, expected
        timings = timer_for(self.device, problem).race([_launch(call) for call in sides.values()])
        return {
            "us": {name: each.time_us for name, each in zip(sides, timings, strict=True)},
            "timings": dict(zip(sides, map(encode, timings), strict=True)),
            "errors": errors,
            "own": str(self.own(problem)),
            "serves": self.results[problem].winner(captured=True).blueprint.strategy,
        }

    def measure_problems(self, problems: Sequence[Case], measure: Callable[[Case], Json]) -> None:
        trials = {str(problem): result.trials for problem, result in self.results.items()}
        self.measure({str(each): each for each in problems}, measure, lambda n: trials.get(n, 0))

    def measure(
        self,
        cases: Mapping[str, Case],
        measure: Callable[[Case], Json],
        trials: Callable[[str], int],
    ) -> None:
        """Fill in each row that is tuned, unless it was measured after as many `trials`."""
        self._wanted = list(cases)
        done = {name: row.get("trials") for name, row in self.rows.items()}
        due = [name for name in cases if trials(name) and done.get(name) != trials(name)]
        with until(self.deadline):
            # A fault can spoil the process, so those that failed before go last.
            for name in sorted(due, key=lambda name: "fault" in self.rows.get(name, {})):
                try:
                    self.rows[name] = measure(cases[name]) | {"trials": trials(name)}
                except Exception:  # from any peer; it should cost one row, not the run
                    self.rows[name] = {"fault": traceback.format_exc()[-1500:]}
                save(self._path, self.report)

    @property
    def measured(self) -> dict[str, Json]:
        rows = ((name, self.rows[name]) for name in self._wanted if name in self.rows)
        return {name: row for name, row in rows if "fault" not in row}

    def compare(self, required: Mapping[Sides, float | None]) -> None:
        """Print the rows, and each pair's geomean and worst row. Above 1x, ours is faster."""
        print_table(
            ("row", ">trials", "microseconds"),
            (
                (name, row["trials"], ", ".join(f"{s} {us:,.1f}" for s, us in row["us"].items()))
                for name, row in self.measured.items()
            ),
        )
        self.report["ratios"] = {}
        for (ours, peer), least in required.items():
            if found := ratios(self.measured, ours, peer):
                self.report["ratios"][f"{ours} over {peer}"] = found | {"required": least}
                print(
                    f"{ours} over {peer}: geomean {found['geomean']:.2f}x"
                    + (f" (target: {least:.2f}x)" if least else "")
                    + f"; worst {found['worst']:.2f}x at {found['worst_row']}"
                )

    def finish(self, unrehearsed: str) -> int:
        """The exit code: 0 once every row is measured."""
        self.report["missing"] = missing = [n for n in self._wanted if n not in self.measured]
        save(self._path, self.report)
        for name in missing:
            if name in self.rows:
                print(f"{name} failed: {self.rows[name]['fault']}")
        for error in self.report.get("sweep_errors", ()):
            print(f"not tuned: {error}")
        if missing:
            print(f"{len(missing)} of {len(self._wanted)} rows are missing; run it again to go on")
        print(f"Saved {self._path}")
        if not self.is_real:
            print(f"{REHEARSAL}{unrehearsed}.")
        return int(bool(missing))


def ratios(rows: Mapping[str, Json], ours: str, peer: str) -> Json:
    times = {name: row["us"] for name, row in rows.items() if ours in row["us"]}
    if not (speeds := {name: us[peer] / us[ours] for name, us in times.items()}):
        return {}
    worst = min(speeds, key=speeds.__getitem__)
    mean = statistics.geometric_mean(speeds.values())
    return {"geomean": mean, "worst": speeds[worst], "worst_row": worst, "rows": len(speeds)}


def require_close(side: str, got: Tensor, expected: Tensor, most: float = MOST_ERROR) -> float:
    error = float((got.float() - expected).norm() / expected.float().norm())
    if not error <= most:
        raise RuntimeError(f"{side} differs from torch by {error:.2g}")
    return error


def _launch(call: Call) -> Launch:
    """Every side allocates its result, as a program's call does."""

    def launch(a: Tensor, b: Tensor, out: Tensor | None = None, fused: Fused = UNFUSED) -> Tensor:
        return call(a, b)

    return launch
