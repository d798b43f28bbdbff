"""A sweep's progress bar."""

import math
import threading
import time
from collections.abc import Sequence
from typing import Self

from rich import progress
from rich.table import Column

from cubek.autotune.sweep.budget import peak_tflops
from cubek.autotune.sweep.tuner import Observer, Outcome
from cubek.cli.display import messages, note, say
from cubek.core.problem import Problem
from cubek.core.wording import counted
from cubek.kernels.device import Device

_TRIAL_S = 0.05  # the fixed cost of one
_LAUNCHES_PER_TRIAL = 10
_SHOWN_FAILURES = 3
_STARTING = "starting"
_FIGURES_WIDTH = 36  # the share, both times and a short bar, which a long name must leave room for


def _weight(device: Device, problem: Problem) -> float:
    """A trial's rough length, so that the time left allows for the large problems to come."""
    hardware = device.hardware
    fixed = _TRIAL_S * (1 if hardware.kind == "cpu" else 5)
    seconds = (
        problem.operations / 1e12 / peak_tflops(hardware, problem.product) if problem.product else 0
    )
    return fixed + _LAUNCHES_PER_TRIAL * seconds


class SweepProgress(Observer):
    def __init__(
        self, devices: Sequence[Device], problems: Sequence[Problem], budget_s: float = math.inf
    ) -> None:
        models = {device.hardware.id: device for device in devices}.values()
        # As wide as the longest name, or the bar would jump about from one problem to the next.
        longest = max(len(str(text)) for text in (_STARTING, *problems))
        room = max(messages.width - _FIGURES_WIDTH, len(_STARTING))
        label = Column(width=min(longest, room), no_wrap=True)
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False, table_column=label),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left"),
            console=messages,
            refresh_per_second=2,  # drawing takes a core from whatever is being timed
            speed_estimate_period=math.inf,
            redirect_stdout=False,
        )
        self._total = sum(_weight(device, problem) for device in models for problem in problems)
        self._task = self._bar.add_task(_STARTING, total=self._total)
        self._shares = {(d.hardware.id, problem): 0.0 for d in models for problem in problems}
        self._done = 0.0
        self._start, self._budget_s = time.monotonic(), budget_s
        self._said: set[str] = set()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            self._bar.stop()
        else:  # its message should stand alone
            self._bar.live.transient = True
            self._bar.live.stop()

    def note(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            note(message)

    def advanced(self, device: Device, problem: Problem, share: float) -> None:
        key, weight = (device.hardware.id, problem), _weight(device, problem)
        with self._lock:
            if key not in self._shares:  # a range has added it
                self._total += weight
            before = self._shares.get(key, 0.0)
            self._shares[key] = max(before, share)
            self._done += (self._shares[key] - before) * weight
            done = self._done / self._total
            if math.isfinite(self._budget_s):  # problems are visited again until the time is up
                done = min(done, (time.monotonic() - self._start) / self._budget_s)
            # Only `complete` fills the bar: once full, its clock stops.
            completed = min(done, 0.99) * self._total
            self._bar.update(
                self._task, total=self._total, completed=completed, description=str(problem)
            )

    def complete(self) -> None:
        self._bar.update(self._task, total=1, completed=1, description="done")

    def finished(self, outcome: Outcome) -> None:
        result = outcome.result
        for trial in outcome.failures[:_SHOWN_FAILURES]:
            say(f"{result.problem}: {trial.state}: {trial.blueprint}: {trial.detail}")
        if (more := len(outcome.failures) - _SHOWN_FAILURES) > 0:
            say(f"{result.problem}: {more} more trials failed")
        if outcome.new_trials and not messages.is_terminal:  # a log has no bar to watch
            trials = counted(outcome.new_trials, "trial")
            say(f"{result.problem}: {trials}, {result.winner().blueprint}")
