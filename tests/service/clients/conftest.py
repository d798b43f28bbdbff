import pytest

import cubek
from cubek.runtime.sources.service import fetcher, subscription
from tests.autotune.watching import PATIENCE_S
from tests.runtime.conftest import fresh_runtime, no_first_checks  # noqa: F401
from tests.service.clients.watched import Watched


@pytest.fixture
def service(monkeypatch, tmp_path):
    """Copies of its tables go in `tmp_path`, and compiled kernels in the usual cache."""
    monkeypatch.setattr(fetcher, "cache_folder", lambda: tmp_path)
    for deadline in ("START_S", "_FLUSH_S"):  # a busy machine is not an outage
        monkeypatch.setattr(subscription, deadline, PATIENCE_S)
    with Watched(tmp_path / "service.db") as watched:
        yield watched
        cubek.use(cubek.Table())
