"""What programs ran without an entry of its own, and how often."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from sqlalchemy import (
    Connection,
    Exists,
    bindparam,
    delete,
    exists,
    func,
    insert,
    select,
    tuple_,
    update,
)

from cubek.core.codec import digest, encode
from cubek.core.problem import problem_from_json
from cubek.core.toolchain import Toolchain
from cubek.db.schema import MissRow, ResultRow, TaskRow
from cubek.report.templating import counted
from cubek.service import jobs
from cubek.service.limits import MAX_CALLS, MAX_MISSES
from cubek.service.messages import KnownMiss, Miss, MissReceipt, Worker
from cubek.service.records import TaskState

_KEPT_S = 30 * 86400
_KEY = (MissRow.device_id, MissRow.problem_key)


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
    if new:
        connection.execute(insert(MissRow), new)
        _make_room(connection)
    return MissReceipt(accepted=len(accepted), refused=len(misses) - len(accepted))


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
    which = {"device_id": miss.device_id, "problem_key": miss.problem_key}
    connection.execute(update(MissRow).filter_by(**which).values(queued=True))
    problem: Any = problem_from_json(miss.problem)
    label = f"{problem}, missed {counted(miss.calls, 'time')}"
    jobs.add(connection, {problem: label}, [miss.device_id], trials, "misses")


def sound_result(device: str, problem_key: Any, toolchains: Sequence[Toolchain]) -> Exists:
    """Whether one of these toolchains has raced the problem undisturbed."""
    return exists().where(
        ResultRow.device_id == device,
        ResultRow.problem_key == problem_key,
        ResultRow.toolchain_key.in_({digest(each) for each in toolchains}),
        ResultRow.result["contended"].as_boolean().is_not(True),
    )


def wait_again(connection: Connection, workers: Sequence[Worker], reported_since: float) -> None:
    """For those still reported whose race was contended, or is of no live worker's toolchain."""
    live = [worker for worker in workers if worker.alive]
    for device in {worker.device for worker in live}:
        toolchains = [worker.toolchain for worker in live if worker.device == device]
        # What failed would take workers down again, and what was cancelled is not wanted.
        held_back = exists().where(
            TaskRow.device_id == device,
            TaskRow.problem_key == MissRow.problem_key,
            TaskRow.state != TaskState.DONE,
        )
        taken = update(MissRow).filter_by(device_id=device, queued=True)
        wanted = taken.where(MissRow.seen_at > reported_since, ~held_back)
        unsound = wanted.where(~sound_result(device, MissRow.problem_key, toolchains))
        connection.execute(unsound.values(queued=False))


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
