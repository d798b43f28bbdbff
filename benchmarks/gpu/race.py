"""What the card's benchmarks share: a store, a report that resumes, a deadline, and fresh races."""

import argparse
import os
import signal
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from torch import Tensor

import cubek
from benchmarks.gpu.cases import is_real
from benchmarks.gpu.check import save
from benchmarks.gpu.reports import UNFINISHED, Figure, Rows, read, short_rows, work_folder
from benchmarks.gpu.tuning import Tuning
from cubek.autotune.measure.operands import random_operands
from cubek.autotune.measure.timers import timer_for
from cubek.autotune.sweep.tuner import DEFAULT_TRIALS
from cubek.cli.display import print_table
from cubek.core.codec import Json, encode
from cubek.core.problem import GemmProblem, Problem
from cubek.core.result import Result
from cubek.kernels.discovery import find_device
from cubek.kernels.launch import Launch
from cubek.kernels.layouts import arranged, layout_of

MOST_ERROR = 0.01  # between two sides' 16-bit results, as a share of the norm
REHEARSAL = "This was a rehearsal: its times mean nothing. Unrehearsed: "

_SWEEP_SHARE = 0.75  # of a piece's time

Call = Callable[[Tensor, Tensor], Tensor]
Case = TypeVar("Case")


class WrongResultError(Exception):
    pass


