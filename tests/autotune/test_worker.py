"""Worker processes and the compile pool, with no torch in them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from cubek.autotune.interfaces import StoppedError
from cubek.autotune.workers.build_pool import BuildPool
from cubek.autotune.workers.worker import Worker, WorkerCrashError, WorkerError
from cubek.core.errors import CubekError
from tests.autotune.planted import PlantedDevice, blueprint
from tests.autotune.scripted import PROBLEM
from tests.autotune.watching import PATIENCE_S, assert_all_end, wait_until

HANGING_PARENT = """
import sys
from cubek.autotune.workers.worker import Worker
worker = Worker("importlib", "import_module", "tests.autotune.planted")
worker.call("hang_with_a_grandchild", sys.argv[1], timeout_s=600)
"""


def hosting(module):
    return closing(Worker("importlib", "import_module", module))


def test_an_exception_is_reported_and_a_death_brings_a_new_process():
    with hosting("os") as worker:
        first = worker.call("getpid", timeout_s=PATIENCE_S)
        with pytest.raises(WorkerError, match=r"^TypeError"):
            worker.call("getpid", 1, timeout_s=PATIENCE_S)
        worker.call("write", 2, b"last words", timeout_s=PATIENCE_S)
        with pytest.raises(WorkerCrashError, match=r"\(exit status 3\) last words"):
            worker.call("_exit", 3, timeout_s=PATIENCE_S)
        assert worker.call("getpid", timeout_s=PATIENCE_S) not in (first, os.getpid())


def test_a_deadline_of_years_is_no_error():
    with hosting("math") as worker:
        assert worker.call("sqrt", 9, timeout_s=1e10) == 3


def test_a_worker_that_cannot_start_is_no_fault_of_the_call():
    with hosting("no_such_module") as worker, pytest.raises(CubekError, match="could not start"):
        worker.call("anything", timeout_s=PATIENCE_S)


def test_closing_a_worker_in_mid_call_is_a_stop_and_not_a_crash(tmp_path):
    pids = tmp_path / "pids"
    with ThreadPoolExecutor(1) as thread, hosting("tests.autotune.planted") as worker:
        call = thread.submit(worker.call, "hang_with_a_grandchild", pids, timeout_s=600)
        wait_until(pids.exists, "the worker hung")
    assert isinstance(call.exception(), StoppedError)
    assert_all_end(pids)
    with pytest.raises(StoppedError):
        worker.call("name_of", timeout_s=1)


def test_a_hung_worker_does_not_outlive_a_killed_parent(tmp_path, pytestconfig):
    pids = tmp_path / "pids"
    command = [sys.executable, "-c", HANGING_PARENT, pids]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath) as parent:
        try:
            wait_until(pids.exists, "the worker hung")
        finally:
            parent.kill()
    assert_all_end(pids)


def test_one_build_serves_every_card_of_a_model(tmp_path):
    cards = [PlantedDevice(folder=tmp_path, id=model) for model in "xxy"]
    with closing(BuildPool()) as pool:
        built = [pool.build(card, PROBLEM, blueprint("a")).result() for card in cards]
    assert [each.identity for each in built] == ["a"] * 3
    assert len(cards[0].journal()) == 2
