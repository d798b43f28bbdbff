"""The planners of a service's tables, each of which compiles for the calls of the last."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from cubek.core.blueprint import Blueprint
from cubek.core.forks import uninterrupted
from cubek.core.operand import Geometry
from cubek.core.problem import GemmProblem
from cubek.core.result import Result
from cubek.kernels import plugins, selection
from cubek.kernels.device import Device
from cubek.kernels.gpu.device import GpuDevice
from cubek.kernels.gpu.launches import plan_launches
from cubek.lookup.table import Hit
from cubek.runtime.dispatch import staleness
from cubek.runtime.dispatch.planner import (
    MOST_BUILDS,
    Plan,
    Planner,
    Strategy,
    is_deterministic,
    is_disabled,
)
from cubek.runtime.dispatch.staleness import Stale
from cubek.runtime.sources.service.fetcher import Edition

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
        self.stamp, self.reports = edition.stamp, reports
        self.version = edition.stamp.version if edition.stamp else None
        self.calls: set[Call] = set()
        self._foreseen: set[Call] = set()  # those that this table has been compiled for

    def successor(self, edition: Edition) -> "FleetPlanner":
        """Counts, warnings and the cap on loaded kernels run from `use`, across its tables."""
        heir = FleetPlanner(edition, self.host, self.stale, self.reports)
        heir.ledger, heir.calls = self.ledger, self.calls
        heir._devices, heir._warned, heir._works = self._devices, self._warned, self._works
        return heir

    def require_fresh(self) -> None:
        """For the devices in use, since finding others would start CUDA."""
        used = {call.device.hardware.id for call in self.calls.copy()}
        entries = (entry for entry in self.table.entries if entry.device in used)
        if stale := [entry for entry in entries if staleness.changes(self.table, entry)]:
            raise staleness.stale_error(self.table, stale)

    def compile_ahead(self, rest: Callable[[], None]) -> None:
        """For each call that the process has made. Nothing is loaded, so no GPU is touched."""
        built: set[Hashable] = set()
        self._foreseen &= self.calls.copy()
        for _ in range(2):  # for calls that come meanwhile, which may never stop
            for call in self.calls.copy() - self._foreseen:
                # The call meets the same failure, and warns of it then.
                with uninterrupted(), suppress(Exception):
                    for blueprint in self._winners(call):
                        _compile(call, blueprint, built)
                self._foreseen.add(call)
                rest()

    def _winners(self, call: Call) -> Iterator[Blueprint]:
        device = call.device.hardware.id
        for captured in (False, True):
            hit = self.table.lookup(
                call.problem, device, captured=captured, deterministic=call.deterministic
            )
            if hit.entry is None or hit.blueprint.is_vendor:
                continue
            if self.stale == "serve" or not staleness.changes(self.table, hit.entry):
                yield hit.blueprint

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

    def choose(
        self,
        device: Device,
        problem: GemmProblem,
        geometry: Geometry,
        strategy: Strategy,
        guesses: bool = True,
        torch_waits: bool = False,
    ) -> Plan:
        if strategy is None:
            if len(self.calls) >= _MOST_CALLS:
                self.calls.clear()
            self.calls.add(Call(device, problem, geometry, is_deterministic(device, problem)))
        return super().choose(device, problem, geometry, strategy, guesses, torch_waits)


def _compile(call: Call, blueprint: Blueprint, built: set[Hashable]) -> None:
    device, problem, geometry, _ = call
    if blueprint.strategy in plugins.installed():  # it compiles, if at all, as it launches
        return
    blueprint = selection.force(device, problem, blueprint)
    key = device.name, device.code_key(problem, blueprint, geometry)
    if key in built or len(built) >= MOST_BUILDS:  # a planner would load no more
        return
    built.add(key)
    if isinstance(device, GpuDevice):  # `build` takes operands to be dense, which is other code
        device.audit(plan_launches(device.hardware, problem, blueprint, geometry))
    else:
        device.build(problem, blueprint)
