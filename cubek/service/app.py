"""The HTTP application: its routes, and how it words a refusal."""

import json
from collections.abc import Callable, Coroutine
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, PlainTextResponse
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from cubek.core.errors import CubekError, InputError
from cubek.db.errors import UnusableDatabaseError
from cubek.service.access import Tokens, gate
from cubek.service.messages import Failure, Found, Lookup
from cubek.service.metrics import Metrics
from cubek.service.pages import Pages
from cubek.service.state import ServiceState, log

_SHOWN_FAULTS = 3


def _fault(error: Any) -> str:
    if error["type"] == "json_invalid":
        return f"the body is not JSON: {error['ctx']['error']}"
    place = ".".join(str(part)[:50] for part in error["loc"][1:]) or error["loc"][0]
    return f"{place}: {error['msg'].removeprefix('Value error, ')}"


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        status, reason = 422, "; ".join(map(_fault, error.errors()[:_SHOWN_FAULTS]))
    elif isinstance(error, InputError) and not isinstance(error, UnusableDatabaseError):
        status, reason = 422, str(error)
    else:
        log.error("%s", error)
        status, reason = 503, "the service cannot use its database; its log says why"
    # As ASCII, since a reason may quote text that has no UTF-8.
    return Response(json.dumps({"detail": reason}), status, media_type="application/json")


class _LookupRoute(APIRoute):
    """It skips FastAPI's resolving of parameters, which takes as long as the lookup."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Any]]:
        usual = super().get_route_handler()

        async def handle(request: Request) -> Any:
            try:
                body = Lookup.model_validate(await request.json())
            except (ValueError, RecursionError, ClientDisconnect):
                return await usual(request)  # which refuses it as any route would
            return await self.endpoint(body)

        return handle


async def healthz() -> dict[str, str]:
    """The one route that needs no token."""
    return {"status": "ok"}


def create_app(state: ServiceState, tokens: Tokens) -> ASGIApp:
    app = FastAPI(
        title="cubek-tune",
        version=version("cubek-tune"),
        docs_url=None,  # those pages load their scripts from other hosts
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"model": Failure, "description": "Refused; `detail` says why."}},
        exception_handlers={RequestValidationError: _refuse, CubekError: _refuse},
    )
    table, pages, metrics = state.table, Pages(state), Metrics(state)

    app.head("/healthz", include_in_schema=False)(healthz)
    app.get("/healthz", openapi_extra={"security": []})(healthz)
    quick: dict[str, Any] = {"route_class_override": _LookupRoute, "response_model": Found}
    app.router.add_api_route("/v1/lookup", table.lookup, methods=["POST"], **quick)
    app.get("/v1/table", responses={304: {"description": "The ETag is current."}})(table.download)
    app.get("/v1/versions")(table.recent)
    app.put("/v1/versions/held")(table.hold)
    app.post("/v1/jobs")(state.jobs.submit)
    app.get("/v1/jobs")(state.jobs.recent)
    app.get("/v1/jobs/{id}")(state.jobs.status)
    app.delete("/v1/jobs/{id}")(state.jobs.cancel)
    app.post("/v1/misses")(state.misses.record)
    app.get("/v1/misses")(state.misses.most_frequent)
    app.get("/v1/workers")(state.roster.workers)
    app.post("/v1/leases")(state.leases.take)
    app.post("/v1/leases/{id}/heartbeat", status_code=204)(state.leases.renew)
    app.post("/v1/leases/{id}/end", status_code=204)(state.leases.end)
    app.get("/", response_class=HTMLResponse)(pages.report)
    app.get("/fleet", response_class=HTMLResponse)(pages.fleet)
    app.get("/metrics", response_class=PlainTextResponse)(metrics.scrape)

    def describe() -> dict[str, Any]:
        schema = FastAPI.openapi(app)
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return schema | {"security": [{"token": []}]}

    app.openapi = describe  # type: ignore[method-assign]
    return metrics.timing(gate(app, tokens))
