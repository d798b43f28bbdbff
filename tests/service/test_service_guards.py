"""Tokens, limits, and requests that are malformed or carry code."""

import json
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from cubek import MatmulProblem, Table
from cubek.core.codec import encode
from cubek.core.hardware import Origin
from cubek.core.result import Finding
from cubek.core.trial import State, Trial
from cubek.ops.user.problem import KernelProblem
from cubek.service import jobs
from cubek.service.access import Role
from tests.cli.commands import call
from tests.lookup.json_damage import WRONG_VALUES, places, spoiled
from tests.lookup.made_up import CONV, GPU, TOOLCHAIN, blueprint, finalist, result
from tests.service.running import Client, service, shape

TOKENS = {Role.READ: "to-read", Role.REPORT: "to-report", Role.WRITE: "to-write"}
CODE = '1"); system("id"); //'


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with service(tmp_path_factory.mktemp("guarded") / "tuning.db", TOKENS) as running:
        yield running


def statuses(client, token):
    paths = client.get("/openapi.json").json()["paths"] | {"/openapi.json": ["get"], "/x": ["get"]}
    with Client(client.url, token) as other:
        return {
            f"{method} {path}": other.request(method, path.replace("{id}", "0")).status_code
            for path, methods in paths.items()
            for method in methods
        }


@pytest.mark.parametrize("token", [None, "to-writ", "to-write2"])
def test_every_route_but_healthz_needs_the_token(client, token):
    answered = statuses(client, token)
    assert {"get /", "get /fleet", "get /metrics", "get /v1/table"} < set(answered)
    assert {route: code for route, code in answered.items() if code != 401} == {"get /healthz": 200}


def test_lesser_tokens_cannot_queue_jobs_submit_results_or_roll_back(client):
    writes = {"post /v1/jobs", "delete /v1/jobs/{id}", "put /v1/versions/held", "post /v1/leases"}
    writes |= {"post /v1/leases/{id}/heartbeat", "post /v1/leases/{id}/end"}
    barred = [
        {route for route, code in statuses(client, token).items() if code in (401, 403)}
        for token in TOKENS.values()
    ]
    assert barred == [writes | {"post /v1/misses"}, writes, set()]


def test_a_browsers_password_only_reads(client):
    with Client(client.url) as browser:
        asked = browser.get("/fleet", headers={"Accept": "text/html"})
        assert asked.headers["WWW-Authenticate"].startswith("Basic")
        assert browser.get("/fleet", auth=("", "to-write")).status_code == 200
        assert browser.post("/v1/jobs", auth=("", "to-write")).status_code == 401


