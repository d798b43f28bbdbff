"""The table's versions: downloading, pinning and rolling back."""

import json
from dataclasses import replace

from cubek import Table
from cubek.core.result import Finding
from cubek.core.trial import State, Trial
from cubek.service import versions
from tests.cli.commands import call
from tests.lookup.made_up import (
    CPU,
    GPU,
    PROBLEM,
    TOOLCHAIN,
    blueprint,
    finalist,
    mixed_table,
    result,
)
from tests.service.running import service, shape


def publish(client, *results):
    """As a sweep into the service's database would."""
    store = client.state.records.store
    store.add_device(GPU)
    for each in results:
        store.put_result(each)
    client.state.table.update()


def fetch(client, **query):
    answer = client.get("/v1/table", params=query)
    return int(answer.headers["Cubek-Table-Version"]), Table.from_json(answer.json())


def winning(depth):
    return result(PROBLEM, finalist(blueprint(depth)))


def depth_served(client):
    return client.ask("POST", "lookup", problem=PROBLEM)["blueprint"]["pipeline_depth"]


def test_the_download_and_lookups_are_those_of_the_store(client, monkeypatch):
    monkeypatch.setattr(versions, "_CHUNK", 4)
    assert (fetch(client)[0], len(fetch(client)[1])) == (1, 0)
    assert client.ask("POST", "lookup", problem=PROBLEM)["match"] == "default"
    table = mixed_table()
    for hardware in table.devices.values():
        client.state.records.store.add_device(hardware)
    publish(client, *table.entries)
    version, fetched = fetch(client)
    assert (version, fetched.entries, fetched.devices) == (2, table.entries, table.devices)
    plain = client.get("/v1/table", headers={"Accept-Encoding": "identity"})
    assert "Content-Encoding" not in plain.headers
    assert Table.from_json(plain.json()).entries == table.entries
    for problem in (*(entry.problem for entry in table.entries), shape(200), shape(10**6)):
        for deterministic in (False, True):
            hit = table.lookup(problem, GPU.id, deterministic=deterministic)
            about = {"problem": problem, "device": GPU.id, "deterministic": deterministic}
            found = client.ask("POST", "lookup", **about)
            assert found == {"blueprint": hit.blueprint.to_json(), "match": hit.match, "version": 2}
    unclear = client.post("/v1/lookup", json={"problem": PROBLEM.to_json()})
    assert (unclear.status_code, "several devices" in unclear.text) == (422, True)


def test_a_lookup_for_a_device_that_no_worker_has_had_is_an_error(client):
    def answer(device):
        got = client.post("/v1/lookup", json={"problem": PROBLEM.to_json(), "device": device})
        return got.json().get("match") or (got.status_code, got.json()["detail"])

    assert answer(GPU.id) == (422, f"no worker has had the device {GPU.id}; start one first")
    publish(client, winning(2))
    assert [answer(name) for name in (GPU.id, "cuda", "cuda:1", None)] == ["exact"] * 4
    for name in (f"{GPU.id}x", GPU.id.upper(), "cuda:x", "cpu", CPU.id, ""):
        assert answer(name) == (422, f"no worker has had the device {name}; there are {GPU.id}")
    client.take(hardware=CPU)
    assert answer(CPU.id) == answer("cpu") == "default"


def test_the_etag_changes_only_with_the_table(client):
    publish(client, winning(2))
    held = {"If-None-Match": client.get("/v1/table").headers["ETag"]}
    publish(client, winning(2))
    assert client.get("/v1/table", headers=held).status_code == 304
    publish(client, winning(3))
    assert client.get("/v1/table", headers=held).status_code == 200
    assert client.get("/v1/table?version=2", headers=held).status_code == 304


