"""Jobs, leases and misses, on each kind of database. The test plays the workers."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from sqlalchemy import select, update

from cubek.core.trial import State, Trial
from cubek.db.schema import TaskRow
from cubek.service import misses
from tests.autotune.watching import wait_until
from tests.lookup.made_up import CONV, CPU, GPU, TOOLCHAIN, blueprint, result
from tests.service.running import service, shape

TRIAL = Trial(blueprint(), State.OK, "", (50.0,), (100.0,))


def run_out(client):
    client.state.records.write(update(TaskRow).filter_by(state="running").values(expires_at=0.0))


def expiry(client):
    return client.state.records.rows(select(TaskRow))[0].expires_at


def lose_the_workers(client):
    run_out(client)
    client.state.leases.expire()


def test_a_job_is_done_only_once_its_results_are_served(client):
    job = client.submit(shape(8), shape(16), trials=5, calls=[1, 9], labels=[["a"], ["b", "c"]])
    assert client.job(job)["state"] == "queued"
    first = client.take()
    assert (first["problem"]["m"], first["trials"]) == (16, 5)
    client.on_lease(first, "heartbeat", progress=0.5, trial=TRIAL)
    assert (client.job(job)["state"], client.job(job)["progress"]) == ("running", 0.25)
    client.finish(first)
    client.finish(client.take())
    assert client.job(job)["state"] == "running"
    client.state.table.update()
    done = client.job(job)
    assert (done["state"], done["progress"]) == ("done", 1)
    assert [(t["label"], t["new_trials"]) for t in done["tasks"]] == [("b, c", 1), ("a", 0)]
    assert client.ask("POST", "lookup", problem=shape(8))["match"] == "exact"
    assert client.take() is None


def test_each_kind_of_fp8_and_of_accumulation_is_a_task_of_its_own(client):
    kinds = [{"dtype": "fp8"}, {"dtype": "fp8", "precision": "fast"}, {"dtype": "fp8_fnuz"}]
    problems = [replace(shape(8), out_dtype="bf16", **kind) for kind in kinds]
    client.submit(*problems, calls=[1, 9, 1])
    lease = client.take()
    assert lease["problem"]["precision"] == "fast"
    client.finish(lease)
    client.state.table.update()
    matches = [client.ask("POST", "lookup", problem=each)["match"] for each in problems]
    assert matches == ["default", "exact", "default"]


def test_a_problem_asked_for_twice_is_one_task_with_the_larger_search(client):
    client.take()
    asked = [client.submit(shape(8), shape(8), trials=4), client.submit(shape(8), trials=9)]
    lease = client.take()
    asked.append(client.submit(shape(8), trials=2))
    assert (lease["trials"], client.take("w2")) == (9, None)
    client.finish(lease)
    client.state.table.update()
    assert [client.job(job)["state"] for job in asked] == ["done"] * 3
    assert client.take() is None


def test_more_trials_for_a_running_problem_wait_for_it_and_start_from_its_trials(client):
    client.submit(shape(8), trials=2)
    first = client.take()
    client.submit(shape(8), trials=30)
    assert client.take("w2") is None
    client.on_lease(first, "heartbeat", trial=TRIAL)
    client.finish(first)
    second = client.take("w2")
    assert second["trials"] == 30
    assert [len(second["results"]), len(second["evidence"][0]["trials"])] == [1, 1]


def test_each_model_with_a_worker_gets_its_own_task_and_no_other(client):
    client.take("gpu"), client.take("cpu", CPU)
    both, one = client.submit(shape(8)), client.submit(CONV, devices=[GPU.id])
    assert {task["device"] for task in client.job(both)["tasks"]} == {GPU.id, CPU.id}
    client.finish(client.take("cpu", CPU), device=CPU.id)
    assert client.take("cpu", CPU) is None
    assert [client.take(name)["problem"]["op"] for name in ("gpu", "gpu2")] == ["matmul", "conv"]
    assert client.job(one)["state"] == "running"


def test_workers_that_ask_together_never_share_a_task(client):
    client.submit(*map(shape, range(1, 13)))
    with ThreadPoolExecutor(16) as threads:
        taken = list(threads.map(client.take, (f"w{each}" for each in range(16))))
    assert sorted(lease["problem"]["m"] for lease in taken if lease) == list(range(1, 13))


def test_requests_that_are_repeated_after_a_lost_answer_count_once(client):
    job = client.submit(shape(8), shape(16))
    lease = client.take()
    assert client.take()["id"] == lease["id"]
    for _ in range(2):
        assert client.on_lease(lease, "heartbeat", trial=TRIAL).status_code == 204
    assert client.state.records.store.trials(GPU.id, shape(8), TOOLCHAIN) == [TRIAL]
    assert [task["new_trials"] for task in client.job(job)["tasks"]] == [1, 0]


def test_a_worker_that_lost_its_lease_can_write_nothing(client):
    job, store = client.submit(shape(8)), client.state.records.store
    old = client.take()
    lose_the_workers(client)
    assert client.take("w2")["id"] != old["id"]
    assert client.on_lease(old, "heartbeat", trial=TRIAL).status_code == 409
    assert client.on_lease(old, "end", result=result(shape(8))).status_code == 409
    assert store.trials(GPU.id, shape(8), TOOLCHAIN) == store.results(GPU.id, shape(8)) == []
    assert client.job(job)["state"] == "running"


def test_a_heartbeat_keeps_a_lease_and_so_does_a_restart_of_the_service(client, db_location):
    client.submit(shape(8))
    lease = client.take()
    run_out(client)
    client.on_lease(lease, "heartbeat")
    client.state.leases.expire()
    run_out(client)
    with service(db_location, chores=True):
        wait_until(lambda: expiry(client) > 0, "the lease was extended")
    client.state.leases.expire()
    assert client.on_lease(lease, "heartbeat").status_code == 204


def test_a_problem_that_kills_every_worker_goes_to_the_back_and_then_fails(client):
    deadly, harmless = client.submit(shape(8)), client.submit(shape(16))
    order = []
    while lease := client.take(f"w{len(order)}", name="host-7"):
        order.append(lease["problem"]["m"])
        lose_the_workers(client) if order[-1] == 8 else client.finish(lease)
    client.state.table.update()
    assert order == [8, 16, 8, 8]
    assert [client.job(job)["state"] for job in (deadly, harmless)] == ["failed", "done"]
    (task,) = client.job(deadly)["tasks"]
    assert task["error"] == "given up after 3 tries: the worker host-7 stopped answering"


def test_giving_a_task_back_counts_no_failure_and_an_error_counts_one(client):
    job = client.submit(shape(8))
    for ending in ({}, {}, {}, {"error": "out of memory"}):
        client.on_lease(client.take(), "end", **ending)
    (task,) = client.job(job)["tasks"]
    assert (task["state"], task["failures"], task["error"]) == ("queued", 1, "out of memory")


def test_cancelling_stops_only_what_no_other_job_wants(client):
    client.take()
    unwanted, kept = client.submit(shape(8), shape(16), shape(32)), client.submit(shape(32))
    running = client.take()
    assert client.ask("DELETE", f"jobs/{unwanted}")["state"] == "cancelled"
    assert client.on_lease(running, "heartbeat").status_code == 409
    client.finish(last := client.take())
    client.state.table.update()
    assert (last["problem"]["m"], client.take()) == (32, None)
    assert client.ask("DELETE", f"jobs/{kept}")["state"] == "done"
    assert [job["state"] for job in client.ask("GET", "jobs")] == ["done", "cancelled"]


def test_a_result_must_be_for_what_was_lent(client):
    client.submit(shape(8))
    lease, right = client.take(), result(shape(8))
    for change in (
        {"problem": shape(9)},
        {"device": CPU.id},
        {"toolchain": replace(TOOLCHAIN, torch="9")},
    ):
        assert client.on_lease(lease, "end", result=replace(right, **change)).status_code == 422
    assert client.state.records.store.problems(GPU.id) == []


def test_idle_workers_take_their_own_models_most_frequent_misses_once_each(db_location):
    with service(db_location, miss_calls=3, miss_trials=7) as client:
        client.report({shape(8): 4, shape(16): 5, shape(32): 2})
        client.report({shape(8): 4})
        client.report({shape(64): 99}, CPU.id)
        client.submit(shape(128))
        order = []
        while lease := client.take():
            order.append((lease["problem"]["m"], lease["trials"]))
            client.finish(lease)
            client.report({shape(8): 1})
        assert order == [(128, 32), (8, 7), (16, 7)]
        listed = [(m["problem"]["m"], m["calls"], m["queued"]) for m in client.ask("GET", "misses")]
        assert listed == [(64, 99, False), (8, 11, True), (16, 5, True), (32, 2, False)]


def test_a_miss_that_a_report_names_twice_counts_twice(client):
    client.ask("POST", "misses", misses=[{"device": GPU.id, "problem": shape(8), "calls": 2}] * 2)
    assert [miss["calls"] for miss in client.ask("GET", "misses")] == [4]


def test_the_rarest_misses_make_room_and_a_huge_one_costs_the_rest_nothing(client, monkeypatch):
    monkeypatch.setattr(misses, "MAX_MISSES", 2)
    calls = {shape(8): 2**53, shape(16): 1, shape(32): 5, shape(2**30): 9}
    assert client.report(calls) == client.report(calls) == {"accepted": 3, "refused": 1}
    kept = [(miss["problem"]["m"], miss["calls"]) for miss in client.ask("GET", "misses")]
    assert kept == [(8, 2**53), (32, 10)]


def test_old_records_are_forgotten_but_not_work_in_hand_or_results(client):
    client.submit(shape(8))
    client.finish(client.take("idle"))
    client.state.table.update()
    unfinished = client.submit(shape(16))
    lease = client.take("busy")
    client.report({shape(32): 1})
    for part in (client.state.jobs, client.state.roster, client.state.misses):
        part.forget_old(time.time() + 31 * 86400)
    assert [job["id"] for job in client.ask("GET", "jobs")] == [unfinished]
    assert (len(client.ask("GET", "workers")), client.ask("GET", "misses")) == (1, [])
    client.finish(lease)
    assert client.state.records.store.problems(GPU.id).count(shape(8)) == 1
