"""What only a server can do to a store: refuse, restart, hang up, and hold others' tables."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import cubek
from cubek import CubekWarning, InputError
from cubek.db.errors import StoreUnavailableError
from cubek.db.location import locate, store_exists
from cubek.db.store import Store, write_result
from cubek.runtime.dispatch import serving
from cubek.runtime.sources.store import default_table, read_table
from tests.autotune.watching import wait_until
from tests.cli.commands import call
from tests.db.postgres import GUARDED, OWNER, PASSWORD, run_on_server, running_server
from tests.db.stocked import KEY, TRIAL, assert_stocked, query, run_sql, stocked_store
from tests.lookup.made_up import result


@pytest.fixture
def server(pytestconfig):
    return running_server(pytestconfig)


def refusal(url, status):
    done = call("cubek-tune show --db", url)
    (line,) = done.err.splitlines()
    assert done.status == status and "s3cr3t" not in line and "w0rd" not in line
    return line


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("postgres://me:s3cr3t@db:5433/runs", "postgresql://me@db:5433/runs"),
        ("postgresql+psycopg://me:s3%40cr3t@[::1]/runs", "postgresql://me@[::1]/runs"),
        ("postgresql://a:1,b:2/runs?sslpassword=s3cr3t", "postgresql://a:1,b:2/runs"),
        ("postgresql:///runs?password=s3cr3t&host=/run", "postgresql:///runs?host=/run"),
    ],
)
def test_a_url_is_shown_without_its_secrets(given, name):
    assert str(locate(given)) == name
    assert "cr3t" not in repr(locate(given))


@pytest.mark.parametrize(
    "given",
    [
        "postgresql://me:s3@cr3t@db/runs",
        "postgresql://me:12/cr3t@db/runs",
        "postgresql://me:12?cr3t@db/runs",
        "postgresql://me:s3cr3t/runs",
        "postgresql:/me:s3cr3t@db/runs",
        "postgresql://db/runs?password=s3@cr3t",
    ],
)
def test_a_url_whose_password_could_pass_for_a_host_is_refused(given):
    with pytest.raises(InputError, match="cannot read the PostgreSQL URL") as caught:
        locate(given)
    assert "cr3t" not in str(caught.value)


def test_without_the_driver_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    assert ".[postgres]" in refusal(f"postgresql://me:{PASSWORD}@/runs", 2)


def test_each_way_of_not_getting_in_has_its_remedy(server, postgres_url):
    assert "check the user and the password" in refusal(server.url("postgres", GUARDED, "w0rd"), 2)
    assert "check the user," in refusal(server.url("postgres", "stranger"), 2)
    assert "createdb" in refusal(server.url("absent"), 2)
    assert "cannot reach" in refusal(postgres_url.replace("port=5432", "port=5433"), 1)
    assert "%25" in refusal(server.url("postgres", password="s3cr3t%zz"), 2)
    assert "options' names" in refusal(f"{postgres_url}&password=x&w0rd", 2)
    assert "check the URL's options" in refusal(f"{postgres_url}&sslmode=maybe", 2)
    assert "run `cubek-tune sweep`" in refusal(postgres_url, 2)
    assert query(postgres_url, "SELECT to_regnamespace('cubek')") == [(None,)]


def test_a_user_who_may_only_read_is_served_and_told_why_not_more(postgres_url):
    guest = postgres_url.replace(OWNER, GUARDED, 1)
    with pytest.raises(InputError, match=r"permission denied.*may create and write"):
        Store(guest)
    stocked_store(postgres_url)
    assert "permission denied for schema" in refusal(guest, 2)
    run_sql(postgres_url, f"GRANT pg_read_all_data TO {GUARDED}")
    try:
        assert_stocked(store := Store(guest, create=False))
        with pytest.raises(InputError, match="permission denied for table trials"):
            store.add_trial(*KEY, TRIAL)
    finally:
        run_sql(postgres_url, f"REVOKE pg_read_all_data FROM {GUARDED}")


def test_another_applications_tables_are_left_alone(postgres_url):
    run_sql(
        postgres_url,
        "CREATE TABLE public.trials AS SELECT 7 AS number;"
        "CREATE TABLE public.alembic_version AS SELECT 'v3.2.0.a' AS version_num",
    )
    assert not store_exists(postgres_url)
    assert_stocked(stocked_store(postgres_url))
    theirs = "SELECT * FROM public.trials, public.alembic_version"
    assert query(postgres_url, theirs) == [(7, "v3.2.0.a")]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("UPDATE alembic_version SET version_num = '9999'", "from a newer release"),
        ("DROP TABLE results", "is damaged"),
        ("UPDATE results SET result = '[]'", "is damaged"),
    ],
)
def test_a_damaged_or_newer_store(postgres_url, script, words):
    stocked_store(postgres_url)
    run_sql(postgres_url, script)
    assert words in refusal(postgres_url, 2)


def test_a_store_outlives_a_restart_of_the_server(server, postgres_url):
    store = stocked_store(postgres_url)
    server.stop()
    server.start()
    assert_stocked(store)
    server.stop()
    try:
        with pytest.raises(StoreUnavailableError, match="cannot reach"):
            store.put_result(result(trials=40))
    finally:
        server.start()
    assert_stocked(store)


def test_a_connection_dropped_in_mid_transaction_writes_nothing(postgres_url):
    store = stocked_store(postgres_url)
    with (
        pytest.raises(StoreUnavailableError, match="run the same command to resume"),
        store.database.transaction(write=True) as connection,
    ):
        write_result(connection, result(trials=40))
        process = connection.exec_driver_sql("SELECT pg_backend_pid()").scalar()
        run_on_server(postgres_url, f"SELECT pg_terminate_backend({process}, 60000)")
    assert_stocked(store)


def test_a_reader_sees_one_moment_while_another_writes(postgres_url):
    store, count = stocked_store(postgres_url), "SELECT count(*) FROM results"
    with store.database.transaction(write=False) as connection:
        assert connection.exec_driver_sql(count).scalar() == 1
        run_sql(postgres_url, "DELETE FROM results")
        assert connection.exec_driver_sql(count).scalar() == 1


def test_a_writer_that_waited_sees_what_the_last_one_wrote(postgres_url):
    store = stocked_store(postgres_url)
    waiting = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
    with ThreadPoolExecutor(1) as thread:
        with store.database.transaction(write=True) as connection:
            write_result(connection, result(trials=40))
            second = thread.submit(store.put_result, result(trials=50))
            wait_until(lambda: query(postgres_url, waiting), "the second writer waited")
        second.result()
    assert store.table().entries == (result(trials=50),)


@pytest.mark.torch
def test_the_commands_take_a_url(postgres_url, tmp_path):
    file, table = stocked_store(tmp_path / "file.db").path, tmp_path / "tuned.json"
    shorter = postgres_url.replace("postgresql:", "postgres:")
    Store(postgres_url)
    runs = [
        verified := call("cubek-tune verify --db", postgres_url),
        merged := call("cubek-tune merge --json", file, "-o", postgres_url),
        shown := call("cubek-tune show --json", shorter),
        compared := call("cubek-tune diff --json", file, postgres_url),
        exported := call("cubek-tune export --json", table, "--db", postgres_url),
        back := call("cubek-tune merge --json", postgres_url, "-o", tmp_path / "back.db"),
        call("cubek-run matmul 8x8x8 --table", f"{postgres_url}&sslmode=maybe"),
    ]
    assert f"{locate(postgres_url)} has no finished results" in verified.err
    assert merged.json["trials"] == back.json["trials"] == 1
    assert shown.json == call("cubek-tune show --json", file).json
    assert compared.json["unchanged"] == exported.json["entries"] == 1
    assert cubek.load(table).entries == (result(),)
    assert not [done for done in runs if PASSWORD in done.out + done.err]


@pytest.mark.torch
def test_a_server_may_be_the_default_store(postgres_url, monkeypatch):
    monkeypatch.setenv("CUBEK_DB", postgres_url)
    monkeypatch.setattr(serving, "current", serving.current)
    assert "nothing is tuned yet" in call("cubek-tune show").err
    with pytest.warns(CubekWarning, match=f"no store at postgresql://{OWNER}@/"):
        cubek.use()
    stocked_store(None)
    assert default_table().entries == read_table(postgres_url).entries == (result(),)
