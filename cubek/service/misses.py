"""What programs ran without an entry of its own, and how often."""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, delete, exists, func, insert, select, tuple_, update
from sqlalchemy.orm import aliased

from cubek.core.codec import digest, encode
from cubek.core.problem import problem_from_json
from cubek.db.schema import JobRow, JobTaskRow, MissRow, ResultRow, TaskRow
from cubek.report.templating import counted
from cubek.service import jobs
from cubek.service.limits import MAX_CALLS, MAX_MISSES
from cubek.service.messages import KnownMiss, Miss, MissReceipt, Worker
from cubek.service.records import UNFINISHED, TaskState

_KEPT_S = 30 * 86400
_KEY = (MissRow.device_id, MissRow.problem_key)
# After a miss's first task that failed or was cancelled, its second, and so on. They grow because
# the problem may take a worker down each time.
_PAUSES_S = (0, 900, 3600, 4 * 3600, 86400)
_SETBACKS = (TaskState.FAILED, TaskState.CANCELLED)

_Other = aliased(TaskRow)
_IS_OVERTAKEN = exists().where(
    _Other.device_id == TaskRow.device_id,
    _Other.problem_key == TaskRow.problem_key,
    _Other.state.in_(UNFINISHED) | (_Other.state.not_in(_SETBACKS) & (_Other.id > TaskRow.id)),
)
_IS_HELD = exists().where(  # its task is in hand, or it is `_retry` that decides
    TaskRow.device_id == MissRow.device_id,
    TaskRow.problem_key == MissRow.problem_key,
    TaskRow.state.in_(UNFINISHED) | ((TaskRow.state != TaskState.DONE) & ~_IS_OVERTAKEN),
)


def record(connection: Connection, misses: Sequence[Miss]) -> MissReceipt:
    accepted = [miss for miss in misses if not jobs.obstacle(miss.problem)]
    calls: Counter[tuple[str, str]] = Counter()
    problems = {}
    for miss in accepted:
        calls[key := (miss.device, digest(miss.problem))] += miss.calls
        problems[key] = miss.problem
    known = select(*_KEY, MissRow.calls).where(
        MissRow.device_id.in_({device for device, _ in calls}),
        MissRow.problem_key.in_({key for _, key in calls}),
    )
    before = {(device, key): count for device, key, count in connection.execute(known)}
    old: list[dict[str, Any]] = []
    new: list[dict[str, Any]] = []
    for (device, name), count in calls.items():
        total = min(before.get((device, name), 0) + count, MAX_CALLS)
        row = {"calls": total, "seen_at": time.time()}
        if (device, name) in before:
            old.append(row | {"device": device, "name": name})
        else:
            about = {"problem": encode(problems[device, name]), "queued": False}
            new.append(row | about | {"device_id": device, "problem_key": name})
    if old:
        which = tuple_(*_KEY) == tuple_(bindparam("device"), bindparam("name"))
        connection.execute(update(MissRow).where(which), old)
        _retry(connection, before)
    if new:
        connection.execute(insert(MissRow), new)
        _make_room(connection)
    return MissReceipt(accepted=len(accepted), refused=len(misses) - len(accepted))


def _retry(connection: Connection, reported: Collection[tuple[str, str]]) -> None:
    """Those whose last task failed or was cancelled wait again, once their pause is over."""
    subject = (TaskRow.device_id, TaskRow.problem_key)
    setbacks = (
        select(*subject, func.count(TaskRow.id.distinct()), func.max(JobRow.created_at))
        .join_from(TaskRow, JobTaskRow)
        .join(JobRow)
        .where(TaskRow.problem_key.in_({key for _, key in reported}))
        .where(TaskRow.state.in_(_SETBACKS), ~_IS_OVERTAKEN)
        .group_by(*subject)
    )
    for device, key, count, tried_at in connection.execute(setbacks).all():
        if (device, key) in reported and time.time() >= tried_at + _PAUSES_S[:count][-1]:
            _mark(connection, device, key, queued=False)


def _mark(connection: Connection, device: str, key: str, *, queued: bool) -> None:
    miss = update(MissRow).filter_by(device_id=device, problem_key=key)
    connection.execute(miss.values(queued=queued))


def _make_room(connection: Connection) -> None:
    excess = (connection.scalar(select(func.count()).select_from(MissRow)) or 0) - MAX_MISSES
    if excess > 0:
        rarest = select(*_KEY).order_by(MissRow.calls).limit(excess)
        connection.execute(delete(MissRow).where(tuple_(*_KEY).in_(rarest)))


def most_frequent_waiting(connection: Connection, device: str, least_calls: int) -> Any:
    waiting = select(MissRow).filter_by(device_id=device, queued=False)
    often = waiting.where(MissRow.calls >= least_calls).order_by(MissRow.calls.desc())
    return connection.execute(often.limit(1)).first()


def queue(connection: Connection, miss: Any, trials: int) -> None:
    """Not at each report: a client on an old version goes on missing what is long since tuned."""
    problem: Any = problem_from_json(miss.problem)
    label = f"{problem}, missed {counted(miss.calls, 'time')}"
    jobs.add(connection, {problem: label}, [miss.device_id], trials, "misses")
    _mark(connection, miss.device_id, miss.problem_key, queued=True)


def wait_again(connection: Connection, workers: Sequence[Worker], reported_since: float) -> None:
    """For those still reported whose race was contended, or is of no live worker's toolchain."""
    live = [worker for worker in workers if worker.alive]
    for device in {worker.device for worker in live}:
        toolchains = {digest(worker.toolchain) for worker in live if worker.device == device}
        is_sound = exists().where(
            ResultRow.device_id == device,
            ResultRow.problem_key == MissRow.problem_key,
            ResultRow.toolchain_key.in_(toolchains),
            ResultRow.result["contended"].as_boolean().is_not(True),
        )
        taken = update(MissRow).filter_by(device_id=device, queued=True)
        wanted = taken.where(MissRow.seen_at > reported_since, ~_IS_HELD, ~is_sound)
        connection.execute(wanted.values(queued=False))


def most_frequent(connection: Connection, count: int) -> list[KnownMiss]:
    return [
        KnownMiss(
            device=row.device_id,
            problem=row.problem,
            calls=row.calls,
            queued=row.queued,
            seen_at=row.seen_at,
        )
        for row in connection.execute(select(MissRow).order_by(MissRow.calls.desc()).limit(count))
    ]


def forget_old(connection: Connection, now: float) -> None:
    connection.execute(delete(MissRow).where(MissRow.seen_at < now - _KEPT_S))
