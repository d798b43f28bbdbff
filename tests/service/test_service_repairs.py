"""Results that cannot serve are raced again, and never push out one that can."""

import time
from dataclasses import replace

import pytest
from sqlalchemy import update

from cubek.core.errors import CubekError
from cubek.db.schema import JobRow
from cubek.service import jobs
from tests.lookup.made_up import CPU, GPU, TOOLCHAIN, result
from tests.service.running import shape

PROBLEM = shape(8)


def race(client, contended):
    ended = client.on_lease(client.take(), "end", result=result(PROBLEM, contended=contended))
    assert ended.status_code == 204
    client.state.table.update()


def served(client):
    return client.ask("POST", "lookup", problem=PROBLEM)["blueprint"]["strategy"]


def waits_again(client, toolchain=TOOLCHAIN, reported_since=0):
    live = client.state.roster.live()
    upgraded = [worker.model_copy(update={"toolchain": toolchain}) for worker in live]
    client.state.misses.wait_again(upgraded, reported_since)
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
    client.state._tidy()
    race(client, contended=False)
    assert (served(client), waits_again(client)) == ("matmul_pipelined", False)
    assert waits_again(client, replace(TOOLCHAIN, torch="9"))


def test_a_miss_whose_task_is_in_hand_is_not_queued_again(client):
    client.report({PROBLEM: 5})
    client.take()
    client.report({PROBLEM: 5})
    assert not waits_again(client)


def set_back(client, ending):
    client.state.roster.no_work_until.clear()
    if ending == "cancelled":
        assert client.take()
        client.ask("DELETE", f"jobs/{client.ask('GET', 'jobs')[0]['id']}")
    for _ in range(3 * (ending == "failed")):
        client.on_lease(client.take(), "end", error="it crashed")
    assert client.ask("GET", "jobs")[0]["state"] == ending


def is_wanted_after(client, seconds):
    with client.state.records.writing() as connection:
        connection.execute(update(JobRow).values(created_at=JobRow.created_at - seconds))
    client.report({PROBLEM: 1})
    return waits_again(client)


@pytest.mark.parametrize("ending", ["cancelled", "failed"])
def test_a_miss_that_was_set_back_is_tried_again_after_pauses_that_grow(client, ending):
    client.report({PROBLEM: 5})
    set_back(client, ending)
    assert not waits_again(client)  # nobody has missed it since
    assert is_wanted_after(client, 0)
    for pause_s in (900, 3600, 4 * 3600, 86400, 86400):
        set_back(client, ending)
        assert [is_wanted_after(client, each) for each in (pause_s - 300, 300)] == [False, True]
    race(client, contended=False)
    assert not is_wanted_after(client, 86400)
    assert waits_again(client, replace(TOOLCHAIN, torch="9"))


def test_a_miss_that_found_the_queue_full_keeps_its_place(client, monkeypatch):
    client.report({PROBLEM: 5})
    with monkeypatch.context() as patch:
        patch.setattr(jobs, "MAX_QUEUED", 0)
        assert client.take() is None
    client.state.roster.no_work_until.clear()
    assert client.take()["problem"] == PROBLEM.to_json()


def test_the_fleet_page_marks_a_miss_that_no_worker_can_take(client):
    client.take()
    client.report({PROBLEM: 1}, GPU.id)
    assert "no worker has this device" not in client.get("/fleet").text
    client.report({PROBLEM: 1}, CPU.id)
    assert "no worker has this device" in client.get("/fleet").text


def test_metrics_and_health_outlast_the_database(client, monkeypatch):
    def away(query):
        raise CubekError("the database is away")

    assert "cubek_database_up 1.0" in client.get("/metrics").text
    monkeypatch.setattr(client.state.records, "rows", away)
    text = client.get("/metrics").text
    assert "cubek_database_up 0.0" in text and "cubek_table_version 1.0" in text
    assert client.head("/healthz").status_code == 200
