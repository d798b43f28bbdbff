"""The table's versions. Each stores only what changed, so that all can be kept."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, Text, and_, bindparam, cast, func, insert, select, update

from cubek.core.codec import Json, decode
from cubek.core.collector import collector_paused
from cubek.core.result import Result
from cubek.db.schema import CitedRow, DeviceRow, EntryRow, ResultRow, VersionRow
from cubek.lookup import document
from cubek.lookup.merge import findings_in, heeding
from cubek.service.limits import RefusedError
from cubek.service.messages import Version
from cubek.service.records import Records

_CHUNK = 500  # rows read in one transaction: on SQLite, a reader keeps writers waiting
_HAS_FINDINGS = cast(ResultRow.result, Text).contains('"findings"')


@dataclass
class _Changes:
    added: list[Json] = field(default_factory=list)
    replaced: list[Json] = field(default_factory=list)
    redated: list[Json] = field(default_factory=list)  # stored again, with nothing changed
    cited: dict[tuple[str, str], Json] = field(default_factory=dict)


def chunks(ids: Sequence[int]) -> Iterator[Sequence[int]]:
    return (ids[start : start + _CHUNK] for start in range(0, len(ids), _CHUNK))


def fingerprint(connection: Connection) -> tuple[object, ...]:
    """It changes when anyone stores a result: a worker, a sweep or a merge."""
    moment = ResultRow.measured_at
    return tuple(connection.execute(select(func.count(), func.max(moment), func.sum(moment))).one())


def _latest(connection: Connection) -> int:
    return connection.scalar(select(func.max(VersionRow.version))) or 0


def _same_subject(one: Any, other: Any) -> Any:
    return and_(one.device_id == other.device_id, one.problem_key == other.problem_key)


def _unpublished(connection: Connection, thorough: bool) -> list[int]:
    """Each problem's newest result, where the latest version's entry is not from it."""
    subject = (ResultRow.device_id, ResultRow.problem_key)
    moment = func.max(ResultRow.measured_at).label("measured_at")
    newest = select(*subject, moment).group_by(*subject).subquery()
    published = select(EntryRow.id).where(
        _same_subject(EntryRow, newest.c),
        EntryRow.until_version.is_(None),
        EntryRow.measured_at == newest.c.measured_at,
    )
    is_newest = _same_subject(ResultRow, newest.c) & (ResultRow.measured_at == newest.c.measured_at)
    is_due = ~published.exists()
    if thorough:
        is_due |= _HAS_FINDINGS
    query = select(func.max(ResultRow.id)).join(newest, is_newest).where(is_due)
    return sorted(connection.scalars(query.group_by(*subject)))


def _changes(records: Records, result_ids: Sequence[int]) -> _Changes:
    changes = _Changes()
    current = _same_subject(EntryRow, ResultRow) & EntryRow.until_version.is_(None)
    before = EntryRow.id.label("entry"), EntryRow.text, EntryRow.measured_at.label("dated")
    query = select(ResultRow, *before).outerjoin(EntryRow, current)
    for chunk in chunks(result_ids):
        with records.reading() as connection:
            rows = connection.execute(query.where(ResultRow.id.in_(chunk))).all()
        try:
            built = document.build((), (decode(Result, row.result) for row in rows), {})
        except ValueError as error:
            raise records.store.database.damaged(error) from None
        for section in document.CITED:
            changes.cited |= {(section, name): value for name, value in built[section].items()}
        for row, entry in zip(rows, built["entries"], strict=True):
            if (text := json.dumps(entry, separators=(",", ":"))) == row.text:
                if row.dated != row.measured_at:
                    changes.redated.append({"entry": row.entry, "measured_at": row.measured_at})
                continue
            subject = {"device_id": row.device_id, "problem_key": row.problem_key}
            changes.added.append(subject | {"measured_at": row.measured_at, "text": text})
            if row.entry is not None:
                changes.replaced.append({"entry": row.entry})
    return changes


def publish(records: Records, thorough: bool) -> None:
    """Make a version of what the store holds now, unless the latest is that.

    A merge can add findings to a result and leave its date. `thorough` reads every row for those.
    """
    while True:
        with records.reading() as connection:
            latest, result_ids = _latest(connection), _unpublished(connection, thorough)
        with collector_paused():
            changes = _changes(records, result_ids)
        if latest and not (changes.added or changes.redated):
            return
        with records.writing() as connection:
            if _latest(connection) == latest:  # else another server got there first
                _write(connection, latest, changes)
                return


def _write(connection: Connection, latest: int, changes: _Changes) -> None:
    version, entry = latest + 1, update(EntryRow).where(EntryRow.id == bindparam("entry"))
    known = set(map(tuple, connection.execute(select(CitedRow.section, CitedRow.name))))
    cited = [
        {"section": section, "name": name, "value": value}
        for (section, name), value in changes.cited.items()
        if (section, name) not in known
    ]
    for statement, rows in (
        (entry, changes.redated),
        (entry.values(until_version=version), changes.replaced),
        (insert(EntryRow).values(since_version=version), changes.added),
        (insert(CitedRow).values(since_version=version), cited),
    ):
        if rows:
            connection.execute(statement, rows)
    if latest and not changes.added:
        return
    before = describe(connection, latest).entries if latest else 0
    tuned = select(EntryRow.id).where(EntryRow.device_id == DeviceRow.id).exists()
    devices = connection.execute(select(DeviceRow).where(tuned).order_by(DeviceRow.id))
    connection.execute(
        insert(VersionRow).values(
            version=version,
            tag=uuid.uuid4().hex[:16],
            created_at=time.time(),
            devices={row.id: row.hardware for row in devices},
            entries=before + len(changes.added) - len(changes.replaced),
            changed=len(changes.added),
            held=False,
        )
    )


def describe(connection: Connection, version: int) -> Any:
    if row := connection.execute(select(VersionRow).filter_by(version=version)).first():
        return row
    raise RefusedError(404, f"there is no version {version}; the newest is {_latest(connection)}")


def to_serve(connection: Connection) -> Any:
    held = connection.scalar(select(VersionRow.version).where(VersionRow.held))
    return describe(connection, held or _latest(connection))


def hold(connection: Connection, version: int | None) -> None:
    connection.execute(update(VersionRow).where(VersionRow.held).values(held=False))
    if version is not None:
        _require_sound(connection, version)
        connection.execute(update(VersionRow).filter_by(version=version).values(held=True))


def _require_sound(connection: Connection, version: int) -> None:
    """Going back must not bring back a kernel that was found wrong since."""
    found = connection.execute(select(ResultRow).where(_HAS_FINDINGS)).all()
    findings = findings_in(decode(Result, row.result) for row in found)
    affected = EntryRow.problem_key.in_({row.problem_key for row in found})
    texts = connection.scalars(select(EntryRow.text).where(affected, _is_in(version))).all()
    data = heading(connection, version) | {"entries": [json.loads(text) for text in texts]}
    for entry in document.parse(data)[1]:
        if entry.served() - {each.blueprint for each in heeding(entry, findings).finalists}:
            raise RefusedError(
                409,
                f"version {version} serves a kernel that was later found wrong, for "
                f"{entry.problem} on {entry.device}; choose another version",
            )


def _is_in(version: int) -> Any:
    lasts = EntryRow.until_version.is_(None) | (EntryRow.until_version > version)
    return (EntryRow.since_version <= version) & lasts


def recent(connection: Connection, count: int) -> list[Version]:
    query = select(VersionRow).order_by(VersionRow.version.desc()).limit(count)
    return [Version.model_validate(row._asdict()) for row in connection.execute(query)]


def entry_ids(connection: Connection, version: int) -> list[int]:
    return list(
        connection.scalars(select(EntryRow.id).where(_is_in(version)).order_by(EntryRow.id))
    )


def entry_texts(records: Records, ids: Sequence[int]) -> Iterator[list[str]]:
    for chunk in chunks(ids):
        with records.reading() as connection:
            query = select(EntryRow.text).where(EntryRow.id.in_(chunk)).order_by(EntryRow.id)
            texts = list(connection.scalars(query))
        yield texts


def heading(connection: Connection, version: int) -> Json:
    """The version's document, but for its entries."""
    head = document.heading(list(describe(connection, version).devices.values()))
    cited = select(CitedRow).where(CitedRow.since_version <= version).order_by(CitedRow.name)
    for row in connection.execute(cited):
        head[row.section][row.name] = row.value
    return head
