"""A server, workers and a client as real processes, tuning on this CPU."""

import signal
from contextlib import ExitStack

import pytest
import trustme

from cubek import MatmulProblem
from cubek.db.store import Store
from cubek.runtime.sources.service.client import Service, UnavailableError
from cubek.runtime.sources.service.tokens import make_private
from tests.cli.commands import Running
from tests.service.running import Client, serving
from tests.warm_python import run_warm

pytestmark = pytest.mark.torch

CLIENT = """
import signal, sys, time, torch, cubek

signal.alarm(120)
cubek.use(sys.argv[1], report_misses=True)
a, b, problem = torch.randn(48, 56), torch.randn(56, 40), cubek.MatmulProblem(48, 40, 56)
for _ in range(5):
    cubek.matmul(a, b)
print(cubek.stats(reset=True).misses == {problem: 5}, cubek.explain(problem).match)
first = cubek.refresh()
while cubek.refresh(wait_s=1) == first:
    time.sleep(0.2)
torch.testing.assert_close(cubek.matmul(a, b), a @ b)
print(cubek.explain(problem).match)
"""


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield stack.enter_context


def stop(process):
    process.terminate()
    done = process.finish()
    assert (done.status, "Traceback" in done.err) == (0, False), done.err


def test_over_tls_a_client_misses_the_local_worker_tunes_and_a_refresh_hits(
    start, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUBEK_REPORT_TOKEN", "to-report")
    issued = (authority := trustme.CA()).issue_cert("localhost")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(certificate := tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(key := tmp_path / "key.pem")
    options = f"--port 0 --miss-trials 2 --tls-cert {certificate} --tls-key {key}"
    server, url = start(serving(options))
    client, named = Client(url, make_private()), url.replace("127.0.0.1", "localhost")
    with pytest.raises(UnavailableError, match="CUBEK_CA_FILE"):
        Service(named).call("GET", "jobs")
    monkeypatch.setenv("CUBEK_CA_FILE", str(tmp_path / "ca.pem"))
    with pytest.raises(UnavailableError, match="mismatch"):
        Service(url).call("GET", "jobs")
    program = run_warm("python", "-c", CLIENT, named, CUBEK_TOKEN="to-report")
    assert program.stdout.split() == ["True", "default", "exact"], program.stderr
    (job,) = Service(named).call("GET", "jobs")
    assert (job["origin"], job["label"]) == ("misses", "48x40x56 fp32, missed 5 times")
    assert client.ended(job["id"])["tasks"][0]["new_trials"] == 2
    stop(server)


def test_a_job_survives_kill_9_of_the_server_and_of_a_worker(start, monkeypatch):
    monkeypatch.setenv("CUBEK_TOKEN", "to-write")
    problems, trials = [MatmulProblem(48, 40, k) for k in (56, 57)], 4
    server, url = start(serving("--port 0 --device none --lease 3s"))
    client, store, working = Client(url, "to-write"), Store(), f"cubek-tune worker --server {url}"
    worker, job = start(Running(working)), client.submit(*problems, trials=trials)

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
    server, _ = start(serving(f"--port {client.base_url.port} --device none --lease 3s"))
    freeze_past(count())
    assert client.job(job)["tasks"][0]["failures"] == 0
    worker.kill(), worker.finish()
    kept = rows(store)
    assert 2 <= count() < 2 * trials

    worker = start(Running(working))
    done = client.ended(job)
    assert (done["state"], [task["new_trials"] for task in done["tasks"]]) == ("done", [trials] * 2)
    assert kept.items() <= rows(store).items()
    assert count() == 2 * trials
    stop(worker), stop(server)


def rows(store):
    """A trial that was measured again would have a later date."""
    with store.database.transaction(write=False) as connection:
        query = "SELECT problem_key, blueprint_key, state, measured_at FROM trials"
        return {row[:2]: row[2:] for row in connection.exec_driver_sql(query)}
