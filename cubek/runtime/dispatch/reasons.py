"""Why a table has nothing for a call. That takes a search, so it is made only when asked for."""

from collections import Counter, defaultdict
from collections.abc import Container
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from cubek.core.errors import InputError
from cubek.lookup.table import Table
from cubek.runtime.dispatch.planner import Planner
from cubek.runtime.dispatch.tally import OTHER_DTYPE, OTHER_FORMAT, UNTUNED, Outcome

# How the names of a problem's fields end, by what a difference in them is called.
_FIELDS = {
    OTHER_DTYPE: ("dtype", "precision"),
    OTHER_FORMAT: ("layout",),
    "another bias or activation": ("epilogue",),
    "another weight format": ("weight_format", "group_size", "zero_points", "b_layout", "rival"),
}

# By device, operation and reason: the values that those fields have in the table's entries.
_Variants = dict[tuple[str, str, str], set[tuple[tuple[str, Any], ...]]]


def with_reasons(planner: Planner, totals: Counter[Outcome]) -> Counter[Outcome]:
    if not any(outcome.reason == UNTUNED for outcome in totals):
        return totals
    table, found = planner.table, Counter[Outcome]()
    variants = _variants(table)
    layers = {(entry.device, entry.problem.but_for_length) for entry in table.entries}
    for outcome, calls in totals.items():
        if outcome.reason == UNTUNED and outcome.problem:
            outcome = outcome._replace(reason=_why_untuned(table, variants, layers, outcome))
        found[outcome] += calls
    return found


def _variants(table: Table) -> _Variants:
    variants: _Variants = defaultdict(set)
    tuned: dict[tuple[str, object], Any] = {
        (entry.device, entry.problem.family): entry.problem for entry in table.entries
    }
    for (device, _), problem in tuned.items():
        for reason, endings in _FIELDS.items():
            names = (each.name for each in fields(problem) if each.name.endswith(endings))
            variants[device, problem.op, reason].add(tuple((n, getattr(problem, n)) for n in names))
    return variants


def _why_untuned(
    table: Table, variants: _Variants, layers: Container[object], outcome: Outcome
) -> str:
    problem: Any = outcome.problem
    if outcome.device not in table.devices:
        return "another device or thread count" if table else "nothing is tuned"
    if table.has_near(problem, outcome.device):
        return "no nearby winner can run it"
    if (outcome.device, problem.but_for_length) in layers:  # whatever other layers lie near
        return UNTUNED
    for reason in _FIELDS:
        for values in variants[outcome.device, problem.op, reason]:
            with suppress(InputError):
                if table.has_near(replace(problem, **dict(values)), outcome.device):
                    return reason
    return UNTUNED
