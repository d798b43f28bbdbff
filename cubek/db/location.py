"""Where the store is. Imports no SQLAlchemy, so that finding none costs a server nothing."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs

from cubek.core.errors import InputError

_SQLITE_PREFIXES = ("sqlite:///", "sqlite+pysqlite:///")
_POSTGRES_SCHEME = re.compile(r"postgres(?:ql)?(?:\+psycopg)?:", re.IGNORECASE)
_HOST = r"(?:\[[^\]@/?]*\]|[^:,@/?]*)(?::[0-9]*)?"
# Stricter than libpq, which would take part of a password with a bare @, / or ? for the host,
# and then quote it in its complaint.
_POSTGRES_URL = re.compile(
    rf"//(?:(?P<user>[^:@/?]*)(?::[^@/?]*)?@)?(?P<place>{_HOST}(?:,{_HOST}){{0,15}}(?:/[^@?]*)?)"
    r"(?:\?(?P<options>[^@]*))?"
)
_SHOWN_OPTIONS = ("host=", "port=", "dbname=", "service=")


@dataclass(frozen=True)
class ServerUrl:
    """A PostgreSQL database. Printing it shows no password."""

    name: str
    secret: str = field(repr=False)  # the whole URL, as libpq takes it

    def __str__(self) -> str:
        return self.name


Location = Path | ServerUrl
Given = str | os.PathLike[str] | ServerUrl | None


def locate(given: Given = None) -> Location:
    """`given`, else `$CUBEK_DB`, else a file in the user's data folder."""
    if isinstance(given, ServerUrl):
        return given
    name = os.fspath(given or os.environ.get("CUBEK_DB") or "")
    if not name:
        return platformdirs.user_data_path("cubek") / "tuning.db"
    if postgres := _POSTGRES_SCHEME.match(name):
        return _server_url(name[postgres.end() :])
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


def _server_url(rest: str) -> ServerUrl:
    parts = _POSTGRES_URL.fullmatch(rest)
    if not parts or not rest.isprintable():
        raise InputError(
            "cannot read the PostgreSQL URL; write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
            "with any @, / or ? inside a part as %40, %2F or %3F"
        )
    user = f"{parts['user']}@" if parts["user"] else ""
    options = (parts["options"] or "").split("&")
    shown = "&".join(option for option in options if option.startswith(_SHOWN_OPTIONS))
    name = f"postgresql://{user}{parts['place']}{'?' * bool(shown)}{shown}"
    return ServerUrl(name, f"postgresql:{rest}")


def store_exists(given: Given = None) -> bool:
    """Whether a sweep has made the store yet. A server has to be asked, which may raise."""
    location = locate(given)
    if isinstance(location, Path):
        return location.exists()
    from cubek.db.connection import Database
    from cubek.db.errors import AbsentStoreError

    try:
        Database(location, create=False)
    except AbsentStoreError:
        return False
    return True
