"""Running a benchmark in a process of its own, forked from one that has already loaded torch."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["torch", "triton", "sqlalchemy.orm", "cubek.ops.matmul.call"])


def _run(command, variables, folder):
    os.environ.clear()
    os.environ.update(variables)
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_CREAT), number)
    sys.argv = command
    os.chdir(Path(__file__).parents[2])
    runpy.run_module(f"benchmarks.{command[0]}", run_name="__main__")


def run_script(*arguments):
    command = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as folder:
        child = _SERVER.Process(target=_run, args=(command, dict(os.environ), folder))
        child.start()
        child.join()
        out, err = (Path(folder, name).read_text() for name in ("out", "err"))
    return CompletedProcess(command, child.exitcode, out, err)
