"""Running stages until they are done or the time is up, and remembering how each one ended."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu.check import save
from benchmarks.gpu.reports import read
from benchmarks.gpu.stages import Ending, Stage
from cubek.core.codec import decode, encode

LONGEST_S = 5400  # for one process, so that even a run with no limit gets past a hang

_GRACE_S = 15  # for a script to start and to end, which its own clock leaves out
_LEAST_S = 20  # no script does anything in less
# Its input closes when this process ends, even by `kill -9`. It then ends the stage's whole group.
_WATCHDOG = ("/bin/sh", "-c", "cat >/dev/null; kill -9 0")


@dataclass(frozen=True)
class Entry:
    ending: Ending
    seconds: float  # of all its processes
    reason: str = ""


class Journal:
    def __init__(self, folder: Path) -> None:
        self._path, self._logs = folder / "stages.json", folder / "logs"
        self._logs.mkdir(parents=True, exist_ok=True)
        self.entries = {name: decode(Entry, each) for name, each in read(self._path).items()}

    def log(self, stage: Stage) -> Path:
        return self._logs / f"{stage.name}.log"

    def ending(self, stage: Stage) -> Ending | None:
        return entry.ending if (entry := self.entries.get(stage.name)) else None

    def _note(self, stage: Stage, ending: Ending, seconds: float = 0, reason: str = "") -> None:
        before = self.entries.get(stage.name, Entry(ending, 0))
        self.entries[stage.name] = Entry(ending, round(before.seconds + seconds, 1), reason)
        save(self._path, {name: encode(entry) for name, entry in self.entries.items()})

    def run(self, stages: Sequence[Stage], deadline: float, ended: Callable[[Stage], None]) -> None:
        """Those that failed in an earlier run are tried again, but last."""
        waiting = [stage for stage in stages if self.ending(stage) != Ending.DONE]
        waiting.sort(key=lambda stage: self.ending(stage) == Ending.FAILED)
        is_first = True
        for stage in waiting:
            begun = self.ending(stage) in (Ending.UNFINISHED, Ending.FAILED)
            if not (begun or stage.is_needed()):
                self._note(stage, Ending.NOT_NEEDED)
                continue
            while True:
                left_s = deadline - time.monotonic()
                if left_s < _LEAST_S and not is_first:
                    return
                self._attempt(stage, min(left_s, LONGEST_S), is_first)
                is_first = False
                ended(stage)
                if self.ending(stage) != Ending.UNFINISHED:
                    break

    def _attempt(self, stage: Stage, seconds: float, is_first: bool) -> None:
        before, start = stage.progress(), time.monotonic()
        self._note(stage, Ending.UNFINISHED)
        code = self._process(stage, seconds)
        spent = time.monotonic() - start
        ending, reason = Ending.UNFINISHED if code is None else stage.ending(code), ""
        if ending == Ending.FAILED:
            lines = self.log(stage).read_text(encoding="utf-8", errors="replace").splitlines()
            reason = f"exit {code}: {next(filter(str.strip, reversed(lines)), '')}"
        # One that more time in a later run would not help must not block the rest for ever.
        had_enough = is_first or seconds == LONGEST_S or spent < seconds / 2
        if ending == Ending.UNFINISHED and had_enough and stage.progress() == before:
            ending, reason = Ending.FAILED, f"it got no further in {spent:.0f} s"
        self._note(stage, ending, spent, reason)

    def _process(self, stage: Stage, seconds: float) -> int | None:
        """Its exit code; None if it had to be killed. Stages keep their work as they go."""
        module, *arguments = stage.command
        minutes = max(seconds - _GRACE_S, seconds / 2) / 60
        arguments.append(f"--minutes={minutes:.2f}")
        command = [sys.executable, "-u", "-m", module, *arguments]
        print(f"{stage.name}: running; its log is {self.log(stage)}", flush=True)
        with (
            self.log(stage).open("ab") as log,
            subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, process_group=0) as watchdog,
            subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=watchdog.pid,
            ) as child,
        ):
            try:
                return child.wait(seconds)
            except subprocess.TimeoutExpired:
                return None
            finally:
                os.killpg(watchdog.pid, signal.SIGKILL)
