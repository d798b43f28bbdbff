"""Deciding what serves a call. It never times, writes or waits for the network."""

import inspect
import os
import traceback
import warnings
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cubek.core import forks
from cubek.core.blueprint import VENDOR, VENDORS, Blueprint
from cubek.core.cached import cached_property
from cubek.core.errors import Cause, CubekWarning, InputError, Refusal
from cubek.core.operand import Geometry
from cubek.core.problem import GemmProblem, Problem
from cubek.core.result import Result
from cubek.kernels import selection
from cubek.kernels.cpu.device import CpuDevice
from cubek.kernels.device import Device
from cubek.kernels.discovery import find_device
from cubek.kernels.freshness import serving_toolchain
from cubek.kernels.launch import Launch
from cubek.kernels.vendor import vendor_for, vendor_of
from cubek.lookup.bundle import binaries_of
from cubek.lookup.table import Hit, Table
from cubek.runtime.dispatch import first_check, guards, staleness, tally
from cubek.runtime.dispatch.first_check import Obstacle
from cubek.runtime.dispatch.next_best import next_best
from cubek.runtime.dispatch.tally import Kind, Ledger, Outcome

Strategy = str | Blueprint | None

# A loaded kernel cannot be let go, since a captured graph may hold it. So their number is capped.
MOST_BUILDS = 2048


@dataclass(frozen=True)
class Plan:
    launch: Launch
    blueprint: Blueprint = VENDOR
    match: str = "default"  # or, where the caller chose, "inferred" or "forced"
    source: Problem | None = None  # the table's entry
    sources: tuple[Problem, ...] = ()  # all the entries that had a say, nearest first
    problem: GemmProblem | None = None  # None for a call that no problem describes
    stale: bool = False  # torch serves because the entry is
    device: str = ""  # its hardware's id
    asks_again: bool = False  # its entry cannot serve, and a service is to be told
    is_deferred: bool = False  # a gradient, counted with its forward call and left to autograd
    obstacle: str = ""  # torch serves because our binary has not passed its check
    # For a weight that is laid out ahead: torch plainly won, or ours serves though it did not win.
    has_won: bool = False
    is_next_best: bool = False
    saved_us: float = 0.0  # for each call, as its entry's race suggests
    reason: str = ""  # why torch serves, where the fields above do not say

    @property
    def is_ours(self) -> bool:
        return not self.blueprint.is_vendor

    @property
    def outcome(self) -> Outcome:
        missed = self.problem if self.match in ("default", "nearest") or self.asks_again else None
        kind: Kind = "exact" if self.match == "exact" else "nearest" if missed else "named"
        if self.blueprint.is_vendor:
            kind = "stale" if self.stale else "vendor"
        return Outcome(kind, missed, self.device, self.problem, self._why_torch)

    @property
    def _why_torch(self) -> str:
        if self.is_ours:
            return ""
        if self.stale or self.obstacle:
            return tally.STALE if self.stale else "our kernel has not passed its check"
        if self.reason or is_disabled():
            return self.reason or tally.DISABLED
        by_match = {"default": tally.UNTUNED, "forced": tally.NAMED}
        return by_match.get(self.match, tally.TORCH_WON) if self.problem else tally.NO_KERNEL


def refused(by_torch: Launch, cause: Cause) -> Plan:
    """For a call that no problem describes."""
    reasons = {Cause.DTYPE: tally.OTHER_DTYPE, Cause.LAYOUT: tally.OTHER_FORMAT}
    return Plan(by_torch, reason=reasons.get(cause, ""))


def _by_torch(problem: GemmProblem, *evidence: Any, **reasons: Any) -> Plan:
    return Plan(vendor_for(problem), VENDORS[problem.op], *evidence, **reasons)


def is_disabled() -> bool:
    switch = os.environ.get("CUBEK_DISABLE", "").strip().lower()
    return forks.is_torn or switch not in ("", "0", "false", "no", "off")


