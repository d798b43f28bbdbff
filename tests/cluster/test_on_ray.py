"""Sweeps of a real cluster. The tests share it, and kill more of it as they go."""

import json
import signal
import sqlite3
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest
from filelock import FileLock

from cubek.db.store import Store
from tests.autotune.watching import wait_until
from tests.cli.commands import Running, spawn
from tests.cluster.local_cluster import LocalCluster
from tests.db.postgres import skip_or_fail
from tests.db.stocked import query

pytestmark = pytest.mark.torch

SWEEP = "cubek-tune sweep --matmul 32x32x32 --matmul 256x16x8 --json"
ROWS = "SELECT id, blueprint_key, state, measured_at FROM trials ORDER BY id"
OURS = ("ray::Station", "cubek.autotune.workers.fork_server")


@pytest.fixture(scope="module")
def cluster():
    if not find_spec("ray"):
        skip_or_fail("Ray is not installed")
    with closing(LocalCluster()) as cluster:
        cluster.add_node()
        yield cluster


def arguments(cluster, store):
    return "--ray", cluster.address, "--db", store.path


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "tuning.db")


def heads_cpu(cluster):
    """While this is held, the head's actor waits for its turn."""
    return FileLock(Path(cluster.folder, "locks0", "cpu.lock"))


def test_auto_finds_the_cluster_and_a_node_killed_in_mid_problem_costs_no_trial(cluster, store):
    node = cluster.add_node()
    # With no compiler here, a coordinator that recorded its own toolchain would time only torch.
    environment = cluster.environment | {"CC": "no-such-compiler"}
    with (
        heads_cpu(cluster) as lock,
        Running(f"{SWEEP} --trials 4 --ray auto --db", store.path, env=environment) as sweep,
    ):
        sweep.wait_until(lambda: query(store.path, ROWS), "a trial was stored")
        with closing(sqlite3.connect(store.path, timeout=60)) as writer:
            writer.execute("BEGIN IMMEDIATE")  # the sweep stands still
            before = writer.execute(ROWS).fetchall()
            assert not writer.execute("SELECT * FROM results").fetchall()
            node.kill()
        lock.release()
        done = sweep.finish()
    results = done.json["results"]
    assert [(each["trials"], each["new_trials"]) for each in results] == [(4, 4), (4, 4)]
    assert all(each["own_us"] and each["toolchain"]["compiler"] != "none" for each in results)
    after = query(store.path, ROWS)
    assert after[: len(before)] == before
    assert [state for _, _, state, _ in after] == ["ok"] * 8
    assert "tuning on 2 x" in done.err and "goes on from its stored trials" in done.err


def test_ctrl_c_stops_the_actors_and_their_workers(cluster, store):
    head = cluster.nodes[0]
    wait_until(lambda: not head.processes(*OURS), "the last sweep's actor had gone", pause_s=0.1)
    with Running(SWEEP, *arguments(cluster, store), env=cluster.environment) as sweep:
        sweep.wait_until(
            lambda: head.processes("cubek.autotune.workers.fork_server"), "a worker had started"
        )
        sweep.send_signal(signal.SIGINT)
        done = sweep.finish()
    assert (done.status, json.loads(done.out)["interrupted"]) == (130, True)
    wait_until(lambda: not head.processes(*OURS), "nothing of ours was left", pause_s=0.1)
    assert {state for _, _, state, _ in query(store.path, ROWS)} <= {"ok"}


def test_a_wrong_token_is_one_clear_error(cluster, store):
    environment = cluster.environment | {"RAY_AUTH_TOKEN": "not-the-token"}
    done = spawn(SWEEP, *arguments(cluster, store), env=environment)
    (line,) = done.err.splitlines()
    assert done.status == 1 and line.startswith("error: cannot join the Ray cluster")
    assert "not-the-token" not in line


def test_losing_the_head_ends_the_sweep_with_a_message(cluster, store):
    with (
        heads_cpu(cluster),
        Running(SWEEP, *arguments(cluster, store), env=cluster.environment) as sweep,
    ):
        sweep.wait_until(lambda: query(store.path, "SELECT id FROM devices"), "it had begun")
        for daemon in cluster.nodes[0].processes("raylet/raylet", "gcs/gcs_server"):
            daemon.kill()
        done = sweep.finish()
    (error,) = json.loads(done.out)["errors"]
    assert done.status == 1 and "Ray cluster" in error and "the same command resumes" in error
    wait_until(
        lambda: not cluster.nodes[0].processes(*OURS), "the orphaned actor had gone", 20, 0.1
    )
