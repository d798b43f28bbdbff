"""`capture` and `exec` around real programs. Few of those import torch, as that takes seconds."""

import os
import re
import signal
import subprocess
import sys
from textwrap import dedent

import pytest

import cubek
from cubek import MatmulProblem
from cubek.lookup.exporter import export
from cubek.workloads.sources import read_source
from tests.cli.commands import MODULES, Running, call

pytestmark = pytest.mark.torch

TUNE = [sys.executable, "-m", MODULES["cubek-tune"]]
# It counts as a user's kernel would, with no torch.
RECORD = """
import cubek, os, signal, sys, time
from cubek.runtime.intercept.recorder import record
record(cubek.MatmulProblem(1, 2, 3))
"""


def calls_in(path):
    return {work.problem: work.calls for work in read_source(str(path))}


def script(folder, text, name="program.py"):
    (folder / name).write_text(dedent(text))
    return folder / name


def test_every_kind_of_child_is_merged_and_the_program_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    script(tmp_path, "import builtins; builtins.GREETING = 'hello'", "sitecustomize.py")
    program = script(
        tmp_path,
        """
        import gc, multiprocessing, os, sys
        gc.disable()
        assert "torch" not in sys.modules and "cubek" not in sys.modules

        def multiply():
            import torch
            torch.ones(8, 16) @ torch.ones(16, 24)

        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=multiply)
            child.start()
            import cubek
            cubek.use(cubek.Table())  # so it is cubek that imports torch
            multiply()
            if not os.fork():
                multiply()
                os._exit(0)
            os.wait(), child.join(), multiply()
            print(GREETING, input(), sys.argv[1:])
            sys.exit(7)
        """,
    )
    done = subprocess.run(
        [*TUNE, "capture", "-o", tmp_path / "shapes.toml", "--", sys.executable, program, "-o"],
        input="world\n", capture_output=True, text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )  # fmt: skip
    assert (done.returncode, done.stdout) == (7, "hello world ['-o']\n"), done.stderr
    assert all(line.startswith("capture: ") for line in done.stderr.splitlines()), done.stderr
    assert calls_in(tmp_path / "shapes.toml") == {MatmulProblem(8, 24, 16): 4}


def test_sigterm_reaches_the_program_and_loses_nothing(tmp_path):
    shapes, ready = tmp_path / "shapes.toml", tmp_path / "ready"
    text = RECORD + "open(sys.argv[1], 'w').close(); time.sleep(600)"
    with Running("cubek-tune capture -o", shapes, sys.executable, "-c", text, ready) as running:
        running.wait_until(ready.exists, "the program had made its call")
        running.terminate()
        assert running.finish().status == -signal.SIGTERM
    assert calls_in(shapes) == {MatmulProblem(1, 2, 3): 1}


def test_calls_are_kept_elsewhere_when_the_folder_has_gone(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (folder := tmp_path / "out").mkdir()
    text = RECORD + "os.rmdir(sys.argv[1])"
    done = call("cubek-tune capture -o", folder / "s.toml", sys.executable, "-c", text, folder)
    assert done.status == 1 and "cannot write" in done.err
    assert calls_in(done.err.split()[-1]) == {MatmulProblem(1, 2, 3): 1}


def test_a_python_without_cubek_runs_with_one_warning_and_the_old_file_stays(tmp_path, capfd):
    script(tmp_path, "", "torch.py")
    script(tmp_path, "raise ImportError('no cubek here')", "cubek.py")
    cubek.stats().write_misses(shapes := tmp_path / "shapes.toml")
    earlier = shapes.read_text()
    program = script(tmp_path, "import torch; print(type(torch.__loader__).__name__)")
    done = call("cubek-tune capture -o", shapes, sys.executable, "-W", "error", program)
    out, err = capfd.readouterr()
    assert (done.status, out, err.count("no cubek here")) == (0, "SourceFileLoader\n", 1)
    assert "was not written" in done.err and shapes.read_text() == earlier


def test_a_program_that_fails_at_once_is_given_as_the_cause(tmp_path):
    done = call("cubek-tune capture -o shapes.toml", sys.executable, tmp_path / "mistyped.py")
    assert done.status == 2
    assert "was not written; the program failed" in done.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("capture -o shapes.csv -- touch ran", "end its name in .toml"),
        ("capture -o missing/shapes.toml -- touch ran", "cannot write"),
        ("capture -o shapes.toml -- ./no-such-program", "cannot run './no-such-program'"),
        ("exec --table missing.json -- touch ran", "missing.json"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(line, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "execvpe", lambda *_: pytest.fail("it ran"))
    done = call(f"cubek-tune {line}")
    assert done.status == 2 and message in done.err
    assert not list(tmp_path.iterdir())


def test_exec_serves_children_unless_disabled(tmp_path, single_threaded):
    from tests.runtime.tables import PROBLEM, cpu_blueprint, table_of

    export(table_of("cpu", PROBLEM, cpu_blueprint()), tmp_path / "tuned.json")
    program = script(
        tmp_path,
        """
        import gc; gc.disable()
        import torch, cubek
        y = torch.ones(8, 16) @ torch.ones(16, 24)
        print(y.mean().item(), cubek.stats().exact)
        """,
    )
    shell = 'cd /; CUBEK_DISABLE=1 "$0" "$1" | sed s/^/off:/ & "$0" "$1"; wait; exit 5'
    done = subprocess.run(
        [*TUNE, "exec", "--table", "tuned.json", "--", "sh", "-c", shell, sys.executable, program],
        cwd=tmp_path, capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 5
    assert re.fullmatch(
        r"cubek-tune \(process \d+\): our kernels served 1 of 1 call\n", done.stderr
    )
    assert sorted(done.stdout.splitlines()) == ["16.0 1", "off:16.0 0"]
