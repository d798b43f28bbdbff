"""Results that cannot serve are raced again, and never push out one that can."""

import time
from dataclasses import replace

import pytest

from cubek.core.errors import CubekError
from cubek.service import misses
from tests.lookup.made_up import CPU, GPU, TOOLCHAIN, result
from tests.service.running import shape

PROBLEM = shape(8)


def race(client, contended):
    ended = client.on_lease(client.take(), "end", result=result(PROBLEM, contended=contended))
    assert ended.status_code == 204
    client.keeper.serving.update()


def served(client):
    return client.ask("POST", "lookup", problem=PROBLEM)["blueprint"]["strategy"]


def waits_again(client, toolchain=TOOLCHAIN, reported_since=0):
    with client.keeper.records.writing() as connection:
        workers = client.keeper.leases.workers(connection)
        upgraded = [worker.model_copy(update={"toolchain": toolchain}) for worker in workers]
        misses.wait_again(connection, upgraded, reported_since)
    (miss,) = client.ask("GET", "misses")
    return not miss["queued"]


def test_a_contended_race_leaves_a_good_winner_alone(client):
    client.submit(PROBLEM)
    race(client, contended=False)
    job = client.submit(PROBLEM, trials=64)
    race(client, contended=True)
    (task,) = client.job(job)["tasks"]
    assert (served(client), task["state"]) == ("matmul_pipelined", "done")
    assert (task["label"], "the earlier result stands" in task["error"]) == (str(PROBLEM), True)


def test_a_miss_is_raced_until_it_is_undisturbed_and_again_after_an_upgrade(client):
    client.report({PROBLEM: 5})
    race(client, contended=True)
    assert served(client) == "vendor"
    assert not waits_again(client, reported_since=time.time())
    client.keeper._tidy()
    race(client, contended=False)
    assert (served(client), waits_again(client)) == ("matmul_pipelined", False)
    assert waits_again(client, replace(TOOLCHAIN, torch="9"))


@pytest.mark.parametrize("ending", ["running", "cancelled", "failed"])
def test_a_miss_whose_task_is_not_done_is_not_queued_again(client, ending):
    client.report({PROBLEM: 5})
    lease = client.take()
    if ending == "cancelled":
        client.ask("DELETE", f"jobs/{client.ask('GET', 'jobs')[0]['id']}")
    while ending == "failed" and lease:
        client.on_lease(lease, "end", error="it crashed")
        lease = client.take()
    assert (client.ask("GET", "jobs")[0]["state"], waits_again(client)) == (ending, False)


def test_the_fleet_page_marks_a_miss_that_no_worker_can_take(client):
    client.take()
    client.report({PROBLEM: 1}, GPU.id)
    assert "no worker has this device" not in client.get("/fleet").text
    client.report({PROBLEM: 1}, CPU.id)
    assert "no worker has this device" in client.get("/fleet").text


def test_metrics_and_health_outlast_the_database(client, monkeypatch):
    def away():
        raise CubekError("the database is away")

    assert "cubek_database_up 1.0" in client.get("/metrics").text
    monkeypatch.setattr(client.keeper.records, "reading", away)
    text = client.get("/metrics").text
    assert "cubek_database_up 0.0" in text and "cubek_table_version 1.0" in text
    assert client.head("/healthz").status_code == 200
