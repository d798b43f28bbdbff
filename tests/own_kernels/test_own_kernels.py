"""A user's kernels, from capture through a sweep to serving."""

import json
import runpy
import sys
from pathlib import Path

import pytest

import cubek
from cubek.db.store import Store
from cubek.lookup.exporter import export
from tests.warm_python import run_warm

pytestmark = [pytest.mark.torch, pytest.mark.triton]

PROGRAM = Path(__file__).with_name("own_program.py")


def tune(*arguments, **environment):
    return run_warm("cubek-tune", *arguments, **environment)


def edited(folder, old="", new=""):
    (copy := folder / PROGRAM.name).write_text(PROGRAM.read_text().replace(old, new))
    return runpy.run_path(str(copy), run_name=PROGRAM.stem)


@pytest.fixture(autouse=True)
def serving_restored():
    yield
    cubek.use(cubek.Table())


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    file, db = folder / "calls.toml", folder / "tuned.db"
    ran = tune(
        *("capture", "-o", file, "--", sys.executable, PROGRAM, 100),
        TRITON_INTERPRET="1",
        CUBEK_DB=str(db),
    )
    assert (ran.returncode, ran.stdout) == (0, "[16, 16, 16]\n"), ran.stderr
    assert f"code and their tensors in {folder / 'calls.attachments'}" in ran.stderr
    ran = tune("sweep", file, "--device", "interpreter", "--no-vendor", "--db", db)
    assert ran.returncode == 0, ran.stderr
    return file, db, ran.stderr


def test_half_writing_configs_are_rejected(swept):
    rejected = [line for line in swept[2].splitlines() if "wrong_result" in line]
    assert len(rejected) == 2
    assert all("HALF=1" in line for line in rejected)
    assert "50 elements of out are unwritten" in rejected[0]


def test_winners_serve_other_sizes_only_where_the_kernel_allows_it(swept, tmp_path, capsys):
    export(Store(swept[1]).table(), tmp_path / "tuned.json")
    cubek.use(tmp_path / "tuned.json", device="interpreter")
    program = edited(tmp_path, "import json", "# A comment changes nothing.\nimport json")
    with pytest.warns(cubek.CubekWarning, match="n=150 .* is not tuned"):
        for size in (100, 100, 150, 500):
            program["main"](size)
    assert capsys.readouterr().out == "[32, 32, 32]\n" * 2 + "[32, 16, 16]\n[16, 16, 16]\n"
    assert (cubek.stats().exact, cubek.stats().nearest) == (6, 1)


def test_an_edit_to_a_helper_makes_its_callers_stale(swept, tmp_path, capsys):
    cubek.use(swept[1], device="interpreter")
    with pytest.warns(cubek.CubekWarning, match="the kernel was edited"):
        edited(tmp_path, "x * SCALE", "x + x")["main"](100)
    assert capsys.readouterr().out == "[16, 16, 32]\n"


def test_listing_a_sweep_file_opens_none_of_its_code(swept, tmp_path):
    (alone := tmp_path / "alone.toml").write_text(swept[0].read_text())
    listed = json.loads(tune("problems", alone, "--json").stdout)["problems"]
    assert [each["sizes"] for each in listed] == [[100]] * 3
    ran = tune("sweep", alone, "--device", "interpreter")
    assert ran.returncode == 2
    assert "alone.attachments" in ran.stderr


def test_another_users_capture_runs_only_with_the_flag(swept, tmp_path):
    sweep = ("sweep", swept[0], "--device", "interpreter", "--no-vendor", "--db", swept[1])
    ran = tune(*sweep, XDG_DATA_HOME=str(tmp_path))
    assert ran.returncode == 2
    assert "--trust-code" in ran.stderr
    assert tune(*sweep, "--trust-code", XDG_DATA_HOME=str(tmp_path)).returncode == 0


def test_tuning_on_the_first_call_compiles_and_leaves_the_tensors_alone(tmp_path):
    cubek.use(cubek.Table(), device="stand-in")
    with pytest.warns(cubek.CubekWarning, match="is not tuned for stand-in"):
        edited(tmp_path, "first_call=False", "first_call=True")["main"](100)
    (entry,) = Store().table().entries
    assert (entry.problem.name, len(entry.finalists)) == ("own_program.double", 1)