@pytest.mark.parametrize(
    ("host", "environment"),
    [("0.0.0.0", {}), ("", {}), ("::", {"CUBEK_TOKEN": " "}), ("::", {"CUBEK_READ_TOKEN": "a"})],
)
def test_only_loopback_is_served_with_no_token(monkeypatch, host, environment):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("it listened"))
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    done = call(f"cubek-tune serve --host={host}")
    assert (done.status, f"will not listen on {host!r} with no token" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("line", "environment", "words"),
    [
        ("serve --port 0 --miss-calls 0", {}, "--miss-calls is 0"),
        ("rollback --server htps://127.0.0.1:{port}", {}, "should read http://HOST:PORT"),
        ("serve --tls-key key.pem", {}, "needs --tls-cert"),
        ("serve --port 0 --tls-cert absent.pem", {}, "a certificate and its key"),
        ("rollback --server https://localhost:{port}", {"CUBEK_CA_FILE": "absent"}, "no PEM"),
        ("serve --port 0", {"CUBEK_READ_TOKEN": "a", "CUBEK_TOKEN": "a"}, "are the same"),
        ("serve --port {port}", {}, "choose another --host or --port"),
        ("worker --server localhost:{port}", {}, "should read http://HOST:PORT"),
        ("worker --server {url} --device cpu", {"CUBEK_TOKEN": "to-read"}, "a read token cannot"),
        ("worker --server {url} --device h100", {}, "catalogue entry"),
        ("rollback 1 --server {url}", {}, "needs CUBEK_TOKEN set"),
        ("rollback newest --server {url}", {}, "is not a version"),
    ],
)
def test_a_command_that_cannot_work_says_why(client, monkeypatch, line, environment, words):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    done = call(f"cubek-tune {line.format(url=client.url, port=client.base_url.port)}")
    assert (done.status, words in done.err) == (2, True), done.err


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (
            {"problems": [shape(8)], "trials": 1001},
            422,
            "less than or equal to 1000",
        ),
        ({"problems": [shape(8)] * 1001}, 422, "at most 1000 items"),
        ({"problems": [MatmulProblem(2**16, 2**16, 2**16)]}, 422, "problem size is 2e+14"),
        ({"problems": [MatmulProblem(2**17, 2**17, 1)]}, 422, "problem size is 32 GiB"),
        ({"problems": [shape(8)], "skipped": ["x" * 2**20]}, 413, "body size is 1,048,576 bytes"),
        ({"problems": list(map(shape, range(1, 5)))}, 429, "queue length is 3 tasks"),
        ({"problems": []}, 422, "problems: "),
        ({"problems": [shape(8)], "trials": 0}, 422, "trials: "),
        ({"problems": [shape(8)], "calls": [1, 2]}, 422, "calls needs one item for each"),
        ({"problems": [shape(8)], "devices": ["h100"]}, 422, "no worker has had the device h100"),
        ({"problems": [{"m": 1, "n": 1}]}, 422, "problems.0: missing field 'k'"),
        ({"problems": [{"m": 1, "n": 1, "k": CODE}]}, 422, "k: expected int"),
        ({"problems": [shape(8).to_json() | {"epilogue": CODE}]}, 422, "unknown epilogue"),
        ({"problems": [CONV.to_json() | {"layout": CODE}]}, 422, "layout"),
        ({"problems": [KernelProblem("os.system")]}, 422, "expected op 'matmul' or 'conv'"),
        ({"problems": [shape(8)], "labels": [["\0"]]}, 422, "labels.0.0"),
        ({"problems": [shape(8)], "labels": [["\udc80"]]}, 422, "labels.0.0"),
    ],
)
def test_a_bad_job_is_refused_with_its_cause_and_queues_nothing(
    client, monkeypatch, body, status, words
):
    monkeypatch.setattr(jobs, "MAX_QUEUED", 3)
    before = client.ask("GET", "jobs")
    answer = client.post("/v1/jobs", content=json.dumps(encode(body)))
    assert (answer.status_code, words in answer.json()["detail"]) == (status, True), answer.text
    assert client.ask("GET", "jobs") == before


def test_a_body_of_unstated_length_has_the_same_limit(client):
    assert client.post("/v1/jobs", content=(b" " * 2**16 for _ in range(17))).status_code == 413


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"\xff", b"[" * 10**5, b"9" * 10**5, b'{"\\udc80": 1}', b'{"problem": {"m": NaN}}'],
    ids=range(7),
)
def test_what_is_hardly_json_gets_a_4xx(client, body):
    assert client.post("/v1/lookup", content=body).status_code in (400, 422)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_every_route_reads_json_in_the_same_encodings(client, encoding):
    miss = {"device": "other", "problem": shape(8), "calls": 1}
    bodies = {"lookup": {"problem": shape(8)}, "misses": {"misses": [miss]}}
    for route, body in bodies.items():
        sent = json.dumps(encode(body)).encode(encoding)
        assert client.post(f"/v1/{route}", content=sent).status_code == 200


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b"\xff", b"{} {}", b"[" * 10**5], ids=range(7)
)
def test_every_route_refuses_a_body_in_the_same_words(client, body):
    answers = [client.post(f"/v1/{route}", content=body) for route in ("lookup", "jobs", "misses")]
    assert len({(answer.status_code, answer.text) for answer in answers}) == 1


def test_what_problems_prints_is_a_job(tmp_path):
    printed = call("cubek-tune problems demo --matmul 1..64x8x8 --json").out
    with service(tmp_path / "tuning.db") as local:
        job = local.post("/v1/jobs", content=printed).json()
    assert job["problems"] == len(json.loads(printed)["problems"])


