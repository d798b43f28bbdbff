"""`cubek-tune show` and `cubek-tune export`."""

from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

from cubek.cli import app, display
from cubek.core.errors import InputError
from cubek.core.problem import Problem
from cubek.core.result import Result
from cubek.db.location import store_path
from cubek.kernels.discovery import current_toolchain
from cubek.lookup.reading import is_database, load
from cubek.lookup.table import Table, table_order
from cubek.lookup.writing import check_suffix, export


def _changes(table: Table, result: Result) -> list[str]:
    return result.toolchain.changes(current_toolchain(table.devices[result.device]))


def _say_caveats(table: Table) -> None:
    for caveat in display.caveats(table.entries):
        display.note(caveat)
    stale = Counter("; ".join(_changes(table, entry)) for entry in table.entries)
    for changes, count in stale.items():
        if changes:
            display.note(f"{count} of {len(table)} stale here ({changes}); a sweep renews them")


def show_command(
    file: Annotated[
        Path | None, typer.Argument(metavar="[TABLE]", help="An exported table, for the store.")
    ] = None,
    db: app.Db = None,
    as_json: app.Json = False,
) -> None:
    """Show what has been tuned."""
    states: dict[tuple[str, Problem], Counter[str]] = {}
    if file and is_database(file):
        file, db = None, str(file)
    if file:
        table = load(file)
    elif db is None and not store_path().exists():
        table = Table()
    else:
        from cubek.db.store import Store

        store = Store(db, create=False)
        table, states = store.table(current_toolchain), store.trial_states()
    tuned = {(entry.device, entry.problem) for entry in table.entries}
    unfinished = sorted(states.keys() - tuned, key=lambda key: table_order(*key))

    def remarks(entry: Result) -> str:
        flags = {"stale": _changes(table, entry), "no-vendor": entry.no_vendor}
        words = [
            word for word, applies in (flags | {"contended": entry.contended}).items() if applies
        ]
        ended = states.get((entry.device, entry.problem), Counter())
        return ", ".join(words + [f"{n} {state}" for state, n in ended.items() if state != "ok"])

    if as_json:
        results = [
            display.result_document(entry)
            | {"stale": _changes(table, entry), "states": states.get((entry.device, entry.problem))}
            for entry in table.entries
        ]
        partial = [
            {"device": device, "problem": problem.to_json(), "states": states[device, problem]}
            for device, problem in unfinished
        ]
        display.print_json({"results": results, "unfinished": partial})
    else:
        for device, entries in groupby(table.entries, lambda entry: entry.device):
            rows = ([*display.result_row(entry, remarks(entry)), entry.trials] for entry in entries)
            display.print_table((*display.RESULT_HEADERS, ">trials"), rows, title=device)
    _say_caveats(table)
    for device, problem in unfinished:
        display.note(
            f"{problem} on {device} is unfinished after {states[device, problem].total()} "
            "trials; the same sweep resumes it"
        )
    if not table and not unfinished:
        display.say("nothing is tuned yet; try `cubek-tune sweep demo`")


def export_command(
    file: Annotated[Path, typer.Argument(help="A .json table, a .py module or a .csv report.")],
    db: app.Db = None,
    as_json: app.Json = False,
) -> None:
    """Write the store's winners, with their evidence, to one file."""
    from cubek.db.store import Store

    check_suffix(file)
    store = Store(db, create=False)
    if file.exists() and file.samefile(store.path):
        raise InputError(f"{file} is the store itself; export to another file")
    table = store.table(current_toolchain)
    if not table:
        raise InputError(f"{store.path} has no finished results; run `cubek-tune sweep` first")
    export(table, file)
    ours = sum(not entry.winner().blueprint.is_vendor for entry in table.entries)
    if as_json:
        barred = sum(entry.no_vendor for entry in table.entries)
        counts = {"entries": len(table), "own_winners": ours, "no_vendor": barred}
        display.print_json({"file": str(file), "devices": list(table.devices), **counts})
    display.say(f"wrote {file}: {len(table)} entries, {ours} won by our kernels")
    _say_caveats(table)
