"""Compiling a table's winners before it serves. Nothing is loaded, so no GPU context is touched."""

from collections.abc import Hashable, Iterator
from contextlib import suppress

from cubek.core.blueprint import Blueprint
from cubek.kernels import plugins, selection
from cubek.kernels.gpu.device import GpuDevice
from cubek.kernels.gpu.signature import plan_launches
from cubek.runtime.dispatch import staleness
from cubek.runtime.dispatch.planner import MOST_BUILDS
from cubek.runtime.remote.background import uninterrupted
from cubek.runtime.remote.planning import Call, FleetPlanner


def require_fresh(planner: FleetPlanner) -> None:
    """As `staleness.require_fresh`, for the devices in use: finding others would start CUDA."""
    table, used = planner.table, {call.device.hardware.id for call in planner.calls.copy()}
    entries = (entry for entry in table.entries if entry.device in used)
    if stale := [entry for entry in entries if staleness.changes(table, entry)]:
        raise staleness.stale_error(table, stale)


def steps(planner: FleetPlanner) -> Iterator[None]:
    """Each step readies one call that the process has made, including those that come meanwhile."""
    built: set[Hashable] = set()
    planner.foreseen &= planner.calls.copy()
    for _ in range(2):  # not until none is left: new shapes may never stop coming
        for call in planner.calls.copy() - planner.foreseen:
            # The call meets the same failure, and warns of it then.
            with uninterrupted, suppress(Exception):
                for blueprint in _winners(planner, call):
                    _compile(call, blueprint, built)
            planner.foreseen.add(call)
            yield


def _winners(planner: FleetPlanner, call: Call) -> Iterator[Blueprint]:
    table, device = planner.table, call.device.hardware.id
    for captured in (False, True):
        hit = table.lookup(
            call.problem, device, captured=captured, deterministic=call.deterministic
        )
        if hit.entry is None or hit.blueprint.is_vendor:
            continue
        if planner.stale == "serve" or not staleness.changes(table, hit.entry):
            yield hit.blueprint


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
