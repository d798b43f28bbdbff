"""The tables that ship for particular cards, and serve beneath the default store."""

from collections.abc import Callable
from pathlib import Path

from cubek.core import forks
from cubek.core.errors import InputError
from cubek.core.problem import Problem
from cubek.core.result import Result
from cubek.kernels import cuda
from cubek.kernels.device import Device
from cubek.kernels.gpu.catalogue import describe_gpu
from cubek.lookup.loader import load
from cubek.lookup.merge import findings_in, heeding
from cubek.lookup.table import Hit, Table
from cubek.runtime.dispatch import staleness
from cubek.runtime.dispatch.planner import Planner, Strategy, is_disabled

FOLDER = Path(__file__).parents[2] / "tables"


class DefaultPlanner(Planner):
    """Naming a card initialises CUDA, so its table joins only once the program has done that."""

    def __init__(
        self,
        table: Table | Callable[[], Table],
        host: Device | None = None,
        stale: staleness.Stale = "vendor",
    ) -> None:
        super().__init__(table, host, stale)
        self._files = {file.stem: file for file in FOLDER.glob("*.json")}
        self._built_in: set[int] = set()  # the ids of the entries of `_shipped`
        self._shipped: dict[str, Table] = {}
        self.awaits_cuda = bool(self._files)
        if host:
            self._add({host.hardware.id})

    def is_idle(self, strategy: Strategy) -> bool:
        """Whatever decides a call asks this before it reads the table."""
        waits = self.awaits_cuda and strategy is None
        if waits and cuda.is_initialized() and not is_disabled():
            self._add({describe_gpu(*cuda.probe(index)).id for index in range(cuda.count())})
            self.awaits_cuda = False  # last, or another thread could keep a plan made without it
        return super().is_idle(strategy)

    @forks.uninterrupted()
    def _add(self, devices: set[str]) -> None:
        for device in devices & self._files.keys():
            try:
                shipped = load(self._files[device])
            except InputError:
                self.warn_once(self._files[device], f"{self._files[device]} is damaged; reinstall")
                continue
            # The user cannot renew a stale one, so it is left out and torch serves in silence.
            # Fingerprints take time, so they are compared only once a call finds the entry.
            findings = findings_in(self.table.entries)
            heeded = (heeding(e, findings) for e in shipped.entries if e.device == device)
            usable = [entry for entry in heeded if self._seems_sound(shipped, entry)]
            if not usable:
                continue
            self._shipped[device] = Table(shipped.devices.values(), usable)
            own = self.table
            entries = {(entry.device, entry.problem): entry for entry in own.entries}
            for entry in usable:
                tuned = entries.get((device, entry.problem))
                if tuned is None or not self._seems_sound(own, tuned):
                    entries[device, entry.problem] = entry
            self._built_in.update(map(id, usable))
            known = {device: shipped.devices[device]} | own.devices
            self.table = Table(known.values(), entries.values())

    def _seems_sound(self, table: Table, entry: Result) -> bool:
        is_quiet = entry.no_vendor or not entry.contended
        return is_quiet and (self.stale == "serve" or staleness.may_be_fresh(table, entry))

    def _is_sound(self, table: Table, entry: Result) -> bool:
        is_fresh = self.stale == "serve" or not staleness.changes(table, entry)
        return is_fresh and self._seems_sound(table, entry)

    def _find(self, device: Device, problem: Problem, deterministic: bool, captured: bool) -> Hit:
        hit, table = super()._find(device, problem, deterministic, captured), self.table
        while hit.entry and self._is_built_in(hit.entry) and not self._is_sound(table, hit.entry):
            rest = (entry for entry in table.entries if entry is not hit.entry)
            self.table = table = Table(table.devices.values(), rest)
            hit = super()._find(device, problem, deterministic, captured)
        model = device.hardware.id
        if (
            (shipped := self._shipped.get(model))
            and hit.entry
            and not self._is_sound(table, hit.entry)
        ):
            spare = shipped.lookup(problem, model, captured=captured, deterministic=deterministic)
            if spare.entry and self._is_sound(shipped, spare.entry):
                return spare
        return hit

    def _is_built_in(self, entry: Result) -> bool:
        return id(entry) in self._built_in

    def _was_swept_here(self, device: Device, entry: Result) -> bool:
        return not self._is_built_in(entry) and super()._was_swept_here(device, entry)

    def _may_serve(self, device: Device, entry: Result) -> bool:
        # Hardly anyone has the driver that a built-in entry was measured with.
        return self._is_built_in(entry) or super()._may_serve(device, entry)

    def _mention_untuned(self, device: Device) -> None:
        if not all(map(self._is_built_in, self.table.entries)):  # the user has tuned something
            super()._mention_untuned(device)
