"""Lending tasks to workers. Only a lease's holder can write to its task, while it lasts."""

import time
import uuid
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, bindparam, delete, func, select, update
from sqlalchemy.orm import aliased

from cubek.autotune.sweep.tuner import DEFAULT_TRIALS
from cubek.core.codec import decode, digest, encode
from cubek.core.problem import Problem, problem_from_json
from cubek.core.result import Result
from cubek.core.toolchain import Toolchain
from cubek.core.trial import State, Trial
from cubek.db.schema import TaskRow, TrialRow, WorkerRow
from cubek.db.store import upsert, write_device, write_result, write_trial
from cubek.lookup.table import Table
from cubek.service import jobs, misses
from cubek.service.limits import MAX_TRIES, RefusedError
from cubek.service.messages import Applicant, Ending, Evidence, Heartbeat, Lease, Worker
from cubek.service.records import NO_LEASE, Records, TaskState

_CONTENDED = "another program used the device during the race"
_NEARBY = 3
_EARLIER_SOURCES = 2
_WORKERS_KEPT_S = 86400
_LEAST_ALIVE_S = 10.0  # an idle worker asks this often, however short the leases
_NOTHING_S = 1.0  # for so long, a model's idle workers are answered without the database

# Made once: building a statement takes longer than running it.
_RUNNING = (
    select(TaskRow, WorkerRow.name, WorkerRow.toolchain)
    .filter_by(state=TaskState.RUNNING)
    .join(WorkerRow, WorkerRow.id == TaskRow.worker_id)
)
_HELD = _RUNNING.where(TaskRow.lease == bindparam("lease"))
_OWN = _RUNNING.where(WorkerRow.id == bindparam("worker"), TaskRow.device_id == bindparam("device"))
_BEING_TUNED = select(aliased(TaskRow).problem_key).filter_by(
    state=TaskState.RUNNING, device_id=bindparam("device")
)
_NEXT = (
    select(TaskRow)
    .filter_by(state=TaskState.QUEUED)
    .where(TaskRow.device_id.in_([bindparam("device"), jobs.ANY_DEVICE]))
    .where(TaskRow.problem_key.not_in(_BEING_TUNED))
    # One that has failed goes behind the others, as it may take the next worker down too.
    .order_by(TaskRow.failures, TaskRow.id)
    .limit(1)
)
_CHANGE = update(TaskRow).filter_by(id=bindparam("task"))
_EARLIER_TRIALS = select(TrialRow.toolchain, TrialRow.fingerprint).filter_by(
    device_id=bindparam("device"),
    problem_key=bindparam("problem"),
    blueprint_key=bindparam("blueprint"),
)


@dataclass(frozen=True, kw_only=True)
class Policy:
    lease_s: float = 30.0
    miss_calls: int = 1  # a miss is queued once it has this many
    miss_trials: int = DEFAULT_TRIALS


