"""Jobs, and the tasks that they share. Each function runs in its caller's transaction."""

import time
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, delete, exists, func, insert, select, update

from cubek.core.codec import decode, digest, encode
from cubek.core.hardware import Hardware
from cubek.core.problem import GemmProblem
from cubek.db.schema import DeviceRow, JobRow, JobTaskRow, TaskRow
from cubek.service.limits import MAX_QUEUED, RefusedError, oversize
from cubek.service.messages import MAX_TEXT, Job, JobState, JobSummary, NewJob, Task
from cubek.service.records import NO_LEASE, UNFINISHED, TaskState

ANY_DEVICE = ""
_KEPT_S = 30 * 86400


def obstacle(problem: GemmProblem) -> str:
    """Why no worker is asked to tune `problem`; empty if one may be."""
    refusal = problem.impossibility()
    return f"{problem}: {refusal}" if refusal else oversize(problem)


def known_devices(connection: Connection) -> list[Hardware]:
    stored = connection.scalars(select(DeviceRow.hardware).order_by(DeviceRow.id))
    return [decode(Hardware, each) for each in stored]


def unknown_device(name: str, known: Sequence[Hardware]) -> RefusedError:
    have = f"there are {', '.join(each.id for each in known)}" if known else "start one first"
    return RefusedError(422, f"no worker has had the device {name}; {have}")


def submit(connection: Connection, job: NewJob, live_devices: Sequence[str]) -> str:
    if reason := next(filter(None, map(obstacle, job.problems)), ""):
        raise RefusedError(422, reason)
    known = known_devices(connection)
    if unknown := set(job.devices) - {each.id for each in known}:
        raise unknown_device(min(unknown), known)
    labels: dict[GemmProblem, list[str]] = defaultdict(list)
    for at in sorted(range(len(job.problems)), key=lambda at: -job.calls[at] if job.calls else 0):
        labels[job.problems[at]] += job.labels[at] if job.labels else []
    named = {
        p: ", ".join(dict.fromkeys(texts or [str(p)]))[:MAX_TEXT] for p, texts in labels.items()
    }
    devices = sorted(set(job.devices or live_devices)) or [ANY_DEVICE]
    return add(connection, named, devices, job.trials, "request")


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
        TaskRow.problem_key.in_(keys.values()),
        TaskRow.state.in_(UNFINISHED),
        (TaskRow.state == TaskState.QUEUED) | (TaskRow.trials >= trials),
    )

    def task_ids() -> dict[tuple[str, str], int]:
        return {(device, key): task for device, key, task in connection.execute(sharable)}

    wanted, shared = [(device, p) for p in labels for device in devices], task_ids()
    if new := [(device, p) for device, p in wanted if (device, keys[p]) not in shared]:
        _require_room(connection, len(new))
        fresh = {"trials": trials, "state": TaskState.QUEUED, "error": ""}
        fresh |= dict.fromkeys(("failures", "progress", "new_trials"), 0)
        rows = [{"device_id": d, "problem_key": keys[p], "problem": encode(p)} for d, p in new]
        connection.execute(insert(TaskRow), [row | fresh for row in rows])
    job_id, ids = uuid.uuid4().hex[:16], task_ids()
    about = {"created_at": time.time(), "trials": trials, "origin": origin, "cancelled": False}
    connection.execute(insert(JobRow).values(id=job_id, **about))
    links = [{"job_id": job_id, "task_id": ids[d, keys[p]], "label": labels[p]} for d, p in wanted]
    connection.execute(insert(JobTaskRow), links)
    fewer = update(TaskRow).where(_of_job(job_id), TaskRow.trials < trials)
    connection.execute(fewer.values(trials=trials))
    return job_id


def _of_job(job_id: str) -> Any:
    return TaskRow.id.in_(select(JobTaskRow.task_id).where(JobTaskRow.job_id == job_id))


