"""Prometheus metrics."""

import time
from collections import Counter
from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cubek.core.errors import CubekError
from cubek.db.schema import MissRow
from cubek.service import leases
from cubek.service.state import ServiceState


def _gauge(name: str, meaning: str, label: str, values: dict[str, int]) -> Metric:
    gauge = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in sorted(values.items()):
        gauge.add_metric([key], value)
    return gauge


class Metrics(Collector):
    def __init__(self, state: ServiceState) -> None:
        self._keeper = state
        self.registry = prometheus.CollectorRegistry()
        self.registry.register(self)
        prometheus.ProcessCollector(registry=self.registry)
        self.requests = prometheus.Histogram(
            "cubek_request_seconds",
            "Requests, by how long they took.",
            ["route", "status"],
            buckets=(0.001, 0.01, 0.1, 1, 10),
            registry=self.registry,
        )

    def collect(self) -> Iterator[Metric]:
        stamp, table = self._keeper.table.served
        yield GaugeMetricFamily("cubek_table_version", "The version served.", stamp.version)
        yield GaugeMetricFamily("cubek_table_entries", "Its entries.", len(table))
        try:
            queue = list(self._of_the_queue())
        except CubekError:  # an outage is when the rest are most wanted
            queue = []
        yield GaugeMetricFamily("cubek_database_up", "Whether the database answers.", bool(queue))
        yield from queue

    def _of_the_queue(self) -> Iterator[Metric]:
        with self._keeper.records.reading() as connection:
            tasks = leases.count_by_state(connection)
            workers = Counter(w.device for w in self._keeper.leases.workers(connection) if w.alive)
            waiting = connection.scalar(select(func.count()).where(~MissRow.queued))
        yield _gauge("cubek_tasks", "Tasks in each state.", "state", tasks)
        yield _gauge("cubek_workers", "Live workers of each device model.", "device", workers)
        yield GaugeMetricFamily("cubek_misses_waiting", "Misses not yet queued.", waiting)


class Timed:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._requests = app, metrics.requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status = time.perf_counter(), 500

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watch)
        finally:
            # The route's pattern, never the path: a client could make endless series of those.
            route = getattr(scope.get("route"), "path", "none")
            self._requests.labels(route, status).observe(time.perf_counter() - start)
