import csv
import errno
import os
import runpy
import stat
import tracemalloc
from dataclasses import replace

import pytest

import cubek
from cubek import CubekError, InputError, Table
from cubek.lookup.exporter import export
from cubek.workloads.sources import read_source
from tests.lookup.child_python import run_python
from tests.lookup.made_up import (
    CPU,
    GPU,
    PROBLEM,
    blueprint,
    finalist,
    mixed_table,
    result,
    varied_table,
)

NAMES = ["tuned.json", "tuned.py", "tuned.csv"]

EXPORT_TO_A_FULL_DISK = """
import pathlib, resource, sys
from cubek import CubekError
from cubek.lookup.exporter import export
from tests.lookup.made_up import varied_table
resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
try:
    export(varied_table(), pathlib.Path(sys.argv[1]))
except CubekError as error:
    print(error)
"""


def contents(table):
    return table.devices, table.entries


def exported(table, path):
    export(table, path)
    return path.read_text()


def csv_rows(table, folder):
    return list(csv.DictReader(exported(table, folder / "tuned.csv").splitlines()))


@pytest.mark.parametrize("name", ["tuned.json", "tuned.py", "TUNED.JSON", "TUNED.PY"])
@pytest.mark.parametrize("table", [mixed_table(), Table()], ids=["mixed", "empty"])
def test_an_exported_table_loads_back_whole(tmp_path, name, table):
    export(table, tmp_path / name)
    assert contents(cubek.load(str(tmp_path / name))) == contents(table)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_the_module_imports_as_the_same_table_whatever_its_text_holds(tmp_path):
    odd = replace(GPU, name='\'"\\ {0} \n\N{TRADE MARK SIGN} """')
    table = Table([odd], [result(driver="}) # '")])
    export(table, tmp_path / "tuned.py")
    assert contents(runpy.run_path(str(tmp_path / "tuned.py"))["table"]) == contents(table)


def test_loading_a_module_runs_none_of_its_code(tmp_path):
    path, mark = tmp_path / "tuned.py", tmp_path / "ran"
    leave_mark = f"open({str(mark)!r}, 'w').close()"
    path.write_text(f"{leave_mark}\n{exported(varied_table(), path)}")
    assert contents(cubek.load(path)) == contents(varied_table())
    path.write_text(f"table = Table.from_json({leave_mark})")
    with pytest.raises(InputError, match="not a table"):
        cubek.load(path)
    assert not mark.exists()


@pytest.mark.parametrize("name", NAMES)
def test_output_is_identical_whatever_the_order_of_entries_and_devices(tmp_path, name):
    table = mixed_table()
    backwards = Table(reversed(table.devices.values()), reversed(table.entries))
    assert exported(backwards, tmp_path / name) == exported(table, tmp_path / name)


def test_entries_are_sorted_by_device_and_then_by_size():
    entries = varied_table().to_json()["entries"]
    assert [(entry["device"], entry["problem"]["m"]) for entry in entries] == [
        ("made-up-cpu", 48),
        *(("stand-in", m) for m in (16, 48, 256, 8192)),
    ]


def test_a_changed_entry_changes_one_line(tmp_path):
    table, path = varied_table(), tmp_path / "tuned.json"
    later = Table(table.devices.values(), [replace(table.entries[0], trials=7), *table.entries[1:]])
    lines = zip(*(exported(each, path).splitlines() for each in (table, later)), strict=True)
    assert sum(old != new for old, new in lines) == 1


def test_the_csv_shows_our_best_and_the_vendor_apart(tmp_path):
    lost = result(replace(PROBLEM, m=512), finalist(blueprint(), 130.0))
    unraced = result(replace(PROBLEM, m=1024), finalists=())
    rows = csv_rows(Table([GPU], [result(), lost, unraced]), tmp_path)
    columns = ("m", "strategy", "time_us", "own_us", "vendor_us", "tflops")
    assert [[row[name] for name in columns] for row in rows] == [
        ["256", "matmul_pipelined", "50.0", "50.0", "100.0", "5.369"],
        ["512", "vendor", "100.0", "130.0", "100.0", "5.369"],
        ["1024", "vendor", "100.0", "", "100.0", "10.74"],
    ]


def test_the_csv_holds_no_spreadsheet_formula(tmp_path):
    [row] = csv_rows(Table([replace(GPU, id="=1+1")], [result(device="=1+1")]), tmp_path)
    assert row["device"] == "'=1+1"


