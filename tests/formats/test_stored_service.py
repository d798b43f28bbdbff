"""A service's store of schema 0002 keeps its queue and versions. Never rewrite the sample."""

from pathlib import Path

import pytest

from cubek import Table
from cubek.db.store import Store
from tests.db.stocked import run_sql
from tests.formats.test_stored_formats import PROBLEM, TOOLCHAIN
from tests.service.running import service, shape


@pytest.fixture
def path(tmp_path):
    run_sql(made := tmp_path / "old.db", Path(__file__).with_name("store_0002.sql").read_text())
    return made


def test_results_and_trials(path):
    store = Store(path, create=False)
    assert (len(store.table()), len(store.trials("stand-in", PROBLEM, TOOLCHAIN))) == (5, 7)


def test_jobs_misses_and_workers(path):
    with service(path) as client:
        jobs = [(job["state"], job["trials"], job["label"]) for job in client.ask("GET", "jobs")]
        assert jobs == [("queued", 5, ""), ("done", 32, "a made-up layer")]
        assert [(m["problem"]["m"], m["calls"]) for m in client.ask("GET", "misses")] == [(32, 7)]
        assert [worker["name"] for worker in client.ask("GET", "workers")] == ["a worker"]
        assert client.take()["problem"] == shape(16).to_json()


def test_the_held_version_serves_and_the_later_one_is_kept(path):
    with service(path) as client:
        held, later = client.get("/v1/table"), client.get("/v1/table?version=2")
    assert (held.headers["Cubek-Table-Version"], len(Table.from_json(held.json()))) == ("1", 4)
    assert Table.from_json(later.json()).lookup(shape(8), "stand-in").match == "exact"
