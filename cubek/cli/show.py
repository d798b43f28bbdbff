"""`cubek-tune show`."""

from collections import Counter
from itertools import groupby
from typing import Annotated

import typer

from cubek.cli import app, display
from cubek.cli.stored import changes_since, say_caveats, stale_mark, table_or_store
from cubek.core.problem import Problem
from cubek.core.result import Result
from cubek.db.location import store_exists
from cubek.kernels.discovery import current_toolchain
from cubek.lookup.reading import load
from cubek.lookup.table import Table, table_order


def show_command(
    file: Annotated[
        str | None, typer.Argument(metavar="[TABLE]", help="An exported table; else the store.")
    ] = None,
    db: app.Db = None,
    as_json: app.Json = False,
) -> None:
    """Show what has been tuned."""
    states: dict[tuple[str, Problem], Counter[str]] = {}
    file, db = table_or_store(file, db)
    if file:
        table = load(file)
    elif db is None and not store_exists():
        table = Table()
    else:
        from cubek.db.store import Store

        store = Store(db, create=False)
        table, states = store.table(current_toolchain), store.trial_states()
    tuned = {(entry.device, entry.problem) for entry in table.entries}
    unfinished = sorted(states.keys() - tuned, key=lambda key: table_order(*key))

    def remarks(entry: Result) -> str:
        stale = stale_mark(table, entry)
        flags = {stale: bool(stale), "no-vendor": entry.no_vendor, "contended": entry.contended}
        words = [word for word, applies in flags.items() if applies]
        ended = states.get((entry.device, entry.problem), Counter())
        return ", ".join(words + [f"{n} {state}" for state, n in ended.items() if state != "ok"])

    if as_json:
        results = [
            display.result_document(entry)
            | {
                "stale": changes_since(table, entry),
                "states": states.get((entry.device, entry.problem)),
            }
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
    say_caveats(table)
    for device, problem in unfinished:
        display.note(
            f"{problem} on {device} is unfinished after {states[device, problem].total()} "
            "trials; the same sweep resumes it"
        )
    if not table and not unfinished:
        display.say("nothing is tuned yet; try `cubek-tune sweep demo`")
