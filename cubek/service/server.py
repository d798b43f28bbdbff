"""Listening, and keeping this machine's own workers alive."""

import gc
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from cubek.autotune.workers.fork_server import same_imports
from cubek.core.errors import InputError
from cubek.runtime.sources.service import tokens
from cubek.service.access import Role, read_tokens
from cubek.service.app import create_app
from cubek.service.state import ServiceState, log

_BAD_INPUT = 2  # the exit status that no restart would change
_RESTART_S = 2.0
_FAREWELL_S = 10.0
_KEEP_ALIVE_S = 30  # longer than a worker's silences


Tls = tuple[Path | None, Path | None]  # a certificate, and its key if that is in another file


@contextmanager
def listening(host: str, port: int, *, is_private: bool) -> Iterator[socket.socket]:
    """A client that connects before the first answer must already know to send its token."""
    if is_private and not tokens.is_loopback(host):
        raise InputError(
            f"will not listen on {host!r} with no token that other hosts could send; set "
            "CUBEK_TOKEN, or leave --host at 127.0.0.1"
        )
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except (OSError, TypeError) as error:  # the second is a name that has no encoding
        raise InputError(
            f"cannot listen on {host} port {port}: {error}; choose another --host or --port"
        ) from None
    # The claim ends before the port is free.
    with listener, tokens.claiming(listener.getsockname()[:2]) if is_private else nullcontext():
        yield listener


@contextmanager
def answering(app: ASGIApp, listener: socket.socket, tls: Tls = (None, None)) -> Iterator[str]:
    """Yields the URL that this machine reaches it at."""
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws="none",
        lifespan="off",
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=int(_FAREWELL_S),
        ssl_certfile=tls[0],
        ssl_keyfile=tls[1],
    )
    try:
        config.load()
    except OSError as error:
        raise InputError(
            f"--tls-cert and --tls-key must be a certificate and its key, in PEM files ({error})"
        ) from None
    server = uvicorn.Server(config)
    # Off the main thread, so that it still answers while the workers give their tasks back.
    thread = threading.Thread(target=server.run, args=[[listener.dup()]], daemon=True)
    host, port, *_ = listener.getsockname()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    thread.start()
    try:
        yield f"{'https' if tls[0] else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    finally:
        server.should_exit = True
        thread.join()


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


def serve(
    new_state: Callable[[], ServiceState],
    address: tokens.Address,
    tls: Tls,
    devices: str | None,
    tell: Callable[[str], None],
) -> None:
    """Until Ctrl-C or SIGTERM."""
    asked = dict(read_tokens())
    is_private = Role.WRITE not in asked
    if is_private:
        asked[Role.WRITE] = tokens.make_private()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        listener = stack.enter_context(listening(*address, is_private=is_private))
        app = create_app(state := new_state(), asked)  # which is slow, with a large table
        gc.freeze()  # or each full collection would walk the whole table
        stack.enter_context(state.doing_chores())
        url = stack.enter_context(answering(app, listener, tls))
        (stamp, table), store = state.table.served, state.records.store.database.name
        tell(f"serving version {stamp.version} ({len(table):,} entries) of {store} at {url}")
        if is_private:
            tell(f"its token is in {tokens.private_file()}, where your own clients find it")
        if devices:
            # A port of their own: a certificate seldom names loopback, and --host may not be it.
            inner = stack.enter_context(listening("127.0.0.1", 0, is_private=is_private))
            stack.enter_context(_local_workers(stack.enter_context(answering(app, inner)), devices))
        signal.pause()
