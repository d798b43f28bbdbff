"""Running both commands as a user would: in this process where a real one adds nothing."""

import io
import json
import os
import subprocess
import sys
import warnings
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from unittest.mock import patch

import psutil
import pytest

from cubek.kernels.discovery import current_toolchain
from tests.autotune.watching import PATIENCE_S, is_running, wait_until

MODULES = {"cubek-tune": "cubek.cli.tune", "cubek-run": "cubek.cli.run"}


@dataclass(frozen=True)
class Done:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def _words(line, more):
    return [*line.split(), *map(str, more)]


def call(line, *more):
    """`line` is split at spaces; paths go in `more`."""
    arguments, out, err = _words(line, more), io.StringIO(), io.StringIO()
    current_toolchain.cache_clear()
    with (
        patch.object(sys, "argv", arguments),
        redirect_stdout(out),
        redirect_stderr(err),
        warnings.catch_warnings(),
        pytest.raises(SystemExit) as ending,
    ):
        import_module(MODULES[arguments[0]]).main()
    current_toolchain.cache_clear()
    return Done(ending.value.code, out.getvalue(), err.getvalue())


def _session(leader):
    def belongs(pid):
        try:
            return os.getsid(pid) == leader and is_running(pid)
        except OSError:
            return False

    return [pid for pid in psutil.pids() if belongs(pid)]


class Running(subprocess.Popen):
    """A command in a session of its own, which holds all that it starts, orphans included."""

    def __init__(self, line, *more, **options):
        command, *arguments = _words(line, more)
        super().__init__(
            # A shell ignores SIGINT for a job in the background, and its children inherit that.
            ["env", "--default-signal=INT", sys.executable, "-m", MODULES[command], *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            **options,
        )

    def processes(self):
        return _session(self.pid)

    def wait_until(self, condition, what):
        wait_until(lambda: condition() or self.poll() is not None, what)
        assert self.poll() is None, f"it ended before {what}: {self.communicate()}"

    def finish(self):
        out, err = self.communicate(timeout=PATIENCE_S)
        wait_until(lambda: not self.processes(), "no process was left behind", 20)
        return Done(self.returncode, out, err)

    def __exit__(self, *error):
        self.kill()
        super().__exit__(*error)


def spawn(line, *more, **options):
    with Running(line, *more, **options) as running:
        return running.finish()


@contextmanager
def one_thread():
    """Threads that spin at a barrier make a loaded machine crawl. A CPU's id holds their count."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with patch.dict(os.environ, OMP_NUM_THREADS="1", MKL_NUM_THREADS="1"):
            yield
    finally:
        torch.set_num_threads(before)


def compiler_wrapper(folder, cases):
    """A script that is the C compiler, except for the shell `case` clauses on its arguments."""
    script = folder / "wrapped-cc"
    real = os.environ.get("CC") or "cc"
    script.write_text(f'#!/bin/sh\ncase "$*" in\n{cases}\nesac\nexec {real} "$@"\n')
    script.chmod(0o755)
    return str(script)