def _require_room(connection: Connection, more: int) -> None:
    waiting = connection.scalar(select(func.count()).where(TaskRow.state == TaskState.QUEUED)) or 0
    if waiting + more > MAX_QUEUED:
        raise RefusedError(
            429,
            f"the limit on queue length is {MAX_QUEUED:,} tasks; {waiting:,} wait, and this job "
            f"would add {more:,}. Cancel a job, or try later",
        )


def cancel(connection: Connection, job_id: str) -> None:
    """What another job wants goes on. A job that has ended stays as it ended."""
    if status(connection, job_id).state not in ("queued", "running"):
        return
    connection.execute(update(JobRow).where(JobRow.id == job_id).values(cancelled=True))
    wanted = exists().where(
        JobTaskRow.task_id == TaskRow.id, JobTaskRow.job_id == JobRow.id, ~JobRow.cancelled
    )
    unwanted = update(TaskRow).where(_of_job(job_id), TaskRow.state.in_(UNFINISHED), ~wanted)
    connection.execute(unwanted.values(state=TaskState.CANCELLED, **NO_LEASE))


def _shown(state: str) -> Any:
    return "running" if state == TaskState.TUNED else state


def _summary(job: Any, groups: Sequence[Any]) -> JobSummary:
    """`groups` has, for each state of its tasks: that, their count, their progress and a label."""
    states = {_shown(group.state) for group in groups}
    count = sum(group.tasks for group in groups)
    state: JobState = "failed" if "failed" in states else "done"
    if job.cancelled:
        state = "cancelled"
    elif states & {"queued", "running"}:
        state = "queued" if states == {"queued"} else "running"
    return JobSummary(
        id=job.id,
        state=state,
        progress=round(sum(group.progress for group in groups) / count, 3),
        trials=job.trials,
        origin=job.origin,
        created_at=job.created_at,
        problems=count,
        label=max(group.label for group in groups),
    )


def _summaries(connection: Connection, jobs: Sequence[Any]) -> list[JobSummary]:
    query = (
        select(
            JobTaskRow.job_id,
            TaskRow.state,
            func.count().label("tasks"),
            func.sum(TaskRow.progress).label("progress"),
            func.max(JobTaskRow.label).label("label"),
        )
        .join(TaskRow)
        .where(JobTaskRow.job_id.in_([job.id for job in jobs]))
        .group_by(JobTaskRow.job_id, TaskRow.state)
    )
    groups = defaultdict(list)
    for group in connection.execute(query):
        groups[group.job_id].append(group)
    return [_summary(job, groups[job.id]) for job in jobs]


def recent(connection: Connection, count: int) -> list[JobSummary]:
    query = select(JobRow).order_by(JobRow.created_at.desc()).limit(count)
    return _summaries(connection, connection.execute(query).all())


def status(connection: Connection, job_id: str) -> Job:
    job = connection.execute(select(JobRow).where(JobRow.id == job_id)).first()
    if job is None:
        raise RefusedError(404, f"there is no job {job_id}")
    query = select(TaskRow, JobTaskRow.label).join(JobTaskRow).where(JobTaskRow.job_id == job_id)
    tasks = [
        Task(
            problem=row.problem,
            device=row.device_id or None,
            label=row.label,
            state=_shown(row.state),
            progress=round(row.progress, 3),
            new_trials=row.new_trials,
            failures=row.failures,
            error=row.error or None,
        )
        for row in connection.execute(query.order_by(TaskRow.id))
    ]
    return Job(**dict(_summaries(connection, [job])[0]), tasks=tasks)


def forget_old(connection: Connection, now: float) -> None:
    """Their trials and results stay."""
    active = select(JobTaskRow.job_id).join(TaskRow).where(TaskRow.state.in_(UNFINISHED))
    old = select(JobRow.id).where(JobRow.created_at < now - _KEPT_S, JobRow.id.not_in(active))
    connection.execute(delete(JobTaskRow).where(JobTaskRow.job_id.in_(old)))
    connection.execute(delete(JobRow).where(~exists().where(JobTaskRow.job_id == JobRow.id)))
    connection.execute(delete(TaskRow).where(~exists().where(JobTaskRow.task_id == TaskRow.id)))
