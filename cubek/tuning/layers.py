"""Which layers of a model make which calls, and what the table does for each."""

import json
import traceback
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.nn import Module

from cubek.core.problem import GemmProblem, Problem, problem_from_json
from cubek.kernels.device import Device
from cubek.kernels.torch_private import module_called_in
from cubek.lookup.table import Table
from cubek.runtime.intercept import recorder
from cubek.runtime.intercept.captures import capture
from cubek.runtime.stats import explain
from cubek.tuning.runs import Runs
from cubek.tuning.timing import Times
from cubek.workloads.lengths import line_of

Calls = dict[GemmProblem, int]
Owners = dict[Problem, set[Module]]  # by line: the innermost modules that made its calls


@dataclass(frozen=True)
class Layer:
    """The layers whose calls differ only in length. Times are for one run of the examples."""

    names: tuple[str, ...]  # in the model; none where no module is known to make the calls
    problem: Problem  # the one with the most work
    calls: int
    served_by: str  # our strategy, or why it is torch
    before_us: float
    after_us: float
    is_estimate: bool  # the times are from the races, and not from inside the model


def watch(runs: Runs, model: Any) -> tuple[Calls, Owners]:
    """One captured run. A user's own kernels are left to their own tuning."""
    callers: dict[str, set[Module]] = defaultdict(set)

    def note(text: str) -> None:
        inside = (module_called_in(frame, None) for frame, _ in traceback.walk_stack(None))
        if (module := next((each for each in inside if each is not None), None)) is not None:
            callers[text].add(module)

    recorder.listeners.append(note)
    try:
        with runs.undisturbed(), capture() as seen:
            runs.run(model, runs.steps)
    finally:
        recorder.listeners.remove(note)
    owners: Owners = defaultdict(set)
    for text, modules in callers.items():
        if not isinstance(value := json.loads(text), str):
            owners[line_of(problem_from_json(value))] |= modules
    return {each.product: count for each, count in seen.calls.items() if each.product}, owners


def lone_layers(owners: Owners) -> dict[Module, Hashable]:
    """The modules whose time is that of one line, where all of that line's modules are such."""
    lines = defaultdict(list)
    for line, modules in owners.items():
        for module in modules:
            lines[module].append(line)
    return {
        module: line
        for line, modules in owners.items()
        if all(len(lines[each]) == 1 and not [*each.children()] for each in modules)
        for module in modules
    }


def by_line(problems: Iterable[GemmProblem]) -> dict[Problem, list[GemmProblem]]:
    lines = defaultdict(list)
    for problem in problems:
        lines[line_of(problem)].append(problem)
    return lines


def _shape(line: Problem) -> Hashable:
    """What a compiler leaves of a layer's problem when it packs and fuses it."""
    return line.op, line.extents, line.operations


def _raced(table: Table, device: Device, calls: Calls) -> Times:
    before_us = after_us = 0.0
    for problem, count in calls.items():
        if entry := (hit := table.lookup(problem, device.hardware.id)).entry:
            scale = count * problem.operations / entry.problem.operations
            before_us += scale * entry.vendor.cost_us(False)
            after_us += scale * (entry.timing_of(hit.blueprint) or entry.vendor).cost_us(False)
    return Times([before_us], [after_us])


def _served_by(table: Table, device: Device, problem: GemmProblem, is_compiled: bool) -> str:
    if not (entry := (hit := table.lookup(problem, device.hardware.id)).entry):
        return "torch: not tuned"
    # A graph takes only winners, where a frozen layer also takes a kernel that tied.
    is_lost = is_compiled and hit.blueprint.is_vendor
    if not (is_lost or (blueprint := explain(problem, device.name).blueprint).is_vendor):
        return blueprint.strategy
    return f"torch: {entry.set_aside}" if entry.set_aside else "torch"


def describe(
    model: Module,
    table: Table,
    device: Device,
    calls: Calls,
    owners: Owners,
    timed: Mapping[Hashable, Times],
    is_compiled: bool,
) -> tuple[Layer, ...]:
    """The slowest first."""
    alike: dict[Hashable, set[Module]] = defaultdict(set)
    for line, modules in owners.items():
        alike[_shape(line)] |= modules
    layers, named = [], list(model.named_modules())
    for line, problems in by_line(calls).items():
        own = {problem: calls[problem] for problem in problems}
        times = timed.get(line) or _raced(table, device, own)
        modules = owners.get(line) or alike[_shape(line)]
        busiest = max(problems, key=lambda problem: calls[problem] * problem.operations)
        layer = Layer(
            names=tuple(name or type(each).__name__ for name, each in named if each in modules),
            problem=busiest,
            calls=sum(own.values()),
            served_by=_served_by(table, device, busiest, is_compiled),
            before_us=times.before_us,
            after_us=times.after_us,
            is_estimate=line not in timed,
        )
        layers.append(layer)
    return tuple(sorted(layers, key=lambda layer: -layer.before_us))
