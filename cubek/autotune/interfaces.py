"""What sweep and verify are handed: an executor to measure with, and a sink for the results."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from cubek.core.blueprint import Blueprint
from cubek.core.errors import Cause, CubekError, InputError, Refusal
from cubek.core.hardware import Hardware
from cubek.core.problem import Problem
from cubek.core.result import Finalist, Result, Timing
from cubek.core.toolchain import Toolchain
from cubek.core.trial import Trial
from cubek.kernels import selection
from cubek.kernels.device import Device
from cubek.kernels.launch import Built

CHECK_ONLY = 0.0  # a leader that nothing can catch, so that a trial is checked and not timed

_T = TypeVar("_T")


class ProblemFailedError(CubekError):
    """Not even the vendor ran this problem. The sweep goes on with the others."""


class OutOfMemoryError(ProblemFailedError):
    pass


class StoppedError(Exception):
    """The executor was closed. Whatever was in flight is nobody's fault, and is not recorded."""


class DeviceLostError(Exception):
    """The device went away in mid-turn, which is no candidate's fault. A new turn finds another."""


class NoDeviceError(CubekError):
    """A model has no device left. The sweep goes on with the other models."""


@dataclass(frozen=True)
class Race:
    finalists: tuple[Finalist, ...]
    vendor: Timing
    contended: bool


class Executor(Protocol):
    """One device. A problem is tuned on one, so that its rivals share a card and a clock."""

    device: Device

    @property
    def compilers(self) -> int:
        """How many of its blueprints this machine can compile at once."""

    def turn(self) -> AbstractContextManager[object]:
        """Wait until no other tuner is using the device, and keep them off it."""

    def trials(
        self,
        problem: Problem,
        blueprints: Sequence[Blueprint],
        leader: Callable[[], float | None],
        screen: Callable[[Blueprint, Built], Trial | None] = ...,
    ) -> Generator[Trial]:
        """Compile, check and time each, yielding it as it ends. `leader` gives the time to beat.

        Where `screen` answers a compile with a trial, that is yielded and nothing is run.
        """

    def identities(self, problem: Problem, blueprints: Sequence[Blueprint]) -> list[str]:
        """Each one's `Built.identity`; empty for one that does not compile."""

    def fingerprints(self, problem: Problem, blueprints: Sequence[Blueprint]) -> list[str]:
        """Each one's `Trial.fingerprint`, were it tried now. Nothing is built or run."""

    def race(self, problem: Problem, entrants: Sequence[Trial]) -> Race | list[Trial]:
        """Time `entrants` interleaved with the vendor; or return those that now fail."""

    def close(self) -> None:
        """Stop at once. Safe from any thread, and more than once."""


def take(queue: deque[_T]) -> _T | None:
    """The next piece of the work that executors share, each from its own thread."""
    try:
        return queue.popleft()
    except IndexError:
        return None


def no_screen(blueprint: Blueprint, built: Built) -> None:
    """Has every blueprint that compiles run."""


def forced_now(device: Device, problem: Problem, stored: Blueprint) -> Blueprint | Refusal:
    """`stored` as this release would run it, or why it would not."""
    try:
        return selection.force(device, problem, stored)
    except Refusal as refusal:
        return refusal
    except InputError as unknown_strategy:
        return Refusal(Cause.BLUEPRINT, str(unknown_strategy))


def race_of_survivors(
    executor: Executor,
    problem: Problem,
    entrants: Callable[[], Sequence[Trial]],
    record: Callable[[Trial], None],
) -> Race:
    """The fastest first. `record` hears of each that fails, and `entrants` then leaves it out."""
    while not isinstance(race := executor.race(problem, entrants()), Race):
        for trial in race:
            record(trial)
    return replace(race, finalists=tuple(sorted(race.finalists, key=lambda f: f.timing.time_us)))


class Sink(Protocol):
    def add_device(self, hardware: Hardware) -> None: ...

    def add_trial(
        self, device: str, problem: Problem, toolchain: Toolchain, trial: Trial
    ) -> None: ...

    def trials(self, device: str, problem: Problem, toolchain: Toolchain) -> list[Trial]: ...

    def toolchains(self, device: str, problem: Problem) -> list[Toolchain]:
        """Those that it has trials under, the most recently used first."""

    def put_result(self, result: Result) -> Result | None:
        """Returns what now stands, which may be an earlier result. None, if that is not known."""

    def results(self, device: str, problem: Problem) -> list[Result]: ...

    def problems(self, device: str) -> list[Problem]: ...
