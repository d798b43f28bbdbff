"""Keeps every test away from the user's own store, caches, token and device locks."""

import gc
import os
import sqlite3
import sys
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, settings

collect_ignore = ["real_engines"]  # `make test-engines` names it

# Threads that spin while they wait would starve any other tests that share the cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's, which the interpreter multiplies with

# A full collection walks all of torch and every test, and planning makes many small objects.
gc.set_threshold(50_000, 20, 20)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The modules and the tests last to the end, so no collection need ever walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True, scope="session")
def kernel_caches(pytestconfig):
    """Shared by all tests and kept between runs: both caches are keyed by what was compiled."""
    folder = pytestconfig.rootpath / ".pytest_cache" / "kernels"
    os.environ["CUBEK_CACHE"] = str(folder / "cpu")
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")


@pytest.fixture(autouse=True, scope="session")
def no_waiting_for_the_disk():
    """That is most of a store's time, and guards only against losing power."""
    connect = sqlite3.connect

    def hasty(*arguments, **options):
        connection = connect(*arguments, **options)
        with suppress(sqlite3.Error, UnicodeError):  # the test meets the damage itself
            connection.execute("PRAGMA synchronous = OFF")
        return connection

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sqlite3, "connect", hasty)
        yield


@pytest.fixture(autouse=True, scope="module")
def no_simulated_gpu_left_serving():
    """It would take the CPU tensors of whichever file this process runs next."""
    yield
    serving = sys.modules.get("cubek.runtime.dispatch.serving")
    if serving and serving.current.planner.host:
        serving.current = serving.Serving(serving.DefaultPlanner(serving.default_table), {})


@pytest.fixture(autouse=True)
def seeded_torch():
    """So that random operands are the same on every run, and in any order of tests."""
    if torch := sys.modules.get("torch"):  # some tests run without it
        torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def private_store(tmp_path, monkeypatch):
    monkeypatch.setenv("CUBEK_DB", str(tmp_path / "default.db"))
    monkeypatch.setenv("CUBEK_LOCKS", str(tmp_path / "locks"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def one_torch_thread():
    """Waking a second thread takes longer than the work on a small tensor."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
