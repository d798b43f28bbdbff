"""`cubek.stats` and `cubek.explain`: what has served, and why."""

import os
import reprlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from cubek.core.blueprint import VENDORS, Blueprint
from cubek.core.errors import InputError
from cubek.core.problem import GemmProblem, Problem
from cubek.core.result import Result
from cubek.kernels import cuda
from cubek.kernels.device import Device
from cubek.kernels.discovery import find_device
from cubek.runtime.dispatch import serving, staleness
from cubek.runtime.dispatch.planner import Plan, Planner, is_deterministic, is_disabled


@dataclass(frozen=True)
class Stats:
    """Calls since `use`, by what served them. Each call is in one of the five counts."""

    exact: int = 0
    nearest: int = 0
    vendor: int = 0
    stale: int = 0
    named: int = 0
    misses: Mapping[Problem, int] = field(default_factory=dict, repr=False)

    def write_misses(self, path: str | os.PathLike[str]) -> None:
        """Write a sweep file of the problems that had no entry of their own, with their calls."""
        from cubek.workloads.toml_file import write_sweep_file
        from cubek.workloads.work import Work

        write_sweep_file(Path(path), [Work(*missed) for missed in self.misses.items()])


def stats(*, reset: bool = False) -> Stats:
    """How calls have been served since `use`, or since the last call with `reset=True`."""
    ledger = serving.current.planner.ledger
    kinds: Counter[str] = Counter()
    misses: Counter[Problem] = Counter()
    for (kind, missed, _), calls in ledger.totals().items():
        kinds[kind] += calls
        if missed:
            misses[missed] += calls
    if reset:
        ledger.reset()
    return Stats(**kinds, misses=dict(misses.most_common()))


@dataclass(frozen=True)
class Explanation:
    """`str()` of it is for people to read."""

    problem: Problem
    device: str
    served: str  # the count of `Stats` that such a call adds to
    blueprint: Blueprint
    match: str
    sources: tuple[Problem, ...]
    reason: str

    def __str__(self) -> str:
        what = "torch" if self.blueprint.is_vendor else self.blueprint
        return f"{self.problem} on {self.device} is served by {what}: {self.reason}"


def explain(problem: Problem, device: str | None = None) -> Explanation:
    """Why an eager call of `problem` is served as it is. It compiles the winner, as a call would.

    `device` is "cpu" or "cuda:N". It defaults to the first GPU, or else the CPU.
    """
    if not isinstance(problem, GemmProblem):
        raise InputError(
            f"explain takes a problem, such as a MatmulProblem, not {reprlib.repr(problem)}"
        )
    planner = serving.current.planner
    name = str(device or ("cuda:0" if cuda.count() and not planner.host else "cpu"))
    target = planner.host if planner.host and name == "cpu" else find_device(name)
    plan = planner.choose(target, problem, problem.geometry, None)
    return Explanation(
        problem, target.hardware.id, plan.outcome.kind, plan.blueprint, plan.match, plan.sources,
        reason(planner, target, problem, plan),
    )  # fmt: skip


def reason(planner: Planner, device: Device, problem: GemmProblem, plan: Plan) -> str:
    """Why the table gave `plan`."""
    if plan.is_next_best:
        without = replace(plan, blueprint=VENDORS[problem.op], is_next_best=False)
        why = reason(planner, device, problem, without)
        return f"torch serves a packed weight only where it plainly won; {why}"
    deterministic = is_deterministic(device, problem)
    if is_disabled():
        return "CUBEK_DISABLE is set"
    table = planner.table
    if not table:
        return "the table is empty; run `cubek-tune sweep`, or serve from another"
    if device.hardware.id not in table.devices:
        return f"the table is only for {', '.join(table.devices)}"
    hit = table.lookup(problem, device.hardware.id, deterministic=deterministic)
    if hit.entry is None:
        return "no entry is for this problem, or like enough to lend its winner"
    if plan.stale:
        changes = staleness.changes(table, hit.entry)
        return f"the entry for {hit.entry.problem} is stale ({changes}); run `cubek-tune verify`"
    if plan.obstacle:
        return plan.obstacle
    if plan.blueprint != hit.blueprint:
        return f"{hit.blueprint} won, but could not be compiled or loaded here"
    if hit.match == "exact":
        return _race(hit.entry, deterministic)
    nearest = ", ".join(map(str, plan.sources[:3]))
    bet = "no kernel of ours is a safe bet" if hit.blueprint.is_vendor else "it is the best bet"
    return f"this problem was not tuned, and {bet} from the races of {nearest}"


def _race(entry: Result, deterministic: bool) -> str:
    if (own := entry.own(deterministic=deterministic)) is None:
        return "it was tuned, and no kernel of ours that may run here passed"
    ours, theirs = own.timing.cost_us(False), entry.vendor.cost_us(False)
    times = f"our best took {ours:,.1f} us in its race, and torch {theirs:,.1f} us"
    if entry.no_vendor:
        return f"{times}; --no-vendor bars torch"
    if entry.contended:
        return f"{times}, but another process disturbed that race; sweep it again"
    if entry.winner(deterministic=deterministic).blueprint.is_vendor and ours < theirs:
        return f"{times}, which is within the noise"
    return times