def test_a_version_keeps_its_bytes_through_later_ones_and_a_restart(client, db_location):
    publish(client, winning(2))
    then = client.get("/v1/table")
    upgraded = replace(winning(4), toolchain=replace(TOOLCHAIN, torch="9"))
    publish(client, upgraded, result(shape(8)))
    with service(db_location) as restarted:
        again = restarted.get("/v1/table?version=2")
        assert (again.content, again.headers["ETag"]) == (then.content, then.headers["ETag"])
        version, table = fetch(restarted)
        assert (version, table.entries) == (3, (result(shape(8)), upgraded))
        assert restarted.get("/v1/table?version=4").status_code == 404


def test_a_rollback_holds_through_new_results_and_a_restart_until_it_is_lifted(client, db_location):
    publish(client, winning(2))
    publish(client, winning(3))
    rollback = f"cubek-tune rollback --server {client.url} --json"
    assert call(rollback, 2).json["served"] == 2
    publish(client, winning(4))
    assert call(rollback, 9).status == 2
    with service(db_location) as restarted:
        assert [(fetch(each)[0], depth_served(each)) for each in (client, restarted)] == [
            (2, 2)
        ] * 2
    listed = call(rollback, "latest").json
    assert (listed["served"], depth_served(client)) == (4, 4)
    counts = [(v["version"], v["entries"], v["changed"], v["held"]) for v in listed["versions"]]
    assert counts == [(4, 1, 1, False), (3, 1, 1, False), (2, 1, 1, False), (1, 0, 0, False)]


def test_a_merged_finding_strikes_a_winner_from_the_table_and_from_earlier_versions(
    client, db_location, tmp_path
):
    publish(client, entry := result(PROBLEM, finalist(blueprint(2))))
    found = entry.heeding([Finding(blueprint(2), TOOLCHAIN.source, TOOLCHAIN.compiler)])
    weaker = replace(found, toolchain=replace(TOOLCHAIN, torch="1"))
    (file := tmp_path / "found.json").write_text(json.dumps(Table([GPU], [weaker]).to_json()))
    done = call("cubek-tune merge", file, "--db", db_location)
    assert done.status == 0, done.err
    for _ in range(2):
        client.state.table.update(thorough=True)
    version, table = fetch(client)
    assert (version, table.entries) == (3, (found,))
    assert client.ask("POST", "lookup", problem=PROBLEM)["blueprint"]["strategy"] == "vendor"
    rollback = f"cubek-tune rollback --server {client.url}"
    assert call(rollback, 2).status == 0
    assert (fetch(client)[0], fetch(client)[1].entries) == (2, (found,))


def test_a_wrong_trial_strikes_its_kernel_from_a_held_version_and_the_newest(client, db_location):
    publish(client, winning(2), other := result(shape(2**14)))
    publish(client, winning(3))
    client.ask("PUT", "versions/held", version=2)
    tags = [client.get(f"/v1/table?version={each}").headers["ETag"] for each in (1, 2)]
    with service(db_location) as second:
        for depth in (2, 3):
            wrong = Trial(blueprint(depth), State.WRONG_RESULT)
            client.state.records.store.add_trial(GPU.id, PROBLEM, TOOLCHAIN, wrong)
        for each in (client, second):
            each.state.table.update(thorough=True)
            assert each.ask("POST", "lookup", problem=PROBLEM)["blueprint"]["strategy"] == "vendor"
            assert [fetch(each)[0], each.ask("GET", "versions")["versions"][0]["version"]] == [2, 4]
            for version in (2, 3, 4):
                struck, kept = fetch(each, version=version)[1].entries
                assert (struck.finalists, len(struck.findings), kept) == ((), 2, other)
    assert client.get("/v1/table?version=1").headers["ETag"] == tags[0]
    assert client.get("/v1/table").headers["ETag"] != tags[1]


def test_two_servers_on_one_database_agree_on_each_version(client, db_location):
    with service(db_location) as other:
        publish(client, winning(2))
        publish(other, result(shape(8)))
        publish(client)
        answers = [each.get("/v1/table") for each in (client, other)]
        assert len({(answer.headers["ETag"], answer.content) for answer in answers}) == 1
        assert fetch(client)[0] == 3
