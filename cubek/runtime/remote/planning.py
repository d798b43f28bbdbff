"""The planners of a service's tables, each of which takes over from the last."""

from dataclasses import replace
from typing import NamedTuple

from cubek.core.operand import Geometry
from cubek.core.problem import GemmProblem
from cubek.core.result import Result
from cubek.kernels.device import Device
from cubek.lookup.table import Hit
from cubek.runtime.dispatch.planner import Plan, Planner, Strategy, is_disabled
from cubek.runtime.dispatch.staleness import Stale
from cubek.runtime.remote.fetching import Edition

_MOST_CALLS = 16384


class Call(NamedTuple):
    device: Device
    problem: GemmProblem
    geometry: Geometry
    deterministic: bool


class FleetPlanner(Planner):
    """It notes the calls that it plans, so that the next table can be compiled for them."""

    def __init__(self, edition: Edition, host: Device | None, stale: Stale, reports: bool) -> None:
        super().__init__(edition.table, host, stale)
        self.table = edition.table
        self.stamp, self.stale, self.reports = edition.stamp, stale, reports
        self.version = edition.stamp.version if edition.stamp else None
        self.calls: set[Call] = set()
        self.foreseen: set[Call] = set()  # those that this table has been compiled for

    def successor(self, edition: Edition) -> "FleetPlanner":
        """Counts, warnings and the cap on loaded kernels run from `use`, across its tables."""
        heir = FleetPlanner(edition, self.host, self.stale, self.reports)
        heir.ledger, heir.calls = self.ledger, self.calls
        heir._devices, heir._warned, heir._works = self._devices, self._warned, self._works
        return heir

    def is_idle(self, strategy: Strategy) -> bool:
        return is_disabled() if self.reports and strategy is None else super().is_idle(strategy)

    def _mention_untuned(self, device: Device) -> None:
        if not self.reports:  # or else the remedy is under way
            super()._mention_untuned(device)

    def _serve(
        self, device: Device, problem: GemmProblem, geometry: Geometry, hit: Hit, captured: bool
    ) -> Plan:
        plan = super()._serve(device, problem, geometry, hit, captured)
        is_unsound = plan.stale or (hit.entry is not None and hit.entry.contended)
        return replace(plan, asks_again=self.reports and is_unsound)

    def _was_swept_here(self, device: Device, entry: Result) -> bool:
        return False

    def _choose(
        self,
        device: Device,
        problem: GemmProblem,
        geometry: Geometry,
        strategy: Strategy,
        captured: bool,
        deterministic: bool,
    ) -> Plan:
        if strategy is None:
            if len(self.calls) >= _MOST_CALLS:
                self.calls.clear()
            self.calls.add(Call(device, problem, geometry, deterministic))
        return super()._choose(device, problem, geometry, strategy, captured, deterministic)
