"""Lending tasks to workers. Only a lease's holder can write to its task, while it lasts."""

import time
import uuid
from dataclasses import dataclass
from typing import Any

from fastapi import HTTPException
from sqlalchemy import Connection, bindparam, select, update

from cubek.core.codec import decode, digest
from cubek.core.errors import InputError
from cubek.core.problem import Problem, problem_from_json
from cubek.core.result import Result
from cubek.core.toolchain import Toolchain
from cubek.core.trial import State, Trial
from cubek.db.schema import TaskRow, TrialRow, WorkerRow
from cubek.db.store import write_result, write_trial
from cubek.service import misses
from cubek.service.jobs import ANY_DEVICE, NO_LEASE
from cubek.service.messages import Applicant, Ending, Evidence, Heartbeat, Lease, Name
from cubek.service.records import Records, TaskState
from cubek.service.roster import Roster
from cubek.service.served import ServedTable

_CONTENDED = "another program used the device during the race"
_MAX_TRIES = 3
_NEARBY = 3
_EARLIER_SOURCES = 2
_NO_WORK_S = 1.0

# Made once: building a statement takes longer than running it, and each trial runs these.
_RUNNING = select(TaskRow, WorkerRow.name, WorkerRow.toolchain).where(
    TaskRow.state == TaskState.RUNNING, WorkerRow.id == TaskRow.worker_id
)
_HELD = _RUNNING.where(TaskRow.lease == bindparam("lease"))
_CHANGE = update(TaskRow).filter_by(id=bindparam("task"))
_EARLIER_TRIALS = select(TrialRow.toolchain, TrialRow.fingerprint).filter_by(
    device_id=bindparam("device"), problem_key=bindparam("problem"), blueprint_key=bindparam("code")
)


@dataclass(frozen=True)
class Policy:
    lease_s: float
    miss_calls: int  # a miss is queued once it has this many
    miss_trials: int


class Leases:
    def __init__(
        self, records: Records, roster: Roster, table: ServedTable, policy: Policy
    ) -> None:
        self._records, self._roster, self._table, self.policy = records, roster, table, policy

    def take(self, applicant: Applicant) -> Lease | None:
        """For `cubek-tune worker`: its model's next task or most frequent miss, or null."""
        roster, worker, device = self._roster, applicant.worker, applicant.hardware.id
        if worker in roster.idle and time.time() < roster.no_work_until.get(device, 0):
            roster.heard.add(worker)
            return None
        with self._records.writing() as connection:
            roster.enrol(connection, applicant)
            if (task := _next_task(connection, worker, device)) is None:
                misses.queue_one(
                    connection, device, self.policy.miss_calls, self.policy.miss_trials
                )
                task = _next_task(connection, worker, device)
            if task is None:
                roster.idle.add(worker)
                roster.no_work_until[device] = time.time() + _NO_WORK_S
                return None
            roster.idle.discard(worker)
            lease = task.lease or uuid.uuid4().hex
            holder = {"device_id": device, "worker_id": worker, "lease": lease}
            _change(connection, task, state=TaskState.RUNNING, expires_at=self._expiry(), **holder)
        return self._with_evidence(lease, task, device, applicant.toolchain)

    def _with_evidence(self, lease: str, task: Any, device: str, ours: Toolchain) -> Lease:
        """All that the store knows that could shorten the task's search."""
        store, table = self._records.store, self._table.served.table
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
        evidence = [
            Evidence(problem=each, toolchain=tools, trials=store.trials(device, each, tools))
            for each, tools in dict.fromkeys(subjects)
        ]
        terms = {"id": lease, "seconds": self.policy.lease_s, "trials": task.trials}
        return Lease(problem=problem, results=results, nearby=nearby, evidence=evidence, **terms)

    def _expiry(self) -> float:
        return time.time() + self.policy.lease_s

    def renew(self, id: Name, heartbeat: Heartbeat) -> None:
        """Renew the lease, and store the trial if there is one. 409 once the lease has ended."""
        with self._records.writing() as connection:
            task = _held(connection, id)
            count = task.new_trials + bool(
                heartbeat.trial and _keep(connection, task, heartbeat.trial)
            )
            progress = max(task.progress, min(heartbeat.progress, 0.99))
            _change(
                connection, task, expires_at=self._expiry(), progress=progress, new_trials=count
            )
        self._roster.heard.add(task.worker_id)

    def end(self, id: Name, ending: Ending) -> None:
        """Hand in a result or an error, or give the task back."""
        with self._records.writing() as connection:
            task = _held(connection, id)
            outcome: dict[str, Any] = {"state": TaskState.QUEUED}
            if ending.result:
                note = _store(connection, task, ending.result)
                outcome = {"state": TaskState.TUNED, "progress": 1.0, "error": note}
            elif ending.error is not None:
                outcome = _failure(task, ending.error)
            _change(connection, task, **outcome, **NO_LEASE)
        self._roster.no_work_until.clear()
        self._table.has_news.set()

    def extend_all(self) -> None:
        """After an outage: that workers could not reach the service is no fault of theirs."""
        running = update(TaskRow).filter_by(state=TaskState.RUNNING)
        self._records.write(running.values(expires_at=self._expiry()))

    def expire(self) -> None:
        if self._records.rows(overdue := _RUNNING.where(TaskRow.expires_at < time.time())):
            with self._records.writing() as connection:
                for task in connection.execute(overdue).all():
                    outcome = _failure(task, f"the worker {task.name} stopped answering")
                    _change(connection, task, **outcome, **NO_LEASE)
            self._roster.no_work_until.clear()


