"""`cubek-tune diff`."""

from collections import Counter
from itertools import groupby
from typing import Annotated

import typer

from cubek.cli import app, display
from cubek.cli.results import open_results
from cubek.core.codec import Json
from cubek.core.collector import collector_paused
from cubek.core.result import Result
from cubek.lookup.difference import Change, Difference, diff
from cubek.lookup.table import table_order

_HEADERS = ("problem", "change", "winner", ">old us", ">new us", ">new/old")


@collector_paused()
def diff_command(
    old: Annotated[str, typer.Argument(metavar="OLD", help="A table or a store.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="A table or a store.")],
    as_json: app.Json = False,
) -> None:
    """Say what changed between two tables or stores."""
    difference = diff(open_results(old)[0], open_results(new)[0])
    if as_json:
        display.print_json(
            {
                "added": [display.result_document(entry) for entry in difference.added],
                "removed": [display.result_document(entry) for entry in difference.removed],
                "changed": [_document(change) for change in difference.changed],
                "unchanged": difference.unchanged,
            }
        )
    else:
        _print(difference)
    changes = difference.changed
    upgrades = Counter("; ".join(c.old.toolchain.changes(c.new_toolchain)) for c in changes)
    for upgrade, count in upgrades.items():
        if upgrade:
            display.note(f"{count} changed toolchain ({upgrade})")
    for reason, count in Counter(change.incomparable for change in changes).items():
        if reason:
            display.note(f"{count} have times that cannot be compared: {reason}")
    display.say(
        f"{len(difference.added)} added, {len(difference.removed)} removed, {len(changes)} "
        f"changed, {difference.unchanged} unchanged"
    )


def _document(change: Change) -> Json:
    return {
        "device": change.new.device,
        "problem": change.new.problem.to_json(),
        "changes": change.kinds,
        "toolchain": change.old.toolchain.changes(change.new_toolchain),
        "settings": change.settings,
        "ratio": change.ratio and float(f"{change.ratio:.5g}"),
        "old": display.result_document(change.old),
        "new": display.result_document(change.new),
    }


def _time(entry: Result) -> str | None:
    return display.microseconds(entry.winner().timing.time_us)


def _winners(change: Change) -> str:
    captured = change.winner_changed(captured=True) and not change.winner_changed()
    then, now = (entry.winner(captured=captured).blueprint for entry in (change.old, change.new))
    if then == now:
        return now.strategy
    if then.strategy != now.strategy:
        move = f"{then.strategy} -> {now.strategy}"
    else:
        before, after = then.summary.split(), now.summary.split()
        dropped = " ".join(word for word in before if word not in after)
        gained = " ".join(word for word in after if word not in before)
        settings = f"{dropped or 'default'} -> {gained or 'default'}"
        move = f"{now.strategy}: {settings if dropped or gained else 'other settings'}"
    return f"{move} (in a CUDA graph)" if captured else move


def _row(change: Change) -> list[object]:
    parts = change.old.toolchain.changed_parts(change.new_toolchain)
    words = {
        "toolchain": f"toolchain: {' + '.join(parts)}",
        "settings": ", ".join(change.settings),
    }
    return [
        ", ".join(words.get(kind, kind) for kind in change.kinds),
        _winners(change),
        _time(change.old),
        _time(change.new),
        change.ratio and f"{change.ratio:.2f}x",
    ]


def _print(difference: Difference) -> None:
    rows: list[tuple[Result, list[object]]] = [(c.new, _row(c)) for c in difference.changed]
    for entry in difference.added:
        rows.append((entry, ["added", entry.winner().blueprint.strategy, None, _time(entry), None]))
    for entry in difference.removed:
        strategy = entry.winner().blueprint.strategy
        rows.append((entry, ["removed", strategy, _time(entry), None, None]))
    rows.sort(key=lambda row: table_order(row[0].device, row[0].problem))
    for device, own in groupby(rows, lambda row: row[0].device):
        display.print_table(_HEADERS, ([e.problem, *cells] for e, cells in own), title=device)
