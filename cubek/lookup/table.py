"""Finding the blueprint for a call: exact, nearest or default."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from cubek.core.blueprint import VENDORS, Blueprint
from cubek.core.cached import cached_property
from cubek.core.codec import Json
from cubek.core.collector import collector_paused
from cubek.core.errors import InputError
from cubek.core.hardware import DEVICE_KINDS, Hardware
from cubek.core.operation import OPS
from cubek.core.problem import Problem
from cubek.core.result import Result
from cubek.lookup import document
from cubek.lookup.borrowing import Loan, Loss, Neighbourhoods, borrow, measure_loss

Match = Literal["exact", "nearest", "default"]

_REMEMBERED_HITS = 8192


@dataclass(frozen=True)
class Hit:
    blueprint: Blueprint
    match: Match
    entry: Result | None = None  # the evidence: for `nearest`, the nearest entry that it won
    # Every entry that had a say in the choice, nearest first.
    sources: tuple[Result, ...] = field(default=(), compare=False, repr=False)


def table_order(device: str, problem: Problem) -> tuple[str, int, Problem]:
    """A sort key. Problems compare only within an operation."""
    return device, OPS.index(problem.op), problem


def _was_wrong_nearby(loan: Loan) -> bool:
    findings = (finding for entry in loan.sources for finding in entry.findings)
    compiler = loan.lender.toolchain.compiler
    return any((each.blueprint, each.compiler) == (loan.blueprint, compiler) for each in findings)


class Table:
    """Winners with their evidence, for one or more device models."""

    def __init__(self, devices: Iterable[Hardware] = (), entries: Iterable[Result] = ()) -> None:
        self.devices = {device.id: device for device in sorted(devices, key=lambda d: d.id)}
        self.entries = tuple(sorted(entries, key=lambda e: table_order(e.device, e.problem)))
        self._exact: dict[tuple[str, Problem], Result] = {}
        self._by_device: dict[str, list[Result]] = {device: [] for device in self.devices}
        self._hits: dict[tuple[object, ...], Hit] = {}
        for entry in self.entries:
            if entry.device not in self.devices:
                raise InputError(f"an entry names the unknown device {entry.device!r}")
            if self._exact.setdefault((entry.device, entry.problem), entry) is not entry:
                raise InputError(f"{entry.problem} has two entries for {entry.device}")
            self._by_device[entry.device].append(entry)
        self._near = {
            device: Neighbourhoods(self.devices[device], own)
            for device, own in self._by_device.items()
        }

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return f"<cubek.Table of {len(self)} entries for {', '.join(self.devices) or 'no device'}>"

    @classmethod
    def from_json(cls, data: Json) -> "Table":
        with collector_paused():
            return cls(*document.parse(data))

    def to_json(self) -> Json:
        return document.build(self.devices.values(), self.entries, self.loss)

    @cached_property
    def loss(self) -> dict[str, Loss]:
        """For each device, what borrowing costs on the table's own problems, each left out."""
        return {
            device: measure_loss(self.devices[device], own, self._near[device])
            for device, own in self._by_device.items()
        }

    def lookup(
        self,
        problem: Problem,
        device: str | None = None,
        *,
        captured: bool = False,
        deterministic: bool = False,
    ) -> Hit:
        """The blueprint to run. It can run `problem` on the device, whichever way it matched.

        `device` is an id from `self.devices`, needed where there are several; "cpu" or "cuda"
        will do where only one is of that kind. `captured` leaves the host's cost out, as a CUDA
        graph does. `deterministic` bars atomics.
        """
        # A user's kernel has no `field_values`, and nor has a problem from a pickle.
        key = (getattr(problem, "field_values", problem), device, captured, deterministic)
        hit = self._hits.get(key)
        if hit is None:
            hit = self._find(problem, self._hardware(device), captured, deterministic)
            if len(self._hits) >= _REMEMBERED_HITS:
                # An exact hit costs a hundredth as much to find again as a borrowed one.
                dear = {k: v for k, v in self._hits.copy().items() if v.match != "exact"}
                self._hits = dear if len(dear) < _REMEMBERED_HITS // 2 else {}
            self._hits[key] = hit
        return hit

    def has_near(self, problem: Problem, device: str) -> bool:
        """Whether it has an entry of its own, or one that may lend to it."""
        return (device, problem) in self._exact or any(self._near[device].around(problem))

    def _hardware(self, device: str | None) -> Hardware | None:
        if device in self.devices:
            return self.devices[device]
        meant = list(self.devices.values())
        if device is not None:
            kind = DEVICE_KINDS.get(str(device).partition(":")[0])
            meant = [hardware for hardware in meant if hardware.kind == kind]
        if len(meant) > 1:
            ids = ", ".join(hardware.id for hardware in meant)
            raise InputError(f"this table holds several devices; pass device= one of {ids}")
        return meant[0] if meant else None

    def _find(
        self, problem: Problem, hardware: Hardware | None, captured: bool, deterministic: bool
    ) -> Hit:
        if hardware is not None:
            if exact := self._exact.get((hardware.id, problem)):
                blueprint = exact.winner(captured=captured, deterministic=deterministic).blueprint
                if not blueprint.refusal(problem, hardware):
                    return Hit(blueprint, "exact", exact, (exact,))
            near = self._near[hardware.id].around(problem)
            loan = borrow(problem, hardware, near, captured=captured, deterministic=deterministic)
            if loan and not _was_wrong_nearby(loan):
                return Hit(loan.blueprint, "nearest", loan.lender, loan.sources)
        return Hit(VENDORS[problem.op], "default")
