"""`cubek-tune merge`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from cubek.cli import app, display
from cubek.cli.results import TABLE_SUFFIXES, check_table_output, names_a_store
from cubek.core.codec import Json
from cubek.core.errors import InputError
from cubek.core.result import Result
from cubek.db.location import locate
from cubek.kernels.freshness import is_fresh
from cubek.lookup.exporter import export
from cubek.lookup.loader import load
from cubek.lookup.merge import merge_results
from cubek.lookup.table import Table

K = TypeVar("K")


def merge_command(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help="Stores and tables.")],
    output: Annotated[
        str | None,
        typer.Option(
            "-o", "--output", metavar="FILE", help="A .json or .py table, or a .db; else the store."
        ),
    ] = None,
    db: app.Db = None,
    as_json: app.Json = False,
) -> None:
    """Combine stores and tables. What the output already holds takes part too."""
    from cubek.db.holdings import Holdings, combine, merge_into, read_store

    if output is not None and db is not None:
        raise InputError("give -o or --db, not both; to read a store, list it as a source")
    parts = (read_store(x) if names_a_store(x) else Holdings.of_table(load(x)) for x in sources)
    if output is None or names_a_store(output):
        path = locate(output or db)
        held = merge_into(path, combine(parts))
        before, after = ({key: row.value for key, row in each.results.items()} for each in held)
        counts = _counts(before, after) | {"trials": len(held[1].trials)}
    else:
        old = _table_in(path := Path(output))
        both = combine([*parts, Holdings.of_table(old)])
        results = (row.value for row in both.results.values())
        if not (new := merge_results(both.devices.values(), results, is_fresh)):
            raise InputError("the sources have no finished results; run `cubek-tune sweep` first")
        export(new, path)
        keyed = ({(x.device, x.problem): x for x in table.entries} for table in (old, new))
        counts = _counts(*keyed) | {"trials": None}
    if as_json:
        display.print_json({"file": str(path), **counts})
    trials = "" if counts["trials"] is None else f" and {counts['trials']} trials"
    display.say(
        f"{path} holds {counts['entries']} results{trials}: {counts['added']} added, "
        f"{counts['replaced']} replaced by stronger evidence, {counts['kept']} kept as they were"
    )


def _table_in(output: Path) -> Table:
    if output.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(f"cannot tell what {str(output)!r} should be; end it in .json, .py or .db")
    check_table_output(output)
    try:
        return load(output) if output.exists() and output.stat().st_size else Table()
    except InputError as error:
        raise InputError(f"the output exists, and would be lost: {error}") from None


def _counts(before: Mapping[K, Result], after: Mapping[K, Result]) -> Json:
    kept = sum(after[key] == result for key, result in before.items())
    return {
        "devices": sorted({result.device for result in after.values()}),
        "entries": len(after),
        "added": len(after) - len(before),
        "replaced": len(before) - kept,
        "kept": kept,
    }
