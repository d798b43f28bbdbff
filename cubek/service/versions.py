"""The table's versions. Each stores only what changed, so that all can be kept."""

import json
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastapi import HTTPException
from sqlalchemy import Connection, Text, bindparam, cast, func, insert, select, union, update

from cubek.core.codec import Json, decode
from cubek.core.collector import collector_paused
from cubek.core.result import Result
from cubek.core.trial import State
from cubek.db.schema import CitedRow, DeviceRow, EntryRow, ResultRow, TrialRow, VersionRow
from cubek.db.store import trial_in
from cubek.lookup import document
from cubek.lookup.merge import Findings, findings_in, heeding
from cubek.runtime.sources.service.client import Stamp
from cubek.service.records import Records, same_subject

_CHUNK = 500  # rows read in one transaction: on SQLite, a reader keeps writers waiting
_NEWEST = select(VersionRow).order_by(VersionRow.version.desc()).limit(1)
_IS_CURRENT = EntryRow.until_version.is_(None)
_ENTRY = update(EntryRow).filter_by(id=bindparam("entry"))
_HAS_FINDINGS = cast(ResultRow.result, Text).contains('"findings"')
_IS_WRONG = TrialRow.state == State.WRONG_RESULT
_SUSPECTS = union(
    select(ResultRow.problem_key).where(_HAS_FINDINGS),
    select(TrialRow.problem_key).where(_IS_WRONG),
)


@dataclass
class _Changes:
    added: list[Json] = field(default_factory=list)
    replaced: list[Json] = field(default_factory=list)
    redated: list[Json] = field(default_factory=list)  # stored again, with nothing changed
    cited: dict[tuple[str, str], Json] = field(default_factory=dict)

    def texts(self, results: Iterable[Result]) -> list[str]:
        """Their entries. What those cite is noted."""
        built = document.build((), results, {})
        for section in document.CITED:
            self.cited |= {(section, name): value for name, value in built[section].items()}
        return [json.dumps(entry, separators=(",", ":")) for entry in built["entries"]]


def _new_tag() -> str:
    return uuid.uuid4().hex[:16]


