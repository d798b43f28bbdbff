import pytest

from tests.db.postgres import db_location  # noqa: F401
from tests.service.running import service


@pytest.fixture(autouse=True)
def no_tokens(monkeypatch):
    for name in ("CUBEK_TOKEN", "CUBEK_REPORT_TOKEN", "CUBEK_READ_TOKEN", "CUBEK_SERVER"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def client(db_location):  # noqa: F811
    with service(db_location) as running:
        yield running
