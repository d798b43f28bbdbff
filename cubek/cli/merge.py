"""`cubek-tune merge`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from cubek.cli import app, display
from cubek.cli.stored import TABLE_SUFFIXES, check_table_output, names_a_store
from cubek.core.codec import Json
from cubek.core.errors import InputError
from cubek.core.problem import Problem
from cubek.core.result import Result
from cubek.db.location import locate
from cubek.db.url import Location
from cubek.kernels.freshness import is_fresh
from cubek.lookup.exporter import export
from cubek.lookup.loader import load
from cubek.lookup.merge import merge_results
from cubek.lookup.table import Table

if TYPE_CHECKING:
    from cubek.db.holdings import Holdings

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
    from cubek.db.holdings import combine

    if output is not None and db is not None:
        raise InputError("give -o or --db, not both; to read a store, list it as a source")
    path: Location
    if output is not None and _is_table(output):
        path = Path(output)
        check_table_output(path)
        counts = _into_table(path, [_read(source) for source in sources])
    else:
        path = locate(output or db)
        counts = _into_store(path, combine(map(_read, sources)))
    if as_json:
        display.print_json({"file": str(path), **counts})
    trials = "" if counts["trials"] is None else f" and {counts['trials']} trials"
    display.say(
        f"{path} holds {counts['entries']} results{trials}: {counts['added']} added, "
        f"{counts['replaced']} replaced by stronger evidence, {counts['kept']} kept as they were"
    )


def _is_table(output: str) -> bool:
    if names_a_store(output):
        return False
    if Path(output).suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(f"cannot tell what {output!r} should be; end it in .json, .py or .db")
    return True


def _read(source: str) -> "Holdings":
    from cubek.db.holdings import Holdings, read_store

    if names_a_store(source):
        return read_store(source)
    return Holdings.of_table(load(source))


def _counts(before: Mapping[K, Result], after: Mapping[K, Result]) -> Json:
    kept = sum(after[key] == result for key, result in before.items())
    return {
        "devices": sorted({result.device for result in after.values()}),
        "entries": len(after),
        "added": len(after) - len(before),
        "replaced": len(before) - kept,
        "kept": kept,
    }


def _into_store(location: Location, incoming: "Holdings") -> Json:
    from cubek.db.holdings import merge_into

    held = merge_into(location, incoming)
    before, after = ({key: row.value for key, row in each.results.items()} for each in held)
    return _counts(before, after) | {"trials": len(held[1].trials)}


def _into_table(path: Path, parts: list["Holdings"]) -> Json:
    from cubek.db.holdings import Holdings, combine

    def keyed(table: Table) -> dict[tuple[str, Problem], Result]:
        return {(entry.device, entry.problem): entry for entry in table.entries}

    try:
        before = load(path) if path.exists() and path.stat().st_size else Table()
    except InputError as error:
        raise InputError(f"the output exists, and would be lost: {error}") from None
    held = combine([*parts, Holdings.of_table(before)])
    results = (row.value for row in held.results.values())
    after = merge_results(held.devices.values(), results, is_fresh)
    if not after:
        raise InputError("the sources have no finished results; run `cubek-tune sweep` first")
    export(after, path)
    return _counts(keyed(before), keyed(after)) | {"trials": None}