def test_a_worker_cannot_store_code_or_what_would_read_as_damage(client):
    for hardware in (replace(GPU, arch=CODE), replace(GPU, features=(CODE,)), replace(GPU, id="")):
        about = {"worker": "w", "name": "", "hardware": hardware, "toolchain": TOOLCHAIN}
        assert client.post("/v1/leases", json=encode(about)).status_code == 422
    client.submit(shape(8))
    lease = client.take()
    carriers = [
        blueprint(knobs={"isa": CODE}),
        blueprint(knobs={CODE: 1}),
        blueprint(strategy=CODE),
    ]
    trials = [Trial(each, State.CRASH) for each in (*carriers, blueprint(op="conv"))]
    trials += [Trial(blueprint(), State.OK, "", (1.0,), vendor) for vendor in ((), (0.0,))]
    trials += [Trial(blueprint(), State.CRASH, "\0")]
    answers = [client.on_lease(lease, "heartbeat", trial=each) for each in trials]
    answers += [
        client.on_lease(lease, "end", result=result(shape(8), finalist(b))) for b in carriers
    ]
    found = [result(shape(8)).heeding([Finding(each, "", "")]) for each in carriers]
    answers += [client.on_lease(lease, "end", result=each) for each in found]
    assert {answer.status_code for answer in answers} == {422}
    client.finish(lease)


def test_metrics_count_the_queue_and_requests_by_route(tmp_path):
    with service(tmp_path / "tuning.db") as local:
        job = local.submit(shape(8), shape(16), shape(32))
        local.take(), local.job(job), local.get("/v1/jobs/absent")
        families = list(text_string_to_metric_families(local.get("/metrics").text))
    values = {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}
    assert [values["cubek_tasks", state] for state in ("queued", "running", "done")] == [2, 1, 0]
    assert (values["cubek_workers", GPU.id], values["cubek_table_version",]) == (1, 1)
    counts = [values["cubek_request_seconds_count", "/v1/jobs/{id}", s] for s in ("200", "404")]
    assert counts == [1, 1]


def test_no_request_that_schemathesis_makes_gives_a_500(tmp_path):
    with service(tmp_path / "tuning.db", chores=True) as local:
        local.submit(*map(shape, range(1, 4)))
        local.finish(local.take())
        options = "--checks not_a_server_error --phases examples,fuzzing --seed 7 --max-examples 8"
        command = [Path(sys.executable).with_name("schemathesis"), "run", *options.split()]
        command += ["--header", f"Authorization: {local.headers['Authorization']}"]
        done = subprocess.run(
            [*command, f"{local.url}/openapi.json"], cwd=tmp_path, capture_output=True, text=True
        )
        served = local.get("/metrics").text
    assert done.returncode == 0, done.stdout
    assert 'route="/v1/lookup",status="200"' in served
    assert 'status="5' not in served


def test_a_request_with_one_spoiled_field_is_refused_or_does_no_harm(db_location):
    """Random requests seldom get past the first check, or hold a lease."""
    draws, card = random.Random(7), replace(GPU, origin=Origin.PROBED)
    statuses = set()

    def send(path, **body):
        data = encode(body)
        data = spoiled(data, draws.choice(list(places(data))), draws.choice(WRONG_VALUES))
        statuses.add(local.post(f"/v1/{path}", content=json.dumps(data)).status_code)

    with service(db_location) as local:
        for m in range(1, 11):
            problem = draws.choice([shape(m), replace(CONV, input=(m, *CONV.input[1:]))])
            ours = blueprint(op=problem.op)
            local.submit(problem, devices=[GPU.id] * (m > 1))
            lease = f"leases/{local.take(f'w{m}', card)['id']}"
            send(
                f"{lease}/heartbeat", trial=Trial(ours, State.OK, "", (1.0,), (2.0,)), progress=0.5
            )
            send(f"{lease}/end", result=result(problem, finalist(ours)))
            send("leases", worker="other", name="", hardware=card, toolchain=TOOLCHAIN)
            send("misses", misses=[{"device": "other", "problem": problem, "calls": 1}])
            send("jobs", problems=[problem], devices=[GPU.id], calls=[1], labels=[["a"]])
            local.state.table.update()
            send("lookup", problem=problem, device=GPU.id)
            local.ask("POST", "lookup", problem=shape(m + 1), device=GPU.id)
            for job in local.ask("GET", "jobs?limit=2"):
                local.ask("DELETE", f"jobs/{job['id']}")
        statuses |= {local.get(page).status_code for page in ("/", "/fleet", "/metrics")}
        assert len(Table.from_json(local.get("/v1/table").json())) > 0
    assert statuses == {200, 204, 422}
