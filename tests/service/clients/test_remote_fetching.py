"""`use` of a service: its table, the copy on disk, and all that can go wrong on the way."""

import gc
import json
import math
import os
from dataclasses import replace

import pytest
from starlette.responses import Response

import cubek
from cubek import CubekWarning, InputError, Table
from cubek.core.result import Finding
from cubek.lookup.document import Reader
from cubek.runtime.dispatch import serving
from cubek.runtime.sources.service import client, subscription, tokens
from cubek.runtime.sources.service.client import Download, Service, Stamp, UnavailableError
from cubek.runtime.sources.service.fetcher import Copies
from tests.autotune.watching import PATIENCE_S
from tests.runtime.tables import PROBLEM, cpu_blueprint, table_of
from tests.runtime.test_first_check import cpu_table, wrong_library  # noqa: F401
from tests.runtime.test_use_serving import call
from tests.service.clients.watched import Watched, drip, hang, table_of_bytes

pytestmark = pytest.mark.torch

OUTAGES = {
    "error": 503,
    "no route": 404,
    "silence": hang,
    "drip": drip,
    "page": Response(b"<html>"),
    "no table": table_of_bytes(b"[]"),
    "no gzip": table_of_bytes(b"{}", content_encoding="gzip"),
    "cut short": table_of_bytes(b"{", content_length="99"),
}


@pytest.fixture
def tuned():
    return table_of("cpu", PROBLEM, cpu_blueprint())


def served():
    return cubek.refresh(), serving.current.planner.table.entries


@pytest.mark.parametrize("packs", [True, False])
def test_the_table_is_downloaded_once_and_then_read_from_the_copy(service, tuned, packs):
    service.publish(tuned)
    service.packs = packs
    for url in (f"{service.url}/tune/", f"{service.url}/tune"):
        cubek.use(url)
        assert served() == (2, tuned.entries)
    assert service.statuses() == [200, 304]
    assert {request.path for request in service.requests} == {"/tune/v1/table"}


@pytest.mark.parametrize("outage", OUTAGES)
def test_in_an_outage_the_copy_serves_until_the_service_is_back(
    service, tuned, monkeypatch, outage
):
    service.publish(tuned)
    cubek.use(service.url)
    monkeypatch.setattr(subscription, "START_S", 0.05)
    service.faults["GET"] = OUTAGES[outage]
    with pytest.warns(CubekWarning, match="version 2 serves from the copy"):
        cubek.use(service.url)
    assert served() == (2, tuned.entries)
    service.faults.clear()
    service.publish()
    assert cubek.refresh(wait_s=PATIENCE_S) == 3


def test_with_no_copy_torch_serves_and_one_warning_covers_the_outage(service):
    service.stop()
    with pytest.warns(CubekWarning, match="cannot reach .* torch serves") as warned:
        cubek.use(service.url, report_misses=True)
        assert cubek.refresh(wait_s=PATIENCE_S) is None
    assert len(warned) == 1


@pytest.mark.parametrize("outage", [hang, drip])
def test_a_request_ends_by_its_deadline_with_no_thread_to_watch_it(service, outage):
    service.faults["GET"] = outage
    with pytest.raises(UnavailableError, match="in time"):
        Service(service.url).table(None, None, 0.05)


def test_a_table_that_unpacks_beyond_the_limit_is_not_read(service, tuned, monkeypatch):
    service.publish(tuned)
    monkeypatch.setattr(client, "MOST_BYTES", len(service.client.get("/v1/table").content) - 100)
    with pytest.warns(CubekWarning, match="is over"):
        cubek.use(service.url)


def test_the_copy_follows_a_rollback_and_holds_a_pinned_version(service, tuned):
    service.publish(tuned)
    cubek.use(service.url)
    service.client.ask("PUT", "versions/held", version=1)
    assert cubek.refresh(wait_s=PATIENCE_S) == 1
    service.faults["GET"] = 503
    for version, expected in ((None, (1, ())), (2, (2, tuned.entries)), (3, (None, ()))):
        with pytest.warns(CubekWarning, match="503"):
            cubek.use(service.url, version=version)
        assert served() == expected


def test_a_replaced_service_is_not_served_from_the_old_copy_of_that_number(
    service, tuned, tmp_path
):
    service.publish()
    cubek.use(service.url)
    service.stop()
    service.start(tmp_path / "another.db", service.port)
    service.publish(tuned)
    cubek.use(service.url, version=2)
    assert served() == (2, tuned.entries)


def test_a_damaged_or_unwritable_copy_is_harmless(service, tuned, tmp_path):
    service.publish(tuned)
    cubek.use(service.url)
    (copy,) = (tmp_path / "tables").glob("*.table")
    copy.write_bytes(copy.read_bytes()[:-9])
    cubek.use(service.url)
    assert served() == (2, tuned.entries)
    (tmp_path / "tables").rename(tmp_path / "gone")
    (tmp_path / "tables").touch()
    cubek.use(service.url)
    assert served() == (2, tuned.entries)
    assert service.statuses() == [200] * 3


