"""Prometheus metrics."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cubek.core.errors import CubekError
from cubek.db.schema import MissRow, TaskRow
from cubek.service.records import TaskState
from cubek.service.state import ServiceState

_BUCKETS_S = (0.001, 0.01, 0.1, 1, 10)


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, int]) -> Metric:
    gauge = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in sorted(values.items()):
        gauge.add_metric([key], value)
    return gauge


class Metrics(Collector):
    def __init__(self, state: ServiceState) -> None:
        self._state, self._registry = state, prometheus.CollectorRegistry()
        self._registry.register(self)
        prometheus.ProcessCollector(registry=self._registry)
        about = "cubek_request_seconds", "Requests, by how long they took.", ["route", "status"]
        self._requests = prometheus.Histogram(*about, buckets=_BUCKETS_S, registry=self._registry)

    def scrape(self) -> Response:
        text = prometheus.generate_latest(self._registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    def collect(self) -> Iterator[Metric]:
        stamp, table = self._state.table.served
        yield GaugeMetricFamily("cubek_table_version", "The version served.", stamp.version)
        yield GaugeMetricFamily("cubek_table_entries", "Its entries.", len(table))
        try:
            queue = list(self._of_the_queue())
        except CubekError:  # an outage is when the rest are most wanted
            queue = []
        yield GaugeMetricFamily("cubek_database_up", "Whether the database answers.", bool(queue))
        yield from queue

    def _of_the_queue(self) -> Iterator[Metric]:
        rows = self._state.records.rows
        counts = dict(rows(select(TaskRow.state, func.count()).group_by(TaskRow.state)))
        tasks = {state.value: counts.get(state, 0) for state in TaskState}
        yield _gauge("cubek_tasks", "Tasks in each state.", "state", tasks)
        workers = Counter(worker.device for worker in self._state.roster.live())
        yield _gauge("cubek_workers", "Live workers of each device model.", "device", workers)
        ((waiting,),) = rows(select(func.count()).where(~MissRow.queued))
        yield GaugeMetricFamily("cubek_misses_waiting", "Misses not yet queued.", waiting)

    def timing(self, app: ASGIApp) -> ASGIApp:
        async def timed(scope: Scope, receive: Receive, send: Send) -> None:
            start, status = time.perf_counter(), 500

            async def watch(message: Message) -> None:
                nonlocal status
                status = message.get("status", status)
                await send(message)

            try:
                await app(scope, receive, watch)
            finally:
                # The route's pattern, never the path: a client could make endless series of those.
                route = getattr(scope.get("route"), "path", "none")
                self._requests.labels(route, status).observe(time.perf_counter() - start)

        return timed
