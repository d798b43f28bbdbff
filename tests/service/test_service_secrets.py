"""The private token, TLS, and where a token may be sent."""

import socket
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from cubek import InputError
from cubek.runtime.sources.service import tokens
from cubek.runtime.sources.service.client import RejectedError, Service, UnavailableError
from tests.cli.commands import call
from tests.service.running import Client, service, serving


@contextmanager
def stranger(port=0, host="127.0.0.1"):
    """Another program on a port. Yields its URL, and what its one caller sends."""
    heard = []

    def listen():
        with listener.accept()[0] as link:
            heard.append(link.recv(2**16))

    with socket.create_server((host, port)) as listener:
        (thread := threading.Thread(target=listen, daemon=True)).start()
        yield f"http://{host}:{listener.getsockname()[1]}", heard
        thread.join()


def overheard(client=None, **place):
    with stranger(**place) as (url, heard), pytest.raises(UnavailableError):
        (client or Service(url)).call("GET", "versions")
    return heard[0]


def test_with_no_token_set_only_this_users_clients_get_in_and_only_while_it_runs():
    with serving("--port 0 --device cpu") as (server, url), Client(url) as other:
        assert str(tokens.private_file()) in server.stderr.readline()
        answers = [other.get("/v1/table"), other.get("/fleet"), other.post("/v1/jobs", json={})]
        assert {answer.status_code for answer in answers} == {401}
        for named in (url, url.replace("127.0.0.1", "localhost")):
            assert call(f"cubek-tune rollback 1 --server {named} --json").json["served"] == 1
        server.wait_until(lambda: len(server.processes()) > 1, "its worker had started")
        server.kill(), server.finish()  # which the worker does not outlive
    assert stat.S_IMODE(tokens.private_file().stat().st_mode) == 0o600
    assert b"Authorization" not in overheard(port=other.base_url.port)


def test_the_private_token_goes_to_no_other_port_or_address(tmp_path):
    with service(tmp_path / "tuning.db") as own:
        assert b"Authorization" not in overheard()
        assert b"Authorization" not in overheard(host="127.0.0.2", port=own.base_url.port)


def test_a_client_tells_a_stranger_nothing_and_goes_on_when_its_service_is_back(tmp_path):
    with service(tmp_path / "tuning.db") as own:
        client, port = Service(own.url), own.base_url.port
        client.call("GET", "versions")
    own.stopping.join()
    assert overheard(client, port=port) == b""
    with service(tmp_path / "tuning.db", port=port) as again:
        assert again.headers["Authorization"] == own.headers["Authorization"]
        assert client.call("GET", "versions")["served"] == 1


def test_a_client_that_comes_while_the_service_is_starting_gets_in(tmp_path):
    answers = []

    def front(app):  # by now it listens, and does not yet answer
        (claim,) = tokens.private_file().parent.glob("*.serving")
        url = f"http://127.0.0.1:{claim.stem.rpartition('-')[2]}"
        answers.append(threads.submit(Service(url).call, "GET", "versions"))
        return app

    with ThreadPoolExecutor(1) as threads, service(tmp_path / "tuning.db", front=front):
        assert answers[0].result()["served"] == 1


def test_localhost_is_asked_first_where_the_service_listens_by_default(tmp_path, monkeypatch):
    dialled, dial = [], socket.create_connection
    monkeypatch.setattr(
        socket, "create_connection", lambda to, *more: dialled.append(to[0]) or dial(to, *more)
    )
    with service(tmp_path / "tuning.db") as own:
        Service(own.url.replace("127.0.0.1", "localhost")).call("GET", "versions")
    assert dialled == ["127.0.0.1"]


def test_a_token_in_the_environment_comes_first(tmp_path, monkeypatch):
    monkeypatch.setenv("CUBEK_TOKEN", "another")
    with service(tmp_path / "tuning.db") as own, pytest.raises(RejectedError, match="refuses"):
        Service(own.url).call("GET", "versions")


@pytest.mark.parametrize("fault", ["readable", "link"])
def test_a_token_file_that_others_may_know_is_not_used(tmp_path, fault):
    tokens.make_private()
    if fault == "link":
        tokens.private_file().symlink_to(tokens.private_file().rename(tmp_path / "elsewhere"))
    else:
        tokens.private_file().chmod(0o644)
    with pytest.raises(InputError, match="delete that file"):
        tokens.make_private()


@pytest.mark.parametrize("host", ["tuner.test", "192.0.2.1", "[2001:db8::1]", "127.0.0.1.test"])
def test_plain_http_beyond_loopback_is_refused_before_any_connection(monkeypatch, host):
    for name in ("getaddrinfo", "create_connection"):
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("it used the network"))
    Service(url := f"http://{host}:8417")  # there is no token to lose
    monkeypatch.setenv("CUBEK_TOKEN", "secret")
    for line in (f"rollback --server {url}", f"worker --server {url}", f"exec --table {url} true"):
        done = call(f"cubek-tune {line}")
        assert (done.status, "CUBEK_ALLOW_HTTP=1" in done.err) == (2, True)
    Service(f"https://{host}")
    monkeypatch.setenv("CUBEK_ALLOW_HTTP", "1")
    Service(url)
