"""`cubek.capture`, and what a capture has seen."""

import os
import shutil
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cubek.core import forks
from cubek.core.problem import Problem, problem_from_json
from cubek.lookup.table import table_order
from cubek.runtime.intercept import children, recorder, spool

_lock = threading.Lock()
_open: list["Capture"] = []
_hidden: dict[str, str | None] = {}  # the variables as they were before the first of those


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child ends first
        shutil.rmtree(folder, ignore_errors=True)


class Capture:
    """The calls of every process of one capture. It can be read while they still run."""

    def __init__(self) -> None:
        self._home = Path(tempfile.mkdtemp(prefix="cubek-capture-"))
        weakref.finalize(self, _remove, self._home, os.getpid())
        self._folder = self._home / "open"
        (self._folder / recorder.ATTACHMENTS).mkdir(parents=True)
        self._final: spool.Counts | None = None

    def _counts(self) -> spool.Counts:
        return self._final or spool.read(self._folder)

    def _close(self) -> None:
        """Processes that outlive the capture find its folder gone, and add nothing."""
        self._folder = self._folder.rename(self._home / "closed")
        self._final = spool.read(self._folder)

    @property
    def calls(self) -> dict[Problem, int]:
        """How often each problem ran, the most called first."""
        calls: Counter[Problem] = Counter()
        for value, count in self._counts().calls:
            if not isinstance(value, str):
                calls[problem_from_json(value)] += count
        return dict(sorted(calls.items(), key=lambda seen: (-seen[1], table_order("", seen[0]))))

    @property
    def skipped(self) -> dict[str, int]:
        """The calls that no problem describes, by reason."""
        return {value: count for value, count in self._counts().calls if isinstance(value, str)}

    @property
    def time_us(self) -> int:
        """From the start of each process's first call to the end of its last, summed."""
        return self._counts().time_us

    def write(self, path: str | os.PathLike[str]) -> Path | None:
        """Write a sweep file, whose name must end in `.toml`.

        Returns the folder beside it that has the code and tensors of users' kernels, if any ran.
        """
        from cubek.ops.user import seal
        from cubek.workloads.lengths import fold
        from cubek.workloads.toml_file import attachments_of, check_sweep_path, write_sweep_file

        check_sweep_path(file := Path(path))
        saved, folder = (
            sorted((self._folder / recorder.ATTACHMENTS).iterdir()),
            attachments_of(file),
        )
        seal.check_replaceable(saved, folder)
        write_sweep_file(file, fold(self.calls), captured_us=self.time_us)
        if not saved:
            return None
        seal.publish(saved, folder)
        return folder


@contextmanager
def capture_children() -> Iterator[tuple[Capture, dict[str, str]]]:
    """A capture that this process is no part of, and the variables that make a child join it."""
    seen = Capture()
    try:
        yield seen, children.for_capture([*recorder.folders(), seen._folder])
    finally:
        seen._close()
        _hand_up(seen)


@contextmanager
def capture() -> Iterator[Capture]:
    """Record every product and convolution of the block, forward and backward.

    That covers all threads, and the child processes that start inside it.
    """
    from cubek.runtime.intercept import hooks

    seen, owner = Capture(), os.getpid()
    with forks.uninterrupted(), _lock:
        hooks.watch(True)
        if not _open:
            _hidden.update({name: os.environ.get(name) for name in children.for_capture([])})
        _open.append(seen)
        recorder.join(seen._folder)
        os.environ.update(children.for_capture(recorder.folders()))
    try:
        yield seen
    finally:
        with forks.uninterrupted(), _lock:
            _open.remove(seen)
            recorder.leave(seen._folder)
            os.environ.update(children.for_capture(recorder.folders()))
            if not _open:
                hooks.watch(recorder.is_capturing())
                _restore_variables()
        if os.getpid() == owner:
            seen._close()
            _hand_up(seen)


def _restore_variables() -> None:
    for name, value in _hidden.items():
        if value is None:
            del os.environ[name]
        else:
            os.environ[name] = value


def _hand_up(seen: Capture) -> None:
    """A capture around this one has counted the same calls, and needs their files too."""
    if outer := recorder.attachments():
        shutil.copytree(seen._folder / recorder.ATTACHMENTS, outer, dirs_exist_ok=True)
