"""Going on with a problem whose device was lost in the middle of it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

from cubek.autotune.interfaces import DeviceLostError, ProblemFailedError, Sink
from cubek.autotune.sweep.tuner import Observer, Outcome
from cubek.core.blueprint import Blueprint
from cubek.core.problem import Problem
from cubek.core.toolchain import Toolchain
from cubek.core.trial import State, Trial

MAX_LOSSES = 3  # in a row, with no trial ended between them

Visited = TypeVar("Visited", bound=Outcome | None)


class _Tally:
    """A sink that remembers the trials which pass through it."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.added: dict[Blueprint, Trial] = {}

    def add_trial(self, device: str, problem: Problem, toolchain: Toolchain, trial: Trial) -> None:
        self._sink.add_trial(device, problem, toolchain, trial)
        if trial.state != State.DUPLICATE:
            self.added[trial.blueprint] = trial

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sink, name)


def despite_losses(
    problem: Problem, sink: Sink, observer: Observer, attempt: Callable[[Sink], Visited]
) -> Visited:
    """Repeat `attempt`, which resumes from the sink. Its outcome counts every attempt's trials."""
    tally, losses, measured = _Tally(sink), 0, 0
    while True:
        try:
            outcome = attempt(cast(Sink, tally))
            break
        except DeviceLostError as lost:
            losses = 1 if len(tally.added) > measured else losses + 1
            measured = len(tally.added)
            if losses == MAX_LOSSES:
                raise ProblemFailedError(
                    f"{problem}: given up after losing its device {losses} times in a row; "
                    f"the last time, {lost}"
                ) from None
            observer.note(f"{lost}; {problem} goes on from its stored trials")
    if outcome is None or not losses:
        return outcome
    failures = tuple(trial for trial in tally.added.values() if trial.state != State.OK)
    return cast(Visited, replace(outcome, new_trials=len(tally.added), failures=failures))
