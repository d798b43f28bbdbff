"""A store in a SQLite file that other processes may be opening too.

It stays in rollback-journal mode. Switching to WAL ignores the busy timeout, and WAL works
neither across hosts nor from a read-only folder.
"""

import sqlite3
from pathlib import Path

from sqlalchemy import Connection, NullPool, create_engine, text

from cubek.core.errors import CubekError
from cubek.db.errors import (
    ELSEWHERE,
    RESUME,
    StoreUnavailableError,
    UnusableDatabaseError,
    absent,
    damaged,
)

_REMEDIES = {
    sqlite3.SQLITE_FULL: "free some space",
    sqlite3.SQLITE_IOERR: "check the disk's space and quota",
    sqlite3.SQLITE_BUSY: "end the process that holds it",
}


class SqliteFile:
    def __init__(self, path: Path, *, create: bool, lock_wait_s: float) -> None:
        self._path, self._name = path, str(path)
        try:
            if create:
                path.parent.mkdir(parents=True, exist_ok=True)
            elif not path.exists():
                raise absent(self._name)
        except OSError as error:
            raise UnusableDatabaseError(
                f"cannot {'create' if create else 'open'} {path}: {error.strerror}; {ELSEWHERE}"
            ) from None
        # "rw" opens a write-protected file too, and can undo what a killed writer left behind.
        uri = f"{path.absolute().as_uri()}?mode={'rwc' if create else 'rw'}"
        self.engine = create_engine(
            "sqlite://",
            poolclass=NullPool,
            creator=lambda: sqlite3.connect(uri, lock_wait_s, isolation_level=None, uri=True),
        )

    def begin(self, connection: Connection, *, write: bool) -> None:
        # A writer locks at once: one that began by reading could only fail, not wait.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")

    def check_vacant(self, connection: Connection) -> None:
        """A file with no table may still be someone's. SQLite takes one of a byte to be empty."""
        asked = ("SELECT 1 FROM sqlite_master", "PRAGMA user_version", "PRAGMA application_id")
        has_a_byte = self._path.stat().st_size == 1 and self._path.read_bytes().strip()
        if has_a_byte or any(connection.scalar(text(each)) for each in asked):
            raise damaged(self._name, "it holds something else")

    def make_room(self, connection: Connection) -> None:
        """The whole file is ours already."""

    def explain(self, error: BaseException) -> CubekError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in _REMEDIES:
            return StoreUnavailableError(f"{self._name}: {error}; {_REMEDIES[code]}, and {RESUME}")
        if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
            return UnusableDatabaseError(
                f"{self._name}: {error}; check that it is a file that you may write, or {ELSEWHERE}"
            )
        return damaged(self._name, error)