def test_copies_are_bounded_and_one_in_use_stays(service, tmp_path):
    def write(url, version):
        for file in (tmp_path / "tables").glob("*"):  # a file system's clock may be coarse
            os.utime(file, (0, file.stat().st_mtime - 1))
        Copies(url).keep(1, is_current=False)
        Copies(url).write(Download(Stamp(version, ""), b""))

    for version in range(1, 9):
        write("one", version)
    assert [each for each in range(1, 9) if Copies("one").read(each)] == [1, 6, 7, 8]
    for index in range(32):
        write(str(index), 1)
    assert len(list((tmp_path / "tables").iterdir())) == 32


def test_a_wrong_token_or_version_is_an_error_that_shows_no_token(service, tuned, monkeypatch):
    cubek.use(tuned)
    for token, message in (("a-secret", "refuses"), ("a\nsecret", "one line")):
        monkeypatch.setenv("CUBEK_TOKEN", token)
        with pytest.raises(InputError, match=message) as raised:
            cubek.use(service.url)
        assert "secret" not in str(raised.value)
    monkeypatch.setenv("CUBEK_TOKEN", f"{tokens.make_private()}\n")
    with pytest.raises(InputError, match="no table of version 7"):
        cubek.use(service.url, version=7)
    assert serving.current.planner.table is tuned


def test_a_redirect_is_named_and_neither_it_nor_a_proxy_is_followed(service, monkeypatch, tmp_path):
    with Watched(tmp_path / "other.db") as other:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, other.url)
        location = f"{other.url}/v1/table?t={(token := tokens.make_private())}"
        service.faults["GET"] = Response(b"", 307, {"Location": location})
        with pytest.warns(CubekWarning, match=f"redirect to {other.url}") as warned:
            cubek.use(service.url)
    assert not other.requests and token not in str(warned[0].message)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (None, {"version": 1}, "version is for a service"),
        ("tuned.json", {"report_misses": True}, "report_misses is for a service"),
        (Table(), {"poll_s": 0}, "poll_s is for a service"),
        ("{url}", {"version": 0}, "version is 0"),
        ("{url}", {"version": True}, "version is True"),
        ("{url}", {"poll_s": math.nan}, "poll_s is nan"),
        ("{url}", {"report_misses": "no"}, "True or False"),
        ("{url}?token=secret", {}, "CUBEK_TOKEN"),
        ("http://me:secret@127.0.0.1:{port}", {}, "CUBEK_TOKEN"),
        ("http://127.0.0.1:secret", {}, "bad host or port"),
        ("http://", {}, "HOST:PORT"),
    ],
)
def test_bad_arguments(service, source, options, message):
    if isinstance(source, str):
        source = source.format(url=service.url, port=service.port)
    with pytest.raises(InputError, match=message) as raised:
        cubek.use(source, **options)
    assert "secret" not in str(raised.value) and not service.requests


def test_switched_off_it_asks_nothing(service, monkeypatch):
    monkeypatch.setenv("CUBEK_DISABLE", "1")
    cubek.use(service.url, version=5, report_misses=True)
    assert cubek.refresh(5) is None and not service.requests


def test_a_table_shares_unchanged_entries_with_the_last_and_leaves_the_collector_on(tuned):
    (entry,) = tuned.entries
    same, changed = replace(entry, problem=replace(PROBLEM, m=1)), replace(entry, trials=99)
    tables = [Table(tuned.devices.values(), [same, each]) for each in (entry, changed)]
    reader, collecting = Reader(), set()
    texts = (json.dumps(table.to_json()).encode() for table in tables)
    old, new = (Table(*reader.read(text, lambda: collecting.add(gc.isenabled()))) for text in texts)
    assert (old.entries, new.entries) == (tables[0].entries, tables[1].entries)
    assert new.entries[0] is old.entries[0] and collecting == {True}
    doubled = tables[1].to_json()
    doubled["entries"] *= 2
    with pytest.raises(InputError, match="two entries"):
        Table(*Reader().read(json.dumps(doubled).encode(), lambda: None))


def test_findings_reach_a_program_whole(service, tuned):
    (entry,) = tuned.entries
    wrong = Finding(cpu_blueprint((1, 1, 16)), entry.toolchain.source, entry.toolchain.compiler)
    service.publish(tuned)
    cubek.use(service.url)
    service.publish(Table(tuned.devices.values(), [found := entry.heeding([wrong])]))
    cubek.refresh(wait_s=PATIENCE_S)
    assert served() == (3, (found,)) and found.findings == (wrong,)


def test_a_wrong_library_that_a_service_names_never_serves(service, wrong_library):  # noqa: F811
    service.publish(cpu_table())
    cubek.use(service.url)
    with pytest.warns(CubekWarning, match="torch serves 8x24x16"):
        call(8, 9, 8)
    assert cubek.stats().vendor == 3


def test_exec_gives_every_process_the_version_that_it_fetched(service, tuned):
    from cubek.cli.execute import _variables

    service.publish(tuned)
    arguments = json.loads(_variables(service.url, "vendor")["CUBEK_EXEC"])
    service.publish()
    cubek.use(**arguments)
    assert served() == (2, tuned.entries) and service.statuses() == [200, 304]
