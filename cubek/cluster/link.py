"""The coordinator's line to a Ray cluster, through the process of `driver.py`."""

import itertools
import os
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing import Pipe
from typing import Any, NamedTuple

import psutil

from cubek.autotune.interfaces import DeviceLostError, NoDeviceError
from cubek.autotune.workers.fork_server import same_imports
from cubek.core.errors import CubekError, InputError

_CONNECT_TIMEOUT_S = 90.0
_DIAL_TIMEOUT_S = 10.0
_HEAD_TIMEOUT_S = 90.0  # longer than Ray's own wait for a head that restarts
_DRIVER = "cubek.cluster.driver"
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
        self._connection, theirs = Pipe()
        with theirs:
            self._driver = subprocess.Popen(
                [sys.executable, "-P", "-m", _DRIVER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # Ray keeps a driver's log with the cluster's
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the coordinator, which has actors to stop first
                env=os.environ | same_imports(),
            )
        self._numbers = itertools.count()
        self._waiting: dict[int, Future[Any]] = {}
        self._sending, self._changing = threading.Lock(), threading.Lock()
        self._lost = False
        self._reader = threading.Thread(target=self._read, name="cubek-ray", daemon=True)
        self._reader.start()
        try:
            self._ask("connect", address).result(_CONNECT_TIMEOUT_S)
        except (DeviceLostError, NoDeviceError, TimeoutError) as error:
            self.close()
            cause = str(error) or f"no answer within {_CONNECT_TIMEOUT_S:.0f} s"
            raise CubekError(
                f"cannot join the Ray cluster at {address}: {cause.rstrip('.')}; this machine must "
                "be one of its nodes, with its token and the same versions of Ray and Python"
            ) from None
        except BaseException:
            self.close()
            raise

    def _ask(self, method: str, *arguments: object) -> Future[Any]:
        ticket, answer = next(self._numbers), Future[Any]()
        with self._changing:
            if self._lost:
                answer.set_exception(NoDeviceError(_HEAD_LOST))
                return answer
            self._waiting[ticket] = answer
        with self._sending, suppress(OSError):  # the reader sees the end too, and answers
            self._connection.send((ticket, method, arguments))
        return answer

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                ticket, succeeded, value = self._connection.recv()
                answer = self._waiting.pop(ticket)
                if succeeded:
                    answer.set_result(value)
                else:
                    answer.set_exception(DeviceLostError(value))
        with self._changing:
            self._lost = True
        for answer in self._waiting.values():
            answer.set_exception(NoDeviceError(_HEAD_LOST))

    def _ask_the_head(self, method: str, *arguments: object) -> Any:
        try:
            return self._ask(method, *arguments).result(_HEAD_TIMEOUT_S)
        except (DeviceLostError, TimeoutError) as error:
            cause = str(error) or "no answer"
            raise NoDeviceError(f"the Ray cluster's head failed: {cause}") from None

    def nodes(self) -> list[Node]:
        """Those that are alive."""
        return [Node(*each) for each in self._ask_the_head("nodes")]

    def launch(self, node: Node, cpus: int, gpus: int) -> int:
        """Ask for an actor that hosts a `Station`, and return its number."""
        self._ask_the_head("launch", actor := next(self._numbers), node.id, cpus, gpus)
        return actor

    def call(self, actor: int, request: bytes) -> Future[bytes]:
        """The future raises DeviceLostError if the actor dies, or has died."""
        return self._ask("call", actor, request)

    def kill(self, actor: int) -> None:
        self._ask("kill", actor)

    def close(self) -> None:
        """Ray ends the actors of a driver that has gone."""
        self._driver.kill()
        self._driver.wait()
        self._reader.join()
        with self._sending:
            self._connection.close()
