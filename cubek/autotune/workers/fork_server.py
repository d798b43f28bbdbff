"""Processes that start in milliseconds, as forks of one that has imported torch and Triton.

The server only imports. It starts no thread, runs no parallel region and opens no GPU, so a fork
of it is as good as a new process. For each request it forks a warden, which forks the process.
The warden holds a lifeline to the parent: it reports the exit status, and when the parent asks,
or dies even by `kill -9`, it ends the process, however stuck, and any compiler that it started.
"""

import atexit
import faulthandler
import gc
import importlib
import os
import pickle
import resource
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO

from cubek.core.collector import collector_paused

Step = Callable[[], object]

# Libraries read these as they load, so a server is good only for the values that it began with.
_READ_AT_LOAD = ("OMP_", "GOMP_", "MKL_", "ATEN_", "LD_")

_servers: dict[object, "_Server"] = {}
_lock = threading.Lock()


def same_imports() -> dict[str, str]:
    """The variable with which a child finds the modules that this process does."""
    return {"PYTHONPATH": os.pathsep.join(path or os.curdir for path in sys.path)}


def _environment() -> dict[str, str]:
    # The device says whether to interpret.
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


def _folder() -> Path:
    with suppress(OSError):  # it has been removed
        return Path.cwd()
    return Path("/")


def _settings() -> object:
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return *sorted(cores), *sorted(e for e in os.environ.items() if e[0].startswith(_READ_AT_LOAD))


def _fork(work: Step) -> int:
    """Into a group of its own, which also keeps Ctrl-C for the parent."""
    if pid := os.fork():
        with suppress(OSError):  # whichever of the two comes first does it
            os.setpgid(pid, pid)
        return pid
    try:
        os.setpgid(0, 0)
        work()
    except SystemExit as ending:
        os._exit(ending.code if isinstance(ending.code, int) else 1)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


class _Server:
    """It ends with this process, at the latest when it finds its socket closed."""

    def __init__(self, *, as_a_copy: bool = False) -> None:
        self.requests, theirs = socket.socketpair()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        streams = {0: theirs.fileno(), 1: self.log.fileno(), 2: self.log.fileno()}

        def serve_as_a_copy() -> None:
            for number, descriptor in streams.items():
                os.dup2(descriptor, number)
            self.requests.close()
            theirs.close()
            _serve()

        with theirs:
            if as_a_copy:
                self.pid = _fork(serve_as_a_copy)
                return
            self.pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-P", "-m", __name__],
                _environment() | same_imports(),
                file_actions=[(os.POSIX_SPAWN_DUP2, old, new) for new, old in streams.items()],
                setpgroup=0,
            )

    def has_ended(self) -> bool:
        with suppress(ChildProcessError):
            return os.waitpid(self.pid, os.WNOHANG)[0] != 0
        return True

    def close(self) -> None:
        self.requests.close()
        self.log.close()


def start_from_here(load: Step) -> None:
    """For a command that will need torch itself: `load` it once, and let a copy be the server.

    Once torch or a thread is there, it is too late to be sure that a copy is sound.
    """
    if {"torch", "triton"}.isdisjoint(sys.modules) and threading.active_count() == 1:
        with collector_paused():
            load()
        sys.stdout.flush()
        _servers.setdefault(_settings(), _Server(as_a_copy=True))


@atexit.register
def _end_servers() -> None:
    for server in _servers.values():
        if not server.has_ended():
            os.kill(server.pid, signal.SIGKILL)
            with suppress(ChildProcessError):  # a program may have the system reap its children
                os.waitpid(server.pid, 0)
        server.close()


def _forget_servers() -> None:
    """They are the parent's, and must not be kept alive or ended by a fork of it."""
    global _lock
    _lock = threading.Lock()
    while _servers:
        _servers.popitem()[1].close()


os.register_at_fork(after_in_child=_forget_servers)