def _next_task(connection: Connection, worker: str, device: str) -> Any:
    running = select(TaskRow).filter_by(state=TaskState.RUNNING, device_id=device)
    # A worker that asks while it holds a lease never got the answer that granted it.
    if own := connection.execute(running.filter_by(worker_id=worker)).first():
        return own
    waiting = select(TaskRow).where(
        (TaskRow.state == TaskState.QUEUED) & TaskRow.device_id.in_([device, ANY_DEVICE]),
        TaskRow.problem_key.not_in(running.with_only_columns(TaskRow.problem_key)),
    )
    # One that has failed goes behind the others, as it may take the next worker down too.
    return connection.execute(waiting.order_by(TaskRow.failures, TaskRow.id).limit(1)).first()


def _held(connection: Connection, lease: str) -> Any:
    if task := connection.execute(_HELD, {"lease": lease}).first():
        return task
    raise HTTPException(409, "the lease has ended: it ran out, or its job was cancelled")


def _subject(task: Any) -> tuple[str, Problem, Toolchain]:
    return task.device_id, problem_from_json(task.problem), decode(Toolchain, task.toolchain)


def _keep(connection: Connection, task: Any, trial: Trial) -> bool:
    """Returns whether it is a new measurement. One that is sent twice is stored once."""
    device, problem, toolchain = _subject(task)
    if trial.blueprint.op != problem.op:
        raise InputError(f"the trial is of a {trial.blueprint.op}, not of a {problem.op}")
    keys = {"problem": task.problem_key, "device": device, "code": digest(trial.blueprint)}
    known = False
    for row in connection.execute(_EARLIER_TRIALS, keys).all():
        changed = decode(Toolchain, row.toolchain).changed_parts(toolchain)
        is_carried_over = changed == ["source"] and "" != trial.fingerprint == row.fingerprint
        known |= not changed or is_carried_over
    write_trial(connection, device, problem, toolchain, trial)
    return not known and trial.state != State.DUPLICATE


def _store(connection: Connection, task: Any, result: Result) -> str:
    """Returns why the task's owner should not rely on it, if there is a reason."""
    if (result.device, result.problem, result.toolchain) != _subject(task):
        raise InputError("the result is of another device, problem or toolchain")
    if write_result(connection, result).contended:
        return f"{_CONTENDED}, so torch serves until it is run again"
    return f"{_CONTENDED}, so the earlier result stands" if result.contended else ""


def _failure(task: Any, error: str) -> dict[str, Any]:
    if (failures := task.failures + 1) < _MAX_TRIES:
        return {"state": TaskState.QUEUED, "failures": failures, "error": error}
    error = f"given up after {failures} tries: {error}"
    return {"state": TaskState.FAILED, "failures": failures, "error": error, "progress": 1.0}


def _change(connection: Connection, task: Any, **values: object) -> None:
    connection.execute(_CHANGE, values | {"task": task.id})
