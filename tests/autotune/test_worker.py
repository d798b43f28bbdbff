"""Worker processes and the compile pool, and the server that forks them."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from cubek.autotune.interfaces import StoppedError
from cubek.autotune.workers.build_pool import BuildPool
from cubek.autotune.workers.worker import Worker, WorkerCrashError, WorkerError
from cubek.core.errors import CubekError
from tests.autotune.planted import PlantedDevice, blueprint
from tests.autotune.scripted import PROBLEM
from tests.autotune.watching import PATIENCE_S, assert_all_end, wait_until
from tests.cpu.gemm_cases import needs_openmp, needs_vectors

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


def test_a_worker_has_the_environment_and_folder_of_the_moment(tmp_path, monkeypatch):
    for folder in (tmp_path, tmp_path.parent):
        monkeypatch.chdir(folder)
        monkeypatch.setenv("CUBEK_CACHE", str(folder))
        with hosting("os") as worker:
            assert worker.call("getcwd", timeout_s=PATIENCE_S) == str(folder)
            assert worker.call("getenv", "CUBEK_CACHE", timeout_s=PATIENCE_S) == str(folder)


def server_of(worker):
    return psutil.Process(worker.call("getppid", timeout_s=PATIENCE_S)).parent()


def test_workers_share_a_server_and_outlive_it_and_another_takes_its_place():
    with hosting("os") as first, hosting("os") as second, hosting("os") as third:
        server = server_of(first)
        assert server_of(second) == server
        server.kill()
        wait_until(lambda: server.status() == psutil.STATUS_ZOMBIE, "the server had died")
        assert first.call("getpid", timeout_s=PATIENCE_S)
        assert server_of(third) != server


def test_a_setting_that_libraries_read_as_they_load_gets_another_server(monkeypatch):
    with hosting("os") as first, hosting("os") as second:
        server = server_of(first)
        monkeypatch.setenv("OMP_NUM_THREADS", "7")
        assert server_of(second) != server


def test_a_worker_can_be_closed_while_the_server_is_busy():
    with hosting("os") as first, ThreadPoolExecutor(1) as thread:
        (server := server_of(first)).send_signal(signal.SIGSTOP)
        try:
            with hosting("os") as second:
                second.start()
                call = thread.submit(second.call, "getpid", timeout_s=PATIENCE_S)
            assert isinstance(call.exception(PATIENCE_S), StoppedError)
        finally:
            server.send_signal(signal.SIGCONT)


THREADS_PROGRAM = """
import gc, sys
gc.disable()
from cubek.autotune.workers.local_executor import share_imports
from cubek.autotune.workers.worker import Worker
if sys.argv[1] == "copied":
    share_imports()
import psutil, torch
torch.set_num_threads(2)
torch.ones(2**20).add_(1)  # starts OpenMP's threads, here alone
worker = Worker("tests.autotune.threads_probe", "Probe")
for _ in range(2):
    print(worker.call("threads_started_by_a_kernel", timeout_s=120))
    worker.discard()
(server,) = psutil.Process().children()
print(server.pid, server.num_threads(), server.cmdline() == psutil.Process().cmdline())
"""


@pytest.mark.torch
@needs_vectors
@needs_openmp
@pytest.mark.parametrize("server", ["copied", "spawned"])
def test_our_cpu_kernels_have_all_their_threads_in_every_worker(server, pytestconfig):
    command = [sys.executable, "-c", THREADS_PROGRAM, server]
    printed = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True, timeout=240)
    *started, pid, servers_threads, is_a_copy = printed.split()
    assert (started, servers_threads, is_a_copy) == (["1", "1"], "1", str(server == "copied"))
    assert not psutil.pid_exists(int(pid))
