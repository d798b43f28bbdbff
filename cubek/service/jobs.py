"""Jobs, and the tasks that they share."""

import time
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import HTTPException
from sqlalchemy import Connection, case, delete, exists, func, insert, select, update

from cubek.core.codec import digest, encode
from cubek.core.errors import InputError
from cubek.core.hardware import GIB
from cubek.core.problem import GemmProblem
from cubek.db.schema import JobRow, JobTaskRow, TaskRow
from cubek.service.messages import MAX_TEXT, Count, Job, JobSummary, Name, NewJob, Task
from cubek.service.records import Records, TaskState
from cubek.service.roster import Roster, unknown_device

ANY_DEVICE = ""
NO_LEASE = {"lease": None, "worker_id": None, "expires_at": None}
KEPT_S = 30 * 86400
MAX_QUEUED = 10_000
_MAX_OPERATIONS = 2e14  # 8,192 tokens through the head of the largest open models is 4e13
_MAX_GIB = 32  # of operands. Tuning holds four copies

_IS_UNFINISHED = TaskRow.state.in_((TaskState.QUEUED, TaskState.RUNNING))
_SHOWN = case((TaskRow.state == TaskState.TUNED, "running"), else_=TaskRow.state)
_JOB_STATE = case(
    (JobRow.cancelled, "cancelled"),
    (func.count().filter(_SHOWN != "queued") == 0, "queued"),
    (func.count().filter(_SHOWN.in_(("queued", "running"))) > 0, "running"),
    (func.count().filter(_SHOWN == "failed") > 0, "failed"),
    else_="done",
)
_SUMMARIES = (
    select(JobRow, _JOB_STATE.label("state"), func.avg(TaskRow.progress).label("progress"))
    .add_columns(func.count().label("problems"), func.max(JobTaskRow.label).label("label"))
    .join_from(JobRow, JobTaskRow)
    .join(TaskRow)
    .group_by(JobRow.id)
    .order_by(JobRow.created_at.desc())
)
_TASKS = (
    select(TaskRow.problem, TaskRow.progress, TaskRow.new_trials, TaskRow.failures)
    .add_columns(_SHOWN.label("state"), func.nullif(TaskRow.error, "").label("error"))
    .add_columns(JobTaskRow.label, func.nullif(TaskRow.device_id, ANY_DEVICE).label("device"))
    .join_from(TaskRow, JobTaskRow)
    .order_by(TaskRow.id)
)


def obstacle(problem: GemmProblem) -> str:
    """Why no worker is asked to tune `problem`; empty if one may be."""
    limit = "and the limit on problem size is"
    if refusal := problem.impossibility():
        return f"{problem}: {refusal}"
    if problem.operations > _MAX_OPERATIONS:
        return f"{problem} takes {problem.operations:.2g} operations, {limit} {_MAX_OPERATIONS:.0e}"
    if (gib := problem.operand_bytes / GIB) > _MAX_GIB:
        return f"{problem} has {gib:,.1f} GiB of operands, {limit} {_MAX_GIB} GiB"
    return ""


def add(
    connection: Connection,
    labels: Mapping[GemmProblem, str],
    devices: Sequence[str],
    trials: int,
    origin: str,
) -> str:
    keys = {problem: digest(problem) for problem in labels}
    # One that is running cannot be asked for more trials. A second task takes it further.
    sharable = select(TaskRow.device_id, TaskRow.problem_key, TaskRow.id).where(
        TaskRow.problem_key.in_(keys.values()) & _IS_UNFINISHED,
        (TaskRow.state == TaskState.QUEUED) | (TaskRow.trials >= trials),
    )

    def task_ids() -> dict[tuple[str, str], int]:
        return {(device, key): task for device, key, task in connection.execute(sharable)}

    wanted, shared = [(device, p) for p in labels for device in devices], task_ids()
    if new := [(device, p) for device, p in wanted if (device, keys[p]) not in shared]:
        _require_room(connection, len(new))
        fresh = {"state": TaskState.QUEUED, "error": "", "failures": 0, "progress": 0}
        rows = [{"device_id": d, "problem_key": keys[p], "problem": encode(p)} for d, p in new]
        connection.execute(insert(TaskRow).values(trials=trials, new_trials=0, **fresh), rows)
    job_id, ids = uuid.uuid4().hex[:16], task_ids()
    about = {"created_at": time.time(), "trials": trials, "origin": origin, "cancelled": False}
    connection.execute(insert(JobRow).values(id=job_id, **about))
    links = [{"job_id": job_id, "task_id": ids[d, keys[p]], "label": labels[p]} for d, p in wanted]
    connection.execute(insert(JobTaskRow), links)
    connection.execute(_update_tasks(job_id).where(TaskRow.trials < trials).values(trials=trials))
    return job_id


