"""Many processes, killed writers, full disks and read-only files."""

import multiprocessing
import signal
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from cubek import CubekError, InputError
from cubek.db import connection
from cubek.db.location import store_exists
from cubek.db.store import Store
from tests.db.stocked import KEY, TRIAL, assert_stocked, query, snapshot, stocked_store
from tests.lookup.child_python import run_python
from tests.lookup.made_up import GPU, blueprint, result

RANKS, ROUNDS = 16, 5

OPEN_TOGETHER = """
import sys
from tests.db.test_store_under_strain import race_to_open
race_to_open(*sys.argv[1:])
"""

# Root may write anything, so it hands over to a user who may not. That user may be unable to
# read Python's own files: the first pass imports what the second needs.
READ_WITHOUT_RIGHTS = """
import os, sys
from cubek import InputError
from cubek.db.store import Store
from tests.db.stocked import KEY, TRIAL, assert_stocked, stocked_store
assert_stocked(stocked_store(sys.argv[2]))
if os.getuid() == 0:
    os.setuid(65534)
store = Store(sys.argv[1], create=False)
assert_stocked(store)
try:
    store.add_trial(*KEY, TRIAL)
except InputError as error:
    print(error)
"""

FILL_THE_DISK = """
import os, resource, sys
from dataclasses import replace
from cubek import CubekError
from cubek.db.store import Store
from tests.db.stocked import KEY, TRIAL
from tests.lookup.made_up import blueprint
store = Store(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(sys.argv[1]) + 10_000,) * 2)
for depth in range(4, 1000):
    try:
        store.add_trial(*KEY, replace(TRIAL, blueprint=blueprint(depth)))
    except CubekError as error:
        print(depth, type(error).__name__, error)
        break
"""

# With a cache of one page, SQLite writes to the file itself long before the commit.
DIE_WHILE_WRITING = """
import os, pathlib, signal, sys
from cubek.db.connection import Database
with Database(pathlib.Path(sys.argv[1]), create=False).transaction(write=True) as connection:
    connection.exec_driver_sql("PRAGMA cache_size = 1")
    connection.exec_driver_sql("DELETE FROM results")
    connection.exec_driver_sql("UPDATE trials SET detail = hex(zeroblob(500000))")
    os.kill(os.getpid(), signal.SIGKILL)
"""

DIE_WHILE_CREATING = """
import os, signal, sys
from alembic import op
from cubek.db.store import Store
create_table = op.create_table
def create_one_table(*columns):
    create_table(*columns)
    os.kill(os.getpid(), signal.SIGKILL)
op.create_table = create_one_table
Store(sys.argv[1])
"""


def open_and_write(locations, rank, barrier):
    try:
        for location in locations:
            barrier.wait(timeout=200)
            store = Store(location)
            store.add_device(GPU)
            store.add_trial(*KEY, replace(TRIAL, blueprint=blueprint(rank)))
    except BaseException:
        barrier.abort()
        raise


def race_to_open(folder, *locations):
    """Forking spares each rank its imports, and is safe from a fresh process with no threads."""
    stocked_store(f"{folder}/imports.db")
    if "://" in locations[0]:
        assert not store_exists(locations[0])  # which imports the driver
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(RANKS)
    ranks = [
        context.Process(target=open_and_write, args=(locations, rank, barrier), daemon=True)
        for rank in range(1, RANKS + 1)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * RANKS


@pytest.fixture
def path(tmp_path):
    return stocked_store(tmp_path / "tuning.db").path


def test_sixteen_processes_open_a_new_database_together_and_lose_no_row(tmp_path, db_location):
    # A file's race is over in microseconds, so it is run many times. A server's is not.
    files = [] if "://" in db_location else [tmp_path / f"{n}.db" for n in range(1, ROUNDS)]
    run_python(OPEN_TOGETHER, tmp_path, db_location, *files)
    for location in (db_location, *files):
        trials = Store(location, create=False).trials(*KEY)
        assert sorted(t.blueprint.pipeline_depth for t in trials) == list(range(1, RANKS + 1))


def test_reading_leaves_the_file_and_its_folder_untouched(path):
    before = snapshot(path.parent), path.parent.stat().st_mtime_ns
    assert_stocked(Store(path, create=False))
    assert (snapshot(path.parent), path.parent.stat().st_mtime_ns) == before


def test_a_read_only_file_in_a_read_only_folder_serves_and_refuses_writes(tmp_path):
    # Not under `tmp_path`, which only its owner may enter.
    with TemporaryDirectory() as folder:
        path = stocked_store(Path(folder) / "tuning.db").path
        path.chmod(0o444)
        path.parent.chmod(0o555)
        before = snapshot(path.parent)
        assert "a file that you may write" in run_python(
            READ_WITHOUT_RIGHTS, path, tmp_path / "a.db"
        )
        assert snapshot(path.parent) == before


def test_a_full_disk_is_reported_and_loses_no_earlier_row(path):
    failed, kind, message = run_python(FILL_THE_DISK, path).split(maxsplit=2)
    assert kind == "StoreUnavailableError"
    assert "run the same command to resume" in message
    store = Store(path)
    assert int(failed) > 4
    assert [t.blueprint.pipeline_depth for t in store.trials(*KEY)] == list(range(3, int(failed)))
    assert store.table().entries == (result(),)
    assert query(path, "PRAGMA integrity_check") == [("ok",)]


def test_a_writer_killed_in_mid_transaction_leaves_a_readable_store(path):
    before = path.read_bytes()
    run_python(DIE_WHILE_WRITING, path, status=-signal.SIGKILL)
    assert path.read_bytes() != before
    assert_stocked(Store(path, create=False))
    assert list(path.parent.iterdir()) == [path]


def test_a_store_killed_while_being_created_is_made_by_the_next_sweep(db_location):
    run_python(DIE_WHILE_CREATING, db_location, status=-signal.SIGKILL)
    assert_stocked(stocked_store(db_location))


def test_a_lock_that_is_never_released_is_not_called_damage(db_location, monkeypatch):
    monkeypatch.setattr(connection, "_BUSY_TIMEOUT_S", 0)
    with stocked_store(db_location).database.transaction(write=True):
        store = Store(db_location)
        assert_stocked(store)
        with pytest.raises(CubekError, match="end the process that holds it") as caught:
            store.add_trial(*KEY, TRIAL)
    assert not isinstance(caught.value, InputError)
