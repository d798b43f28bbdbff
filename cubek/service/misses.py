"""What programs ran without an entry of its own, and how often."""

import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from fastapi import HTTPException
from sqlalchemy import Connection, case, delete, exists, func, select, tuple_, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import aliased

from cubek.core.codec import digest, encode
from cubek.core.problem import problem_from_json
from cubek.core.wording import counted
from cubek.db.schema import JobRow, JobTaskRow, MissRow, ResultRow, TaskRow
from cubek.service import jobs
from cubek.service.messages import MAX_CALLS, Count, KnownMiss, MissReceipt, MissReport, Worker
from cubek.service.records import Records, TaskState, same_subject

MAX_MISSES = 100_000  # the least frequent make room for new ones
_KEY = (MissRow.device_id, MissRow.problem_key)
# After a miss's first task that failed or was cancelled, its second, and so on. They grow because
# the problem may take a worker down each time.
_PAUSES_S = (0, 900, 3600, 4 * 3600, 86400)
_SETBACKS = (TaskState.FAILED, TaskState.CANCELLED)


def _add_calls(connection: Connection, rows: list[dict[str, Any]]) -> None:
    dialect: Any = sqlite if connection.dialect.name == "sqlite" else postgresql
    new = dialect.insert(MissRow).values(queued=False, seen_at=time.time())
    total = MissRow.calls + new.excluded.calls
    calls = case((total > MAX_CALLS, MAX_CALLS), else_=total)
    changes = {"calls": calls, "seen_at": new.excluded.seen_at}
    connection.execute(new.on_conflict_do_update(index_elements=_KEY, set_=changes), rows)
    if (excess := (connection.scalar(select(func.count(MissRow.calls))) or 0) - MAX_MISSES) > 0:
        rarest = select(*_KEY).order_by(MissRow.calls).limit(excess)
        connection.execute(delete(MissRow).where(tuple_(*_KEY).in_(rarest)))


def _retry(connection: Connection, reported: Collection[tuple[str, str]]) -> None:
    """Those whose last task failed or was cancelled wait again, once their pause is over."""
    subject, later = (TaskRow.device_id, TaskRow.problem_key), aliased(TaskRow)
    overtakes = same_subject(later, TaskRow), later.id > TaskRow.id, later.state.not_in(_SETBACKS)
    setbacks = (
        select(*subject, func.count(TaskRow.id.distinct()), func.max(JobRow.created_at))
        .join_from(TaskRow, JobTaskRow)
        .join(JobRow)
        .where(TaskRow.problem_key.in_({key for _, key in reported}))
        .where(TaskRow.state.in_(_SETBACKS), ~exists().where(*overtakes))
        .group_by(*subject)
    )
    for device, key, count, tried_at in connection.execute(setbacks).all():
        if (device, key) in reported and time.time() >= tried_at + _PAUSES_S[:count][-1]:
            _mark(connection, device, key, queued=False)


def _mark(connection: Connection, device: str, key: str, *, queued: bool) -> None:
    miss = update(MissRow).filter_by(device_id=device, problem_key=key)
    connection.execute(miss.values(queued=queued))


def queue_one(connection: Connection, device: str, least_calls: int, trials: int) -> None:
    """Not at each report: a client on an old version goes on missing what is long since tuned."""
    waiting = select(MissRow).filter_by(device_id=device, queued=False)
    often = waiting.where(MissRow.calls >= least_calls).order_by(MissRow.calls.desc())
    if miss := connection.execute(often.limit(1)).first():
        problem: Any = problem_from_json(miss.problem)
        label = f"{problem}, missed {counted(miss.calls, 'time')}"
        with suppress(HTTPException):  # other models have filled the queue
            jobs.add(connection, {problem: label}, [device], trials, "misses")
            _mark(connection, device, miss.problem_key, queued=True)


class Misses:
    def __init__(self, records: Records) -> None:
        self._records = records

    def record(self, report: MissReport) -> MissReceipt:
        """Add to the counts of calls that had no entry. Idle workers tune the most frequent."""
        rows: list[dict[str, Any]] = [
            {"device_id": miss.device, "problem_key": digest(miss.problem)}
            | {"problem": encode(miss.problem), "calls": miss.calls}
            for miss in report.misses
            if not jobs.obstacle(miss.problem)
        ]
        if rows:
            with self._records.writing() as connection:
                _add_calls(connection, rows)
                _retry(connection, {(row["device_id"], row["problem_key"]) for row in rows})
        return MissReceipt(accepted=len(rows), refused=len(report.misses) - len(rows))

    def most_frequent(self, limit: Count = 100) -> list[KnownMiss]:
        """The most frequent first."""
        query = select(MissRow, MissRow.device_id.label("device")).order_by(MissRow.calls.desc())
        return self._records.read(KnownMiss, query.limit(limit))

    def wait_again(self, live: Sequence[Worker], reported_since: float) -> None:
        """For those still reported whose race was contended, or of no live worker's toolchain."""
        tasks = select(TaskRow.state).where(same_subject(TaskRow, MissRow))
        last = tasks.order_by(TaskRow.id.desc()).limit(1).scalar_subquery()
        # Or else its task is in hand, or it is `_retry` that decides.
        is_over = func.coalesce(last, TaskState.DONE) == TaskState.DONE
        for device in {worker.device for worker in live}:
            toolchains = {digest(worker.toolchain) for worker in live if worker.device == device}
            is_sound = exists().where(
                same_subject(ResultRow, MissRow) & ResultRow.toolchain_key.in_(toolchains),
                ResultRow.result["contended"].as_boolean().is_not(True),
            )
            taken = update(MissRow).filter_by(device_id=device, queued=True)
            wanted = taken.where(MissRow.seen_at > reported_since, is_over, ~is_sound)
            self._records.write(wanted.values(queued=False))

    def forget_old(self, now: float) -> None:
        self._records.write(delete(MissRow).where(MissRow.seen_at < now - jobs.KEPT_S))
