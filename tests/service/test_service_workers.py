"""The worker's own loop against a real service, on devices that follow a script."""

import threading

import pytest

from cubek.autotune.interfaces import ProblemFailedError, StoppedError
from cubek.core.errors import CubekError
from cubek.core.trial import State
from cubek.ops.matmul.problem import MatmulProblem
from cubek.runtime.sources.service.client import Service
from cubek.service.worker import DeviceWorker
from tests.autotune.scripted import PROBLEM, ScriptedExecutor
from tests.autotune.watching import PATIENCE_S, wait_until
from tests.service.running import service, working

SCRIPT = {"a": 80.0, "b": State.CRASH, "c": 30.0, "d": 60.0}
OTHER = MatmulProblem(9, 8, 8)


@pytest.fixture
def client(tmp_path):
    with service(tmp_path / "tuning.db", chores=True, lease_s=1) as running:
        yield running


def stalling(after):
    """Its next trial, after so many, lasts until it is closed."""
    executor = ScriptedExecutor(SCRIPT)
    executor.stalled = threading.Event()

    def stall(problem, name):
        if len(executor.measured) == after:
            executor.stalled.set()
            executor.closed.wait(PATIENCE_S)
            raise StoppedError

    executor.before_trial = stall
    return executor


def test_a_problem_that_is_stored_is_not_measured_again(client):
    executor = ScriptedExecutor(SCRIPT)
    with working(client, lambda: executor):
        ended = [client.ended(client.submit(PROBLEM)) for _ in range(2)]
    assert [(job["state"], job["tasks"][0]["new_trials"]) for job in ended] == [
        ("done", 4),
        ("done", 0),
    ]
    assert (sorted(executor.measured), len(executor.races)) == (list(SCRIPT), 1)
    assert "c" in client.ask("POST", "lookup", problem=PROBLEM)["blueprint"]["knobs"].values()


def test_a_neighbours_winner_opens_the_search(client):
    executor = ScriptedExecutor(SCRIPT)
    with working(client, lambda: executor):
        client.ended(client.submit(PROBLEM))
        client.ended(client.submit(OTHER, trials=2))
    assert executor.measured[4:] == ["a", "c"]


def test_a_stopped_worker_hands_its_task_on_and_no_trial_is_repeated(client):
    first, second, job = stalling(after=2), ScriptedExecutor(SCRIPT), client.submit(PROBLEM)
    with working(client, lambda: first):
        assert first.stalled.wait(PATIENCE_S)
    assert client.job(job)["state"] == "queued"
    with working(client, lambda: second):
        (task,) = client.ended(job)["tasks"]
    assert sorted(first.measured + second.measured) == list(SCRIPT)
    assert (task["state"], task["failures"], task["new_trials"]) == ("done", 0, 4)


def test_cancelling_ends_the_trial_in_hand_and_the_worker_goes_on(client):
    executors = [ScriptedExecutor(SCRIPT), stuck := stalling(after=1)]
    with working(client, executors.pop):
        job = client.submit(PROBLEM)
        assert stuck.stalled.wait(PATIENCE_S)
        client.ask("DELETE", f"jobs/{job}")
        assert client.ended(client.submit(OTHER))["state"] == "done"
    assert client.job(job)["tasks"][0]["new_trials"] == 1


def test_a_trial_that_outlasts_the_lease_keeps_it(client):
    executor, job = stalling(after=0), client.submit(PROBLEM)
    with working(client, lambda: executor):
        assert executor.stalled.wait(PATIENCE_S)

        def seen_at():
            return client.ask("GET", "workers")[0]["seen_at"]

        start = seen_at()
        wait_until(lambda: seen_at() > start + 1.25, "it had been heard from after a whole lease")
        assert [(t["state"], t["failures"]) for t in client.job(job)["tasks"]] == [("running", 0)]


def failing(error):
    def fail(problem, name):
        if problem == PROBLEM:
            raise error

    executor = ScriptedExecutor(SCRIPT)
    executor.before_trial = fail
    return executor


def test_a_problem_that_cannot_run_fails_with_its_reason_and_the_rest_are_tuned(client):
    with working(client, lambda: failing(ProblemFailedError("no \0 room \udc80"))):
        job = client.ended(client.submit(PROBLEM, OTHER))
    assert (job["state"], [task["state"] for task in job["tasks"]]) == (
        "failed",
        ["failed", "done"],
    )
    assert job["tasks"][0]["error"] == "given up after 3 tries: no ? room ?"


def test_a_fault_of_the_machine_ends_the_worker_before_it_fails_the_queue(client):
    job = client.submit(PROBLEM, OTHER)
    worker = DeviceWorker(Service(client.url), lambda: failing(CubekError("disk full")), print)
    with pytest.raises(CubekError, match="disk full"):
        worker.run()
    tasks = [(task["state"], task["failures"]) for task in client.job(job)["tasks"]]
    assert tasks == [("queued", 1), ("queued", 0)]
