"""A real service on loopback, in this process, and workers that follow a script."""

import re
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from cubek.core.codec import encode
from cubek.db.store import Store
from cubek.ops.matmul.problem import MatmulProblem
from cubek.runtime.sources.service.client import Service
from cubek.runtime.sources.service.tokens import make_private
from cubek.service import server
from cubek.service.access import Role
from cubek.service.app import create_app
from cubek.service.leases import Policy
from cubek.service.state import ServiceState
from cubek.service.worker import DeviceWorker
from tests.autotune.watching import PATIENCE_S, wait_until
from tests.cli.commands import Running
from tests.lookup.made_up import GPU, TOOLCHAIN, result

POLICY = {"lease_s": 30, "miss_calls": 1, "miss_trials": 32}


def shape(m):
    return MatmulProblem(m, 512, 1024, "bf16")


class Client(httpx.Client):
    def __init__(self, url, token=None, state=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        # Loading certificates would take longer than most tests.
        options = {"timeout": PATIENCE_S, "trust_env": False, "verify": False}
        super().__init__(base_url=url, headers=headers, **options)
        self.url, self.state = url, state

    def ask(self, method, path, **body):
        answer = self.request(method, f"/v1/{path}", json=encode(body) if body else None)
        assert answer.is_success, answer.text
        return answer.json() if answer.content else None

    def submit(self, *problems, **fields):
        return self.ask("POST", "jobs", problems=problems, **fields)["id"]

    def job(self, job_id):
        return self.ask("GET", f"jobs/{job_id}")

    def ended(self, job_id):
        def job():
            return (found := self.job(job_id))["state"] not in ("queued", "running") and found

        return wait_until(job, "the job ended", pause_s=0.05)

    def take(self, worker="w1", hardware=GPU, name="a worker"):
        about = {"name": name, "hardware": hardware, "toolchain": TOOLCHAIN}
        return self.ask("POST", "leases", worker=worker, **about)

    def on_lease(self, lease, action, **body):
        return self.post(f"/v1/leases/{lease['id']}/{action}", json=encode(body))

    def finish(self, lease, *finalists, device=GPU.id):
        won = result(MatmulProblem.from_json(lease["problem"]), *finalists, device=device)
        assert self.on_lease(lease, "end", result=won).status_code == 204

    def report(self, calls, device=GPU.id):
        misses = [{"device": device, "problem": p, "calls": n} for p, n in calls.items()]
        return self.ask("POST", "misses", misses=misses)


@cache
def _empty_store():
    """Running the migrations takes longer than most tests."""
    with TemporaryDirectory() as folder:
        return Store(Path(folder, "empty.db")).path.read_bytes()


@contextmanager
def service(location, tokens=None, *, chores=False, port=0, front=lambda app: app, **policy):
    """Without `chores`, nothing is published and no lease ends until the test says so.

    Uvicorn sleeps as it stops. A test that needs the port again joins `client.stopping`.
    """
    if "://" not in str(location) and not Path(location).exists():
        Path(location).write_bytes(_empty_store())
    state = ServiceState(Store(location), Policy(**POLICY | policy))
    asked, stack = tokens or {Role.WRITE: make_private()}, ExitStack()
    stopping = threading.Thread(target=stack.close)
    try:
        listener = stack.enter_context(server.listening("127.0.0.1", port, is_private=not tokens))
        url = stack.enter_context(server.answering(front(create_app(state, asked)), listener))
        with (
            state.doing_chores() if chores else nullcontext(),
            Client(url, asked[Role.WRITE], state) as client,
        ):
            client.stopping = stopping
            yield client
    finally:
        stopping.start()


@contextmanager
def serving(options):
    """The command, as a process. Yields that and its URL."""
    with Running(f"cubek-tune serve {options}") as process:
        line = process.stderr.readline()
        url = re.search(r"https?://\S+", line)
        assert url, line + process.stderr.read()
        yield process, url[0]


@contextmanager
def working(client, new_executor):
    """Yields what the worker has said."""
    said = []
    worker = DeviceWorker(Service(client.url), new_executor, said.append)
    thread = threading.Thread(target=worker.run, daemon=True)
    thread.start()
    try:
        yield said
    finally:
        worker.stop()
        thread.join()
