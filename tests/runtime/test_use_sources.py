"""Where `cubek.use` gets its table."""

import os
from pathlib import Path

import pytest

import cubek
from cubek.db.store import Store
from cubek.lookup.exporter import export
from tests.runtime.operand_views import assert_is_product, pair
from tests.runtime.tables import PROBLEM, cpu_blueprint, table_of

pytestmark = pytest.mark.torch


@pytest.fixture
def table():
    return table_of("cpu", PROBLEM, cpu_blueprint())


@pytest.fixture
def default_store():
    return Path(os.environ["CUBEK_DB"])


def save(table, path):
    if path.suffix in (".json", ".py"):
        export(table, path)
    else:
        store = Store(path)
        store.add_device(*table.devices.values())
        store.put_result(*table.entries)
    return path


def served_by(runs, m=PROBLEM.m):
    a, b = pair(m)
    runs.clear()
    assert_is_product(cubek.matmul(a, b), a, b)
    return runs[0].blueprint.strategy if runs else "vendor"


def test_a_table_serves_until_another_takes_its_place(table, runs):
    cubek.use(table)
    assert served_by(runs) == "cpu_gemm"
    assert runs == [(PROBLEM, cpu_blueprint())]
    cubek.use(cubek.Table())
    assert served_by(runs) == "vendor"


@pytest.mark.parametrize("name", ["tuned.json", "tuned.py", "tuned.db", "no suffix"])
@pytest.mark.parametrize("spell", [Path, str, lambda path: f"~/{path.name}"])
def test_a_file_is_read_when_it_is_named(table, runs, name, spell, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = save(table, tmp_path / name)
    cubek.use(spell(path))
    path.unlink()
    assert served_by(runs) == "cpu_gemm"


def test_a_database_may_be_a_url_and_read_only(table, runs, tmp_path):
    path = save(table, tmp_path / "tuned.db")
    path.chmod(0o444)
    cubek.use(f"sqlite:///{path}")
    assert served_by(runs) == "cpu_gemm"


def test_the_default_store_is_read_once_by_the_first_call(table, runs, default_store):
    save(table, default_store)
    assert served_by(runs) == "cpu_gemm"
    default_store.unlink()
    assert served_by(runs, m=9) == "cpu_gemm"


def test_an_absent_default_store_is_not_made_and_not_awaited(table, runs, default_store):
    assert served_by(runs) == "vendor"
    assert not default_store.exists()
    save(table, default_store)
    assert served_by(runs, m=9) == "vendor"
    cubek.use()
    assert served_by(runs, m=9) == "cpu_gemm"


def test_asking_for_a_default_store_that_is_absent_warns():
    with pytest.warns(cubek.CubekWarning, match="there is no store"):
        cubek.use()


def test_a_damaged_default_store_warns_once_unless_it_is_asked_for(runs, default_store):
    default_store.write_bytes(b"not a database" * 100)
    with pytest.warns(cubek.CubekWarning, match="damaged") as caught:
        assert [served_by(runs, m) for m in (8, 8, 9)] == ["vendor"] * 3
    assert len(caught) == 1
    with pytest.raises(cubek.InputError, match="damaged"):
        cubek.use()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.json", None, "cannot read"),
        ("absent.db", None, "cannot read"),
        ("sqlite:///absent.db", None, "no database"),
        (".", None, "cannot read"),
        ("cut.json", b'{"version": 1, "entr', "damaged"),
        ("cut.db", b"SQLite format 3\0" + b"\xff" * 200, "damaged"),
        ("program.py", b"open('ran', 'w')", "not a table"),
        (3, None, "expected a table"),
    ],
)
def test_a_bad_source_is_refused_and_the_old_table_stays(
    table, runs, name, content, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    if content:
        Path(name).write_bytes(content)
    files = set(tmp_path.iterdir())
    cubek.use(table)
    with pytest.raises(cubek.InputError, match=message):
        cubek.use(name)
    assert served_by(runs) == "cpu_gemm"
    assert set(tmp_path.iterdir()) == files


@pytest.mark.parametrize("device", ["cpu", "h100", "abacus"])
def test_only_a_simulated_device_may_be_named(table, device):
    with pytest.raises(cubek.InputError, match="interpreter"):
        cubek.use(table, device=device)
