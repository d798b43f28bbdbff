"""What the commands that read stored results share: opening them, and what to say of them."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cubek.cli import display
from cubek.core.errors import InputError
from cubek.core.result import Result
from cubek.db.location import store_exists
from cubek.kernels.freshness import expected_toolchain, is_fresh
from cubek.lookup.bundle import TABLE
from cubek.lookup.exporter import check_export
from cubek.lookup.loader import is_database, load
from cubek.lookup.merge import findings_in, heeding
from cubek.lookup.table import Table

if TYPE_CHECKING:
    from cubek.db.store import Store

TABLE_SUFFIXES = (".json", ".py")
NOTHING_TUNED = "nothing is tuned yet; try `cubek-tune sweep demo`"
_STORE_SUFFIXES = (".db", ".sqlite", ".sqlite3")

TableFile = Annotated[
    str | None, typer.Argument(metavar="[TABLE]", help="A table or a bundle; else the store.")
]
StalePolicy = Annotated[
    str, typer.Option(metavar="POLICY", help="For a stale entry: vendor, serve or error.")
]


def names_a_store(source: str) -> bool:
    path = Path(source)
    return "://" in source or path.suffix.lower() in _STORE_SUFFIXES or is_database(path)


def open_results(
    file: str | None, db: str | None = None, *, missing_ok: bool = False
) -> "tuple[Table, Store | None]":
    """A table's entries; or else those that the store would export, and the store.

    `file` may be a store too. With `missing_ok`, a default store that no sweep has made is empty.
    """
    if file is not None and db is not None:
        raise InputError("give a table or --db, not both; `cubek-tune merge` puts one in a store")
    if file is not None and not names_a_store(file):
        return load(file), None
    if missing_ok and file is None and db is None and not store_exists():
        return Table(), None
    from cubek.db.store import Store

    store = Store(file or db, create=False)
    return store.table(is_fresh), store


def require_results(table: Table, place: object) -> None:
    if not table:
        raise InputError(f"{place} has no finished results; run `cubek-tune sweep` first")


def check_table_output(path: Path) -> None:
    """Refuse now what could not be written once the work is done."""
    if is_database(path):
        raise InputError(f"{path} is a store, not a table; name it with --db")
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(f"cannot write a table to {path.name!r}; end it in .json or .py")
    check_export(path)


def heeding_output(table: Table, output: Path) -> Table:
    """Writing over a table or a bundle brings back nothing that `verify` struck from it."""
    file = output / TABLE if output.is_dir() else output
    with suppress(OSError, InputError):  # there is none, or it is past reading
        if b"findings" in file.read_bytes():
            findings = findings_in(load(file).entries)
            return Table(table.devices.values(), (heeding(e, findings) for e in table.entries))
    return table


def changes_since(table: Table, result: Result) -> list[str]:
    return result.toolchain.changes(expected_toolchain(table, result))


def stale_mark(table: Table, result: Result) -> str:
    """As `stale: compiler + torch`; empty for a result that is current."""
    parts = result.toolchain.changed_parts(expected_toolchain(table, result))
    return f"stale: {' + '.join(parts)}" if parts else ""


def say_caveats(table: Table) -> None:
    for caveat in display.caveats(table.entries):
        display.note(caveat)
    stale = Counter(
        ("; ".join(changes_since(table, entry)), not entry.problem.product)
        for entry in table.entries
    )
    for (changes, is_users), count in stale.items():
        remedy = "sweeping their capture" if is_users else "`cubek-tune verify`"
        if changes:
            display.note(f"{count} of {len(table)} stale here ({changes}); {remedy} renews them")
