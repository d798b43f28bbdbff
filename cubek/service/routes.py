"""The routes under /v1. Those that are `async` touch no database, and run on the event loop."""

import json
import zlib
from collections.abc import Callable, Coroutine, Iterable, Iterator
from functools import lru_cache
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute

from cubek.core.blueprint import Blueprint
from cubek.core.codec import Json
from cubek.core.hardware import DEVICE_KINDS, Hardware
from cubek.runtime.remote.client import GZIP
from cubek.service import jobs, messages, misses, versions
from cubek.service.state import ServiceState
from cubek.service.values import NAME

Id = Annotated[str, Path(pattern=f"^{NAME}$")]
Count = Annotated[int, Query(ge=1, le=1000)]
Pinned = Annotated[int | None, Query(ge=1, le=messages.MAX_VERSION)]

_JSON = "application/json"
_PIECE_BYTES = 2**16


@lru_cache(maxsize=4096)
def _blueprint_text(blueprint: Blueprint) -> str:
    return json.dumps(blueprint.to_json(), separators=(",", ":"))


def _pieces(packed: bytes, compressed: bool) -> Iterator[bytes]:
    """A piece at a time, so that a slow client holds no copy of its own."""
    unpacker = zlib.decompressobj(wbits=GZIP)
    for start in range(0, len(packed), _PIECE_BYTES):
        piece = packed[start : start + _PIECE_BYTES]
        yield piece if compressed else unpacker.decompress(piece)


def _names_one_of(name: str, devices: Iterable[Hardware]) -> bool:
    """By its id, or by its kind as in "cuda:0"."""
    kind, _, index = name.partition(":")
    wanted = DEVICE_KINDS.get(kind) if index.isdecimal() or kind == name else None
    return any(name == device.id or wanted == device.kind for device in devices)


class _LookupRoute(APIRoute):
    """It skips FastAPI's resolving of parameters, which takes as long as the lookup."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Any]]:
        usual = super().get_route_handler()

        async def handle(request: Request) -> Any:
            try:
                body = messages.Lookup.model_validate(await request.json())
            except (ValueError, RecursionError):
                return await usual(request)  # which refuses it as any route would
            return await self.endpoint(body)

        return handle


def add_table_routes(router: APIRouter, state: ServiceState) -> None:
    current, records = state.table, state.records

    def require_device(name: str) -> None:
        with records.reading() as connection:
            known = jobs.known_devices(connection)
        if not _names_one_of(name, known):
            raise jobs.unknown_device(name, known)

    async def lookup(body: messages.Lookup) -> Response:
        """The blueprint for a problem, from the version that is served."""
        stamp, table = current.served
        if body.device is not None and not _names_one_of(body.device, table.devices.values()):
            await run_in_threadpool(require_device, body.device)  # it may have no entry yet
        hit = table.lookup(
            body.problem, body.device, captured=body.captured, deterministic=body.deterministic
        )
        found = f'"match":"{hit.match}","version":{stamp.version}'
        return Response(
            f'{{"blueprint":{_blueprint_text(hit.blueprint)},{found}}}', 200, None, _JSON
        )

    about: Json = {"methods": ["POST"], "response_model": messages.Found}
    router.add_api_route("/v1/lookup", lookup, route_class_override=_LookupRoute, **about)

    @router.get("/v1/table", responses={304: {"description": "The ETag is still current."}})
    async def table(request: Request, version: Pinned = None) -> Response:
        """The table, as `cubek.load` reads it. `Cubek-Table-Version` gives its version."""
        stamp = current.served.stamp
        if version not in (None, stamp.version):
            stamp = await run_in_threadpool(current.stamp, version)
        headers = {
            "ETag": stamp.etag,
            "Cubek-Table-Version": str(stamp.version),
            "Cache-Control": "no-cache",
            "Vary": "Accept-Encoding",
        }
        if stamp.etag.removeprefix("W/") in request.headers.get("If-None-Match", ""):
            return Response(status_code=304, headers=headers)
        packed = await current.download(stamp.version)
        if compressed := "gzip" in request.headers.get("Accept-Encoding", ""):
            headers |= {"Content-Encoding": "gzip", "Content-Length": str(len(packed))}
        return StreamingResponse(_pieces(packed, compressed), 200, headers, _JSON)

    @router.get("/v1/versions")
    def list_versions(limit: Count = 100) -> messages.Versions:
        """The table's versions, the newest first."""
        with records.reading() as connection:
            listed = versions.recent(connection, limit)
        return messages.Versions(served=current.served.stamp.version, versions=listed)

    @router.put("/v1/versions/held")
    def hold_version(body: messages.Hold) -> messages.Versions:
        """Roll back: serve this version until told otherwise. Tuning goes on meanwhile."""
        with records.writing() as connection:
            versions.hold(connection, body.version)
        current.update()
        return list_versions()


def add_job_routes(router: APIRouter, state: ServiceState) -> None:
    records = state.records

    @router.post("/v1/jobs")
    def submit_job(body: messages.NewJob) -> messages.Job:
        """Queue problems. One that is already waiting, running or stored is not tuned again."""
        with records.writing() as connection:
            job_id = jobs.submit(connection, body, state.leases.live_devices(connection))
        state.leases.wake()
        return get_job(job_id)

    @router.get("/v1/jobs")
    def list_jobs(limit: Count = 100) -> list[messages.JobSummary]:
        """The newest first."""
        with records.reading() as connection:
            return jobs.recent(connection, limit)

    @router.get("/v1/jobs/{id}")
    def get_job(id: Id) -> messages.Job:
        """Once it is done, its results are in the newest version of the table."""
        with records.reading() as connection:
            return jobs.status(connection, id)

    @router.delete("/v1/jobs/{id}")
    def cancel_job(id: Id) -> messages.Job:
        """Cancel it. Its trials so far are kept, and what another job wants goes on."""
        with records.writing() as connection:
            jobs.cancel(connection, id)
        return get_job(id)

    @router.post("/v1/misses")
    def report_misses(body: messages.MissReport) -> messages.MissReceipt:
        """Add to the counts of calls that had no entry. Idle workers tune the most frequent."""
        with records.writing() as connection:
            return misses.record(connection, body.misses)

    @router.get("/v1/misses")
    def list_misses(limit: Count = 100) -> list[messages.KnownMiss]:
        """The most frequent first."""
        with records.reading() as connection:
            return misses.most_frequent(connection, limit)


def add_worker_routes(router: APIRouter, state: ServiceState) -> None:
    @router.get("/v1/workers")
    def list_workers() -> list[messages.Worker]:
        """Those seen in the last day."""
        with state.records.reading() as connection:
            return state.leases.workers(connection)

    @router.post("/v1/leases")
    def take_lease(body: messages.Applicant) -> messages.Lease | None:
        """For `cubek-tune worker`: a task for its device model, or null."""
        return state.leases.take(body, state.table.served.table)

    @router.post("/v1/leases/{id}/heartbeat", status_code=204)
    def renew_lease(id: Id, body: messages.Heartbeat) -> None:
        """Renew the lease, and store the trial if there is one. 409 once the lease has ended."""
        state.leases.beat(id, body)

    @router.post("/v1/leases/{id}/end", status_code=204)
    def end_lease(id: Id, body: messages.Ending) -> None:
        """Hand in a result or an error, or give the task back."""
        state.leases.end(id, body)
        state.new_result.set()
