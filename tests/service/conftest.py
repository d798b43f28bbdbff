import pytest

from tests.db.postgres import db_location  # noqa: F401
from tests.service.running import service


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in ("TOKEN", "REPORT_TOKEN", "READ_TOKEN", "SERVER", "CA_FILE", "ALLOW_HTTP"):
        monkeypatch.delenv(f"CUBEK_{name}", raising=False)


@pytest.fixture
def client(db_location):  # noqa: F811
    with service(db_location) as running:
        yield running
