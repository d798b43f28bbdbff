"""Lending tasks to workers. Only a lease's holder can write to its task, while it lasts."""

import time
import uuid
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, delete, exists, func, select, update
from sqlalchemy.orm import aliased

from cubek.autotune.tuning import DEFAULT_TRIALS
from cubek.core.codec import decode, digest, encode
from cubek.core.problem import Problem, problem_from_json
from cubek.core.toolchain import Toolchain
from cubek.core.trial import State, Trial
from cubek.db.schema import TaskRow, TrialRow, WorkerRow
from cubek.db.store import upsert, write_device, write_result, write_trial
from cubek.service import jobs, misses
from cubek.service.limits import MAX_TRIES, RefusedError
from cubek.service.messages import Applicant, Ending, Heartbeat, Worker
from cubek.service.records import NO_LEASE, Records, TaskState

_WORKERS_KEPT_S = 86400
_LEAST_ALIVE_S = 10.0  # an idle worker asks this often, however short the leases


@dataclass(frozen=True, kw_only=True)
class Policy:
    lease_s: float = 30.0
    miss_calls: int = 1  # a miss is queued once it has this many
    miss_trials: int = DEFAULT_TRIALS


@dataclass(frozen=True)
class Loan:
    lease: str
    problem: Problem
    trials: int


class Leases:
    def __init__(self, records: Records, policy: Policy) -> None:
        self._records, self.policy = records, policy
        self._alive_s = max(policy.lease_s, _LEAST_ALIVE_S)

    def take(self, applicant: Applicant) -> Loan | None:
        """The next task for the applicant's model, or else its most frequent miss."""
        device = applicant.hardware.id
        with self._records.reading() as connection:  # so that an idle fleet seldom writes
            seen_at = connection.scalar(select(WorkerRow.seen_at).filter_by(id=applicant.worker))
            if (seen_at or 0) > time.time() - self._alive_s / 2 and not (
                _next_task(connection, applicant) or self._next_miss(connection, device)
            ):
                return None
        with self._records.writing() as connection:
            write_device(connection, applicant.hardware)
            about = {"name": applicant.name, "device_id": device, "seen_at": time.time()}
            about["toolchain"] = encode(applicant.toolchain)
            upsert(connection, WorkerRow, {"id": applicant.worker}, about)
            task = _next_task(connection, applicant)
            if task is None and (miss := self._next_miss(connection, device)):
                try:
                    misses.queue(connection, miss, self.policy.miss_trials)
                except RefusedError:  # other models have filled the queue
                    return None
                task = _next_task(connection, applicant)
            if task is None:
                return None
            lease = task.lease or uuid.uuid4().hex
            holder = {"device_id": device, "worker_id": applicant.worker, "lease": lease}
            _change(connection, task, state=TaskState.RUNNING, expires_at=self._expiry(), **holder)
        return Loan(lease, problem_from_json(task.problem), task.trials)

    def _next_miss(self, connection: Connection, device: str) -> Any:
        return misses.most_frequent_waiting(connection, device, self.policy.miss_calls)

    def _expiry(self) -> float:
        return time.time() + self.policy.lease_s

    def beat(self, lease: str, heartbeat: Heartbeat) -> None:
        with self._records.writing() as connection:
            task = _held(connection, lease)
            new = heartbeat.trial is not None and _keep(connection, task, heartbeat.trial)
            _change(
                connection,
                task,
                expires_at=self._expiry(),
                progress=max(task.progress, min(heartbeat.progress, 0.99)),
                new_trials=task.new_trials + new,
            )
            alive = update(WorkerRow).filter_by(id=task.worker_id).values(seen_at=time.time())
            connection.execute(alive)

    def end(self, lease: str, ending: Ending) -> None:
        with self._records.writing() as connection:
            task = _held(connection, lease)
            if result := ending.result:
                if (result.device, result.problem, result.toolchain) != _subject(task):
                    raise RefusedError(422, "the result is of another device, problem or toolchain")
                write_result(connection, result)
                _change(connection, task, state=TaskState.TUNED, progress=1.0, error="", **NO_LEASE)
            elif ending.error is not None:
                _count_failure(connection, task, ending.error)
            else:
                _change(connection, task, state=TaskState.QUEUED, **NO_LEASE)

    def extend_all(self) -> None:
        """After an outage: that workers could not reach the service is no fault of theirs."""
        with self._records.writing() as connection:
            running = update(TaskRow).filter_by(state=TaskState.RUNNING)
            connection.execute(running.values(expires_at=self._expiry()))

    def expire(self) -> None:
        overdue = _with_workers().where(TaskRow.expires_at < time.time())
        with self._records.reading() as connection:
            if connection.execute(overdue).first() is None:
                return
        with self._records.writing() as connection:
            for task in connection.execute(overdue).all():
                _count_failure(connection, task, f"the worker {task.name} stopped answering")

    def live_devices(self, connection: Connection) -> list[str]:
        alive = WorkerRow.seen_at > time.time() - self._alive_s
        return list(connection.scalars(select(WorkerRow.device_id).where(alive).distinct()))

    def workers(self, connection: Connection) -> list[Worker]:
        running = (TaskRow.worker_id == WorkerRow.id) & (TaskRow.state == TaskState.RUNNING)
        query = select(WorkerRow, TaskRow.problem).outerjoin(TaskRow, running)
        return [
            Worker(
                name=row.name,
                device=row.device_id,
                toolchain=row.toolchain,
                seen_at=row.seen_at,
                alive=row.seen_at > time.time() - self._alive_s,
                problem=row.problem,
            )
            for row in connection.execute(query.order_by(WorkerRow.name, WorkerRow.seen_at))
        ]


