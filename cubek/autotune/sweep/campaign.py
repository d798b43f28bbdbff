"""One device model's part of a sweep: which problem is visited when, and for how long."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from cubek.autotune.interfaces import (
    DeviceLostError,
    Executor,
    NoDeviceError,
    ProblemFailedError,
    Sink,
    StoppedError,
    take,
)
from cubek.autotune.sweep import budget
from cubek.autotune.sweep.neighbours import Neighbours, lent_by, winner_changes
from cubek.autotune.sweep.tuner import Observer, Options, Outcome, Tuner
from cubek.core.problem import GemmProblem, Problem
from cubek.kernels.selection import toolchain_for
from cubek.workloads.ranges import Gap

MAX_LOSSES = 3  # of a problem's device in a row, with no trial ended between them

_OPENING_NEIGHBOURS = 3  # whose winners and trials open a search
_CROSSED_NEIGHBOURS = 6  # whose winners are timed on each point of a range
_CUT_SHORT = "the budget cuts searches short; more time takes them further from here"

_T = TypeVar("_T")
# Given a device and how many problems wait, this one included. None where it has nothing to do.
_Visit = Callable[[Executor, Problem, int], Outcome | None]


class Campaign:
    """`executors` are cards of one model and toolchain. They share the problems of each round."""

    def __init__(
        self,
        executors: Sequence[Executor],
        sink: Sink,
        options: Options,
        observer: Observer,
        threads: ThreadPoolExecutor,
    ) -> None:
        self._executors, self._sink, self._threads = executors, sink, threads
        self._options, self._observer = options, observer
        self._hardware = executors[0].device.hardware
        self._toolchain = executors[0].device.toolchain()
        self._neighbours = Neighbours(self._hardware, self._toolchain, sink)
        self._visit_s: dict[Problem, float] = {}  # what the first visit took
        self.stopped = threading.Event()
        self.outcomes: dict[Problem, Outcome] = {}
        self.errors: dict[Problem, ProblemFailedError] = {}
        self.stranded: NoDeviceError | None = None

    def run(
        self, calls: Mapping[Problem, int], gaps: Sequence[Gap], spare: Sequence[GemmProblem]
    ) -> None:
        start, budget_s = time.monotonic(), self._options.budget_s
        try:
            self._run(calls, gaps, budget_s * (1 - budget.SPARE_SHARE * bool(spare)))
            self._sample(spare, start + budget_s)
        except NoDeviceError as error:
            self.stranded = error
            self.stopped.set()

    def _run(self, calls: Mapping[Problem, int], gaps: Sequence[Gap], budget_s: float) -> None:
        start = time.monotonic()
        if math.isinf(budget_s):
            self._tune(calls, self._options, math.inf)
            finished = self._refine(gaps, math.inf)
        else:
            searches_s = budget_s * (1 - budget.RANGE_SHARE * bool(gaps))
            unfinished = self._survey(calls, start + searches_s * budget.FIRST_SHARE)
            finished = self._deepen(unfinished, start + searches_s)
            finished &= self._refine(gaps, start + budget_s)
        if not finished:
            self._observer.note(_CUT_SHORT)

    def _survey(self, calls: Mapping[Problem, int], deadline: float) -> dict[Problem, int]:
        """Give every problem a result, from a few trials. Returns those that can take more."""
        asked, few = self._options, min(self._options.trials, budget.FIRST_TRIALS)
        brief = replace(asked, trials=few, all_strategies=False, retry_failed=False)
        self._tune(calls, brief, deadline)
        extras = asked.all_strategies or asked.retry_failed
        return {
            problem: calls[problem]
            for problem, done in self.outcomes.items()
            if done.cut_short or extras or few <= done.result.trials < asked.trials
        }

    def _sample(self, spare: Sequence[GemmProblem], deadline: float) -> None:
        """Race each briefly while there is time. Nobody asked for them, so none is reported."""
        brief = Options(
            trials=min(self._options.trials, budget.FIRST_TRIALS),
            allow_atomics=self._options.allow_atomics,
        )

        def visit(executor: Executor, problem: Problem, _: int) -> None:
            # An earlier sweep's result keeps its flags.
            stored = self._sink.results(self._hardware.id, problem)
            is_new = all(each.contended or each.toolchain != self._toolchain for each in stored)
            if is_new and time.monotonic() < deadline:
                nearby = partial(self._neighbours.near, problem, _OPENING_NEIGHBOURS)
                tuner = self._tuner(executor, problem, brief)
                tune = partial(tuner.tune, lambda: deadline - time.monotonic(), nearby)
                with suppress(ProblemFailedError):
                    self._despite_losses(tuner, tune)
                    self._neighbours.add(problem)

        device = self._executors[0].device
        self._round((each for each in spare if budget.is_cheap(device, each)), visit)

    def _deepen(self, calls: Mapping[Problem, int], deadline: float) -> bool:
        """Share the time left by calls times possible gain. Returns whether it was enough."""
        worth: dict[Problem, float] = {}  # of those that wait in this round
        lock = threading.Lock()
        unfinished = dict.fromkeys(calls)

        def visit(executor: Executor, problem: Problem, _: int) -> Outcome | None:
            with lock:
                if time.monotonic() >= deadline:
                    return None
                share = min(1.0, len(self._executors) * worth[problem] / sum(worth.values()))
                del worth[problem]

            def seconds() -> float:
                # Each visit ends in a race, so many short ones would buy few trials.
                left = deadline - time.monotonic()
                return min(left, max(left * share, self._visit_s[problem]))

            tuner = self._tuner(executor, problem, self._options)
            outcome = self._despite_losses(tuner, partial(tuner.tune, seconds))
            if not outcome.cut_short:
                del unfinished[problem]
            return outcome

        while (waiting := [p for p in unfinished if p not in self.errors]) and (
            time.monotonic() < deadline
        ):
            for problem in waiting:
                result = self.outcomes[problem].result
                # Each trial that was spent makes the next less likely to find anything.
                gain_us = budget.possible_gain_us(self._hardware, result) / max(result.trials, 1)
                worth[problem] = calls[problem] * gain_us
            self._round(sorted(waiting, key=worth.__getitem__, reverse=True), visit)
        return not waiting

    def _refine(self, gaps: Sequence[Gap], deadline: float) -> bool:
        """Time winners on their neighbours, and add points where they change, until none does."""
        finished = True

        def cross_time(executor: Executor, problem: Problem, _: int) -> Outcome | None:
            if time.monotonic() >= deadline:
                return None
            nearby = self._neighbours.near(problem, _CROSSED_NEIGHBOURS)
            guests = lent_by(nearby, problem, self._hardware)
            tuner = self._tuner(executor, problem, self._options)
            race = partial(tuner.cross_time, self.outcomes[problem].result, guests)
            return self._despite_losses(tuner, race)

        while gaps := [gap for gap in gaps if all(end in self.outcomes for end in gap.ends())]:
            points = dict.fromkeys(end for gap in gaps for end in gap.ends())
            # A race may crown another winner, which its neighbours have then to time.
            while self._round(points, cross_time):
                pass
            if time.monotonic() >= deadline:
                return False
            finer = [part for gap in gaps for part in self._parts(gap)]
            if len(finer) == len(gaps):
                break
            added = dict.fromkeys(e for gap in finer for e in gap.ends() if e not in self.outcomes)
            self._tune(added, self._options, (time.monotonic() + deadline) / 2)
            finished &= not any(self.outcomes[p].cut_short for p in added if p in self.outcomes)
            gaps = finer
        return finished

    def _parts(self, gap: Gap) -> list[Gap]:
        halves = gap.halves()
        # A point that an earlier sweep added stays one, whatever its neighbours' races now say.
        divides = halves and (
            winner_changes(*(self.outcomes[end].result for end in gap.ends()))
            or self._sink.results(self._hardware.id, halves[0].ends()[1])
        )
        return halves if divides else [gap]

    def _tuner(self, executor: Executor, problem: Problem, options: Options) -> Tuner:
        toolchain = toolchain_for(executor.device, problem, self._toolchain)
        return Tuner(problem, executor, self._sink, toolchain, options, self._observer)

    def _despite_losses(self, tuner: Tuner, attempt: Callable[[], _T]) -> _T:
        """Repeat `attempt`, which resumes from the sink, on whichever device is found next."""
        losses = measured = 0
        while True:
            try:
                return attempt()
            except DeviceLostError as lost:
                losses, measured = 1 if len(tuner.new) > measured else losses + 1, len(tuner.new)
                if losses == MAX_LOSSES:
                    raise ProblemFailedError(
                        f"{tuner.problem}: given up after losing its device {losses} times in a "
                        f"row; the last time, {lost}"
                    ) from None
                self._observer.note(f"{lost}; {tuner.problem} goes on from its stored trials")

    def _tune(self, problems: Iterable[Problem], options: Options, deadline: float) -> None:
        """Visit each, with an even share of the time."""

        def visit(executor: Executor, problem: Problem, waiting: int) -> Outcome:
            share = min(1.0, len(self._executors) / waiting)
            nearby = partial(self._neighbours.near, problem, _OPENING_NEIGHBOURS)
            tuner = self._tuner(executor, problem, options)
            tune = partial(tuner.tune, lambda: (deadline - time.monotonic()) * share, nearby)
            return self._despite_losses(tuner, tune)

        self._round(problems, visit)

    def _round(self, problems: Iterable[Problem], visit: _Visit) -> bool:
        """Visit each problem on whichever card is free. Returns whether any visit did anything."""
        queue = deque(problem for problem in problems if problem not in self.errors)
        visited = threading.Event()

        def drain(executor: Executor) -> None:
            while problem := take(queue):
                if self.stopped.is_set():
                    raise StoppedError
                self._observer.advanced(executor.device, problem, 0.0)
                start = time.monotonic()
                try:
                    if outcome := visit(executor, problem, len(queue) + 1):
                        self._visit_s.setdefault(problem, time.monotonic() - start)
                        self._keep(outcome)
                        visited.set()
                except ProblemFailedError as error:
                    self.errors[problem] = error
                self._observer.advanced(executor.device, problem, 1.0)

        running = [self._threads.submit(drain, executor) for executor in self._executors]
        for future in wait(running, return_when=FIRST_EXCEPTION).done:
            future.result()
        return visited.is_set()

    def _keep(self, outcome: Outcome) -> None:
        problem = outcome.result.problem
        self._observer.finished(outcome)
        self._neighbours.add(problem)
        if before := self.outcomes.get(problem):
            outcome = replace(
                outcome,
                new_trials=before.new_trials + outcome.new_trials,
                failures=before.failures + outcome.failures,
            )
        self.outcomes[problem] = outcome
