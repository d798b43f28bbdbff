"""`cubek-tune serve`, `worker` and `rollback`."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from cubek.autotune.sweep.tuner import DEFAULT_TRIALS
from cubek.autotune.workers.local_executor import share_imports
from cubek.cli import app, display
from cubek.core.errors import CubekError, InputError
from cubek.kernels.discovery import find_devices
from cubek.runtime.sources.service.client import Service

DEFAULT_PORT = 8417

Server = Annotated[str, typer.Option(metavar="URL", envvar="CUBEK_SERVER", help="The service.")]


@contextmanager
def _service_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise CubekError(
            f'{error.name} is not installed; from a checkout, run `pip install ".[service]"`'
        ) from None


def serve_command(
    host: Annotated[str, typer.Option(help="Any but loopback needs $CUBEK_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = DEFAULT_PORT,
    tls_cert: Annotated[Path | None, typer.Option(help="Serve HTTPS with this PEM file.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its key, if that is apart.")] = None,
    device: Annotated[
        str, typer.Option(help="Those with a local worker: auto, cpu, cuda:N or none.")
    ] = "auto",
    lease: Annotated[
        str, typer.Option(metavar="TIME", help="A worker silent for this long loses its task.")
    ] = "30s",
    miss_calls: Annotated[int, typer.Option(help="Queue a miss once it has this many calls.")] = 1,
    miss_trials: Annotated[int, typer.Option(help="For each miss.")] = DEFAULT_TRIALS,
    db: app.Db = None,
) -> None:
    """Serve the table over HTTP, and tune what is asked for or missed."""
    with _service_extra():
        from cubek.db.store import Store
        from cubek.service import server
        from cubek.service.leases import Policy
        from cubek.service.messages import MAX_CALLS, MAX_TRIALS
        from cubek.service.state import ServiceState

    if not 1 <= miss_calls <= MAX_CALLS:
        raise InputError(f"--miss-calls is {miss_calls}; give 1 to {MAX_CALLS:,}")
    if not 1 <= miss_trials <= MAX_TRIALS:
        raise InputError(f"--miss-trials is {miss_trials}; give 1 to {MAX_TRIALS:,}")
    if (lease_s := app.parse_duration("--lease", lease)) < 1:
        raise InputError(f"--lease is {lease}; give 1s or more")
    policy = Policy(lease_s, miss_calls, miss_trials)
    if tls_key and not tls_cert:
        raise InputError("--tls-key needs --tls-cert")
    address, tls = (host, port), (tls_cert, tls_key)
    devices = None if device.lower() == "none" else device
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    server.serve(lambda: ServiceState(Store(db), policy), address, tls, devices, display.say)


def _end_with_stdin() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def worker_command(
    server: Server,
    device: app.DeviceName = "auto",
    attached: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Tune a service's jobs on this machine's devices, until Ctrl-C."""
    with _service_extra():
        from cubek.service.worker import work

    service = Service(server)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        share_imports()
        if attached:
            threading.Thread(target=_end_with_stdin, daemon=True).start()
        work(service, find_devices(device, display.note), display.say)


def rollback_command(
    server: Server,
    version: Annotated[
        str | None,
        typer.Argument(help="A version to serve from now on, or `latest`. With none, list them."),
    ] = None,
    as_json: app.Json = False,
) -> None:
    """Have a service serve an earlier version of its table, or the latest again."""
    service = Service(server)
    if version is None:
        listed = service.call("GET", "versions")
    elif version.lower() == "latest":
        listed = service.call("PUT", "versions/held", {"version": None})
    elif version.isdecimal() and len(version) < 10 and int(version):
        listed = service.call("PUT", "versions/held", {"version": int(version)})
    else:
        raise InputError(f"{version!r} is not a version; give a number from 1, or `latest`")
    if as_json:
        return display.print_json(listed)
    rows = (
        (
            *(each["version"], each["entries"], each["changed"]),
            datetime.fromtimestamp(each["created_at"]).isoformat(" ", "seconds"),
            "served, held" if each["held"] else "served" * (each["version"] == listed["served"]),
        )
        for each in listed["versions"]
    )
    display.print_table((">version", ">entries", ">changed", "made", ""), rows)