def argument_parser(description: str | None, minutes: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cuda:0", help="stand-in rehearses, on tiny shapes")
    parser.add_argument(
        "--folder", type=Path, default=Path("gpu_results"), help="for the store and the reports"
    )
    parser.add_argument("--minutes", type=float, default=minutes, help="run it again to go on")
    parser.add_argument("--trials", type=int, help="for each problem")
    parser.add_argument(
        "--round",
        type=int,
        default=0,
        help="double the trials this many times, on the rows that are short of a missed target",
    )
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


class Piece:
    """One benchmark. Its report is saved after each row, and a later run adds the rest."""

    def __init__(
        self, name: str, given: argparse.Namespace, figures: Callable[[Rows], list[Figure]]
    ) -> None:
        self._start, self._seconds = time.monotonic(), 60 * given.minutes
        self.deadline = self._start + self._seconds
        self.device = find_device(given.device)
        self.is_real = is_real(self.device)
        self._round: int = given.round
        self.trials: int = (given.trials or (DEFAULT_TRIALS if self.is_real else 1)) << self._round
        self.folder = work_folder(given.folder, self.device)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.tuning = Tuning(self.device, self.folder)
        # So that every tuner's time starts from empty caches.
        caches = given.folder.resolve() / "caches" / self.folder.name
        os.environ.setdefault("TRITON_CACHE_DIR", str(caches / "triton"))
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(caches / "inductor"))
        warnings.simplefilter("error", cubek.CubekWarning)  # each means that torch served instead

        self._path, self._figures = self.folder / f"{name}.json", figures
        self.report: Json = read(self._path) | {
            "hardware": encode(self.device.hardware),
            "driver": self.device.driver,
            "toolchain": encode(self.device.toolchain()),
            "cores": len(os.sched_getaffinity(0)),
            "rehearsal": not self.is_real,
            "sweep_errors": [],
            "complete": False,
        }
        self.rows: dict[str, Json] = self.report.setdefault("rows", {})
        # The rows that each further round took on.
        self._rounds: dict[str, list[str]] = self.report.setdefault("rounds", {})
        self._wanted: list[str] = []
        self._unfinished = False

    def tune(
        self, problems: Sequence[GemmProblem], deepen: bool = True, suite: str | None = None
    ) -> None:
        """Sweep, export and serve. Without `deepen`, problems that have a result are left alone.

        Call this before the card is used here: a sweep waits on any other process that has.
        `suite` names one that holds just these problems.
        """
        if self._round:
            short = self._rounds.setdefault(str(self._round), short_rows(self.report))
            problems, suite = [each for each in problems if str(each) in short], None
        if due := self.tuning.lacking(problems, self.trials if deepen else 1):
            deadline = self._start + _SWEEP_SHARE * self._seconds
            swept = self.tuning.sweep(due, self.trials, deadline, suite)
            self.report["sweep_errors"], self._unfinished = swept.errors, swept.cut_short
        self.table = self.tuning.exported()
        self.results: dict[Problem, Result] = {each.problem: each for each in self.table.entries}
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
        return self.race_launches(problem, {name: _launch(call) for name, call in sides.items()})

    def race_launches(self, problem: GemmProblem, sides: Mapping[str, Launch]) -> Json:
        """Check each side against "torch", then time them in turn, in graphs, with L2 cold."""
        operands = random_operands(problem, self.device.torch_device)
        got = {name: side(*arranged(layout_of(side), operands)) for name, side in sides.items()}
        errors = {name: require_close(name, got[name], got["torch"]) for name in sides}
        del operands, got
        timings = timer_for(self.device, problem).race(list(sides.values()))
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
        """Fill in each row that is tuned, unless it was measured after as many `trials`.

        A further round measures every row again. Keeping the lucky ones would flatter the geomean.
        """
        self._wanted = list(cases)
        rounds = sum(map(bool, self._rounds.values()))
        stamps = {name: {"trials": trials(name), "round": rounds} for name in cases if trials(name)}
        due = [
            n for n, stamp in stamps.items() if not stamp.items() <= self.rows.get(n, {}).items()
        ]
        # New rows go first. A fault can spoil the process, so those that failed before go last.
        due.sort(key=lambda name: ("fault" in self.rows.get(name, {}), name in self.rows))
        with until(self.deadline):
            while due and self._is_usable():
                try:
                    self.rows[due[0]] = measure(cases[due[0]]) | stamps[due[0]]
                except Exception as error:  # from any peer; it should cost one row, not the run
                    fault, wrong = traceback.format_exc(), isinstance(error, WrongResultError)
                    self.rows[due[0]] = {"fault": fault[-1500:], "wrong": wrong}
                del due[0]
                self._save()
        self._unfinished |= bool(due)

    def _is_usable(self) -> bool:
        """After an illegal access, a card refuses all that this process asks of it."""
        assert self.device.card is not None
        try:
            self.device.card.synchronize()
        except RuntimeError:
            return False
        return True

    @property
    def measured(self) -> dict[str, Json]:
        rows = ((name, self.rows[name]) for name in self._wanted if name in self.rows)
        return {name: row for name, row in rows if "fault" not in row}

    def _save(self) -> None:
        self.report["figures"] = [encode(each) for each in self._figures(self.measured)]
        self.report["missing"] = [name for name in self._wanted if name not in self.measured]
        save(self._path, self.report)

    def print_times(self) -> None:
        print_table(
            ("row", ">trials", "microseconds"),
            (
                (name, row["trials"], ", ".join(f"{s} {us:,.1f}" for s, us in row["us"].items()))
                for name, row in self.measured.items()
            ),
        )

    def finish(self, unrehearsed: str) -> int:
        """The exit code: 0 once every row is tuned and measured."""
        missing = [name for name in self._wanted if name not in self.measured]
        complete = not (missing or self._unfinished or self.report["sweep_errors"])
        self.report["complete"] = complete
        self._save()
        for figure in self._figures(self.measured):
            print(figure)
        print(f"Saved {self._path}")
        if not self.is_real:
            print(f"{REHEARSAL}{unrehearsed}.")
        for name in missing:
            if name in self.rows:
                print(f"{name} failed: {self.rows[name]['fault']}")
        for error in self.report["sweep_errors"]:
            print(f"not tuned: {error}")
        if missing:
            print(f"{len(missing)} of {len(self._wanted)} rows are missing")
        if self._unfinished:
            print("It is not finished; run it again to go on")
        return UNFINISHED if self._unfinished else int(not complete)


def require_close(side: str, got: Tensor, expected: Tensor, most: float = MOST_ERROR) -> float:
    error = float((got.float() - expected).norm() / expected.float().norm())
    if not error <= most:
        raise WrongResultError(f"{side} differs from torch by {error:.2g}")
    return error


def _launch(call: Call) -> Launch:
    """Every side allocates its result, as a program's call does."""

    def launch(a: Tensor, b: Tensor, *_: object, out: Tensor | None = None) -> Tensor:
        return call(a, b)

    return launch
