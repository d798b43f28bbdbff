"""Everything that a store holds, as a value; and adding such values to a store."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from sqlalchemy import Connection, select

from cubek.core.blueprint import Blueprint
from cubek.core.codec import decode, digest
from cubek.core.hardware import Hardware
from cubek.core.problem import Problem
from cubek.core.result import Result
from cubek.core.toolchain import Toolchain
from cubek.core.trial import State, Trial
from cubek.core.usage import Usage
from cubek.db.connection import Database
from cubek.db.location import Given, locate
from cubek.db.schema import REVISION, DeviceRow, ResultRow
from cubek.db.store import (
    SUBJECT,
    read_usages,
    row_key,
    select_trials,
    set_result,
    set_trial,
    set_usage,
    trial_in,
    write_device,
)
from cubek.lookup.merge import findings_in, heeding, merge_devices, newness, strength
from cubek.lookup.table import Table

K = TypeVar("K")
T = TypeVar("T")

# A table does not say when it was measured. Dates up to this one only put results in order.
_UNDATED = 0.0


class Subject(NamedTuple):
    device: str
    problem: Problem
    toolchain: Toolchain


@dataclass(frozen=True)
class Dated(Generic[T]):
    value: T
    measured_at: float


@dataclass(frozen=True)
class Holdings:
    devices: dict[str, Hardware] = field(default_factory=dict)
    results: dict[Subject, Dated[Result]] = field(default_factory=dict)
    trials: dict[tuple[Subject, Blueprint], Dated[Trial]] = field(default_factory=dict)
    usages: dict[str, Usage] = field(default_factory=dict)

    @classmethod
    def of_table(cls, table: Table) -> "Holdings":
        results = {_subject(entry): Dated(entry, _UNDATED) for entry in table.entries}
        return cls(dict(table.devices), results)


def _subject(result: Result) -> Subject:
    return Subject(result.device, result.problem, result.toolchain)


def _trial_strength(trial: Trial) -> tuple[object, ...]:
    """A kernel that was wrong once is not trusted. Other failures may be a machine's bad day."""
    wrong, ok = trial.state == State.WRONG_RESULT, trial.state == State.OK
    return wrong, ok, not trial.contended, len(trial.samples_us), digest(trial)


def _strongest(
    rows: Iterable[tuple[K, Dated[T]]], order: Callable[[T], tuple[object, ...]]
) -> dict[K, Dated[T]]:
    kept: dict[K, Dated[T]] = {}
    for key, row in rows:
        if (rival := kept.setdefault(key, row)) != row:
            kept[key] = max(rival, row, key=lambda each: (order(each.value), each.measured_at))
    return kept


def _undated_in_order(results: dict[Subject, Dated[Result]]) -> dict[Subject, Dated[Result]]:
    """A store falls back on a problem's newest result. A tie would go by the order of merging."""
    rivals: dict[tuple[str, Problem], list[Result]] = defaultdict(list)
    for subject, row in results.items():
        if row.measured_at <= _UNDATED:
            rivals[subject.device, subject.problem].append(row.value)
    return results | {
        _subject(result): Dated(result, _UNDATED - age)
        for among in rivals.values()
        for age, result in enumerate(sorted(among, key=newness, reverse=True))
    }


def combine(parts: Iterable[Holdings]) -> Holdings:
    """Every trial and every toolchain's result. Where two have one key, the stronger."""
    parts = list(parts)
    trials = _strongest((row for part in parts for row in part.trials.items()), _trial_strength)
    findings = findings_in(
        (row.value for part in parts for row in part.results.values()),
        ((*subject, row.value) for (subject, _), row in trials.items()),
    )
    results = (
        (subject, Dated(heeding(row.value, findings), row.measured_at))
        for part in parts
        for subject, row in part.results.items()
    )
    devices = merge_devices(hardware for part in parts for hardware in part.devices.values())
    usages = sorted(
        (each for part in parts for each in part.usages.values()), key=attrgetter("swept_at")
    )
    latest = {each.name: each for each in usages}
    return Holdings(devices, _undated_in_order(_strongest(results, strength)), trials, latest)


def _read(connection: Connection, revision: str = REVISION) -> Holdings:
    held = Holdings(usages={each.name: each for each in read_usages(connection, revision)})
    for document in connection.scalars(select(DeviceRow.hardware).order_by(DeviceRow.id)):
        hardware = decode(Hardware, document)
        held.devices[hardware.id] = hardware
    results = select(ResultRow.result, ResultRow.measured_at).order_by(ResultRow.id)
    for document, moment in connection.execute(results):
        result = decode(Result, document)
        held.results[_subject(result)] = Dated(result, decode(float, moment))
    for row in connection.execute(select_trials(revision, *SUBJECT, "measured_at")):
        device, problem, toolchain, trial = trial_in(row)
        key = Subject(device, problem, toolchain), trial.blueprint
        held.trials[key] = Dated(trial, decode(float, row.measured_at))
    for subject in (*held.results, *(subject for subject, _ in held.trials)):
        if subject.device not in held.devices:
            raise ValueError(f"a row names the unknown device {subject.device!r}")
    return held


def read_store(location: Given) -> Holdings:
    database = Database(locate(location), create=False)
    with database.decoding(), database.transaction(write=False) as connection:
        return _read(connection, database.revision)


def merge_into(location: Given, incoming: Holdings) -> tuple[Holdings, Holdings]:
    """Add to the store in one transaction. Returns what it held before, and what it holds now."""
    database = Database(locate(location), create=True)
    with database.transaction(write=True) as connection:
        with database.decoding():
            before = _read(connection)
        after = combine([before, incoming])
        _write(connection, before, after)
    return before, after


def _write(connection: Connection, before: Holdings, after: Holdings) -> None:
    for device, hardware in sorted(after.devices.items()):
        if hardware != before.devices.get(device):
            write_device(connection, hardware)
    for name, usage in after.usages.items():
        if usage != before.usages.get(name):
            set_usage(connection, usage)
    trials = [
        (row_key(*subject) | {"blueprint_key": digest(blueprint)}, subject, row)
        for (subject, blueprint), row in after.trials.items()
        if row != before.trials.get((subject, blueprint))
    ]
    # A search replays trials in the order of their rows.
    trials.sort(key=lambda each: (each[2].measured_at, *each[0].values()))
    for _, subject, trial in trials:
        set_trial(connection, *subject, trial.value, trial.measured_at)
    for subject, result in after.results.items():
        if result != before.results.get(subject):
            set_result(connection, result.value, result.measured_at)
