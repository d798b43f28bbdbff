"""`cubek-tune report`."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from cubek.cli import app, display
from cubek.cli.results import NOTHING_TUNED, TableFile, open_results, stale_mark
from cubek.core.errors import InputError
from cubek.core.files import Kind, begins, check_output, write_output
from cubek.core.hardware import DEVICE_KINDS
from cubek.core.wording import counted
from cubek.lookup.table import Table
from cubek.report.page import by_device, render_report, time_saved
from cubek.report.templating import require_extra

_SUFFIXES = (".html", ".htm")
_PAGE = Kind(
    "a cubek report",
    begins(rb"<!doctype html>.*default-src 'none'.* \xc2\xb7 cubek-tune</title>"),
)


def report_command(
    file: TableFile = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The page to write.")
    ] = Path("report.html"),
    db: app.Db = None,
    device: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Only the devices whose id has this; or cpu, or gpu."),
    ] = None,
    as_json: app.Json = False,
) -> None:
    """Write one HTML page, with charts, that opens offline."""
    if output.suffix.lower() not in _SUFFIXES:
        raise InputError(f"cannot write a report to {output.name!r}; end it in .html")
    check_output(output, _PAGE)
    require_extra()
    table, store = open_results(file, db, missing_ok=True)
    stale = partial(stale_mark, table)
    if device is not None:
        table = _only(table, device)
    write_output(output, _PAGE, render_report(table, store, stale=stale))
    if as_json:
        devices = [
            {"device": each.hardware.id, "origin": each.hardware.origin, **asdict(each.summary)}
            for each in by_device(table, stale)
        ]
        saved = [{"name": x.title} | x.saving.to_json() for x in time_saved(table, store, stale)]
        document = {"file": str(output), "entries": len(table), "devices": devices}
        display.print_json(document | {"savings": saved})
    models = len({entry.device for entry in table.entries})
    display.say(f"wrote {output}: {counted(len(table), 'result')} on {counted(models, 'device')}")
    if not table:
        display.say(NOTHING_TUNED)


def _only(table: Table, name: str) -> Table:
    devices = table.devices.values()
    kept = (
        [each for each in devices if each.id == name]
        or [each for each in devices if each.kind == DEVICE_KINDS.get(name.lower())]
        or [each for each in devices if name.lower() in each.id.lower()]
    )
    if not kept:
        held = f"use one of {', '.join(table.devices)}" if table.devices else "nothing is tuned yet"
        raise InputError(f"there are no results for the device {name!r}; {held}")
    ids = {each.id for each in kept}
    return Table(kept, (entry for entry in table.entries if entry.device in ids))
