"""A store on a PostgreSQL server.

Its tables have a schema to themselves: other applications have a `trials` or an
`alembic_version` too. Settings last for one transaction, as a pooling proxy needs.
"""

import os
import weakref
from typing import Any

from sqlalchemy import Connection, create_engine

from cubek.core.errors import CubekError, InputError
from cubek.db.errors import ELSEWHERE, RESUME, StoreUnavailableError, UnusableDatabaseError, damaged
from cubek.db.url import ServerUrl

SCHEMA = "cubek"

_WRITERS_LOCK = int.from_bytes(b"cubek")
# Left alone, libpq waits for minutes on a host that is gone. A URL may set its own.
_DEFAULTS = {
    "connect_timeout": "10",
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "keepalives_count": "3",
    "tcp_user_timeout": "60000",
    "fallback_application_name": "cubek-tune",
}
# By SQLSTATE, or by its first two characters.
_REMEDIES = {
    "55P03": "end the process that holds it",
    "53100": "free some space",
    "08": "check that the server is up",
    "40": "wait a moment",
    "53": "check the server's resources",
    "57": "check that the server is up",
    "58": "check the server's disk",
}
_NOT_PERMITTED = ("42501", "25006")  # no such right; a read-only server
# A refused connection comes with no SQLSTATE.
_REFUSALS = {
    "password": "check the user and the password",
    "pg_hba.conf": "have the server admit this user and host",
    'role "': "check the user",
    "does not exist": "create it with `createdb`",
    "permission denied for": "have this user granted CONNECT",
    "invalid ": "check the URL's options",
}


class PostgresServer:
    def __init__(self, url: ServerUrl, *, lock_wait_s: float) -> None:
        try:
            import psycopg
            from psycopg.conninfo import conninfo_to_dict
        except ImportError:
            raise InputError(
                f"{url} needs psycopg; from a checkout, run `pip install '.[postgres]'`"
            ) from None
        try:
            given = conninfo_to_dict(url.secret)
        except (psycopg.Error, UnicodeError):  # its complaint may quote the password
            raise InputError(
                f"cannot read the URL of {url}; check its options' names, "
                "and write any %, & or space inside a part as %25, %26 or %20"
            ) from None
        options: dict[str, Any] = {**_DEFAULTS, **given, "client_encoding": "utf8"}
        if "PGCONNECT_TIMEOUT" in os.environ and "connect_timeout" not in given:
            del options["connect_timeout"]

        def connect() -> Any:
            try:
                return psycopg.connect(**options, prepare_threshold=None)
            except (psycopg.Error, UnicodeError) as error:
                raise _not_connected(url, error) from None

        self._name = url.name
        self._lock_wait_ms = max(1, round(lock_wait_s * 1000))  # 0 would mean for ever
        self.engine = create_engine(
            "postgresql+psycopg://",
            creator=connect,
            pool_pre_ping=True,
            pool_timeout=lock_wait_s,
            use_native_hstore=False,
        )
        weakref.finalize(self, self.engine.dispose)

    def begin(self, connection: Connection, *, write: bool) -> None:
        # A writer must see what was committed while it waited, so it takes no snapshot.
        level = "READ COMMITTED" if write else "REPEATABLE READ, READ ONLY"
        steps = [
            f"SET TRANSACTION ISOLATION LEVEL {level}",
            f"SET LOCAL search_path = {SCHEMA}",
            f"SET LOCAL lock_timeout = {self._lock_wait_ms}",
        ]
        if write:
            # The server frees the lock of a writer whose host has vanished.
            steps.append("SET LOCAL idle_in_transaction_session_timeout = '10min'")
            steps.append(f"SELECT pg_advisory_xact_lock({_WRITERS_LOCK})")
        connection.exec_driver_sql("; ".join(steps))

    def make_room(self, connection: Connection) -> None:
        # IF NOT EXISTS would need the right to create one even where it is there.
        # And to_regnamespace would answer from a cache, filled before the wait for the lock.
        present = f"SELECT 1 FROM pg_namespace WHERE nspname = '{SCHEMA}'"
        if not connection.exec_driver_sql(present).scalar():
            connection.exec_driver_sql(f"CREATE SCHEMA {SCHEMA}")

    def check_vacant(self, connection: Connection) -> None:
        """Raise if the schema is barred to this user, to whom it would just look empty."""
        usage = f"SELECT has_schema_privilege(to_regnamespace('{SCHEMA}'), 'USAGE')"
        if connection.exec_driver_sql(usage).scalar() is False:
            raise self._not_permitted(f"permission denied for schema {SCHEMA}")

    def explain(self, error: BaseException) -> CubekError:
        import psycopg

        state, words = getattr(error, "sqlstate", None) or "", _first_line(error)
        if not state and isinstance(error, psycopg.OperationalError | psycopg.InterfaceError):
            state = "08"
        if remedy := _REMEDIES.get(state) or _REMEDIES.get(state[:2]):
            return StoreUnavailableError(f"{self._name}: {words}; {remedy}, and {RESUME}")
        if state in _NOT_PERMITTED:
            return self._not_permitted(words)
        if isinstance(error, psycopg.DataError | psycopg.errors.ProgramLimitExceeded):
            return InputError(f"{self._name} cannot hold that value: {words}")
        return damaged(self._name, words)

    def _not_permitted(self, words: str) -> CubekError:
        return UnusableDatabaseError(
            f"{self._name}: {words}; check that this user may create and write the schema "
            f"{SCHEMA!r}, or {ELSEWHERE}"
        )


def _first_line(error: BaseException) -> str:
    return " ".join(str(error).partition("\n")[0].split())


def _not_connected(url: ServerUrl, error: BaseException) -> CubekError:
    cause = _first_line(error).rpartition("failed: ")[2].removeprefix("FATAL: ")
    for sign, remedy in _REFUSALS.items():
        if sign in cause:
            return UnusableDatabaseError(f"cannot open {url}: {cause}; {remedy}, or {ELSEWHERE}")
    return StoreUnavailableError(
        f"cannot reach {url}: {cause}; check the address and that the server is up"
    )
