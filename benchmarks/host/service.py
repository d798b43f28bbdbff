"""What a service on loopback can answer, beside its own /healthz. Its entries are made up.

    python -m benchmarks.host.service [--entries 100000] [--clients 64] [--db EMPTY_DATABASE]

Each client has a connection of its own, and sends its next request when the last is answered.
The kinds of request take turns, and each figure is the median over the rounds.
"""

import argparse
import asyncio
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.host.large_table import made_up, shapes
from cubek import Table
from cubek.cli.display import print_table
from cubek.core.codec import encode
from cubek.core.hardware import Origin
from cubek.core.trial import State, Trial
from cubek.db.store import Store, write_result

TOKEN = "benchmark"
ROUNDS, ROUND_S = 3, 3.0
MISSES_A_REPORT = 20
HEALTH = "GET /healthz"

Requests = Callable[[int], bytes]  # the next one, for a client's number


def request(line: str, body: object = None, extra: str = "") -> bytes:
    content = b"" if body is None else json.dumps(encode(body)).encode()
    headers = f"Host: localhost\r\nAuthorization: Bearer {TOKEN}\r\n{extra}"
    return f"{line} HTTP/1.1\r\n{headers}Content-Length: {len(content)}\r\n\r\n".encode() + content


def in_turn(prepared: list[bytes]) -> Requests:
    endless = cycle(prepared)
    return lambda _: next(endless)


async def load(port: int, clients: int, requests: Requests, statuses: Counter[int]) -> list[float]:
    """Each request's seconds. httpx would be slower than the server that it is to measure."""
    took: list[float] = []

    async def client(number: int) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (start := time.perf_counter()) < deadline:
            writer.write(requests(number))
            head = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"content-length: (\d+)", head)
            await reader.readexactly(int(length[1]) if length else 0)
            statuses[int(head[9:12])] += 1
            took.append(time.perf_counter() - start)
        writer.close()

    deadline = time.perf_counter() + ROUND_S
    await asyncio.gather(*map(client, range(clients)))
    return took


@contextmanager
def serving(location: str, what: str) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    command = [sys.executable, "-m", "cubek.cli.tune", "serve", "--db", location]
    command += ["--port=0", "--device=none", "--lease=1h", f"--miss-calls={2**53}"]
    start, environment = time.perf_counter(), os.environ | {"CUBEK_TOKEN": TOKEN}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            assert server.stderr is not None
            url = server.stderr.readline().split()[-1]
            headers = {"Authorization": f"Bearer {TOKEN}"}
            with httpx.Client(base_url=url, headers=headers, timeout=600, trust_env=False) as http:
                http.get("/healthz").raise_for_status()
                print(f"{what}: {time.perf_counter() - start:.1f} s")
                yield http, psutil.Process(server.pid)
        finally:
            server.terminate()


def post(http: httpx.Client, path: str, **body: object) -> Any:
    answer = http.post(path, json=encode(body)).raise_for_status()
    return answer.content and answer.json()


def kinds(http: httpx.Client, table: Table, clients: int) -> dict[str, Requests]:
    (hardware,), sample = table.devices.values(), table.entries[0]
    card = replace(hardware, origin=Origin.SIMULATED)
    worker = {"name": "", "hardware": card, "toolchain": sample.toolchain}
    post(http, "/v1/jobs", problems=list(islice(shapes(seed=4), clients)))
    leases = [post(http, "/v1/leases", worker=f"w{n}", **worker)["id"] for n in range(clients)]
    times_us = (50.0,) * 20
    trial = Trial(sample.finalists[0].blueprint, State.OK, "", times_us, times_us)
    beats = [request(f"POST /v1/leases/{each}/heartbeat", {"trial": trial}) for each in leases]
    idle = [request("POST /v1/leases", {"worker": f"i{n}", **worker}) for n in range(clients)]
    tuned = [entry.problem for entry in table.entries]
    random.Random(0).shuffle(tuned)
    new, missed = shapes(seed=2), list(islice(shapes(seed=3), 2000))
    misses = [{"device": card.id, "problem": each, "calls": 1} for each in missed]
    reports = [misses[at : at + MISSES_A_REPORT] for at in range(0, len(misses), MISSES_A_REPORT)]
    etag = http.get("/v1/table").headers["ETag"]
    return {
        HEALTH: in_turn([request(HEALTH)]),
        "lookup, tuned shapes": in_turn(
            [request("POST /v1/lookup", {"problem": p}) for p in tuned]
        ),
        "lookup, 500 untuned shapes": in_turn(
            [request("POST /v1/lookup", {"problem": p}) for p in missed[:500]]
        ),
        "lookup, always a new shape": lambda _: request("POST /v1/lookup", {"problem": next(new)}),
        "table, unchanged": in_turn([request("GET /v1/table", extra=f"If-None-Match: {etag}\r\n")]),
        "a worker's trial": beats.__getitem__,
        "an idle worker's question": idle.__getitem__,
        f"a report of {MISSES_A_REPORT} misses": in_turn(
            [request("POST /v1/misses", {"misses": each}) for each in reports]
        ),
    }


def measure_rates(http: httpx.Client, table: Table, clients: int) -> Counter[int]:
    statuses: Counter[int] = Counter()
    rates: dict[str, list[float]] = defaultdict(list)
    waits: dict[str, list[float]] = defaultdict(list)
    prepared = kinds(http, table, clients)
    for _ in range(ROUNDS):
        for kind, requests in prepared.items():
            start = time.perf_counter()
            took = asyncio.run(load(http.base_url.port or 0, clients, requests, statuses))
            rates[kind].append(len(took) / (time.perf_counter() - start))
            waits[kind] += took
    health = statistics.median(rates[HEALTH])
    rows = (
        (
            *(kind, f"{(rate := statistics.median(each)):,.0f}", f"{rate / health:.2f}x"),
            f"{statistics.quantiles(waits[kind], n=100)[-1] * 1e3:,.0f}",
        )
        for kind, each in rates.items()
    )
    print_table(("request", ">a second", ">/ healthz", ">p99 ms"), rows)
    return statuses


def measure_a_new_version(http: httpx.Client, store: Store, table: Table) -> None:
    def version() -> int:
        return int(http.get("/v1/versions?limit=1").json()["served"])

    before, start = version(), time.perf_counter()
    store.put_result(replace(table.entries[0], trials=33))
    while version() == before:
        time.sleep(0.05)
    print(f"from a new result to a new version: {time.perf_counter() - start:.1f} s")
    for which in ("first", "next"):
        start = time.perf_counter()
        with http.stream("GET", "/v1/table") as answer:
            size = sum(map(len, answer.raise_for_status().iter_raw()))
        print(f"its {which} download: {size / 2**20:.1f} MiB, {time.perf_counter() - start:.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=100_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--db", help="an empty database; a temporary SQLite file by default")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        store = Store(location := given.db or str(Path(folder, "tuning.db")))
        if store.table():
            parser.error("--db has results, and made-up ones must not join them")
        table = made_up(given.entries)
        store.add_device(*table.devices.values())
        with store.database.transaction(write=True) as connection:
            for entry in table.entries:
                write_result(connection, entry)
        with serving(location, "first start, which makes version 1"):
            pass
        with serving(location, "a later start") as (http, server):
            statuses = measure_rates(http, table, given.clients)
            measure_a_new_version(http, store, table)
            print(f"the server's memory: {server.memory_info().rss / 2**20:,.0f} MiB")
    errors = sum(count for status, count in statuses.items() if status >= 400)
    print(f"{errors} errors in {statuses.total():,} requests")


if __name__ == "__main__":
    main()
