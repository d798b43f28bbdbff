"""Listening, and keeping this machine's own workers alive."""

import gc
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import uvicorn

from cubek.autotune.worker import same_imports
from cubek.core.errors import InputError
from cubek.service.access import Tokens, is_loopback
from cubek.service.app import create_app
from cubek.service.keeper import Keeper, log

_BAD_INPUT = 2  # the exit status that no restart would change
_RESTART_S = 2.0
_FAREWELL_S = 10.0
_KEEP_ALIVE_S = 30  # longer than a worker's silences


def listen(host: str, port: int, tokens: Tokens) -> socket.socket:
    if not (tokens or is_loopback(host)):
        raise InputError(
            f"will not listen on {host!r} with no token, as anyone could then queue work and "
            "replace winners; set CUBEK_TOKEN, or leave --host at 127.0.0.1"
        )
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=4096)
    except (OSError, TypeError) as error:  # the second is a name that has no encoding
        raise InputError(
            f"cannot listen on {host} port {port}: {error}; choose another --host or --port"
        ) from None


def url_of(listener: socket.socket) -> str:
    """As this machine reaches it."""
    host, port, *_ = listener.getsockname()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def _local_workers(url: str, devices: str) -> Iterator[None]:
    """In a process of their own, so that the service outlives whatever tuning does to it."""
    command = [sys.executable, "-P", "-m", "cubek.cli.tune", "worker", "--server", url]
    command += [f"--device={devices}", "--attached"]
    environment = os.environ | same_imports()
    # They end when this pipe closes, as it does even at `kill -9`.
    theirs, ours = os.pipe()
    stop = threading.Event()

    def supervise() -> None:
        while not stop.is_set():
            status = subprocess.call(command, stdin=theirs, env=environment, process_group=0)
            if status == _BAD_INPUT:
                return log.error("no local worker runs; jobs wait for `cubek-tune worker`")
            if not stop.wait(_RESTART_S):
                log.warning("the local workers ended with status %d, and start again", status)

    thread = threading.Thread(target=supervise, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        os.close(ours)
        thread.join(_FAREWELL_S)


def serve(keeper: Keeper, listener: socket.socket, tokens: Tokens, devices: str | None) -> None:
    """Until Ctrl-C or SIGTERM."""
    config = uvicorn.Config(
        create_app(keeper, tokens),
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws="none",
        lifespan="off",
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=int(_FAREWELL_S),
    )
    server = uvicorn.Server(config)
    # Off the main thread, so that it still answers while the workers give their tasks back.
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    gc.freeze()  # or each full collection would walk the whole table
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with keeper.doing_chores():
        thread.start()
        with suppress(KeyboardInterrupt), ExitStack() as stack:
            if devices:
                stack.enter_context(_local_workers(url_of(listener), devices))
            signal.pause()
        server.should_exit = True
        thread.join()