def forget_old(connection: Connection, now: float) -> None:
    busy = select(TaskRow.worker_id).where(TaskRow.worker_id.is_not(None))
    gone = (WorkerRow.seen_at < now - _WORKERS_KEPT_S, WorkerRow.id.not_in(busy))
    connection.execute(delete(WorkerRow).where(*gone))


def _next_task(connection: Connection, applicant: Applicant) -> Any:
    device = applicant.hardware.id
    # A worker that asks while it holds a lease never got the answer that granted it.
    own = select(TaskRow).filter_by(state=TaskState.RUNNING, worker_id=applicant.worker)
    if task := connection.execute(own.filter_by(device_id=device)).first():
        return task
    twin = aliased(TaskRow)
    being_tuned = select(twin.problem_key).filter_by(state=TaskState.RUNNING, device_id=device)
    waiting = select(TaskRow).where(
        TaskRow.state == TaskState.QUEUED,
        TaskRow.device_id.in_((device, jobs.ANY_DEVICE)),
        TaskRow.problem_key.not_in(being_tuned),
    )
    # One that has failed goes behind the others, as it may take the next worker down too.
    return connection.execute(waiting.order_by(TaskRow.failures, TaskRow.id).limit(1)).first()


def _with_workers() -> Any:
    query = select(TaskRow, WorkerRow.name, WorkerRow.toolchain)
    return query.filter_by(state=TaskState.RUNNING).join(
        WorkerRow, WorkerRow.id == TaskRow.worker_id
    )


def _held(connection: Connection, lease: str) -> Any:
    if task := connection.execute(_with_workers().where(TaskRow.lease == lease)).first():
        return task
    raise RefusedError(409, "the lease has ended: it ran out, or its job was cancelled")


def _subject(task: Any) -> tuple[str, Problem, Toolchain]:
    return task.device_id, problem_from_json(task.problem), decode(Toolchain, task.toolchain)


def _keep(connection: Connection, task: Any, trial: Trial) -> bool:
    """Returns whether it is a new measurement. One that is sent twice is stored once."""
    device, problem, toolchain = _subject(task)
    if trial.blueprint.op != problem.op:
        raise RefusedError(422, f"the trial is of a {trial.blueprint.op}, not of a {problem.op}")
    known = connection.scalar(
        select(
            exists().where(
                TrialRow.device_id == device,
                TrialRow.problem_key == task.problem_key,
                TrialRow.toolchain_key == digest(toolchain),
                TrialRow.blueprint_key == digest(trial.blueprint),
            )
        )
    )
    write_trial(connection, device, problem, toolchain, trial)
    return not known and trial.state != State.DUPLICATE


def _count_failure(connection: Connection, task: Any, error: str) -> None:
    failures = task.failures + 1
    last = failures >= MAX_TRIES
    state, progress = (TaskState.FAILED, 1.0) if last else (TaskState.QUEUED, task.progress)
    error = f"given up after {failures} tries: {error}" if last else error
    ended = {"state": state, "progress": progress, "failures": failures, "error": error}
    _change(connection, task, **ended, **NO_LEASE)


def _change(connection: Connection, task: Any, **values: object) -> None:
    connection.execute(update(TaskRow).filter_by(id=task.id).values(values))


def count_by_state(connection: Connection) -> dict[str, int]:
    counts = connection.execute(select(TaskRow.state, func.count()).group_by(TaskRow.state))
    return {state.value: 0 for state in TaskState} | {row[0]: row[1] for row in counts}