def is_deterministic(device: Device, problem: GemmProblem) -> bool:
    return device.hardware.kind == "gpu" and vendor_of(problem.op).is_deterministic()


class Planner:
    """`host`, if given, is the interpreter or the stand-in, and takes the calls on CPU tensors."""

    reports = False  # misses go to a service, so even calls that torch will serve must come here

    def __init__(
        self,
        table: Table | Callable[[], Table],
        host: Device | None = None,
        stale: staleness.Stale = "vendor",
    ) -> None:
        self._source = table
        self.host = host
        self.stale = stale
        self.ledger = Ledger()
        self._devices: dict[object, Device] = {}
        self._stocked: dict[tuple[str, str], Device] = {}
        self._warned: set[object] = set()
        self._works: dict[Hashable, bool] = {}  # for each build that a table's winner has needed

    @cached_property
    @forks.uninterrupted()
    def table(self) -> Table:
        if isinstance(self._source, Table):
            return self._source
        try:
            return self._source()
        except Exception as error:  # only the default store is read this late, and unasked
            self.warn_once("table", f"{error}. None of its results serves")
            return Table()

    def warn_once(self, topic: object, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, CubekWarning, stacklevel=_callers_stack_level())

    @forks.uninterrupted()
    def device(self, a: Tensor) -> Device | Refusal:
        if not (a.is_cpu or a.is_cuda):
            return Refusal(Cause.FEATURE, f"our kernels do not run on {a.device.type}")
        if a.is_cpu and self.host:
            return self.host
        key = torch.get_num_threads() if a.is_cpu else a.device
        if key not in self._devices:
            self._devices[key] = CpuDevice() if a.is_cpu else find_device(str(a.device))
        return self._devices[key]

    def is_idle(self, strategy: Strategy) -> bool:
        """Whether torch serves every call that names `strategy`, whatever its operands."""
        return is_disabled() or (not self.table if strategy is None else names_vendor(strategy))

    @forks.uninterrupted()
    def choose(
        self,
        device: Device,
        problem: GemmProblem,
        geometry: Geometry,
        strategy: Strategy,
        guesses: bool = True,
        torch_waits: bool = False,
    ) -> Plan:
        """Under torch's settings of the moment. Raises a Refusal only for a named `strategy`.

        `guesses` lets a kernel of ours serve a laid-out weight that no entry speaks for. Ours is
        preferred likewise where `torch_waits` for the host, since no CUDA graph can hold that.
        """
        plan = self._choose(device, problem, geometry, strategy)
        prefers_ours = (problem.is_laid_out or torch_waits) and strategy is None
        if prefers_ours and not (plan.is_ours or is_disabled()):
            plan = self._rather_than_torch(device, problem, geometry, plan, guesses, torch_waits)
        return replace(plan, problem=problem, device=device.hardware.id)

    def _rather_than_torch(
        self,
        device: Device,
        problem: GemmProblem,
        geometry: Geometry,
        plan: Plan,
        guesses: bool,
        torch_waits: bool,
    ) -> Plan:
        is_fresh = plan.source and not plan.stale
        entry = self.table.lookup(problem, device.hardware.id).entry if is_fresh else None
        plan = replace(plan, has_won=bool(entry and entry.vendor_plainly_won))
        if torch_waits or ((entry or guesses) and not plan.has_won):
            with suppress(Exception):  # no kernel of ours runs it here; compilers raise anything
                ours = self._choose(device, problem, geometry, next_best(device, problem, entry))
                # Where torch has won, ours is only made ready for a capture.
                if not plan.has_won or guards.is_capturing(device.torch_device != "cpu"):
                    found = replace(plan, launch=ours.launch, blueprint=ours.blueprint)
                    return replace(found, is_next_best=ours.is_ours)
        return plan

    def _choose(
        self, device: Device, problem: GemmProblem, geometry: Geometry, strategy: Strategy
    ) -> Plan:
        captured = guards.is_capturing(device.torch_device != "cpu")
        deterministic = is_deterministic(device, problem)
        if self.is_idle(strategy):
            match = "default" if strategy is None else "forced"
            return _by_torch(problem, match)
        device = self._with_binaries(device)
        if strategy is None:
            if device.hardware.id not in self.table.devices and not problem.is_laid_out:
                self._mention_untuned(device)
            find = partial(self._find, device, problem, deterministic)
            hit, in_a_graph = find(captured), find(True)
            if in_a_graph.blueprint != hit.blueprint:
                # Warming up must leave nothing to compile, load or check inside a later capture.
                self._serve(device, problem, geometry, in_a_graph, captured)
            advise = vendor_of(problem.op).advice
            if device.hardware.kind == "gpu" and (
                said := advise(problem, hit, self.table, device.hardware.id)
            ):
                self.warn_once(*said)
            return self._serve(device, problem, geometry, hit, captured)
        if isinstance(strategy, str):
            blueprint, match = selection.infer(device, problem, strategy), "inferred"
        else:
            _check_field_types(strategy, problem)
            blueprint, match = selection.force(device, problem, strategy), "forced"
        if blueprint.atomic and deterministic:
            raise Refusal(Cause.CALL, "atomic split-K is barred while torch is deterministic")
        for note in device.notes():
            self.warn_once(note, note)
        launch = selection.prepare(device, problem, blueprint, geometry)
        self._mention_damage(device)
        if (obstacle := self._obstacle(device, problem, blueprint, geometry, captured)) is None:
            return Plan(launch, blueprint, match)
        if obstacle.is_fault:
            raise Refusal(Cause.TOOLCHAIN, f"{blueprint} {obstacle}")
        why = self._mention_obstacle(problem, blueprint, obstacle)
        return _by_torch(problem, match, obstacle=why)

    def _find(self, device: Device, problem: Problem, deterministic: bool, captured: bool) -> Hit:
        model = device.hardware.id
        return self.table.lookup(problem, model, captured=captured, deterministic=deterministic)

    def _mention_untuned(self, device: Device) -> None:
        self.warn_once(
            device.hardware.id,
            f"nothing is tuned for {device.hardware.id} (only for "
            f"{', '.join(self.table.devices)}), so torch serves; run `cubek-tune sweep` here",
        )

    def _with_binaries(self, device: Device) -> Device:
        if not isinstance(self._source, Table):
            return device  # a store has none, and a named strategy should not make us read it
        if (key := (device.name, device.hardware.id)) not in self._stocked:
            self._stocked[key] = device.with_binaries(binaries_of(self.table, device.hardware.id))
        return self._stocked[key]

    def _serve(
        self, device: Device, problem: GemmProblem, geometry: Geometry, hit: Hit, captured: bool
    ) -> Plan:
        entry, blueprint = hit.entry, hit.blueprint
        if entry is None:
            return _by_torch(problem)
        evidence = (hit.match, entry.problem, tuple(source.problem for source in hit.sources))
        if not self._may_serve(device, entry):
            return _by_torch(problem, *evidence, stale=True)
        if blueprint.is_vendor:
            return _by_torch(problem, *evidence, reason=entry.set_aside)
        if (launch := self._prepare(device, problem, blueprint, geometry)) is None:
            return _by_torch(problem, *evidence, reason="our kernel could not be built")
        if obstacle := self._obstacle(device, problem, blueprint, geometry, captured, entry):
            why = self._mention_obstacle(problem, blueprint, obstacle)
            return _by_torch(problem, *evidence, obstacle=why)
        scale = problem.operations / entry.problem.operations
        return Plan(launch, blueprint, *evidence, saved_us=entry.saved_us * scale)

    def _obstacle(
        self,
        device: Device,
        problem: GemmProblem,
        blueprint: Blueprint,
        geometry: Geometry,
        captured: bool,
        entry: Result | None = None,
    ) -> Obstacle | None:
        """None once the call's binary has passed a check: in `entry`'s sweep, or else here."""
        swept = entry.problem.product if entry and self._was_swept_here(device, entry) else None
        return first_check.admit(device, problem, blueprint, geometry, captured, swept)

    def _was_swept_here(self, device: Device, entry: Result) -> bool:
        """Whether the entry's check speaks for what this process compiles, loads and launches."""
        is_alike = entry.driver == device.driver and not device.binaries
        return is_alike and entry.toolchain == serving_toolchain(self.table, entry.device)

    def _mention_obstacle(self, problem: Problem, blueprint: Blueprint, obstacle: Obstacle) -> str:
        why = f"{blueprint} {obstacle}"
        self.warn_once(
            why if obstacle.is_fault else obstacle.reason, f"torch serves {problem}: {why}"
        )
        return why

    def _may_serve(self, device: Device, entry: Result) -> bool:
        if self.stale != "serve" and (changes := staleness.changes(self.table, entry)):
            if self.stale == "error":
                raise staleness.stale_error(self.table, [entry])
            if missing := staleness.missing_compiler(self.table, device.hardware):
                self.warn_once(missing, f"{missing}. Until then torch serves")
            else:
                self.warn_once(
                    "stale",
                    f"the tuning for {entry.problem} is stale ({changes}), so torch serves it and "
                    "any other stale entry; run `cubek-tune verify` to renew them",
                )
            return False
        if entry.driver != device.driver:
            self.warn_once(
                "driver",
                f"tuned with driver {entry.driver or 'unknown'}, now {device.driver or 'unknown'}; "
                "the winners still serve, but may no longer be the fastest",
            )
        return True

    def _prepare(
        self, device: Device, problem: GemmProblem, blueprint: Blueprint, geometry: Geometry
    ) -> Launch | None:
        """None where torch is to serve. A variant that fails costs only the calls that need it."""
        build = device.name, selection.code_key(device, problem, blueprint, geometry)
        if build not in self._works and len(self._works) >= MOST_BUILDS:
            self.warn_once(
                "builds",
                f"{MOST_BUILDS} kernels have been built, so torch serves {problem} and any other "
                "call that needs a new one",
            )
            return None
        if not self._works.get(build, True):
            return None
        try:
            launch = selection.prepare(device, problem, blueprint, geometry)
        except Exception as error:  # compilers and loaders raise anything
            self._works[build] = False
            why = ""
            if device.binaries:
                why = f"{device.binaries.fault or f'the bundle has no binary for {problem}'}, and "
            self.warn_once(
                "broken", f"{why}{blueprint} failed to compile or load, so torch serves: {error}"
            )
            return None
        self._works[build] = True
        self._mention_damage(device)
        return launch

    def _mention_damage(self, device: Device) -> None:
        if device.binaries and device.binaries.fault and "broken" not in self._warned:
            self.warn_once(
                "damaged",
                f"{device.binaries.fault}, so it was compiled here; write the bundle again with "
                "`cubek-tune export --compiled`",
            )


def check_strategy(strategy: object) -> None:
    if isinstance(strategy, str):
        selection.check_name(strategy)
    elif not (strategy is None or isinstance(strategy, Blueprint)):
        raise InputError(f"strategy must be a name or a Blueprint, not {strategy!r}")


def _check_field_types(blueprint: Blueprint, problem: GemmProblem) -> None:
    """One built in Python has not been through the checks that one from a file has."""
    try:
        Blueprint.from_json(blueprint.to_json())
    except InputError as error:
        reason = f"{blueprint.strategy} cannot run {problem}: {error}"
        raise Refusal(Cause.BLUEPRINT, reason) from None


def _callers_stack_level() -> int:
    """What makes a warning name the line that called into this package."""
    frames = enumerate(traceback.walk_stack(inspect.currentframe()))
    modules = ((level, frame.f_globals.get("__name__", "")) for level, (frame, _) in frames)
    return next(
        (level for level, name in modules if not name.startswith(("cubek.", "contextlib"))), 1
    )


def names_vendor(strategy: Strategy) -> bool:
    return getattr(strategy, "strategy", strategy) == VENDOR.strategy
