"""One run of `all.py` on a device: its stages, and the three files that it leaves."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from benchmarks.gpu import trials as gpu_trials
from benchmarks.gpu.cases import is_real
from benchmarks.gpu.journal import Journal
from benchmarks.gpu.page import REHEARSAL, Findings, page, wrong_results
from benchmarks.gpu.reports import figures_of, read, work_folder
from benchmarks.gpu.stages import Ending, Stage, stages
from cubek.cli.app import FAILED, INTERRUPTED
from cubek.core.errors import InputError
from cubek.core.files import INTERNAL, replacing
from cubek.core.trial import State
from cubek.db.store import Store
from cubek.kernels.device import Device
from cubek.lookup.exporter import export

ROUNDS = 3  # which ends at 256 trials a problem

_CLOSING_S = 15  # kept for the files


class Run:
    def __init__(
        self, device: Device, results: Path, rounds: int | None, moe_times: Path | None = None
    ) -> None:
        self._device, self._work = device, work_folder(results, device)
        self._results = results.resolve()
        rounds = (ROUNDS if is_real(device) else 1) if rounds is None else rounds
        self.stages = stages(
            device.name, device.hardware, self._results, self._work, rounds, moe_times
        )
        self._journal = Journal(self._work)
        self._said: set[str] = set()

    def _file(self, suffix: str) -> Path:
        return self._results / f"{self._device.hardware.id}{suffix}"

    def _export(self) -> Findings:
        store = Store(self._work / "store.db")
        table, trials = store.table(), gpu_trials.stored_trials(store, self._device)
        table_file, trials_file = self._file(".json"), self._file(".trials.json.gz")
        if table.entries:
            export(table, table_file)
            gpu_trials.write(trials_file, self._device, trials)
        else:  # any that are there are another toolchain's
            table_file.unlink(missing_ok=True)
            trials_file.unlink(missing_ok=True)
        wrong = [
            f"{problem}: {trial.blueprint}: {trial.detail}"
            for problem, tried in trials.items()
            for trial in tried
            if trial.state == State.WRONG_RESULT
        ]
        contended = sum(entry.contended for entry in table.entries)
        return Findings(wrong, len(table), contended, table_file, trials_file)

    def _write(self) -> list[str]:
        """The page, the table and the trials, as they stand. Returns the wrong results."""
        findings, cores = self._export(), len(os.sched_getaffinity(0))
        text = page(self._device, cores, self.stages, self._journal, findings)
        with replacing(self._file(".md"), INTERNAL) as draft:
            draft.write_text(text, encoding="utf-8")
        return wrong_results(self.stages, findings)

    def _ended(self, stage: Stage) -> None:
        entry = self._journal.entries[stage.name]
        print(f"{stage.name}: {entry.ending} after {entry.seconds:.0f} s. {entry.reason}".strip())
        if is_real(self._device):
            for figure in figures_of(read(stage.report)):
                print(f"   {figure}")
        sys.stdout.flush()
        for wrong in self._write():
            if wrong not in self._said:
                self._said.add(wrong)
                print(f"WRONG RESULT: {wrong}", file=sys.stderr)

    def _chosen(self, only: Sequence[str]) -> list[Stage]:
        groups = dict.fromkeys(stage.group for stage in self.stages)
        if unknown := set(only) - groups.keys() - {stage.name for stage in self.stages}:
            raise InputError(f"there is no stage {min(unknown)!r} here; use {', '.join(groups)}")
        return [each for each in self.stages if not only or {each.group, each.name} & set(only)]

    def go_on(self, only: Sequence[str], deadline: float) -> int:
        """The exit code. Running out of time, or missing a target, is no failure."""
        chosen, interrupted = self._chosen(only), False
        try:
            with FileLock(self._work / "lock", timeout=0):
                self._journal.run(chosen, deadline - _CLOSING_S, self._ended)
        except Timeout:
            raise InputError(f"another run is using {self._work}; wait for it to end") from None
        except KeyboardInterrupt:
            interrupted = True
        wrong = self._write()
        endings = {stage.name: self._journal.ending(stage) for stage in chosen}
        print(f"\nThe figures are in {self._file('.md')}")
        if not is_real(self._device):
            print(REHEARSAL.strip("*"))
        if left := [name for name, end in endings.items() if end in (None, Ending.UNFINISHED)]:
            print(f"Not finished: {', '.join(left)}. Run the same command to go on.")
        if failed := [name for name, end in endings.items() if end == Ending.FAILED]:
            print(f"FAILED: {', '.join(failed)}. The page says why.", file=sys.stderr)
        if wrong:
            print(f"WRONG RESULTS: {len(wrong)}. The page opens with them.", file=sys.stderr)
        return INTERRUPTED if interrupted else FAILED if failed or wrong else 0
