"""The report, live, and the fleet beside it."""

import threading
import time

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from cubek.report.page import Listing, render_listings, render_report
from cubek.service import jobs, misses, versions
from cubek.service.keeper import Keeper
from cubek.service.serving import Edition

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


def _fleet(keeper: Keeper) -> list[Listing]:
    served = keeper.serving.current.edition.version
    with keeper.records.reading() as connection:
        recent = jobs.recent(connection, _ROWS)
        failed = [
            (job.id, str(task.problem), task.device or "", task.error or "")
            for job in recent
            if job.state == "failed"
            for task in jobs.status(connection, job.id).tasks
            if task.state == "failed"
        ]
        workers = sorted(keeper.leases.workers(connection), key=lambda worker: not worker.alive)
        missed = misses.most_frequent(connection, _ROWS)
        published = versions.recent(connection, _ROWS)
    waits = {worker.device: "waiting" for worker in workers if worker.alive}
    listings = [
        Listing(
            "Jobs",
            ("id", "label", "state", ">progress", ">problems", ">trials", ">queued"),
            [
                (
                    j.id,
                    j.label,
                    j.state,
                    f"{j.progress:.0%}",
                    j.problems,
                    j.trials,
                    _ago(j.created_at),
                )
                for j in recent
            ],
            empty="No jobs yet. POST problems to /v1/jobs, or let programs report their misses.",
        ),
        Listing("Failures", ("job", "problem", "device", "error"), failed[:_ROWS]),
        Listing(
            "Workers",
            ("name", "device", "doing", "torch", "compiler", ">seen"),
            [
                (
                    *(w.name, w.device, str(w.problem or "idle") if w.alive else "gone"),
                    *(w.toolchain.torch, w.toolchain.compiler, _ago(w.seen_at)),
                )
                for w in workers
            ],
            empty="No workers. Start one with `cubek-tune worker --server URL`.",
        ),
        Listing(
            "Misses",
            ("problem", "device", ">calls", "state", ">last reported"),
            [
                (
                    str(m.problem),
                    m.device,
                    m.calls,
                    "taken up" if m.queued else waits.get(m.device, "no worker has this device"),
                    _ago(m.seen_at),
                )
                for m in missed
            ],
            empty="None reported. A program opts in with cubek.use(url, report_misses=True).",
        ),
        Listing(
            "Table versions",
            (">version", ">entries", ">changed", "state", ">made"),
            [
                (
                    *(v.version, v.entries, v.changed),
                    *(
                        "served, held" if v.held else "served" * (v.version == served),
                        _ago(v.created_at),
                    ),
                )
                for v in published
            ],
        ),
    ]
    return [listing for listing in listings if listing.rows or listing.empty]


def add_pages(router: APIRouter, keeper: Keeper) -> None:
    drawn: dict[Edition, str] = {}
    drawing = threading.Lock()

    @router.get("/", response_class=HTMLResponse)
    def report() -> HTMLResponse:
        """What `cubek-tune report` writes, for the version that is served."""
        with drawing:
            edition, table = keeper.serving.current
            if edition not in drawn:
                drawn.clear()
                drawn[edition] = render_report(table, keeper.records.store, links=_LINKS)
            return HTMLResponse(drawn[edition], headers=_HEADERS)

    @router.get("/fleet", response_class=HTMLResponse)
    def fleet() -> HTMLResponse:
        """Jobs, workers, misses and versions."""
        page = render_listings("Fleet", _fleet(keeper), links=_LINKS, refresh_s=_REFRESH_S)
        return HTMLResponse(page, headers=_HEADERS)
