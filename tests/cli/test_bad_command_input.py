"""A user's mistake gets exit 2 and one message, with its cause and its remedy."""

import json
import sqlite3
from contextlib import closing

import pytest

from cubek import InputError, load
from cubek.autotune.workers.worker import Worker, WorkerError
from cubek.db.store import Store
from cubek.lookup.table import Table
from tests.cli.commands import call, spawn

pytestmark = pytest.mark.torch

TAKES_A_SHAPE = ["cubek-tune sweep --matmul", "cubek-tune candidates --matmul", "cubek-run matmul"]
TAKES_A_STORE = [
    "cubek-tune sweep --matmul 8x8x8",
    "cubek-tune show",
    "cubek-tune export t.json",
    "cubek-run matmul 8x8x8",
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_refused(done, cause, remedy):
    assert (done.status, done.out) == (2, ""), done.err
    (message,) = done.err.splitlines()
    assert message.startswith("error: ")
    assert cause in message
    assert remedy in message


@pytest.mark.parametrize("command", TAKES_A_SHAPE)
@pytest.mark.parametrize(
    ("rest", "cause", "remedy"),
    [
        ("64x64", "'64x64' is not a shape", "write MxNxK"),
        ("8x[b]x8", "'8x[b]x8' is not a shape", "write MxNxK"),
        ("8x0x8", "n = 0 is too small", "give a size from 1"),
        ("8x8x99999999999", "too large", "give a size from 1"),
        ("8x8x8 --batch 0", "batch = 0", "give a size from 1"),
        ("8x8x8 --dtype fp7", "unknown dtype 'fp7'", "use fp16, bf16"),
        ("8x8x8 --b-layout diagonal", "unknown b_layout", "use row or col"),
        ("8x8x8 --device tpu", "unknown device 'tpu'", "use auto, cuda:N, cpu"),
        ("8x8x8 --device cuda:99", "there is no cuda:99", "cubek-tune devices"),
    ],
)
def test_a_bad_problem_or_device(command, rest, cause, remedy):
    assert_refused(call(f"{command} {rest} --json"), cause, remedy)


@pytest.mark.parametrize("command", ["cubek-tune sweep --matmul", "cubek-run matmul"])
@pytest.mark.parametrize(
    ("rest", "cause", "remedy"),
    [
        ("2000000x2000000x2000000", "too large for memory", "use a smaller shape"),
        ("8x8x8 --device cpu --precision tf32", "a CPU has no TF32", "leave the precision"),
        ("8x8x8 --device h100", "h100 is a catalogue entry", "cubek-tune candidates"),
    ],
)
def test_a_problem_that_cannot_be_run_here(command, rest, cause, remedy, tmp_path):
    assert_refused(call(f"{command} {rest} --json"), cause, remedy)
    assert not (tmp_path / "default.db").exists()


@pytest.mark.parametrize("command", TAKES_A_SHAPE[1:])
def test_an_unknown_strategy(command):
    done = call(f"{command} 8x8x8 --strategy cpu_gem")
    assert_refused(done, "unknown strategy 'cpu_gem'", "the closest are cpu_gemm")


@pytest.mark.parametrize(
    ("line", "cause", "remedy"),
    [
        ("cubek-tune sweep", "no problems given", "name a suite"),
        ("cubek-tune sweep no-such-suite", "no-such-suite", "demo"),
        ("cubek-tune sweep demo --trials 0", "--trials is 0", "give 1 or more"),
        ("cubek-tune sweep 64x256x128", "no such suite or file", "write --matmul 64x256x128"),
        ("cubek-tune sweep demo --budget soon", "--budget 'soon'", "write it as 90s"),
        ("cubek-tune sweep demo --run-timeout 0s", "--run-timeout '0s'", "write it as 90s"),
        ("cubek-tune sweep demo --device cpu,stand-in", "only GPUs", "one at a time"),
        ("cubek-tune candidates --matmul 8x8x8 --limit 0", "--limit is 0", "give 1 or more"),
        ("cubek-tune export tuned.txt", "'tuned.txt'", "end it in .json"),
        ("cubek-tune export tuned.json", "there is no database", "run `cubek-tune sweep`"),
        ("cubek-run matmul 8x8x8 --db no.db", "there is no database", "run `cubek-tune sweep`"),
        ("cubek-run matmul 8x8x8 --table no.json", "cannot read no.json", "cubek-tune export"),
        ("cubek-run matmul 8x8x8 --blueprint no.json", "no.json", "cubek-tune candidates"),
        ("cubek-run matmul 8x8x8 --blueprint b --strategy vendor", "not both", "give --strategy"),
        ("cubek-run matmul 8x8x8 --dtype int8 --strategy cpu_gemm", "cannot run", "fp32"),
    ],
)
def test_other_mistakes(line, cause, remedy):
    assert_refused(call(line), cause, remedy)


@pytest.mark.parametrize("text", ["", "[]", '{"strategy": 7}', '{"blueprint": null}'])
def test_a_damaged_blueprint(tmp_path, text):
    (tmp_path / "b.json").write_text(text)
    done = call("cubek-run matmul 8x8x8 --blueprint b.json")
    assert_refused(done, "cannot read a blueprint from b.json", "cubek-tune candidates --json")


@pytest.mark.parametrize("command", ["cubek-tune show", "cubek-run matmul 8x8x8 --table"])
def test_a_damaged_or_newer_table(command, tmp_path):
    (tmp_path / "cut.json").write_text(json.dumps(Table().to_json())[:-9])
    assert_refused(call(f"{command} cut.json"), "cut.json is damaged", "cubek-tune export")
    (tmp_path / "new.json").write_text(json.dumps(Table().to_json() | {"version": 999}))
    assert_refused(call(f"{command} new.json"), "999", "upgrade")


@pytest.mark.parametrize("command", TAKES_A_STORE)
def test_a_damaged_database_is_left_as_it_is(command, tmp_path):
    (tmp_path / "bad.db").write_bytes(content := b"not a database" * 100)
    assert_refused(call(f"{command} --db bad.db"), "bad.db is damaged", "restore it")
    assert (tmp_path / "bad.db").read_bytes() == content


@pytest.mark.parametrize("command", TAKES_A_STORE)
def test_a_newer_database(command):
    with closing(sqlite3.connect(Store().path)) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '9999'")
    assert_refused(call(command), "from a newer release", "upgrade cubek-tune")


def test_export_refuses_an_empty_store_and_the_store_itself(tmp_path):
    Store(tmp_path / "store.json")
    done = call("cubek-tune export t.json --db store.json")
    assert_refused(done, "no finished results", "run `cubek-tune sweep`")
    done = call("cubek-tune export store.json --db store.json")
    assert_refused(done, "is the store itself", "export to another file")


def test_a_real_process_prints_no_traceback(pytestconfig):
    done = spawn("cubek-run matmul 8x8", cwd=pytestconfig.rootpath)
    assert_refused(done, "is not a shape", "write MxNxK")


def test_a_store_given_as_a_table_is_not_called_damaged():
    Store("mine.db")
    assert call("cubek-tune show mine.db --json").json["results"] == []
    with pytest.raises(InputError, match="is a store, not a table"):
        load("mine.db")


def test_a_card_that_has_too_little_memory_free(monkeypatch):
    import torch

    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def full_in_the_worker(*_, **__):
        raise WorkerError("OutOfMemoryError: CUDA out of memory")

    monkeypatch.setattr("cubek.runtime.single_run.Checker", full)
    assert_refused(
        call("cubek-run matmul 8x8x8 --strategy vendor"), "memory that is free", "free some"
    )
    monkeypatch.setattr(Worker, "call", full_in_the_worker)
    done = call("cubek-tune sweep --matmul 8x8x8 --dtype int8")
    assert (done.status, "memory that is free" in done.err) == (2, True)
