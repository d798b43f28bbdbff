"""A spawned process that may crash or hang, and that never outlives its parent."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from typing import Any

from cubek.autotune.interfaces import StoppedError
from cubek.core.errors import CubekError

START_TIMEOUT_S = 300  # importing torch from a network disk can take minutes

_HOST = "cubek.autotune.workers.fork_server"
_LONGEST_TIMEOUT_S = 1e6  # what poll() can be asked to wait for

# It waits on a pipe that only the parent holds, so even `kill -9` of the parent wakes it, and
# ends the worker's whole group: the worker, however stuck, and any compiler that it started.
_SENTINEL = ("/bin/sh", "-c", "read _; kill -s KILL 0")


class WorkerError(Exception):
    """The call raised an exception."""


class WorkerCrashError(WorkerError):
    pass


class WorkerTimeoutError(WorkerError):
    pass


def same_imports() -> dict[str, str]:
    """The variable with which a child finds the modules that this process does."""
    return {"PYTHONPATH": os.pathsep.join(path or os.curdir for path in sys.path)}


class _Process:
    def __init__(self, *preloaded: str) -> None:
        self.connection, theirs = Pipe()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `reap`)
        # numpy is imported by torch but never used for arithmetic; its pool would only spin.
        environment = {"OPENBLAS_THREAD_TIMEOUT": "4"} | dict(os.environ)
        environment.pop("TRITON_INTERPRET", None)  # the device says whether to interpret
        environment |= same_imports()
        with theirs:
            self.child = subprocess.Popen(
                [sys.executable, "-P", "-m", _HOST, str(theirs.fileno()), *preloaded],
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                process_group=0,  # also keeps Ctrl-C for the parent
                env=environment,
            )
        self.sentinel = subprocess.Popen(
            _SENTINEL, stdin=subprocess.PIPE, process_group=self.child.pid
        )
        self.ready = False

    def kill(self) -> None:
        # The sentinel keeps the group, and so its number, alive until it is reaped.
        if self.sentinel.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.child.pid, signal.SIGKILL)

    def last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.child.wait(5)
        code = self.child.returncode or 0
        ending = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        self.log.seek(max(0, self.log.seek(0, os.SEEK_END) - 1000))
        return f"the process died ({ending}) {self.log.read().decode(errors='replace')}".strip()

    def reap(self) -> None:
        self.kill()
        self.child.wait()
        self.sentinel.communicate()
        self.connection.close()
        self.log.close()


_started_early: dict[str, _Process] = {}


@contextmanager
def head_start(module: str) -> Iterator[None]:
    """Have the first worker for `module` import it, and so torch, while this process does."""
    if "torch" not in sys.modules:
        with suppress(OSError):  # starting it when it is needed has the message
            _started_early[module] = _Process(module)
    try:
        yield
    finally:
        drop_head_start(module)


def drop_head_start(module: str) -> None:
    if unused := _started_early.pop(module, None):
        unused.reap()


class Worker:
    """Hosts `module.name(*arguments)` in a child, started on demand and again after a failure.

    One thread calls it. Any thread may close it.
    """

    def __init__(self, module: str, name: str, *arguments: object) -> None:
        self._hosted = (module, name, arguments)
        self._process: _Process | None = None
        self._closed = False
        self._calling = threading.RLock()
        self._changing = threading.Lock()

    @property
    def alive(self) -> bool:
        return self._process is not None and self._process.child.poll() is None

    def start(self) -> _Process:
        """Begin starting up, without waiting for it."""
        with self._calling:
            if not self.alive:
                self.discard()
            with self._changing:
                if self._closed:
                    raise StoppedError
                if self._process is None:
                    self._process = _started_early.pop(self._hosted[0], None) or _Process()
                    with suppress(OSError):  # it has died already, which the first call reports
                        self._process.connection.send(self._hosted)
                return self._process

    def call(self, method: str, *arguments: object, timeout_s: float) -> Any:
        """The deadline runs from the call itself, not from the start of the process."""
        with self._calling:
            process = self.start()
            if not process.ready:
                try:
                    self._exchange(process, None, START_TIMEOUT_S)
                except WorkerError as error:
                    raise CubekError(f"a worker process could not start: {error}") from None
                process.ready = True
            return self._exchange(process, (method, arguments), timeout_s)

    def _exchange(self, process: _Process, request: object, timeout_s: float) -> Any:
        try:
            if request:
                process.connection.send(request)
            if not process.connection.poll(min(timeout_s, _LONGEST_TIMEOUT_S)):
                self.discard()
                raise WorkerTimeoutError(f"no answer within {timeout_s:.3g} s")
            outcome, value = process.connection.recv()
        except (EOFError, OSError):
            if self._closed:
                raise StoppedError from None
            words = process.last_words()
            self.discard()
            raise WorkerCrashError(words) from None
        match outcome:
            case "refused":
                raise value
            case "machine":
                raise CubekError(f"{value}; put that right, and run the same command to resume")
            case "raised":
                raise WorkerError(value)
        return value

    def discard(self) -> None:
        """End the process. The next call starts another."""
        with self._calling, self._changing:
            if self._process:
                self._process.reap()
                self._process = None

    def close(self) -> None:
        with self._changing:
            self._closed = True
            if self._process:
                self._process.kill()
        self.discard()
