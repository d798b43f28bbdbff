"""Transactions that mean the same on both back ends, and keeping a store's schema current."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection, exc, inspect, text

from cubek.core.errors import InputError
from cubek.db.errors import ELSEWHERE, StoreUnavailableError, UnusableDatabaseError, absent, damaged
from cubek.db.postgres import PostgresServer
from cubek.db.schema import REVISION
from cubek.db.sqlite import SqliteFile
from cubek.db.url import Location

MIGRATIONS = Path(__file__).with_name("migrations")

_KNOWN_REVISIONS = {path.name[:4] for path in MIGRATIONS.glob("versions/*.py")}
_BUSY_TIMEOUT_S = 120
_MIGRATING = threading.Lock()


class Database:
    """`create` makes or migrates the store. Without it an older store is left as it is: it may
    be write-protected, and its devices, trials and results can be used at any revision."""

    def __init__(self, location: Location, *, create: bool) -> None:
        self.name = str(location)
        self._back_end = (
            SqliteFile(location, create=create, lock_wait_s=_BUSY_TIMEOUT_S)
            if isinstance(location, Path)
            else PostgresServer(location, lock_wait_s=_BUSY_TIMEOUT_S)
        )
        with self.transaction(write=False) as connection:
            revision = self._revision(connection)
        if create and revision != REVISION:
            self._upgrade()
            revision = REVISION
        if revision is None:
            raise absent(self.name)
        self.revision = revision

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[Connection]:
        """A writer has the store to itself among writers. A reader sees one moment's rows."""
        try:
            with self._back_end.engine.begin() as connection:
                self._back_end.begin(connection, write=write)
                yield connection
        except exc.DBAPIError as error:
            raise self._back_end.explain(error.orig or error) from None
        except exc.TimeoutError:
            raise StoreUnavailableError(f"{self.name}: every connection is busy") from None
        except UnicodeDecodeError:  # SQLite's own complaint quotes the bytes at fault
            raise self.damaged("it holds bytes that are not text") from None

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """A row that cannot be decoded inside the block is reported as damage."""
        try:
            yield
        except UnusableDatabaseError:
            raise
        except (ValueError, TypeError, RecursionError) as error:
            raise self.damaged(error) from None

    def damaged(self, cause: object) -> InputError:
        return damaged(self.name, cause)

    def _revision(self, connection: Connection) -> str | None:
        tables = inspect(connection).get_table_names()
        if not tables:
            self._back_end.check_vacant(connection)
            return None
        if not {"alembic_version", "devices", "trials", "results"} <= set(tables):
            raise self.damaged("it holds other tables")
        revision = connection.scalar(text("SELECT version_num FROM alembic_version"))
        if not (isinstance(revision, str) and re.fullmatch("[0-9]{4}", revision)):
            raise self.damaged("it has no schema version of ours")
        if revision not in _KNOWN_REVISIONS:
            raise UnusableDatabaseError(
                f"{self.name} has schema {revision!r}, from a newer release; "
                f"upgrade cubek-tune, or {ELSEWHERE}"
            )
        return revision

    def _upgrade(self) -> None:
        from alembic import command
        from alembic.config import Config

        config = Config()
        config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        # Alembic keeps its context in a module's globals, whichever store it is migrating.
        with _MIGRATING, self.transaction(write=True) as connection:
            self._back_end.make_room(connection)
            if self._revision(connection) != REVISION:  # another process may have got there first
                config.attributes["connection"] = connection
                command.upgrade(config, REVISION)