def test_the_csv_of_both_operations_leaves_the_others_columns_blank(tmp_path):
    rows = csv_rows(mixed_table(), tmp_path)
    columns = ("op", "m", "input", "stride", "strategy", "own_us", "vendor_us")
    assert [[row[name] for name in columns] for row in rows[4:7]] == [
        ["matmul", "8192", "", "", "vendor", "130.0", "100.0"],
        ["conv", "", "1x4x5x6x7", "1x1x1", "vendor", "130.0", "100.0"],
        ["conv", "", "1x4x9x8", "2x1", "vendor", "130.0", "100.0"],
    ]


@pytest.mark.parametrize("ops", ["matmul", "conv", "matmul conv"])
def test_the_csv_reads_back_as_a_sweep_file_but_not_as_a_table(tmp_path, ops):
    entries = [entry for entry in mixed_table().entries if entry.problem.op in ops]
    table, path = Table([GPU, CPU], entries), tmp_path / "tuned.csv"
    export(table, path)
    problems = [work.problem for work in read_source(str(path))]
    assert problems == [entry.problem for entry in table.entries]
    with pytest.raises(InputError, match="a report, not a table"):
        cubek.load(path)


def test_the_csv_keeps_scaling_epilogue_and_out_dtype(tmp_path):
    fused = replace(PROBLEM, dtype="fp8", scaling="row", epilogue="bias_silu", out_dtype="fp16")
    problems, path = {fused, replace(PROBLEM, dtype="int8", out_dtype="")}, tmp_path / "tuned.csv"
    export(Table([GPU], [result(problem, finalists=()) for problem in problems]), path)
    assert {work.problem for work in read_source(str(path))} == problems


@pytest.mark.parametrize("name", NAMES)
def test_a_full_disk_leaves_the_old_file_whole_and_no_draft(tmp_path, name):
    path = tmp_path / name
    old = exported(Table([GPU], [result()]), path)
    assert "it is unchanged" in run_python(EXPORT_TO_A_FULL_DISK, path)
    assert path.read_text() == old
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("failure", "seen"),
    [(OSError(errno.ENOSPC, "No space"), CubekError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_after_the_last_write_leaves_the_old_file(tmp_path, monkeypatch, failure, seen):
    def fail(descriptor):
        raise failure

    path = tmp_path / "tuned.json"
    old = exported(mixed_table(), path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(seen):
        export(varied_table(), path)
    assert path.read_text() == old
    assert list(tmp_path.iterdir()) == [path]


def test_an_export_keeps_the_old_files_link_and_mode(tmp_path):
    target, link = tmp_path / "v1.json", tmp_path / "tuned.json"
    export(mixed_table(), target)
    target.chmod(0o640)
    link.symlink_to(target)
    export(varied_table(), link)
    assert link.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    assert len(cubek.load(target)) == 5


def test_an_export_never_replaces_what_is_not_a_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "tuned.json")
    with pytest.raises(CubekError, match="not a regular file"):
        export(varied_table(), pipe)
    assert pipe.is_fifo()


@pytest.mark.parametrize(
    "name",
    ["tuned.yaml", "tuned", "absent/tuned.json", "folder.json", "x" * 300 + ".json"],
    ids=lambda name: name[:20],
)
def test_a_bad_destination_is_bad_input(tmp_path, name):
    (tmp_path / "folder.json").mkdir()
    with pytest.raises(InputError):
        export(varied_table(), tmp_path / name)
    assert list(tmp_path.rglob("*")) == [tmp_path / "folder.json"]


def test_a_module_replaces_an_export_but_never_a_program(tmp_path):
    (path := tmp_path / "serve.py").touch()
    export(mixed_table(), path)
    export(varied_table(), path)
    assert contents(cubek.load(path)) == contents(varied_table())
    path.write_text(program := "import cubek\n\ncubek.use('tuned.json')\n")
    with pytest.raises(InputError, match="is not an exported table"):
        export(varied_table(), path)
    assert path.read_text() == program


def test_a_module_loads_after_a_formatter_and_with_any_text(tmp_path):
    odd = 'it\'s "True", None,] # \\ \N{SNOWMAN}\n'
    table, path = Table([replace(GPU, name=odd)], [result(driver="False,}")]), tmp_path / "t.py"
    text = exported(table, path)
    path.write_text(text.replace("\n  ]", ",  # it's the last\n  ]").replace("\n})", ",\n},\n)"))
    assert contents(cubek.load(path)) == contents(table)


def test_a_module_takes_about_the_memory_of_its_json(tmp_path):
    table, peaks = Table([GPU], [result(replace(PROBLEM, m=m)) for m in range(1, 200)]), []
    for path in (tmp_path / "tuned.json", tmp_path / "tuned.py"):
        export(table, path)
        tracemalloc.start()
        cubek.load(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]