class Versions:
    def __init__(self, records: Records) -> None:
        self._records, self._findings = records, findings_in(())

    def _latest(self) -> int:
        return next((row.version for row in self._records.rows(_NEWEST)), 0)

    def _row(self, version: int) -> Any:
        if rows := self._records.rows(select(VersionRow).filter_by(version=version)):
            return rows[0]
        raise HTTPException(404, f"there is no version {version}; the newest is {self._latest()}")

    def stamp(self, version: int | None = None) -> Stamp:
        """With no `version`, of the one that is held, or else of the newest."""
        if version is None:
            held = self._records.rows(select(VersionRow).where(VersionRow.held))
            version = held[0].version if held else self._latest()
        # A weak tag, as it names the table whether or not that is compressed.
        return Stamp(version, f'W/"{version}-{self._row(version).tag}"')

    def heading(self, version: int) -> Json:
        """The version's document, but for its entries."""
        head = document.heading(list(self._row(version).devices.values()))
        cited = select(CitedRow).where(CitedRow.since_version <= version).order_by(CitedRow.name)
        for row in self._records.rows(cited):
            head[row.section][row.name] = row.value
        return head

    def entry_ids(self, version: int) -> list[int]:
        """An id's text never changes."""
        lasts = _IS_CURRENT | (EntryRow.until_version > version)
        query = select(EntryRow.id).where(EntryRow.since_version <= version, lasts)
        return [row.id for row in self._records.rows(query.order_by(EntryRow.id))]

    def entry_texts(self, ids: Sequence[int]) -> Iterator[list[str]]:
        for rows in self._chunks(select(EntryRow.text), EntryRow.id, ids):
            yield [row.text for row in rows]

    def _chunks(self, query: Any, key: Any, ids: Sequence[int]) -> Iterator[Sequence[Any]]:
        for at in range(0, len(ids), _CHUNK):
            yield self._records.rows(query.where(key.in_(ids[at : at + _CHUNK])).order_by(key))

    def publish(self, thorough: bool) -> None:
        """Make a version of what the store holds now, unless the latest is that.

        A wrong trial or a merged finding leaves the results' dates. `thorough` reads every row.
        """
        with self._records.store.database.decoding():
            findings = self._read_findings() if thorough else self._findings
            while not self._try_publishing(findings):
                pass
            if findings != self._findings:
                self._strike_from_earlier_versions(findings)
                self._findings = findings

    def _read_findings(self) -> Findings:
        results = self._records.rows(select(ResultRow.result).where(_HAS_FINDINGS))
        trials = self._records.rows(select(TrialRow).where(_IS_WRONG))
        return findings_in(
            (decode(Result, row.result) for row in results),
            map(trial_in, trials),
        )

    def _try_publishing(self, findings: Findings) -> bool:
        """False if another server got there first."""
        latest = self._latest()
        with collector_paused():
            changes = self._changes(self._unpublished(findings != self._findings), findings)
        if latest and not (changes.added or changes.redated):
            return True
        with self._records.writing() as connection:
            newest = connection.execute(_NEWEST).first()
            if is_first := latest == (newest.version if newest else 0):
                _write(connection, latest + 1, newest.entries if newest else 0, changes)
            return is_first

    def _unpublished(self, with_suspects: bool) -> list[int]:
        """Each problem's newest result, where the latest version's entry is not from it."""
        subject = (ResultRow.device_id, ResultRow.problem_key)
        moment = func.max(ResultRow.measured_at).label("moment")
        newest = select(*subject, moment).group_by(*subject).subquery()
        published = select(EntryRow.id).where(
            same_subject(EntryRow, newest.c), _IS_CURRENT, EntryRow.measured_at == newest.c.moment
        )
        is_newest = same_subject(ResultRow, newest.c) & (ResultRow.measured_at == newest.c.moment)
        is_due = ~published.exists()
        if with_suspects:
            is_due |= ResultRow.problem_key.in_(_SUSPECTS)
        query = select(func.max(ResultRow.id)).join(newest, is_newest).where(is_due)
        return sorted(each for (each,) in self._records.rows(query.group_by(*subject)))

    def _changes(self, result_ids: Sequence[int], findings: Findings) -> _Changes:
        changes, current = _Changes(), same_subject(EntryRow, ResultRow) & _IS_CURRENT
        before = EntryRow.id.label("entry"), EntryRow.text, EntryRow.measured_at.label("dated")
        query = select(ResultRow, *before).outerjoin(EntryRow, current)
        for rows in self._chunks(query, ResultRow.id, result_ids):
            texts = changes.texts(heeding(decode(Result, row.result), findings) for row in rows)
            for row, text in zip(rows, texts, strict=True):
                if text != row.text:
                    changes.added.append(_entry_like(row, text))
                    changes.replaced += [{"entry": row.entry}] if row.entry else []
                elif row.dated != row.measured_at:
                    changes.redated.append({"entry": row.entry, "measured_at": row.measured_at})
        return changes

    def _strike_from_earlier_versions(self, findings: Findings) -> None:
        """One may be held or pinned. It gets a new tag, so that its programs fetch it again."""
        head, past = self.heading(self._latest()), EntryRow.until_version > EntryRow.since_version
        suspects = select(EntryRow).where(past, EntryRow.problem_key.in_(_SUSPECTS))
        with self._records.writing() as connection:
            rows = connection.execute(suspects).all()
            _, entries = document.parse(head | {"entries": [json.loads(row.text) for row in rows]})
            for row, entry in zip(rows, entries, strict=True):
                if (sound := heeding(entry, findings)).finalists != entry.finalists:
                    _replace(connection, row, *_Changes().texts([sound]))


def _entry_like(row: Any, text: str) -> Json:
    subject = {"device_id": row.device_id, "problem_key": row.problem_key}
    return subject | {"measured_at": row.measured_at, "text": text}


def _replace(connection: Connection, entry: Any, text: str) -> None:
    """In every version that has it. The old row stays, in none, for whoever is reading it."""
    since, until = entry.since_version, entry.until_version
    heir = insert(EntryRow).values(since_version=since, until_version=until)
    connection.execute(heir, _entry_like(entry, text))
    connection.execute(_ENTRY.values(until_version=since), {"entry": entry.id})
    changed = update(VersionRow).where(VersionRow.version.between(since, until - 1))
    connection.execute(changed.values(tag=_new_tag()))


def _write(connection: Connection, version: int, entries_before: int, changes: _Changes) -> None:
    known = set(map(tuple, connection.execute(select(CitedRow.section, CitedRow.name))))
    cited = [
        {"section": section, "name": name, "value": value}
        for (section, name), value in changes.cited.items()
        if (section, name) not in known
    ]
    for statement, rows in (
        (_ENTRY, changes.redated),
        (_ENTRY.values(until_version=version), changes.replaced),
        (insert(EntryRow).values(since_version=version), changes.added),
        (insert(CitedRow).values(since_version=version), cited),
    ):
        if rows:
            connection.execute(statement, rows)
    if changes.added or version == 1:
        tuned = select(EntryRow.id).where(EntryRow.device_id == DeviceRow.id).exists()
        devices = connection.execute(select(DeviceRow).where(tuned).order_by(DeviceRow.id))
        new = insert(VersionRow).values(
            version=version,
            tag=_new_tag(),
            created_at=time.time(),
            devices={row.id: row.hardware for row in devices},
            entries=entries_before + len(changes.added) - len(changes.replaced),
            changed=len(changes.added),
            held=False,
        )
        connection.execute(new)
