"""A throw-away PostgreSQL server, started once for each test process, on a private socket.

Import `postgres_url` or `db_location` where a test needs them; neither needs the other.
"""

import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest

# In every URL, so that any test may look for it in a message. Only `GUARDED` is asked for it.
PASSWORD = "s3cr3t-w0rd"
OWNER, GUARDED = "owner", "guarded"

_SERVER = pytest.StashKey()
_PATIENCE_S = 120


def skip_or_fail(reason):
    if os.environ.get("CUBEK_TEST_REQUIRE_SERVERS") == "1":
        pytest.fail(f"{reason}, and CUBEK_TEST_REQUIRE_SERVERS is set")
    pytest.skip(reason)


def _binaries():
    found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres")), shutil.which("postgres")]
    return next((Path(each).resolve().parent for each in found if each), None)


def _unprivileged():
    """Popen's options for a user that PostgreSQL will run as."""
    if os.getuid():
        return {}
    try:
        user = pwd.getpwnam("postgres")
    except KeyError:
        user = pwd.getpwnam("nobody")
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}


class Server:
    def __init__(self, binaries):
        # Not under pytest's folder: a socket's path is short, and another user must reach it.
        self.folder = Path(tempfile.mkdtemp(prefix="cubek-pg-", dir="/tmp"))
        self._binaries, self._process, self._numbers = binaries, None, itertools.count()
        self._options = _unprivileged() | {"cwd": self.folder}
        if "user" in self._options:
            os.chown(self.folder, self._options["user"], self._options["group"])

    def initialise(self):
        options = f"-D data -U {OWNER} -A trust -E UTF8 --no-locale --no-sync"
        command = [self._binaries / "initdb", *options.split()]
        done = subprocess.run(command, capture_output=True, text=True, **self._options)
        assert done.returncode == 0, done.stderr
        rules = f"local all {GUARDED} scram-sha-256\nlocal all all trust\n"
        (self.folder / "data" / "pg_hba.conf").write_text(rules)
        self.start()
        self.sql("postgres", f"CREATE ROLE {GUARDED} LOGIN PASSWORD '{PASSWORD}'")

    def start(self):
        import psycopg

        settings = ("listen_addresses=", "port=5432", "fsync=off", "shared_buffers=16MB")
        command = [self._binaries / "postgres", "-D", "data", "-k", self.folder]
        command += [f"--{setting}" for setting in (*settings, "autovacuum=off")]
        log = self.folder / "log"
        with log.open("w") as file:
            self._process = subprocess.Popen(command, stdout=file, stderr=file, **self._options)
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            try:
                return self.sql("postgres", "SELECT 1")
            except psycopg.OperationalError:
                assert self._process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.02)

    def stop(self):
        if self._process:
            self._process.send_signal(signal.SIGINT)  # a fast shutdown: it waits for no client
            self._process.wait(_PATIENCE_S)

    def remove(self):
        self.stop()
        shutil.rmtree(self.folder)

    def url(self, database, user=OWNER, password=PASSWORD):
        return f"postgresql://{user}:{password}@/{database}?host={self.folder}&port=5432"

    def sql(self, database, script):
        return run_on_server(self.url(database), script)

    @contextmanager
    def database(self):
        name = f"test{next(self._numbers)}"
        self.sql("postgres", f"CREATE DATABASE {name}")
        try:
            yield name
        finally:
            self.sql("postgres", f"DROP DATABASE {name} WITH (FORCE)")


def run_on_server(url, script):
    """The rows of the script's first statement, if it has any."""
    import psycopg

    with psycopg.connect(url, autocommit=True, options="-c search_path=cubek") as connection:
        cursor = connection.execute(script)
        return cursor.fetchall() if cursor.description else None


def running_server(config):
    if not find_spec("psycopg"):
        skip_or_fail("psycopg is not installed")
    if not (binaries := _binaries()):
        skip_or_fail("PostgreSQL's server is not installed")
    if _SERVER not in config.stash:
        server = Server(binaries)
        config.add_cleanup(server.remove)
        server.initialise()
        config.stash[_SERVER] = server
    return config.stash[_SERVER]


@pytest.fixture
def postgres_url(pytestconfig):
    """An empty database."""
    server = running_server(pytestconfig)
    with server.database() as name:
        yield server.url(name)


@pytest.fixture(params=["sqlite", "postgresql"])
def db_location(request, tmp_path):
    """What to give as `--db`, for a store that is yet to be made."""
    if request.param == "sqlite":
        yield str(tmp_path / "tuning.db")
        return
    server = running_server(request.config)
    with server.database() as name:
        yield server.url(name)
