"""The HTTP application."""

from importlib.metadata import version
from typing import Any

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse

from cubek.core.errors import CubekError, InputError
from cubek.db.errors import UnusableDatabaseError
from cubek.service import routes
from cubek.service.access import Gate, Tokens, refusal
from cubek.service.limits import RefusedError
from cubek.service.messages import Failure, Health
from cubek.service.metrics import Metrics, Timed
from cubek.service.pages import add_pages
from cubek.service.state import ServiceState, log

_SHOWN_FAULTS = 3


def _fault(error: Any) -> str:
    if error["type"] == "json_invalid":
        return f"the body is not JSON: {error['ctx']['error']}"
    place = ".".join(str(part)[:50] for part in error["loc"][1:]) or error["loc"][0]
    return f"{place}: {error['msg'].removeprefix('Value error, ')}"


async def _malformed(request: Request, error: Any) -> Response:
    return refusal(422, "; ".join(map(_fault, error.errors()[:_SHOWN_FAULTS])))


async def _refused(request: Request, error: Exception) -> Response:
    if isinstance(error, RefusedError):
        return refusal(error.status, str(error))
    if isinstance(error, InputError) and not isinstance(error, UnusableDatabaseError):
        return refusal(422, str(error))
    log.error("%s", error)
    return refusal(503, "the service cannot use its database; its log says why")


def create_app(state: ServiceState, tokens: Tokens) -> FastAPI:
    app = FastAPI(
        title="cubek-tune",
        version=version("cubek-tune"),
        docs_url=None,  # those pages load their scripts from other hosts
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"model": Failure, "description": "Refused; `detail` says why."}},
        exception_handlers={RequestValidationError: _malformed, CubekError: _refused},
    )
    metrics = Metrics(state)

    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz", openapi_extra={"security": []})
    async def healthz() -> Health:
        """The one route that needs no token."""
        return Health()

    routes.add_table_routes(app.router, state)
    routes.add_job_routes(app.router, state)
    routes.add_worker_routes(app.router, state)
    add_pages(app.router, state)

    @app.get("/metrics", response_class=PlainTextResponse)
    def prometheus_metrics() -> Response:
        text = prometheus.generate_latest(metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    schema = app.openapi()
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"token": []}]
    app.add_middleware(Gate, tokens=tokens)
    app.add_middleware(Timed, metrics=metrics)
    return app