class Process:
    """Runs `main` on the other end of `connection`, in this process's environment and folder.

    The server runs `load` first, so that later processes find its imports done.
    """

    def __init__(self, main: Callable[[Connection], None], load: Step) -> None:
        (self.connection, theirs), (self._lifeline, wardens) = Pipe(), Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        with _lock, theirs, wardens:
            if (key := _settings()) in _servers and _servers[key].has_ended():
                _servers.pop(key).close()
            server = _servers[key] = _servers.get(key) or _Server()
            self._servers_log = server.log
            with suppress(ConnectionError):  # it has just died, which `last_words` tells
                ends = [theirs.fileno(), wardens.fileno(), self._log.fileno()]
                socket.send_fds(server.requests, [b"f"], ends)
        with suppress(ConnectionError):
            self._lifeline.send((_environment(), _folder(), sys.path, pickle.dumps(load), main))

    @property
    def alive(self) -> bool:
        return not self._lifeline.poll()

    def kill(self) -> None:
        """From any thread. One that waits on `connection` wakes, even if nothing is forked yet."""
        for end, how in ((self._lifeline, socket.SHUT_WR), (self.connection, socket.SHUT_RDWR)):
            with suppress(OSError), socket.socket(fileno=os.dup(end.fileno())) as copy:
                copy.shutdown(how)

    def wait(self, timeout_s: float | None = None) -> None:
        self._lifeline.poll(timeout_s)

    def last_words(self) -> str:
        self.wait(5)
        try:
            code = 0 if self.alive else self._lifeline.recv()
        except (EOFError, OSError):
            return f"the process that forks workers died {_tail(self._servers_log)}".strip()
        ending = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return f"the process died ({ending}) {_tail(self._log)}".strip()

    def close(self) -> None:
        for each in (self.connection, self._lifeline, self._log):
            each.close()


def _tail(log: IO[bytes]) -> str:
    with suppress(ValueError):  # a dead server's is closed once another has taken its place
        log.seek(max(0, log.seek(0, os.SEEK_END) - 1000))
        return log.read().decode(errors="replace")
    return ""


def _serve() -> None:
    requests = socket.socket(fileno=os.dup(0))
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected, and cores are large
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a copy has the command's handler
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the system then reaps the wardens
    while ends := socket.recv_fds(requests, 1, 3)[1]:
        for end in ends:
            os.set_inheritable(end, False)  # or a compiler would hold it open
        with Connection(ends[0]) as connection, Connection(ends[1]) as lifeline:
            with suppress(EOFError):  # the parent was interrupted as it asked
                _grant(requests, connection, lifeline, ends[2])
            os.close(ends[2])


def _grant(requests: socket.socket, connection: Connection, lifeline: Connection, log: int) -> None:
    environment, folder, path, load, main = lifeline.recv()
    os.environ.clear()
    os.environ.update(environment)
    with suppress(OSError):  # one may be in a folder that one could not enter
        os.chdir(folder)
    sys.path[:] = path
    importlib.invalidate_caches()
    with collector_paused(), suppress(Exception):  # the process meets it again, and says so
        pickle.loads(load)()
        gc.freeze()  # or a full collection would walk all of torch in the middle of a timing

    def run() -> None:
        lifeline.close()
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.enable(2, all_threads=False)
        if "torch" in sys.modules:
            from cubek.kernels.cpu.launcher import keep_threads

            keep_threads()
        main(connection)

    def watch() -> None:
        requests.close()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        pid = _fork(run)
        connection.close()

        def end_the_group() -> None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)

        def end_it_when_told() -> None:
            lifeline.poll(None)
            end_the_group()

        threading.Thread(target=end_it_when_told).start()
        status = os.waitpid(pid, 0)[1]
        end_the_group()
        with suppress(OSError):
            lifeline.send(os.waitstatus_to_exitcode(status))

    _fork(watch)


if __name__ == "__main__":
    # A pipe that the program let its children inherit would stay open for as long as it runs.
    os.closerange(3, max(int(each.name) for each in Path("/dev/fd").iterdir()) + 1)
    _serve()
