"""A server, workers and a client as real processes, tuning on this CPU."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from cubek import MatmulProblem
from cubek.db.store import Store
from tests.autotune.watching import PATIENCE_S
from tests.cli.commands import Running
from tests.service.running import Client

pytestmark = pytest.mark.torch

CLIENT = """
import sys, time, torch, cubek

cubek.use(sys.argv[1], report_misses=True)
a, b, problem = torch.randn(48, 56), torch.randn(56, 40), cubek.MatmulProblem(48, 40, 56)
for _ in range(5):
    cubek.matmul(a, b)
print(cubek.stats(reset=True).misses == {problem: 5}, cubek.explain(problem).match)
first = cubek.refresh()
while cubek.refresh(wait_s=1) == first:
    time.sleep(0.2)
torch.testing.assert_close(cubek.matmul(a, b), a @ b)
print(cubek.stats().misses == {}, cubek.explain(problem).match)
"""


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUBEK_TOKEN", "to-write")
    monkeypatch.setenv("CUBEK_REPORT_TOKEN", "to-report")
    with ExitStack() as stack:
        yield lambda line: stack.enter_context(Running(f"cubek-tune {line}"))


def serve(start, options):
    server = start(f"serve {options}")
    line = server.stderr.readline()
    url = re.search(r"http://\S+", line)
    assert url, line + server.stderr.read()
    return server, Client(url[0], "to-write")


def stop(process):
    process.terminate()
    done = process.finish()
    assert (done.status, "Traceback" in done.err) == (0, False), done.err


def test_a_client_misses_a_remote_worker_tunes_and_the_next_refresh_hits(start):
    server, client = serve(start, "--port 0 --device none --miss-trials 2")
    worker = start(f"worker --server {client.url}")
    program = subprocess.run(
        [sys.executable, "-c", CLIENT, client.url],
        env=os.environ | {"CUBEK_TOKEN": "to-report"},
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    assert program.stdout.split() == ["True", "default", "True", "exact"], program.stderr
    (job,) = client.ask("GET", "jobs")
    assert (job["origin"], job["label"]) == ("misses", "48x40x56 fp32, missed 5 times")
    assert client.ended(job["id"])["tasks"][0]["new_trials"] == 2
    stop(worker), stop(server)


def test_a_job_survives_kill_9_of_the_server_and_of_a_worker(start):
    problems, trials = [MatmulProblem(48, 40, k) for k in (56, 57)], 6
    server, client = serve(start, "--port 0 --device none --lease 3s")
    options = f"--port {client.base_url.port} --lease 3s"
    worker, store = start(f"worker --server {client.url}"), Store()
    job = client.submit(*problems, trials=trials)

    def count():
        return [state for state, _ in rows(store).values()].count("ok")

    def freeze_past(done):
        """With the worker stopped, the job cannot end before the blow lands."""
        worker.wait_until(lambda: count() > done, "another trial was stored")
        worker.send_signal(signal.SIGSTOP)

    freeze_past(0)
    server.kill(), server.finish()
    worker.send_signal(signal.SIGCONT)
    assert any("trying until it answers" in line for line in worker.stderr)
    server, client = serve(start, f"{options} --device none")
    freeze_past(count())
    assert client.job(job)["tasks"][0]["failures"] == 0
    worker.kill(), worker.finish()
    kept = rows(store)
    assert 2 <= count() < 2 * trials

    # The server's own worker takes over, and dies with it.
    stop(server)
    server, client = serve(start, options)
    done = client.ended(job)
    assert (done["state"], [task["new_trials"] for task in done["tasks"]]) == ("done", [trials] * 2)
    assert kept.items() <= rows(store).items()
    assert count() == 2 * trials
    assert len(server.processes()) > 1
    server.kill(), server.finish()


def rows(store):
    """A trial that was measured again would have a later date."""
    with store.database.transaction(write=False) as connection:
        query = "SELECT problem_key, blueprint_key, state, measured_at FROM trials"
        return {row[:2]: row[2:] for row in connection.exec_driver_sql(query)}
