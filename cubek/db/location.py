"""Where the store is. Imports no SQLAlchemy, so that finding none costs a server nothing."""

import os
import re
from pathlib import Path

import platformdirs

from cubek.core.errors import InputError
from cubek.db.errors import AbsentStoreError
from cubek.db.url import Location, ServerUrl, server_url

_SQLITE_PREFIXES = ("sqlite:///", "sqlite+pysqlite:///")
_POSTGRES_SCHEME = re.compile(r"postgres(?:ql)?(?:\+psycopg)?:", re.IGNORECASE)

Given = str | os.PathLike[str] | ServerUrl | None


def locate(given: Given = None) -> Location:
    """`given`, else `$CUBEK_DB`, else a file in the user's data folder."""
    if isinstance(given, ServerUrl):
        return given
    name = os.fspath(given or os.environ.get("CUBEK_DB") or "")
    if not name:
        return platformdirs.user_data_path("cubek") / "tuning.db"
    if postgres := _POSTGRES_SCHEME.match(name):
        return server_url(name[postgres.end() :])
    for prefix in _SQLITE_PREFIXES:
        name = name.removeprefix(prefix)
    if "://" in name or name in ("", ":memory:"):
        # Only the scheme is shown: the rest of a URL may hold a password.
        scheme = name.partition("://")[0]
        raise InputError(
            f"cannot store in {scheme!r}; give a SQLite file's path, sqlite:///PATH "
            "or postgresql://USER@HOST/DATABASE"
        )
    return Path(name).expanduser()


def store_exists(given: Given = None) -> bool:
    """Whether a sweep has made the store yet. A server has to be asked, which may raise."""
    location = locate(given)
    if isinstance(location, Path):
        return location.exists()
    from cubek.db.connection import Database

    try:
        Database(location, create=False)
    except AbsentStoreError:
        return False
    return True
