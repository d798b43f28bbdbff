"""The executor for a device of this machine."""

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from cubek.autotune.interfaces import (
    OutOfMemoryError,
    ProblemFailedError,
    Race,
    StoppedError,
    no_screen,
)
from cubek.autotune.measure.capacity import out_of_memory
from cubek.autotune.workers import fork_server, turns
from cubek.autotune.workers.build_pool import BuildPool, Failure, failure
from cubek.autotune.workers.worker import Worker, WorkerError
from cubek.core.blueprint import Blueprint
from cubek.core.errors import Refusal
from cubek.core.hardware import Origin
from cubek.core.problem import Problem
from cubek.core.trial import State, Trial
from cubek.kernels.device import Device
from cubek.kernels.launch import Built

RUN_TIMEOUT_S = 30.0

_BENCH = "cubek.autotune.measure.bench"
_VENDOR_ALLOWANCE = 30  # a trial may take this many times what trying the vendor took
_RACE_ALLOWANCE = 5  # trials' deadlines, for each rival
_SIMULATED_OPERATIONS_PER_S = 1e5
_SLOWEST_OPERATIONS_PER_S = 2e7  # torch's fp16 on a CPU that lacks it, with room to spare
_LOAD_TIMEOUT_S = 300.0


def share_imports() -> None:
    """Have workers start from a copy of this process. Call it before any device is looked for."""
    fork_server.start_from_here(partial(import_module, _BENCH))


class LocalExecutor:
    def __init__(
        self,
        device: Device,
        builds: BuildPool,
        run_timeout_s: float = RUN_TIMEOUT_S,
        tell: Callable[[str], None] = lambda note: None,
    ) -> None:
        self.device = device
        self._builds = builds
        self._run_timeout_s = run_timeout_s
        self._tell = tell
        self._worker = Worker(_BENCH, "Bench", device)
        self._worker.uses_triton = device.hardware.kind == "gpu"
        self._loaded: Problem | None = None
        self._deadline_s = run_timeout_s
        self._stop = threading.Event()

    @property
    def compilers(self) -> int:
        return self._builds.size

    def turn(self) -> AbstractContextManager[object]:
        return turns.turn(self.device, self._tell, self._stop)

    def _wake(self) -> None:
        if not self._worker.alive:
            self._loaded = None
            self._worker.start()  # it opens the device while the first kernels compile

    def trials(
        self,
        problem: Problem,
        blueprints: Sequence[Blueprint],
        leader: Callable[[], float | None],
        screen: Callable[[Blueprint, Built], Trial | None] = no_screen,
    ) -> Generator[Trial]:
        self._wake()
        jobs = [(each, self._builds.build(self.device, problem, each)) for each in blueprints]
        try:
            if self.device.hardware.kind == "cpu":  # a compiler would take the cores being timed
                for blueprint, build in jobs:
                    self._built(problem, blueprint, build)
            for blueprint, build in jobs:
                if not isinstance(built := self._built(problem, blueprint, build), Built):
                    yield Trial(blueprint, *built)
                elif screened := screen(blueprint, built):
                    yield screened
                else:
                    digest = built.fingerprint or self.fingerprints(problem, [blueprint])[0]
                    yield replace(self._trial(problem, blueprint, leader()), fingerprint=digest)
        finally:
            for _, build in jobs:
                build.cancel()

    def compile_ahead(self, wanted: Iterable[tuple[Problem, Blueprint]]) -> None:
        """Start on builds that later trials will ask for."""
        self._wake()
        builds = [(*pair, self._builds.build(self.device, *pair)) for pair in wanted]
        if self.device.hardware.kind == "cpu":  # a compiler would take the cores being timed
            for problem, blueprint, build in builds:
                self._built(problem, blueprint, build)

    def identities(self, problem: Problem, blueprints: Sequence[Blueprint]) -> list[str]:
        builds = [(each, self._builds.build(self.device, problem, each)) for each in blueprints]
        ends = (self._built(problem, blueprint, build) for blueprint, build in builds)
        return [end.identity if isinstance(end, Built) else "" for end in ends]

    def fingerprints(self, problem: Problem, blueprints: Sequence[Blueprint]) -> list[str]:
        jobs = [self._builds.fingerprint(self.device, problem, each) for each in blueprints]
        try:
            return [end if isinstance(end := job.result(), str) else "" for job in jobs]
        except CancelledError:  # the pool was closed
            raise StoppedError from None

    def _built(
        self, problem: Problem, blueprint: Blueprint, build: Future[Failure | Built]
    ) -> Failure | Built:
        while not self._stop.is_set():
            try:
                return build.result()
            except CancelledError:  # by another device, which shared it and ran out of time
                build = self._builds.build(self.device, problem, blueprint)
        raise StoppedError

    def _trial(self, problem: Problem, blueprint: Blueprint, leader: float | None) -> Trial:
        outcome = self._measure(problem, 1, "trial", blueprint, leader)
        trial = outcome if isinstance(outcome, Trial) else Trial(blueprint, *outcome)
        if trial.state == State.WRONG_RESULT:
            self._worker.discard()  # it may have written anywhere
        return trial

    def race(self, problem: Problem, entrants: Sequence[Trial]) -> Race | list[Trial]:
        def run(rivals: Sequence[Trial]) -> Any:
            allowance = _RACE_ALLOWANCE * (len(rivals) + 1)
            return self._measure(problem, allowance, "race", list(rivals))

        outcome = run(entrants)
        if isinstance(outcome, Race):
            return outcome
        # Someone failed. Alone with the vendor, each shows whether it was the one.
        alone = [(trial.blueprint, run([trial])) for trial in entrants]
        guilty = [Trial(name, *end) for name, end in alone if not isinstance(end, Race)]
        # Where all fail, the vendor may be the one.
        if guilty and (len(guilty) < len(entrants) or isinstance(run([]), Race)):
            return guilty
        outcome = run(entrants)
        if isinstance(outcome, Race):
            return outcome
        raise ProblemFailedError(f"{problem}: the final race failed: {outcome[1]}")

    def _measure(self, problem: Problem, allowance: int, method: str, *arguments: object) -> Any:
        """The method's result, or the Failure that it ended in."""
        self._load(problem)
        try:
            return self._worker.call(method, *arguments, timeout_s=allowance * self._deadline_s)
        except Refusal as refusal:
            return failure(refusal, State.REFUSED)
        except WorkerError as error:
            self._worker.discard()  # after one CUDA error, every later call in that process fails
            return failure(error, State.CRASH)

    def _load(self, problem: Problem) -> None:
        if self._worker.alive and self._loaded == problem:
            return
        self._loaded = None
        timeout_s = _LOAD_TIMEOUT_S + problem.operations / _SLOWEST_OPERATIONS_PER_S
        try:
            seconds = self._worker.call("load", problem, timeout_s=timeout_s)
        except WorkerError as error:
            self._worker.discard()
            if str(error).startswith("OutOfMemoryError"):
                raise OutOfMemoryError(out_of_memory(self.device, problem)) from None
            what = "torch could not run it" if problem.product else "it cannot be tuned"
            raise ProblemFailedError(f"{problem}: {what}: {error}") from None
        self._loaded = problem
        self._deadline_s = self._run_timeout_s + _VENDOR_ALLOWANCE * seconds
        if self.device.hardware.origin == Origin.SIMULATED:
            self._deadline_s += problem.operations / _SIMULATED_OPERATIONS_PER_S

    def close(self) -> None:
        self._stop.set()
        self._builds.close()
        self._worker.close()
