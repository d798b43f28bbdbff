import sqlite3

import pytest
from sqlalchemy import Pool, event

from tests.db.postgres import db_location  # noqa: F401
from tests.service.running import service


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in ("TOKEN", "REPORT_TOKEN", "READ_TOKEN", "SERVER", "CA_FILE", "ALLOW_HTTP"):
        monkeypatch.delenv(f"CUBEK_{name}", raising=False)


@pytest.fixture(autouse=True)
def unsynced_stores():
    """Waiting for the disk at each commit would be most of a test's time."""

    def hurry(connection, record):
        if isinstance(connection, sqlite3.Connection):
            connection.execute("PRAGMA synchronous = OFF")

    event.listen(Pool, "connect", hurry)
    yield
    event.remove(Pool, "connect", hurry)


@pytest.fixture
def client(db_location):  # noqa: F811
    with service(db_location) as running:
        yield running