class Leases:
    def __init__(self, records: Records, policy: Policy) -> None:
        self._records, self.policy = records, policy
        self._alive_s = max(policy.lease_s, _LEAST_ALIVE_S)
        self._known: set[str] = set()  # workers that have a row, and were given no task
        self._seen: set[str] = set()  # since their rows last said so
        self._nothing_until: dict[str, float] = {}

    def wake(self) -> None:
        """There may be new work."""
        self._nothing_until.clear()

    def take(self, applicant: Applicant, table: Table) -> Lease | None:
        """The next task for the applicant's model, or else its most frequent miss."""
        device, now = applicant.hardware.id, time.time()
        if applicant.worker in self._known and now < self._nothing_until.get(device, 0):
            self._seen.add(applicant.worker)
            return None
        with self._records.writing() as connection:
            write_device(connection, applicant.hardware)
            about = {"name": applicant.name, "device_id": device, "seen_at": time.time()}
            about["toolchain"] = encode(applicant.toolchain)
            upsert(connection, WorkerRow, {"id": applicant.worker}, about)
            task = _next_task(connection, applicant)
            often = self.policy.miss_calls
            if task is None and (miss := misses.most_frequent_waiting(connection, device, often)):
                try:
                    misses.queue(connection, miss, self.policy.miss_trials)
                except RefusedError:  # other models have filled the queue
                    return None
                task = _next_task(connection, applicant)
            if task is None:
                self._known.add(applicant.worker)
                self._nothing_until[device] = now + _NOTHING_S
                return None
            self._known.discard(applicant.worker)
            lease = task.lease or uuid.uuid4().hex
            holder = {"device_id": device, "worker_id": applicant.worker, "lease": lease}
            _change(connection, task, state=TaskState.RUNNING, expires_at=self._expiry(), **holder)
        return self._with_evidence(lease, task, applicant, table)

    def _with_evidence(self, lease: str, task: Any, applicant: Applicant, table: Table) -> Lease:
        """All that the store knows that could shorten the task's search."""
        store, device, ours = self._records.store, applicant.hardware.id, applicant.toolchain
        problem: Any = problem_from_json(task.problem)
        results = store.results(device, problem)
        sources = table.lookup(problem, device).sources if device in table.devices else ()
        nearby = [each for each in sources if each.problem != problem][:_NEARBY]
        earlier = [each for each in results if each.toolchain != ours][:1]
        # Trials that differ only in source may be of code that the worker still has.
        tried = store.toolchains(device, problem)
        edited = [each for each in tried if each.changed_parts(ours) == ["source"]]
        subjects = [(problem, each) for each in (ours, *edited[:_EARLIER_SOURCES])]
        subjects += [(each.problem, each.toolchain) for each in (*earlier, *nearby)]
        return Lease(
            id=lease,
            seconds=self.policy.lease_s,
            problem=problem,
            trials=task.trials,
            results=results,
            nearby=nearby,
            evidence=[
                Evidence(problem=each, toolchain=tools, trials=store.trials(device, each, tools))
                for each, tools in dict.fromkeys(subjects)
            ],
        )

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
        self._seen.add(task.worker_id)

    def end(self, lease: str, ending: Ending) -> None:
        with self._records.writing() as connection:
            task = _held(connection, lease)
            if result := ending.result:
                if (result.device, result.problem, result.toolchain) != _subject(task):
                    raise RefusedError(422, "the result is of another device, problem or toolchain")
                note = _store(connection, result)
                _change(
                    connection, task, state=TaskState.TUNED, progress=1.0, error=note, **NO_LEASE
                )
            elif ending.error is not None:
                _count_failure(connection, task, ending.error)
            else:
                _change(connection, task, state=TaskState.QUEUED, **NO_LEASE)
        self.wake()

    def extend_all(self) -> None:
        """After an outage: that workers could not reach the service is no fault of theirs."""
        with self._records.writing() as connection:
            running = update(TaskRow).filter_by(state=TaskState.RUNNING)
            connection.execute(running.values(expires_at=self._expiry()))

    def note_the_living(self) -> None:
        """In one write, however large the fleet."""
        seen = [{"worker": self._seen.pop()} for _ in range(len(self._seen))]
        if seen:
            with self._records.writing() as connection:
                alive = update(WorkerRow).filter_by(id=bindparam("worker"))
                connection.execute(alive.values(seen_at=time.time()), seen)

    def forget_old(self, connection: Connection, now: float) -> None:
        busy = select(TaskRow.worker_id).where(TaskRow.worker_id.is_not(None))
        gone = (WorkerRow.seen_at < now - _WORKERS_KEPT_S, WorkerRow.id.not_in(busy))
        connection.execute(delete(WorkerRow).where(*gone))
        self._known.clear()

    def expire(self) -> None:
        overdue = _RUNNING.where(TaskRow.expires_at < time.time())
        with self._records.reading() as connection:
            if connection.execute(overdue).first() is None:
                return
        with self._records.writing() as connection:
            for task in connection.execute(overdue).all():
                _count_failure(connection, task, f"the worker {task.name} stopped answering")
        self.wake()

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


def _next_task(connection: Connection, applicant: Applicant) -> Any:
    about = {"worker": applicant.worker, "device": applicant.hardware.id}
    # A worker that asks while it holds a lease never got the answer that granted it.
    return connection.execute(_OWN, about).first() or connection.execute(_NEXT, about).first()


def _held(connection: Connection, lease: str) -> Any:
    if task := connection.execute(_HELD, {"lease": lease}).first():
        return task
    raise RefusedError(409, "the lease has ended: it ran out, or its job was cancelled")


def _subject(task: Any) -> tuple[str, Problem, Toolchain]:
    return task.device_id, problem_from_json(task.problem), decode(Toolchain, task.toolchain)


def _keep(connection: Connection, task: Any, trial: Trial) -> bool:
    """Returns whether it is a new measurement. One that is sent twice is stored once."""
    device, problem, toolchain = _subject(task)
    if trial.blueprint.op != problem.op:
        raise RefusedError(422, f"the trial is of a {trial.blueprint.op}, not of a {problem.op}")
    keys = {"problem": task.problem_key, "device": device, "blueprint": digest(trial.blueprint)}
    known = False
    for row in connection.execute(_EARLIER_TRIALS, keys).all():
        changed = decode(Toolchain, row.toolchain).changed_parts(toolchain)
        is_carried_over = changed == ["source"] and "" != trial.fingerprint == row.fingerprint
        known |= not changed or is_carried_over
    write_trial(connection, device, problem, toolchain, trial)
    return not known and trial.state != State.DUPLICATE


def _store(connection: Connection, result: Result) -> str:
    """Returns why the task's owner should not rely on it, if there is a reason."""
    if write_result(connection, result).contended:
        return f"{_CONTENDED}, so torch serves until it is run again"
    return f"{_CONTENDED}, so the earlier result stands" if result.contended else ""


def _count_failure(connection: Connection, task: Any, error: str) -> None:
    failures = task.failures + 1
    last = failures >= MAX_TRIES
    state, progress = (TaskState.FAILED, 1.0) if last else (TaskState.QUEUED, task.progress)
    error = f"given up after {failures} tries: {error}" if last else error
    ended = {"state": state, "progress": progress, "failures": failures, "error": error}
    _change(connection, task, **ended, **NO_LEASE)


def _change(connection: Connection, task: Any, **values: object) -> None:
    connection.execute(_CHANGE, values | {"task": task.id})


def count_by_state(connection: Connection) -> dict[str, int]:
    counts = connection.execute(select(TaskRow.state, func.count()).group_by(TaskRow.state))
    return {state.value: 0 for state in TaskState} | {row[0]: row[1] for row in counts}
