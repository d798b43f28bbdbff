"""From a strategy's name or a blueprint to something that launches, on any back end."""

import difflib
from collections.abc import Hashable
from dataclasses import replace
from functools import cache
from typing import Any, Protocol

from cubek.core.blueprint import VENDOR, VENDORS, Blueprint
from cubek.core.errors import Cause, InputError, Refusal
from cubek.core.operand import Geometry
from cubek.core.operation import part
from cubek.core.problem import GemmProblem, Problem
from cubek.core.routine import Candidate, Offer, Routine, all_routines, gather
from cubek.core.toolchain import Toolchain
from cubek.kernels import plugins
from cubek.kernels.device import Device
from cubek.kernels.launch import Built, Launch

FORCED_SUFFIX = "_forced"


class OwnCode(Protocol):
    """What stands for our routines where a problem brings its code with it."""

    @property
    def source(self) -> str: ...

    def offer(self) -> Offer: ...

    def appraise(self, blueprint: Blueprint) -> Candidate | Refusal: ...

    def warm(self, device: Device) -> None:
        """Import what `build` needs. That is part of no candidate's deadline."""

    def build(self, device: Device, blueprint: Blueprint) -> None: ...


def own_code(device: Device, problem: Problem) -> OwnCode:
    """Raises an InputError where the device has no such code, or cannot run it."""
    code: OwnCode = part(problem.op, "recording").on_device(device, problem)
    return code


@cache
def _auto_names() -> tuple[str, ...]:
    """Each stands for our best candidate by estimate."""
    return tuple(dict.fromkeys(f"{routine.op}_auto" for routine in all_routines().values()))


def strategy_names() -> list[str]:
    return [*all_routines(), *plugins.installed(), *_auto_names(), VENDOR.strategy]


def check_name(strategy: str) -> None:
    names = strategy_names()
    if strategy not in names:
        close = difflib.get_close_matches(strategy, names, n=6, cutoff=0.3) or names[-6:]
        raise InputError(f"unknown strategy {strategy!r}; the closest are {', '.join(close)}")


def forced_name(strategy: str) -> str:
    routine = all_routines().get(strategy)
    return (routine.algorithm if routine else strategy) + FORCED_SUFFIX


def _routine(device: Device, problem: Problem, strategy: str) -> Routine[Any, Any] | Refusal:
    for routine in (*device.routines(), *plugins.installed().values()):
        if routine.name == strategy and routine.op != problem.op:
            return Refusal(Cause.CALL, f"it is a strategy for {routine.op}, not for {problem.op}")
        if routine.name == strategy:
            return routine
    check_name(strategy)
    return Refusal(Cause.FEATURE, f"does not run on a {device.hardware.kind}")


def offer(
    device: Device, problem: Problem, strategy: str | None = None, *, atomics: bool = False
) -> Offer:
    """Our candidates for `problem`: of every strategy, or of the one named."""
    if not problem.product:
        return own_code(device, problem).offer()
    if strategy is None or strategy in _auto_names():
        known = (*device.routines(), *plugins.for_hardware(device.hardware))
        routines = (routine for routine in known if routine.op == problem.op)
        offered = gather(routines, device.hardware, problem.product, atomics=atomics)
        return replace(offered, candidates=plugins.levelled(offered.candidates))
    if strategy == VENDOR.strategy:
        raise InputError("the vendor has no candidates to list; name one of our strategies")
    routine = _routine(device, problem, strategy)
    if isinstance(routine, Refusal):
        return Offer((), ((strategy, routine),))
    return gather([routine], device.hardware, problem.product, atomics=atomics)


def incumbents(device: Device, problem: Problem) -> tuple[Blueprint, ...]:
    """Those of its offer, without the wait to list our own candidates."""
    return () if problem.product else offer(device, problem).incumbents


