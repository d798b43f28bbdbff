"""The process that is Ray's driver, and the only one of a coordinator's to import Ray.

Ray ends a driver outright when the head or the driver's own node dies, and cannot be
interrupted while it connects. Here that costs only this process, and Ray stops its actors.
"""

import logging
import os
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any


def _reason(error: BaseException) -> str:
    """Ray's messages run to many lines. A traceback has its cause last, and others first."""
    lines = [line.strip() for line in str(error).strip().splitlines()] or [type(error).__name__]
    if "Traceback" in str(error) or 'File "' in str(error):
        return lines[-1][:300]
    return lines[0].partition(". ")[0].rstrip(".")[:300]


class _Driver:
    def __init__(self) -> None:
        self._actors: dict[int, Any] = {}

    def connect(self, address: str) -> None:
        import ray

        from cubek.cluster.station import Station

        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        self._ray: Any = ray
        self._station: Any = ray.remote(Station)

    def nodes(self) -> list[tuple[str, str, int, int]]:
        return [
            (node["NodeID"], node["NodeName"], int(held.get("CPU", 0)), int(held.get("GPU", 0)))
            for node in self._ray.nodes()
            if node["Alive"] and (held := node["Resources"])
        ]

    def launch(self, actor: int, node: str, cpus: int, gpus: int) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self._actors[actor] = self._station.options(
            num_cpus=cpus,
            num_gpus=gpus,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            # A station that Ray restarted would have forgotten its problem and its turn.
            max_restarts=0,
            max_task_retries=0,
            max_concurrency=2,  # so that `close` can stop a trial
        ).remote()

    def call(self, actor: int, request: bytes) -> Any:
        return self._actors[actor].answer.remote(request).future()

    def kill(self, actor: int) -> None:
        if handle := self._actors.pop(actor, None):
            self._ray.kill(handle)


def main() -> None:
    connection, sending, driver = Connection(int(sys.argv[1])), threading.Lock(), _Driver()

    def reply(ticket: int, succeeded: bool, value: object) -> None:
        with sending, suppress(OSError):
            connection.send((ticket, succeeded, value))

    def relay(ticket: int, done: Future[bytes]) -> None:
        error = done.exception()
        reply(ticket, error is None, _reason(error) if error else done.result())

    while True:
        try:
            ticket, method, arguments = connection.recv()
        except (EOFError, OSError):
            os._exit(0)  # Ray's own shutdown waits on a head that may be gone
        try:
            value = getattr(driver, method)(*arguments)
        except Exception as error:
            reply(ticket, False, _reason(error))
        else:
            if isinstance(value, Future):
                value.add_done_callback(partial(relay, ticket))
            else:
                reply(ticket, True, value)


if __name__ == "__main__":
    main()