def _update_tasks(job_id: str) -> Any:
    own = select(JobTaskRow.task_id).filter_by(job_id=job_id)
    return update(TaskRow).where(TaskRow.id.in_(own))


def _require_room(connection: Connection, more: int) -> None:
    waiting = connection.scalar(select(func.count()).where(TaskRow.state == TaskState.QUEUED)) or 0
    if waiting + more > MAX_QUEUED:
        raise HTTPException(
            429,
            f"the limit on queue length is {MAX_QUEUED:,} tasks; {waiting:,} wait, and this job "
            f"would add {more:,}. Cancel a job, or try later",
        )


class Jobs:
    def __init__(self, records: Records, roster: Roster) -> None:
        self._records, self._roster = records, roster

    def submit(self, job: NewJob) -> Job:
        """Queue problems. One that is already waiting, running or stored is not tuned again."""
        if reason := next(filter(None, map(obstacle, job.problems)), ""):
            raise InputError(reason)
        known = self._roster.devices()
        if unknown := set(job.devices) - {each.id for each in known}:
            raise unknown_device(min(unknown), known)
        names: dict[GemmProblem, list[str]] = defaultdict(list)
        for at in sorted(range(len(job.problems)), key=lambda i: -job.calls[i] if job.calls else 0):
            names[job.problems[at]] += job.labels[at] if job.labels else []
        labels = {p: ", ".join(dict.fromkeys(names[p] or [str(p)]))[:MAX_TEXT] for p in names}
        devices = set(job.devices) or {worker.device for worker in self._roster.live()}
        with self._records.writing() as connection:
            job_id = add(connection, labels, sorted(devices) or [ANY_DEVICE], job.trials, "request")
        self._roster.no_work_until.clear()
        return self.status(job_id)

    def recent(self, limit: Count = 100) -> list[JobSummary]:
        """The newest first."""
        newest = select(JobRow.id).order_by(JobRow.created_at.desc()).limit(limit)
        return self._records.read(JobSummary, _SUMMARIES.where(JobRow.id.in_(newest)))

    def status(self, id: Name) -> Job:
        """Once it is done, its results are in the newest version of the table."""
        if not (found := self._records.read(JobSummary, _SUMMARIES.where(JobRow.id == id))):
            raise HTTPException(404, f"there is no job {id}")
        tasks = self._records.read(Task, _TASKS.where(JobTaskRow.job_id == id))
        return Job(**dict(found[0]), tasks=tasks)

    def cancel(self, id: Name) -> Job:
        """Its trials so far are kept, and what another job wants goes on. An ended job stays so."""
        if self.status(id).state in ("queued", "running"):
            wanted = select(JobTaskRow).join(JobRow).filter_by(cancelled=False)
            is_wanted = wanted.where(JobTaskRow.task_id == TaskRow.id).exists()
            unwanted = _update_tasks(id).where(_IS_UNFINISHED, ~is_wanted)
            self._records.write(
                update(JobRow).filter_by(id=id).values(cancelled=True),
                unwanted.values(state=TaskState.CANCELLED, **NO_LEASE),
            )
        return self.status(id)

    def forget_old(self, now: float) -> None:
        """Their trials and results stay."""
        active = select(JobTaskRow.job_id).join(TaskRow).where(_IS_UNFINISHED)
        old = select(JobRow.id).where(JobRow.created_at < now - KEPT_S, JobRow.id.not_in(active))
        self._records.write(
            delete(JobTaskRow).where(JobTaskRow.job_id.in_(old)),
            delete(JobRow).where(~exists().where(JobTaskRow.job_id == JobRow.id)),
            delete(TaskRow).where(~exists().where(JobTaskRow.task_id == TaskRow.id)),
        )
