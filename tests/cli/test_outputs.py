"""Every output replaces an earlier one of ours, and never anyone else's file."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import cubek
from cubek.core.errors import InputError
from cubek.db.store import Store
from cubek.lookup.exporter import export
from cubek.workloads.toml_file import write_sweep_file
from cubek.workloads.work import Work
from tests.cli.commands import call
from tests.db.stocked import run_sql
from tests.formats.test_stored_formats import SAMPLES
from tests.lookup.made_up import PROBLEM, mixed_table

DUMP = "candidates --matmul 16x32x32 --device cpu --limit 1 --dump ."
PACKAGE = '{"name": "mine", "format": "cubek-table"}'
SWEEP = "version = 1\n\n[[matmul]]\nm = 8\nn = 8\nk = 8\ncalls = 1\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export(mixed_table(), Path("tuned.json"))


@pytest.mark.parametrize(
    ("command", "name", "text"),
    [
        ("export a.json --from absent.json", "a.json", PACKAGE),
        ("export a.csv --from absent.json", "a.csv", "op,m,n,k,device\nmatmul,8,8,8,cpu\n"),
        ("export a.py --from absent.json", "a.py", "table = Table.from_json({})\n"),
        ("export --compiled . --from absent.json", "table.json", PACKAGE),
        ("merge absent.json -o a.json", "a.json", PACKAGE),
        ("verify absent.json -o a.json", "a.json", PACKAGE),
        ("report absent.json", "report.html", "<!doctype html><title>Mine</title>"),
        (f"capture -o a.toml -- {sys.executable} -c open('ran','x')", "a.toml", SWEEP),
        (DUMP, "000_cpu_gemm.s", "nop"),
    ],
    ids=lambda value: value.split()[0],
)
def test_a_users_file_is_refused_before_the_work(command, name, text):
    Path(name).write_text(text)
    done = call(f"cubek-tune {command}")
    assert done.status == 2 and f"{name} is in the way" in done.err and "move" in done.err
    assert Path(name).read_text() == text
    assert {path.name for path in Path().iterdir()} == {name, "tuned.json"}


@pytest.mark.parametrize(
    "command",
    [*(f"export a.{kind} --from tuned.json" for kind in ("json", "py", "csv")), "report", DUMP],
)
def test_our_own_output_is_replaced(command):
    assert [call(f"cubek-tune {command}").status for _ in range(2)] == [0, 0]


def test_a_table_with_sorted_keys_is_still_ours():
    (path := Path("a.json")).write_text(json.dumps(mixed_table().to_json(), sort_keys=True))
    export(mixed_table(), path)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("a.py", "})", "})\nprint(table)"),
        ("a.csv", "blueprint\n", "blueprint\nmatmul,8,8,8\n"),
        ("a.csv", "op,", "op,calls,"),
    ],
)
def test_an_export_that_the_user_has_added_to_is_theirs(name, old, new):
    export(mixed_table(), path := Path(name))
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(InputError, match="in the way"):
        export(mixed_table(), path)


def test_a_sweep_file_is_ours_until_it_is_edited():
    path = Path(shutil.copy(SAMPLES / "sweep_v1_captured.toml", "a.toml"))
    for _ in range(2):
        write_sweep_file(path, [Work(PROBLEM)])
    path.write_text(path.read_text().replace("calls = 1", "calls = 2"))
    with pytest.raises(InputError, match="in the way"):
        cubek.stats().write_misses(path)


@pytest.mark.parametrize(
    "script",
    [
        "CREATE VIEW mine AS SELECT 1",
        "PRAGMA user_version = 7",
        "CREATE TABLE trials (x); CREATE TABLE alembic_version AS SELECT '0002' AS version_num",
        None,
    ],
)
def test_no_store_is_made_in_another_programs_file(script):
    path = Path("other.db")
    run_sql(path, script) if script else path.write_text("x")
    before = path.read_bytes()
    with pytest.raises(InputError, match="not a cubek database"):
        Store(path)
    assert path.read_bytes() == before
