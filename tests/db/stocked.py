"""A store with something in every table, and ways to look at it from outside."""

import sqlite3
from contextlib import closing

from cubek.core.trial import State, Trial
from cubek.db.store import Store
from tests.db.postgres import run_on_server
from tests.lookup.made_up import GPU, PROBLEM, TOOLCHAIN, blueprint, result

KEY = (GPU.id, PROBLEM, TOOLCHAIN)
TRIAL = Trial(blueprint(), State.OK, "", (50.0, 51.5), (100.0, 100.25), 1e-3)


def stocked_store(path):
    store = Store(path)
    store.add_device(GPU)
    store.add_trial(*KEY, TRIAL)
    store.put_result(result())
    return store


def assert_stocked(store):
    assert store.trials(*KEY) == [TRIAL]
    assert store.table().entries == (result(),)


def run_sql(path, script):
    if "://" in str(path):
        run_on_server(path, script)
        return
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def query(path, statement):
    if "://" in str(path):
        return run_on_server(path, statement)
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(statement).fetchall()


def snapshot(folder):
    """Every file's bytes and time of change."""
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}
