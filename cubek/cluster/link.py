"""The coordinator's line to a Ray cluster, through a process that is Ray's driver.

Ray ends a driver outright when the head or the driver's own node dies, and cannot be
interrupted while it connects. Here that costs only that process, and Ray stops its actors.
"""

import logging
import os
import re
import socket
import subprocess
import sys
import threading
import uuid
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

import psutil

from cubek.autotune.interfaces import DeviceLostError, NoDeviceError
from cubek.autotune.workers.fork_server import same_imports
from cubek.cluster.station import Station
from cubek.core.errors import CubekError, InputError

_DIAL_TIMEOUT_S = 10.0
_HEAD_TIMEOUT_S = 90  # longer than Ray's own wait for a head that restarts
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9a-fA-F:]+)\]|(?P<host>[\w.-]+)):(?P<port>[0-9]{1,5})")
_HEAD_LOST = "the connection to the Ray cluster was lost, with its head or with this machine's node"


class Node(NamedTuple):
    id: str
    name: str
    cpus: int
    gpus: int


def _joined_address() -> str:
    """Ray's own `auto` would take any user's cluster, which could then run code in this process."""
    folder, found = os.environ.get("RAY_TMPDIR", ""), []
    for process in psutil.process_iter(["name", "uids", "cmdline", "create_time"]):
        about = process.info
        if about["name"] == "raylet" and about["uids"] and about["uids"].real == os.getuid():
            line = " ".join(about["cmdline"] or ())
            if address := re.search(r"--gcs-address=(\S+)", line):
                found.append((f"--temp_dir={folder}" in line, about["create_time"], address[1]))
    if not found:
        raise CubekError(
            "--ray auto found no Ray node of yours on this machine; start one with `ray start`, "
            "or give the head's HOST:PORT"
        )
    return max(found)[2]  # the latest, and those in RAY_TMPDIR first


def _require_reachable(address: str) -> None:
    """Ray retries a closed port for minutes, and takes some addresses as a wish for a new head."""
    parts = _ADDRESS.fullmatch(address)
    if not parts or int(parts["port"]) > 65535:
        raise InputError(
            "--ray takes the head's HOST:PORT, as `ray start` printed it, or auto; "
            "run the sweep on one of the cluster's nodes, not through ray://"
        )
    try:
        place = parts["ipv6"] or parts["host"], int(parts["port"])
        socket.create_connection(place, _DIAL_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        raise CubekError(
            f"no Ray cluster answers at {address} ({getattr(error, 'strerror', None) or error}); "
            "check the address, or start one with `ray start --head`"
        ) from None


class RayLink:
    """Safe from any thread. Out of reach, all but `kill` and `close` raise NoDeviceError."""

    def __init__(self, address: str) -> None:
        if not find_spec("ray"):
            raise InputError("--ray needs Ray; from a checkout, run `pip install '.[ray]'`")
        if address == "auto":
            named = os.environ.get("RAY_ADDRESS", "")
            address = _joined_address() if named in ("", "auto") else named
        _require_reachable(address)
        self._line, theirs = socket.socketpair()
        with theirs:
            self._driver = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,  # Ray keeps a driver's log with the cluster's
                stderr=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C is for the coordinator, which has actors to stop first
                env=os.environ | same_imports(),
            )
        try:
            self._ask("connect", address)
        except (DeviceLostError, NoDeviceError, TimeoutError) as error:
            self.close()
            raise CubekError(
                f"cannot join the Ray cluster at {address}: {error}; this machine must be one of "
                "its nodes, with its token and the same versions of Ray and Python"
            ) from None

    def _ask(self, *request: object, timeout_s: float | None = _HEAD_TIMEOUT_S) -> Any:
        """Each request has a pipe of its own, so that any number can wait."""
        try:
            ours, theirs = Pipe()
            with ours:
                with theirs:
                    socket.send_fds(self._line, [b"."], [theirs.fileno()])
                ours.send(request)
                late = TimeoutError(f"no answer within {timeout_s} s")
                answer = ours.recv() if ours.poll(timeout_s) else late
        except (EOFError, OSError):
            raise NoDeviceError(_HEAD_LOST) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _ask_the_head(self, *request: object) -> Any:
        try:
            return self._ask(*request)
        except (DeviceLostError, TimeoutError) as error:
            raise NoDeviceError(f"the Ray cluster's head failed: {error}") from None

    def nodes(self) -> list[Node]:
        """Those that are alive."""
        return [Node(*each) for each in self._ask_the_head("nodes")]

    def launch(self, node: Node, cpus: int, gpus: int) -> str:
        """Ask for an actor that hosts a `Station`, and return its name."""
        self._ask_the_head("launch", actor := uuid.uuid4().hex, node.id, cpus, gpus)
        return actor

    def call(self, actor: str, request: bytes, timeout_s: float | None) -> Any:
        """Raises DeviceLostError if the actor dies, or has died."""
        return self._ask("call", actor, request, timeout_s=timeout_s)

    def kill(self, actor: str) -> None:
        with suppress(NoDeviceError):
            self._ask_the_head("kill", actor)

    def close(self) -> None:
        """Ray ends the actors of a driver that has gone."""
        self._driver.kill()
        self._driver.wait()
        self._line.close()


def _reason(error: Exception) -> str:
    """Ray's messages run to many lines. A traceback has its cause last, and others first."""
    lines = [line.strip() for line in str(error).strip().splitlines()] or [type(error).__name__]
    is_traceback = "Traceback" in str(error) or 'File "' in str(error)
    return (lines[-1] if is_traceback else lines[0].partition(". ")[0]).rstrip(".")[:300]


def _carry_out(ray: Any, actors: dict[str, Any], request: tuple[Any, ...]) -> object:
    match request:
        case "connect", address:
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        case ("nodes",):
            return [
                (node["NodeID"], node["NodeName"], int(held.get("CPU", 0)), int(held.get("GPU", 0)))
                for node in ray.nodes()
                if node["Alive"] and (held := node["Resources"])
            ]
        case "launch", actor, node, cpus, gpus:
            there = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
            placed = ray.remote(num_cpus=cpus, num_gpus=gpus, scheduling_strategy=there)(Station)
            # A station that Ray restarted would have forgotten its problem and its turn.
            # Its second thread is so that `close` can stop a trial.
            once = placed.options(max_restarts=0, max_task_retries=0, max_concurrency=2)
            actors[actor] = once.remote()
        case "call", actor, sent:
            return ray.get(actors[actor].answer.remote(sent))
        case "kill", actor if actor in actors:
            ray.kill(actors.pop(actor))
    return None


def _drive() -> None:
    """The driver's process, and the only one of a coordinator's to import Ray."""
    line, ray = socket.socket(fileno=sys.stdin.fileno()), import_module("ray")
    actors: dict[str, Any] = {}

    def answer(pipe: Connection) -> None:
        with suppress(OSError), pipe:  # the coordinator may have given up waiting
            try:
                pipe.send(_carry_out(ray, actors, pipe.recv()))
            except Exception as error:
                pipe.send(DeviceLostError(_reason(error)))

    while pipes := socket.recv_fds(line, 1, 1)[1]:
        threading.Thread(target=answer, args=[Connection(pipes[0])], daemon=True).start()
    os._exit(0)  # Ray's own shutdown waits on a head that may be gone


if __name__ == "__main__":
    _drive()
