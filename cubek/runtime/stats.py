"""`cubek.stats` and `cubek.explain`: what has served, and why."""

import os
import reprlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from operator import itemgetter
from pathlib import Path
from typing import Any

from torch.nn import Module

from cubek.core.blueprint import VENDORS, Blueprint
from cubek.core.errors import InputError
from cubek.core.problem import GemmProblem, Problem
from cubek.core.result import Result
from cubek.core.wording import counted, with_its_like
from cubek.kernels import cuda, torch_private
from cubek.kernels.device import Device
from cubek.kernels.discovery import find_device
from cubek.runtime.dispatch import serving, staleness
from cubek.runtime.dispatch.planner import Plan, Planner, is_deterministic, is_disabled
from cubek.runtime.dispatch.reasons import with_reasons
from cubek.runtime.dispatch.tally import Outcome
from cubek.runtime.intercept import doors, hooks


@dataclass(frozen=True)
class LayerStats:
    """The calls of the layers that have one shape, which a call does not tell apart."""

    names: tuple[str, ...]  # in their model; none for a product that no known layer makes
    problems: Mapping[Problem, int]  # with their calls, the most frequent first
    ours: int  # calls that our kernels served
    reasons: Mapping[str, int]  # the other calls, by why torch served them

    @property
    def label(self) -> str:
        if not self.names:
            return str(next(iter(self.problems)))
        return with_its_like(self.names[0], len(self.names) - 1)

    def __str__(self) -> str:
        return f"{self.label}: {_who_served(self.ours, self.reasons)}"


@dataclass(frozen=True)
class Stats:
    """Calls since `use`, by what served them. Each call is in one of the five counts."""

    exact: int = 0
    nearest: int = 0
    vendor: int = 0
    stale: int = 0
    named: int = 0
    misses: Mapping[Problem, int] = field(default_factory=dict, repr=False)
    # The `vendor` and `stale` calls, by why torch served them.
    reasons: Mapping[str, int] = field(default_factory=dict, compare=False)
    layers: tuple[LayerStats, ...] = field(default=(), repr=False, compare=False)

    @property
    def summary(self) -> str:
        return _who_served(self.exact + self.nearest + self.named, self.reasons)

    def __str__(self) -> str:
        return "\n  ".join([self.summary, *map(str, self.layers)])

    def write_misses(self, path: str | os.PathLike[str]) -> None:
        """Write a sweep file of the problems that had no entry of their own, with their calls."""
        from cubek.workloads.toml_file import write_sweep_file
        from cubek.workloads.work import Work

        write_sweep_file(Path(path), [Work(*missed) for missed in self.misses.items()])


def _who_served(ours: int, reasons: Mapping[str, int]) -> str:
    theirs = sum(reasons.values())
    if not ours + theirs:
        unseen = "no calls were counted; a model that is not optimized goes straight to torch"
        return f"left to torch, uncounted ({'; '.join(reasons)})" if reasons else unseen
    why = "; ".join(f"{reason}: {calls:,}" for reason, calls in reasons.items() if calls)
    text = f"our kernels served {ours:,} of {counted(ours + theirs, 'call')}"
    return text + f", and torch {theirs:,} ({why})" * bool(theirs)


def stats(model: Module | None = None, *, reset: bool = False) -> Stats:
    """How calls have been served since `use`, or since the last call with `reset=True`.

    Layers are named as in `model`, or else as in the models that have been optimized.
    """
    if not (model is None or isinstance(model, Module)):
        raise InputError(f"stats takes a torch.nn.Module, not a {type(model).__name__}")
    planner = serving.current.planner
    totals = with_reasons(planner, planner.ledger.totals())
    if reset:
        planner.ledger.reset()
    kinds: Counter[str] = Counter()
    misses: Counter[Problem] = Counter()
    for outcome, calls in (+totals).items():
        kinds[outcome.kind] += calls
        if outcome.missed:
            misses[outcome.missed] += calls
    models = doors.optimized_models() if model is None else [torch_private.uncompiled(model)]
    return Stats(
        **kinds,
        misses=dict(misses.most_common()),
        reasons=_reasons(+totals),
        layers=tuple(_layers(models, totals)),
    )


def _reasons(totals: Counter[Outcome]) -> dict[str, int]:
    reasons: Counter[str] = Counter()
    for outcome, calls in totals.items():
        if outcome.reason:
            reasons[outcome.reason] += calls
    return dict(reasons.most_common())


def _layers(models: list[Module], totals: Counter[Outcome]) -> Iterator[LayerStats]:
    """Calls are matched with layers only now, by their shapes, so that no call pays for it."""
    shapes: dict[Any, list[str]] = defaultdict(list)
    for model in models:
        for name, module in model.named_modules():
            shapes[tuple(hooks.layer_sketches(module))].append(name or type(module).__name__)
    groups: dict[Any, Counter[Outcome]] = {shape: Counter() for shape in shapes}
    for outcome, calls in totals.items():
        if problem := outcome.problem:
            # A forward pass is first among a layer's, and the likeliest.
            passes = (
                (place, shape)
                for shape in shapes
                for place, sketch in enumerate(shape)
                if sketch.describes(problem)
            )
            unnamed = 0, problem.but_for_length
            key = min(passes, key=itemgetter(0), default=unnamed)[1]
            groups.setdefault(key, Counter())[outcome] = calls
    for key, counts in groups.items():
        # A layer that is left to torch is no longer counted, so a reset must not hide it.
        is_left = key in shapes and all(outcome.reason for outcome in counts)
        if counts := +counts or (counts if is_left else Counter()):
            problems: Counter[Any] = Counter()
            for outcome, calls in counts.items():
                problems[outcome.problem] += calls
            ours = sum(calls for outcome, calls in counts.items() if not outcome.reason)
            names = tuple(shapes.get(key, ()))
            yield LayerStats(names, dict(problems.most_common()), ours, _reasons(counts))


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
    if entry.undone:
        return f"{times}, but `cubek.tune` found that it did not pay in a model"
    if entry.contended:
        return f"{times}, but another process disturbed that race; sweep it again"
    if entry.winner(deterministic=deterministic).blueprint.is_vendor and ours < theirs:
        return f"{times}, which is within the noise and the cost of our call"
    return times
