"""Trials and results, in and out of the database. Every write is its own transaction."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, func, insert, select, update

from cubek.core.blueprint import Blueprint
from cubek.core.codec import Json, decode, digest, encode, text_digest
from cubek.core.hardware import Hardware
from cubek.core.problem import Problem, problem_from_json
from cubek.core.result import Result
from cubek.core.toolchain import Toolchain
from cubek.core.trial import State, Trial
from cubek.core.usage import Usage
from cubek.db.connection import Database
from cubek.db.location import Given, locate
from cubek.db.schema import REVISION, Base, DeviceRow, ResultRow, TrialRow, UsageRow
from cubek.lookup.merge import Findings, findings_in, heeding, standing
from cubek.lookup.table import Table

SUBJECT = ("device_id", "problem", "toolchain")  # the columns that say what a trial is of

_TRIAL_FIELDS = [field.name for field in fields(Trial)]


def upsert(connection: Connection, table: type[Base], key: Json, values: Json) -> None:
    """Needs a writer's transaction. ON CONFLICT would use up one of PostgreSQL's ids each time."""
    if connection.dialect.name == "postgresql":  # whose text cannot hold a NUL
        values = {
            name: value.replace("\0", "\N{SYMBOL FOR NULL}") if isinstance(value, str) else value
            for name, value in values.items()
        }
    if not connection.execute(update(table).filter_by(**key).values(values or key)).rowcount:
        connection.execute(insert(table).values(key | values))


def row_key(device: str, problem: Problem, toolchain: Toolchain) -> Json:
    return {"device_id": device, "problem_key": digest(problem), "toolchain_key": digest(toolchain)}


def _trial_fields(revision: str) -> list[str]:
    """Those of a Trial that have a column in a store of this revision."""
    return [name for name in _TRIAL_FIELDS if name != "fingerprint" or revision >= "0003"]


def select_trials(revision: str, *also: str) -> Any:
    columns = (getattr(TrialRow, name) for name in (*_trial_fields(revision), *also))
    return select(*columns).order_by(TrialRow.id)


def _trial(row: Any) -> Trial:
    trial = decode(Trial, {name: v for name, v in row._asdict().items() if name in _TRIAL_FIELDS})
    ours, vendor = trial.samples_us, trial.vendor_samples_us
    if trial.state == State.OK and (len(ours) != len(vendor) or min(vendor, default=0) <= 0):
        raise ValueError("an ok trial lacks its pairs of samples")
    return trial


def trial_in(row: Any) -> tuple[str, Problem, Toolchain, Trial]:
    problem, toolchain = problem_from_json(row.problem), decode(Toolchain, row.toolchain)
    return row.device_id, problem, toolchain, _trial(row)


def write_device(connection: Connection, hardware: Hardware) -> None:
    upsert(connection, DeviceRow, {"id": hardware.id}, {"hardware": encode(hardware)})


def _trial_key(device: str, problem: Problem, toolchain: Toolchain, trial: Trial) -> Json:
    return row_key(device, problem, toolchain) | {"blueprint_key": digest(trial.blueprint)}


def set_trial(
    connection: Connection,
    device: str,
    problem: Problem,
    toolchain: Toolchain,
    trial: Trial,
    measured_at: float,
    revision: str = REVISION,
) -> None:
    """In place of any earlier one of its blueprint. Write its device first."""
    about = {
        "problem": encode(problem),
        "toolchain": encode(toolchain),
        # A compiler's output may hold bytes that were never text.
        "detail": trial.detail.encode(errors="backslashreplace").decode(),
        "measured_at": measured_at,
    }
    values = {name: encode(getattr(trial, name)) for name in _trial_fields(revision)}
    upsert(connection, TrialRow, _trial_key(device, problem, toolchain, trial), values | about)


def set_result(connection: Connection, result: Result, measured_at: float) -> None:
    key = row_key(result.device, result.problem, result.toolchain)
    upsert(connection, ResultRow, key, {"result": encode(result), "measured_at": measured_at})


def set_usage(connection: Connection, usage: Usage) -> None:
    key = text_digest(ascii(usage.name))  # a path may hold what no database takes as text
    upsert(connection, UsageRow, {"name_key": key}, {"usage": encode(usage)})


def read_usages(connection: Connection, revision: str) -> list[Usage]:
    """The latest first."""
    documents = connection.scalars(select(UsageRow.usage)).all() if revision >= "0004" else ()
    return sorted((decode(Usage, each) for each in documents), key=lambda each: -each.swept_at)


def write_trial(
    connection: Connection,
    device: str,
    problem: Problem,
    toolchain: Toolchain,
    trial: Trial,
    revision: str = REVISION,
) -> None:
    """Keep a new trial, unless the earlier one was wrong, or was timed in quiet and this not."""
    key = _trial_key(device, problem, toolchain, trial)
    query = select(TrialRow.state, TrialRow.contended).filter_by(**key)
    state, contended = connection.execute(query).first() or (None, None)
    is_noisier = trial.contended and state == State.OK and not contended
    if state != State.WRONG_RESULT and not is_noisier:
        set_trial(connection, device, problem, toolchain, trial, time.time(), revision)


def write_result(connection: Connection, result: Result, revision: str = REVISION) -> Result:
    """Returns what now stands: no contended result for a quiet one, and no finding is lost."""
    key = row_key(result.device, result.problem, result.toolchain)
    own = {"device_id": result.device, "problem_key": key["problem_key"]}
    _, findings = _results(connection.execute, revision, own)
    findings[result.device, result.problem].update(result.findings)
    earlier = select(ResultRow.result, ResultRow.measured_at).filter_by(**key)
    if result.contended and (row := connection.execute(earlier).first()):
        failed = _failed_since(connection, key, row.measured_at)
        result = standing(decode(Result, row.result), result, failed)
    set_result(connection, result := heeding(result, findings), time.time())
    return result


def _results(
    fetch: Callable[[Any], Iterable[Any]], revision: str, key: Json
) -> tuple[list[Result], Findings]:
    """The newest first. Each heeds all that the store has found wrong on its problem."""
    query = select(ResultRow.result).filter_by(**key)
    query = query.order_by(ResultRow.measured_at.desc(), ResultRow.id.desc())
    results = [decode(Result, row.result) for row in fetch(query)]
    wrong = select_trials(revision, *SUBJECT).filter_by(state=State.WRONG_RESULT.value, **key)
    findings = findings_in(results, map(trial_in, fetch(wrong)))
    return [heeding(result, findings) for result in results], findings


def _failed_since(connection: Connection, key: Json, moment: float) -> set[Blueprint]:
    """A timeout on a contended device says nothing against a kernel."""
    blameless = (State.OK, State.DUPLICATE, State.TIMEOUT)
    query = select(TrialRow.blueprint).filter_by(**key)
    query = query.where(TrialRow.state.not_in(blameless), TrialRow.measured_at >= moment)
    return {decode(Blueprint, document) for document in connection.scalars(query)}


def _ages_with(older: Result, newer: Result) -> bool:
    """Whether it can be fresh only while `newer` is, as when a sweep has carried it over."""
    then, now = ({best.blueprint for best in each.bests()} for each in (older, newer))
    return then == now and older.toolchain == older.toolchain_in(newer)


class Store:
    def __init__(self, location: Given = None, *, create: bool = True) -> None:
        self.location = locate(location)
        self.path = self.location if isinstance(self.location, Path) else None
        self.database = Database(self.location, create=create)

    @contextmanager
    def _reading(self) -> Iterator[Callable[[Any], list[Any]]]:
        """Yield a way to fetch rows. Decoding them inside the block reports damage as such."""

        def fetch(query: Any) -> list[Any]:
            with self.database.transaction(write=False) as connection:
                return list(connection.execute(query))

        with self.database.decoding():
            yield fetch

    def add_device(self, hardware: Hardware) -> None:
        with self.database.transaction(write=True) as connection:
            write_device(connection, hardware)

    def add_trial(self, device: str, problem: Problem, toolchain: Toolchain, trial: Trial) -> None:
        with self.database.transaction(write=True) as connection:
            write_trial(connection, device, problem, toolchain, trial, self.database.revision)

    def put_usage(self, usage: Usage) -> None:
        with self.database.transaction(write=True) as connection:
            set_usage(connection, usage)

    def usages(self) -> list[Usage]:
        with self.database.decoding(), self.database.transaction(write=False) as connection:
            return read_usages(connection, self.database.revision)

    def trials(self, device: str, problem: Problem, toolchain: Toolchain) -> list[Trial]:
        key = row_key(device, problem, toolchain)
        with self._reading() as fetch:
            return list(map(_trial, fetch(select_trials(self.database.revision).filter_by(**key))))

    def toolchains(self, device: str, problem: Problem) -> list[Toolchain]:
        """Those that it has trials under, the most recently used first."""
        totals = select(func.min(TrialRow.id), func.max(TrialRow.measured_at))
        own = totals.filter_by(device_id=device, problem_key=digest(problem))
        first, latest = own.group_by(TrialRow.toolchain_key).subquery().columns
        query = select(TrialRow.toolchain).where(TrialRow.id == first).order_by(latest.desc())
        with self._reading() as fetch:
            return [decode(Toolchain, row.toolchain) for row in fetch(query)]

    def put_result(self, result: Result) -> Result:
        """Returns what now stands, as `write_result` does."""
        with self.database.decoding(), self.database.transaction(write=True) as connection:
            return write_result(connection, result, self.database.revision)

    def results(self, device: str, problem: Problem) -> list[Result]:
        """One for each toolchain that it was tuned with, the newest first."""
        with self._reading() as fetch:
            key = {"device_id": device, "problem_key": digest(problem)}
            return _results(fetch, self.database.revision, key)[0]

    def problems(self, device: str) -> list[Problem]:
        """Those with a result, under any toolchain."""
        # Not `result -> 'problem'`, which PostgreSQL refuses if any string in it holds a NUL.
        query = select(ResultRow.result).filter_by(device_id=device).order_by(ResultRow.id)
        with self._reading() as fetch:
            documents = (
                each.get("problem") if isinstance(each, dict) else each for (each,) in fetch(query)
            )
            return list(dict.fromkeys(map(problem_from_json, documents)))

    def trial_states(self) -> dict[tuple[str, Problem], Counter[str]]:
        """How many trials ended in each state, for each problem's most recently tried toolchain."""
        group = (TrialRow.device_id, TrialRow.problem_key, TrialRow.toolchain_key, TrialRow.state)
        totals = func.min(TrialRow.id), func.count(), func.max(TrialRow.measured_at)
        first, size, latest = select(*totals).group_by(*group).subquery().columns
        query = select(*group, TrialRow.problem, size).where(TrialRow.id == first)
        states: dict[tuple[str, Problem, str], Counter[str]] = defaultdict(Counter)
        newest: dict[tuple[str, Problem], Counter[str]] = {}
        with self._reading() as fetch:
            rows = fetch(query.order_by(latest, first))
            for device, _, toolchain, state, document, count in rows:
                problem = problem_from_json(document)
                newest[device, problem] = states[device, problem, toolchain]
                newest[device, problem][state] = count
        return newest

    def table(self, is_fresh: Callable[[Hardware, Result], bool] = lambda *_: True) -> Table:
        """Each problem's newest fresh result, a quiet one first; or else its newest.

        Judging may take time, so `is_fresh` is asked only where the answer can matter.
        """
        with self._reading() as fetch:
            results, _ = _results(fetch, self.database.revision, {})
            known = [decode(Hardware, row.hardware) for row in fetch(select(DeviceRow.hardware))]
            devices = {hardware.id: hardware for hardware in known}
            rivals: dict[tuple[str, Problem], list[Result]] = defaultdict(list)
            for result in results:
                if result.device not in devices:
                    raise ValueError(f"a result names the unknown device {result.device!r}")
                rivals[result.device, result.problem].append(result)

            def choose(among: list[Result]) -> Result:
                (newest, *older), hardware = among, devices[among[0].device]
                if newest.contended:
                    quiet = (e for e in older if not e.contended and is_fresh(hardware, e))
                    if found := next(quiet, None):
                        return found
                others = (each for each in older if not _ages_with(each, newest))
                fresh = next((each for each in others if is_fresh(hardware, each)), None)
                return newest if fresh is None or is_fresh(hardware, newest) else fresh

            tuned = {device for device, _ in rivals}
            return Table((each for each in known if each.id in tuned), map(choose, rivals.values()))
