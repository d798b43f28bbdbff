"""`cubek-tune exec`."""

import math
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from cubek.cli import display
from cubek.cli.results import StalePolicy, open_results
from cubek.core.errors import InputError
from cubek.runtime.intercept import children

Command = Annotated[
    list[str], typer.Argument(metavar="-- COMMAND...", help="The program and its arguments.")
]


def cannot_run(command: list[str], error: OSError | ValueError) -> InputError:
    return InputError(f"cannot run {command[0]!r}: {getattr(error, 'strerror', error)}")


def exec_command(
    command: Command,
    table: Annotated[
        str, typer.Option(metavar="PATH_OR_URL", help="A table, a bundle, a store or a service.")
    ],
    stale: StalePolicy = "vendor",
) -> None:
    """Run a program, and its children, with torch's products and convolutions served by a table."""
    try:
        variables = _variables(table, stale)
    except InputError:
        from cubek.runtime.dispatch.planner import is_disabled

        if not is_disabled():
            raise
        variables = {}  # the way out must work whatever has become of the table
    sys.stdout.flush()
    # Python ignores these, and a program would inherit that.
    before = {
        each: signal.signal(each, signal.SIG_DFL) for each in (signal.SIGPIPE, signal.SIGXFSZ)
    }
    try:
        os.execvpe(command[0], command, os.environ | variables)
    except (OSError, ValueError) as error:
        for each, handler in before.items():
            signal.signal(each, handler)
        raise cannot_run(command, error) from None


def _variables(source: str, stale: str) -> dict[str, str]:
    """Whatever is wrong with the table is said now, and not by each process that reads it."""
    from cubek.runtime.sources.service import client, fetcher

    options: dict[str, object] = {}
    if "://" not in source:
        source = str(Path(source).expanduser().absolute())  # the program may change folder
    if client.is_service(source):
        edition = fetcher.Fetcher(source).fetch(None, fetcher.START_S)
        if edition.fault:
            display.note(edition.warning)
        # All of the program's processes get one version, and none of them would ever refresh.
        table = edition.table
        options = {"version": edition.stamp and edition.stamp.version, "poll_s": math.inf}
    else:
        table, _ = open_results(source)
    if stale not in ("vendor", "serve"):
        from cubek.runtime.dispatch import staleness

        staleness.parse_stale(stale)
        staleness.require_fresh(table, None)
    if not any(entry.served() for entry in table.entries):
        display.note(f"none of our kernels won in {source}, so torch serves every call")
    return children.for_table(source, "serve" if stale == "serve" else "vendor", **options)
