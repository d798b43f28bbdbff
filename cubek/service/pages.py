"""The report, live, and the fleet beside it."""

import threading
import time

from fastapi.responses import HTMLResponse

from cubek.report.page import Listing, render_listings, render_report
from cubek.runtime.sources.service.client import Stamp
from cubek.service.messages import JobSummary, KnownMiss, Version, Worker
from cubek.service.state import ServiceState

Row = tuple[str | int, ...]

_ROWS = 50
_REFRESH_S = 5
# Relative, so that they hold behind a proxy that adds a prefix.
_LINKS = (("Report", "./"), ("Fleet", "fleet"))
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def _ago(moment: float) -> str:
    seconds = max(time.time() - moment, 0)
    units = ((86400, "d"), (3600, "h"), (60, "min"))
    size, unit = next((each for each in units if seconds >= each[0]), (1, "s"))
    return f"{seconds // size:.0f} {unit} ago"


def _job(job: JobSummary) -> Row:
    sizes = f"{job.progress:.0%}", job.problems, job.trials
    return job.id, job.label, job.state, *sizes, _ago(job.created_at)


def _worker(worker: Worker) -> Row:
    doing, tools = str(worker.problem or "idle") if worker.alive else "gone", worker.toolchain
    return worker.name, worker.device, doing, tools.torch, tools.compiler, _ago(worker.seen_at)


def _miss(miss: KnownMiss, live: set[str]) -> Row:
    waiting = "waiting" if miss.device in live else "no worker has this device"
    state = "taken up" if miss.queued else waiting
    return str(miss.problem), miss.device, miss.calls, state, _ago(miss.seen_at)


def _version(version: Version, served: int) -> Row:
    state = "served, held" if version.held else "served" * (version.version == served)
    return version.version, version.entries, version.changed, state, _ago(version.created_at)


def _fleet(state: ServiceState) -> list[Listing]:
    recent, history = state.jobs.recent(_ROWS), state.table.recent(_ROWS)
    failed = [
        (job.id, str(task.problem), task.device or "", task.error or "")
        for job in recent
        if job.state == "failed"
        for task in state.jobs.status(job.id).tasks
        if task.state == "failed"
    ]
    workers = sorted(state.roster.workers(), key=lambda worker: not worker.alive)
    live = {worker.device for worker in workers if worker.alive}
    listings = [
        Listing(
            "Jobs",
            ("id", "label", "state", ">progress", ">problems", ">trials", ">queued"),
            [_job(job) for job in recent],
            empty="No jobs yet. POST problems to /v1/jobs, or let programs report their misses.",
        ),
        Listing("Failures", ("job", "problem", "device", "error"), failed[:_ROWS]),
        Listing(
            "Workers",
            ("name", "device", "doing", "torch", "compiler", ">seen"),
            [_worker(worker) for worker in workers],
            empty="No workers. Start one with `cubek-tune worker --server URL`.",
        ),
        Listing(
            "Misses",
            ("problem", "device", ">calls", "state", ">last reported"),
            [_miss(miss, live) for miss in state.misses.most_frequent(_ROWS)],
            empty="None reported. A program opts in with cubek.use(url, report_misses=True).",
        ),
        Listing(
            "Table versions",
            (">version", ">entries", ">changed", "state", ">made"),
            [_version(version, history.served) for version in history.versions],
        ),
    ]
    return [listing for listing in listings if listing.rows or listing.empty]


class Pages:
    def __init__(self, state: ServiceState) -> None:
        self._state, self._drawing = state, threading.Lock()
        self._drawn: dict[Stamp, str] = {}

    def report(self) -> HTMLResponse:
        """What `cubek-tune report` writes, for the version that is served."""
        with self._drawing:
            stamp, table = self._state.table.served
            if stamp not in self._drawn:
                self._drawn = {stamp: render_report(table, self._state.records.store, links=_LINKS)}
            return HTMLResponse(self._drawn[stamp], headers=_HEADERS)

    def fleet(self) -> HTMLResponse:
        """Jobs, workers, misses and versions."""
        page = render_listings("Fleet", _fleet(self._state), links=_LINKS, refresh_s=_REFRESH_S)
        return HTMLResponse(page, headers=_HEADERS)
