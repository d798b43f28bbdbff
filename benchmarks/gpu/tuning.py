"""The GPU benchmarks' tuning, done as a user does it: `cubek-tune sweep`, then `export`."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cubek
from benchmarks.gpu.check import save
from benchmarks.gpu.reports import read
from cubek.core.problem import GemmProblem
from cubek.db.store import Store
from cubek.kernels.device import Device
from cubek.workloads.toml_file import write_sweep_file
from cubek.workloads.work import Work

ROOT = Path(__file__).resolve().parents[2]
CUBEK_TUNE = (sys.executable, "-m", "cubek.cli.tune")  # in ROOT, so it need not be installed

_BUDGET_SHARE = 0.85  # a budget is only an aim, and the command has to start
# With this long for each problem, a sweep gets no budget, whose repeated visits cost extra races.
_UNHURRIED_S = 45
_TICK_S = 2


@dataclass(frozen=True)
class Swept:
    errors: list[str]
    cut_short: bool


class Tuning:
    """A store, and the seconds that its sweeps took, each shared evenly among its problems."""

    def __init__(self, device: Device, folder: Path) -> None:
        self._device, self._folder = device, folder
        self.store, self._seconds_file = folder / "store.db", folder / "tuning_s.json"
        self.seconds: dict[str, float] = read(self._seconds_file)

    def lacking(self, problems: Sequence[GemmProblem], trials: int) -> list[GemmProblem]:
        tried = {entry.problem: entry.trials for entry in Store(self.store).table().entries}
        return [each for each in problems if tried.get(each, 0) < trials]

    def sweep(
        self, problems: Sequence[GemmProblem], trials: int, deadline: float, suite: str | None
    ) -> Swept:
        if not (source := suite):
            source = str(self._folder / "due.toml")
            write_sweep_file(Path(source), map(Work, problems))
        command = [*CUBEK_TUNE, "sweep", source, "--device", self._device.name]
        command += ["--trials", str(trials), "--db", str(self.store), "--json"]
        budget_s = max(1.0, _BUDGET_SHARE * (deadline - time.monotonic()))
        if budget_s < _UNHURRIED_S * len(problems):
            command += ["--budget", f"{budget_s:.0f}s"]
        print("cubek-tune", *command[len(CUBEK_TUNE) :], flush=True)
        start = time.monotonic()
        with tempfile.TemporaryFile() as output:
            with subprocess.Popen(command, cwd=ROOT, stdout=output) as child:
                code = self._charged(child, problems, deadline)
            output.seek(0)
            printed = output.read()
        errors = list(json.loads(printed)["errors"]) if code is not None and printed else []
        if code and not errors:
            errors = [f"the sweep exited with {code}"]
        late = code is None or time.monotonic() - start >= budget_s
        return Swept(errors, late and bool(self.lacking(problems, trials)))

    def _charged(
        self, child: subprocess.Popen[bytes], problems: Sequence[GemmProblem], deadline: float
    ) -> int | None:
        """Its exit code; None if it was stopped. Time is saved as it passes, in case of a kill."""
        before = time.monotonic()
        try:
            while child.returncode is None and before < deadline:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(min(_TICK_S, deadline - before))
                now = time.monotonic()
                for name in map(str, problems):
                    self.seconds[name] = self.seconds.get(name, 0) + (now - before) / len(problems)
                save(self._seconds_file, self.seconds)
                before = now
            return child.poll()
        finally:
            child.kill()  # each trial is stored as it ends, and the workers die with it

    def exported(self) -> cubek.Table:
        if not Store(self.store).table().entries:
            return cubek.Table()
        file = self._folder / "table.json"
        command = [*CUBEK_TUNE, "export", str(file), "--db", str(self.store)]
        subprocess.run(command, cwd=ROOT, check=True)
        return cubek.load(file)
