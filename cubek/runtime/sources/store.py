"""Getting a table from whatever `use` is given."""

import os
from pathlib import Path

from cubek.core.errors import InputError
from cubek.db.location import store_exists
from cubek.kernels.freshness import is_fresh
from cubek.lookup.loader import is_database, load
from cubek.lookup.table import Table

Source = Table | str | os.PathLike[str]


def _stored(location: str | os.PathLike[str] | None) -> Table:
    from cubek.db.store import Store

    return Store(location, create=False).table(is_fresh)


def default_table() -> Table:
    """What the default store holds; nothing, if no sweep has made it yet."""
    return _stored(None) if store_exists() else Table()


def read_table(source: Source) -> Table:
    if isinstance(source, Table):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected a table, or the path of one or of a database, not {source!r}")
    if "://" in os.fspath(source):
        return _stored(source)
    path = Path(source).expanduser()
    return _stored(path) if is_database(path) else load(path)
