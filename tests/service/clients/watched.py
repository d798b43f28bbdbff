"""The real service, behind a front that notes each request and can fail as a proxy would."""

import asyncio
import json
import threading
from collections import Counter
from contextlib import ExitStack
from typing import NamedTuple

from starlette.responses import Response

from cubek.core.problem import problem_from_json
from cubek.runtime.dispatch import serving
from tests.autotune.watching import PATIENCE_S
from tests.lookup.made_up import GPU, result
from tests.service.running import service, shape


class Request(NamedTuple):
    method: str
    path: str
    body: bytes
    status: int


class Watched(ExitStack):
    def __init__(self, location):
        super().__init__()
        self.requests, self.packs = [], True
        self.faults = {}  # by method: a status, or an ASGI application
        self.closing = threading.Event()
        self.start(location)

    def start(self, location, port=0):
        self.closing.clear()
        self.client = self.enter_context(service(location, port=port, front=self._front))
        self.url, self.port = self.client.url, self.client.base_url.port
        self.callback(self.closing.set)

    def stop(self):
        self.close()
        self.client.stopping.join()

    def publish(self, table=None):
        """With no table, the new version differs only in another device's entry."""
        store, current = self.client.state.records.store, self.client.state.table
        entries = table.entries if table else [result(shape(current.served.stamp.version))]
        for hardware in table.devices.values() if table else [GPU]:
            store.add_device(hardware)
        for entry in entries:
            store.put_result(entry)
        current.update()

    def statuses(self, method="GET"):
        return [request.status for request in self.requests if request.method == method]

    @property
    def batches(self):
        return [json.loads(each.body)["misses"] for each in self.requests if each.body]

    @property
    def misses(self):
        known = self.client.ask("GET", "misses")
        return Counter({(m["device"], problem_from_json(m["problem"])): m["calls"] for m in known})

    def _front(self, app):
        async def front(scope, receive, send):
            headers, path, body = dict(scope["headers"]), scope["path"], bytearray()
            if b"httpx" in headers.get(b"user-agent", b""):  # the test's own
                return await app(scope, receive, send)

            async def hear():
                body.extend((message := await receive()).get("body", b""))
                return message

            async def tell(message):
                if "status" in message:
                    request = Request(scope["method"], path, bytes(body), message["status"])
                    self.requests.append(request)
                await send(message)

            if not self.packs:
                headers.pop(b"accept-encoding", None)
            scope |= {"path": path.removeprefix("/tune"), "headers": list(headers.items())}
            fault = self.faults.get(scope["method"])
            answer = Response(b'{"detail": "planted"}', fault) if isinstance(fault, int) else fault
            await (answer or app)(scope | {"closing": self.closing}, hear, tell)

        return front


async def hang(scope, receive, send):
    while not scope["closing"].is_set():
        await asyncio.sleep(0.01)


async def drip(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    while not scope["closing"].is_set():
        await send({"type": "http.response.body", "body": b"x", "more_body": True})
        await asyncio.sleep(0.01)


def table_of_bytes(body, version=9, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return Response(body, 200, {"Cubek-Table-Version": str(version), "ETag": '"planted"'} | named)


def report_now():
    serving.current.subscription._reporter.run_now(PATIENCE_S)
