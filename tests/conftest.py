"""Keeps every test away from the user's own store, caches, token and device locks."""

import os
import sys

import pytest
from hypothesis import HealthCheck, settings

# Threads that spin while they wait would starve any other tests that share the cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def kernel_caches(pytestconfig):
    """Shared by all tests and kept between runs: both caches are keyed by what was compiled."""
    folder = pytestconfig.rootpath / ".pytest_cache" / "kernels"
    os.environ["CUBEK_CACHE"] = str(folder / "cpu")
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")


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
