"""What the commands that read stored results share: opening them, and what to say of them."""

import os
from collections import Counter
from dataclasses import fields
from pathlib import Path

from cubek.cli import display
from cubek.core.errors import InputError
from cubek.core.kernel import KernelProblem
from cubek.core.result import Result
from cubek.core.toolchain import Toolchain
from cubek.kernels.discovery import current_toolchain, expected_toolchain
from cubek.lookup.reading import is_database, load
from cubek.lookup.table import Table

TABLE_SUFFIXES = (".json", ".py")
_STORE_SUFFIXES = (".db", ".sqlite", ".sqlite3")


def names_a_store(source: str) -> bool:
    path = Path(source)
    return "://" in source or path.suffix.lower() in _STORE_SUFFIXES or is_database(path)


def table_or_store(file: str | None, db: str | None) -> tuple[str | None, str | None]:
    """A command's `[TABLE]` and `--db`, with a store in the first one's place moved over."""
    if file is not None and db is not None:
        raise InputError("give a table or --db, not both; `cubek-tune merge` puts one in a store")
    return (None, file) if file is not None and names_a_store(file) else (file, db)


def read_results(source: str) -> Table:
    """A table's entries, or those that a store would export."""
    if not names_a_store(source):
        return load(source)
    from cubek.db.store import Store

    return Store(source, create=False).table(current_toolchain)


def check_table_output(path: Path) -> None:
    """Refuse now what could not be written once the work is done."""
    if is_database(path):
        raise InputError(f"{path} is a store, not a table; name it with --db")
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(f"cannot write a table to {path.name!r}; end it in .json or .py")
    try:
        folder = path.resolve().parent
        usable = folder.is_dir() and os.access(folder, os.W_OK) and not path.is_dir()
    except (OSError, RuntimeError):  # the second is a loop of links
        usable = False
    if not usable:
        raise InputError(f"cannot write {path}; name a file in a folder that you may write to")


def changed_parts(then: Toolchain, now: Toolchain) -> list[str]:
    names = (field.name for field in fields(then))
    return [name for name in names if getattr(then, name) != getattr(now, name)]


def changes_since(table: Table, result: Result) -> list[str]:
    return result.toolchain.changes(expected_toolchain(table, result))


def stale_mark(table: Table, result: Result) -> str:
    """As `stale: compiler + torch`; empty for a result that is current."""
    parts = changed_parts(result.toolchain, expected_toolchain(table, result))
    return f"stale: {' + '.join(parts)}" if parts else ""


def say_caveats(table: Table) -> None:
    for caveat in display.caveats(table.entries):
        display.note(caveat)
    stale = Counter(
        ("; ".join(changes_since(table, entry)), isinstance(entry.problem, KernelProblem))
        for entry in table.entries
    )
    for (changes, is_users), count in stale.items():
        remedy = "sweeping their capture" if is_users else "`cubek-tune verify`"
        if changes:
            display.note(f"{count} of {len(table)} stale here ({changes}); {remedy} renews them")
