"""An object hosted in another process, which may crash or hang, and never outlives its parent."""

import errno
import os
import threading
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from cubek.autotune.interfaces import StoppedError
from cubek.autotune.workers.fork_server import Process
from cubek.core.errors import CubekError, Refusal

START_TIMEOUT_S = 300  # importing torch from a network disk can take minutes

_LONGEST_TIMEOUT_S = 1e6  # what poll() can be asked to wait for
# An assembler or a linker reports these only in words.
_NO_ROOM = tuple(os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EROFS))


class WorkerError(Exception):
    """The call raised an exception."""


class WorkerCrashError(WorkerError):
    pass


class WorkerTimeoutError(WorkerError):
    pass


def _answer(function: Any, arguments: tuple[Any, ...]) -> tuple[Exception | None, Any]:
    """What the parent should raise, or else return."""
    try:
        return None, function(*arguments)
    except Refusal as refusal:
        return refusal, None
    except Exception as error:
        words = str(error).strip()[-1000:]
        failed_system_call = isinstance(error, OSError) and error.errno is not None
        # The machine's fault must not be recorded against a candidate.
        if failed_system_call or any(each in str(error) for each in _NO_ROOM):
            return CubekError(f"{words}; put that right, and run the same command to resume"), None
        return WorkerError(f"{type(error).__name__}: {words}"), None


def _load(module: str, with_triton: bool) -> None:
    import_module(module)
    if with_triton:
        from cubek.kernels.gpu.triton_private import triton_key

        triton_key()  # it reads all of Triton, which each process's first compile would wait for


def _host(connection: Connection) -> None:
    module, name, arguments = connection.recv()
    error, hosted = _answer(getattr(import_module(module), name), arguments)
    connection.send((error, None))
    while True:
        method, arguments = connection.recv()
        connection.send(_answer(getattr(hosted, method), arguments))


class Worker:
    """Hosts `module.name(*arguments)` in a child, started on demand and again after a failure.

    One thread calls it. Any thread may close it.
    """

    def __init__(self, module: str, name: str, *arguments: object) -> None:
        self._hosted = (module, name, arguments)
        self.uses_triton = False
        self._process: Process | None = None
        self._ready = self._closed = False
        self._calling = threading.RLock()
        self._changing = threading.Lock()

    @property
    def alive(self) -> bool:
        with self._changing:
            return self._process is not None and self._process.alive

    def start(self) -> Process:
        """Begin starting up, without waiting for it."""
        with self._calling:
            if not self.alive:
                self.discard()
            with self._changing:
                if self._closed:
                    raise StoppedError
                if self._process is None:
                    load = partial(_load, self._hosted[0], self.uses_triton)
                    self._process = Process(_host, load)
                    with suppress(OSError):  # it has died already, as the first call reports
                        self._process.connection.send(self._hosted)
                return self._process

    def call(self, method: str, *arguments: object, timeout_s: float) -> Any:
        """The deadline runs from the call itself, not from the start of the process."""
        with self._calling:
            process = self.start()
            if not self._ready:
                try:
                    self._exchange(process, None, START_TIMEOUT_S)
                except WorkerError as error:
                    raise CubekError(f"a worker process could not start: {error}") from None
                self._ready = True
            return self._exchange(process, (method, arguments), timeout_s)

    def _exchange(self, process: Process, request: object, timeout_s: float) -> Any:
        try:
            if request:
                process.connection.send(request)
            if not process.connection.poll(min(timeout_s, _LONGEST_TIMEOUT_S)):
                self.discard()
                raise WorkerTimeoutError(f"no answer within {timeout_s:.3g} s")
            error, value = process.connection.recv()
        except (EOFError, OSError):
            if self._closed:
                raise StoppedError from None
            words = process.last_words()
            self.discard()
            raise WorkerCrashError(words) from None
        if error:
            raise error
        return value

    def discard(self) -> None:
        """End the process. The next call starts another."""
        with self._calling, self._changing:
            if process := self._process:
                process.kill()
                if self._ready:  # or the server may be importing still, and nothing is running
                    process.wait()
                process.close()
                self._process, self._ready = None, False

    def close(self) -> None:
        with self._changing:
            self._closed = True
            if self._process:
                self._process.kill()
        self.discard()