def infer(device: Device, problem: Problem, strategy: str) -> Blueprint:
    """The blueprint that `strategy` picks for itself, by estimate. Raises its refusal."""
    if strategy == VENDOR.strategy:
        return VENDORS[problem.op]
    offered = offer(device, problem, strategy)
    if not offered.candidates:
        raise _named(*offered.refusals[0], problem)
    return offered.candidates[0].blueprint


def force(device: Device, problem: Problem, blueprint: Blueprint) -> Blueprint:
    """`blueprint`, checked by its own routine. Raises its refusal."""
    if blueprint.is_vendor:
        return VENDORS[problem.op]
    return appraise(device, problem, blueprint).blueprint


def appraise(device: Device, problem: Problem, blueprint: Blueprint) -> Candidate:
    """As `force`, for one of ours, with its estimate."""
    if blueprint.strategy in _auto_names():
        raise InputError(
            f"{blueprint.strategy} picks its own blueprint; name the strategy that should run"
        )
    if not problem.product:
        outcome = own_code(device, problem).appraise(blueprint)
    elif isinstance(routine := _routine(device, problem, blueprint.strategy), Refusal):
        outcome = routine
    else:
        outcome = routine.force(device.hardware, problem, blueprint)
    if isinstance(outcome, Refusal):
        raise _named(blueprint.strategy, outcome, problem)
    return outcome


def toolchain_for(device: Device, problem: Problem, ours: Toolchain) -> Toolchain:
    """`ours` is the device's. A user's kernel has its own source in place of our kernels'."""
    return ours if problem.product else replace(ours, source=own_code(device, problem).source)


def build(device: Device, problem: Problem, blueprint: Blueprint) -> Built:
    """Compile into the disk cache. A plugin compiles as it launches."""
    if not problem.product:
        own_code(device, problem).build(device, blueprint)
    elif blueprint.strategy not in plugins.installed():
        return device.build(problem.product, blueprint) or Built()
    return Built()


def build_key(device: Device, problem: Problem, blueprint: Blueprint) -> object:
    if problem.product and blueprint.strategy not in plugins.installed():
        return device.build_key(problem.product, blueprint)
    return problem, blueprint


def code_key(
    device: Device, problem: GemmProblem, blueprint: Blueprint, geometry: Geometry
) -> Hashable:
    """`Device.code_key` of any blueprint. A plugin may compile apart for all but the sizes."""
    if blueprint.strategy in plugins.installed():
        gemm = problem.gemm
        return blueprint, problem.family, gemm.a_align_bytes, gemm.b_align_bytes
    try:
        return device.code_key(problem, blueprint, geometry)
    except Exception:  # preparing it fails too, with the reason
        return blueprint


def fingerprint(device: Device, problem: Problem, blueprint: Blueprint) -> str:
    """`Device.fingerprint` of any blueprint. Empty where there is none, which equals no other."""
    if not problem.product:
        return ""
    try:
        checked = force(device, problem, blueprint)
        plugin = plugins.installed().get(checked.strategy)
        return plugin.digest if plugin else device.fingerprint(problem.product, checked)
    except Exception:  # it is refused, or no longer compiles; compilers raise anything
        return ""


def prepare(
    device: Device, problem: GemmProblem, blueprint: Blueprint, geometry: Geometry
) -> Launch:
    """A launch of any blueprint, the vendor's included."""
    if blueprint.is_vendor:
        from cubek.kernels.vendor import vendor_for

        return vendor_for(problem)
    checked = force(device, problem, blueprint)
    if plugin := plugins.installed().get(checked.strategy):
        return plugin.prepare(problem.gemm, checked, geometry)
    if not device.binaries and isinstance(missing := device.compiler(), Refusal):
        raise _named(blueprint.strategy, missing, problem)
    return device.prepare(problem, checked, geometry)


def _named(strategy: str, refusal: Refusal, problem: Problem) -> Refusal:
    return Refusal(refusal.cause, f"{strategy} cannot run {problem}: {refusal}")
