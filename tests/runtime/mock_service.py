"""The service's routes for clients, on loopback, with ways to misbehave."""

import gzip
import json
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

import pytest

import cubek
from cubek import Table
from cubek.core.problem import problem_from_json

# A generous bound on what takes milliseconds.
PATIENCE_S = 60


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    status: int


class MockService(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies, self.current, self.requests = {}, 0, []
        self.misses, self.batches = Counter(), []
        self.token, self.packs, self.store = None, True, "first"
        self.faults = {}  # by method: a status, or a function of the handler
        self.closing = threading.Event()
        self.publish(Table())
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def publish(self, table):
        self.current = len(self.bodies) + 1
        is_text = isinstance(table, bytes)
        self.bodies[self.current] = table if is_text else json.dumps(table.to_json()).encode()
        return self.current

    def statuses(self, method="GET"):
        return [request.status for request in self.requests if request.method == method]

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, status, body=b"", headers=()):
        self.server.requests.append(Request(self.command, self.path, dict(self.headers), status))
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            self.send_header(name, str(value))
        with suppress(OSError):
            self.end_headers()
            self.wfile.write(body)

    def is_turned_away(self):
        fault, token = self.server.faults.get(self.command), self.server.token
        if callable(fault):
            fault(self)
        elif fault:
            self.answer(fault, {"detail": "as the test asked"})
        elif token and (given := self.headers["Authorization"]) != f"Bearer {token}":
            self.answer(401, {"detail": f"{given} is wrong"})
        else:
            return False
        return True

    def do_GET(self):
        if self.is_turned_away():
            return
        service = self.server
        version = int(parse_qs(urlsplit(self.path).query).get("version", [service.current])[0])
        if version not in service.bodies:
            return self.answer(404, {"detail": "no such version"})
        body = service.bodies[version]
        headers = {"ETag": f'"{service.store}-{hash(body)}"', "Cubek-Table-Version": version}
        if self.headers["If-None-Match"] == headers["ETag"]:
            return self.answer(304, b"", headers)
        if service.packs and "gzip" in self.headers["Accept-Encoding"]:
            body, headers["Content-Encoding"] = gzip.compress(body), "gzip"
        self.answer(200, body, headers)

    def do_POST(self):
        misses = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["misses"]
        if self.is_turned_away():
            return
        self.server.batches.append(len(misses))
        for miss in misses:
            self.server.misses[miss["device"], problem_from_json(miss["problem"])] += miss["calls"]
        self.answer(200, {"accepted": len(misses), "refused": 0})


def hang(handler):
    handler.server.closing.wait()


def drip(handler):
    with suppress(OSError):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nSlow: ")
        while not handler.server.closing.wait(0.01):
            handler.wfile.write(b"x")


@pytest.fixture
def service(monkeypatch, tmp_path):
    """Copies of its tables go in `tmp_path`, and compiled kernels in the usual cache."""
    from cubek.runtime.remote import copies, subscription

    monkeypatch.setattr(copies, "cache_folder", lambda: tmp_path)
    for deadline in ("START_S", "_FLUSH_S"):  # a busy machine is not an outage
        monkeypatch.setattr(subscription, deadline, PATIENCE_S)
    monkeypatch.delenv("CUBEK_TOKEN", raising=False)
    mock = MockService()
    yield mock
    cubek.use(Table())
    mock.close()


def report_now():
    from cubek.runtime.dispatch import serving

    serving.current.subscription._reporter.chore.run_now(PATIENCE_S)
