"""`cubek-tune show`."""

from collections import Counter
from itertools import groupby

from cubek.cli import app, display
from cubek.cli.results import (
    NOTHING_TUNED,
    TableFile,
    changes_since,
    open_results,
    say_caveats,
    stale_mark,
)
from cubek.core.collector import collector_paused
from cubek.core.result import Result
from cubek.lookup.table import table_order


@collector_paused()
def show_command(file: TableFile = None, db: app.Db = None, as_json: app.Json = False) -> None:
    """Show what has been tuned."""
    table, store = open_results(file or None, db, missing_ok=True)
    states = store.trial_states() if store else {}
    tuned = {(entry.device, entry.problem) for entry in table.entries}
    unfinished = sorted(states.keys() - tuned, key=lambda key: table_order(*key))

    def remarks(entry: Result) -> list[str]:
        ended = states.get((entry.device, entry.problem), Counter())
        failures = (f"{n} {state}" for state, n in ended.items() if state != "ok")
        return [stale_mark(table, entry), "no-vendor" * entry.no_vendor, *failures]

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
            rows = ([*display.result_row(each, *remarks(each)), each.trials] for each in entries)
            display.print_table((*display.RESULT_HEADERS, ">trials"), rows, title=device)
    say_caveats(table)
    for device, problem in unfinished:
        display.note(
            f"{problem} on {device} is unfinished after {states[device, problem].total()} "
            "trials; the same sweep resumes it"
        )
    if not table and not unfinished:
        display.say(NOTHING_TUNED)
