"""A PostgreSQL database's URL."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from cubek.core.errors import InputError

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


def server_url(rest: str) -> ServerUrl:
    """`rest` is what follows the scheme."""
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
