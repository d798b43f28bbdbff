"""Counting calls for every capture that this process is part of. It imports no framework."""

import json
import os
import threading
import warnings
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from time import monotonic_ns

from cubek.core.errors import CubekWarning
from cubek.core.problem import Problem
from cubek.runtime.intercept.spool import Writer

VARIABLE = "CUBEK_CAPTURE"  # the spool folders that a child joins, outermost first
ATTACHMENTS = "attachments"  # within a spool folder

writers = {
    Path(name): Writer(Path(name))
    for name in os.environ.get(VARIABLE, "").split(os.pathsep)
    if name
}
listeners: list[Callable[[str], None]] = []  # each hears `count`, on the thread of the call
_lock = threading.RLock()


def is_capturing() -> bool:
    return bool(writers)


def record(problem: Problem) -> None:
    """Count one call. Outside a capture it does nothing."""
    if writers:
        count(text_of(problem), monotonic_ns())


def attachments() -> Path | None:
    """A folder for a captured call's files, which all the capture's processes share.

    Its files end up in `NAME.attachments/` beside the sweep file `NAME.toml`.
    """
    folders = list(writers)
    return folders[-1] / ATTACHMENTS if folders and folders[-1].is_dir() else None


@lru_cache(maxsize=4096)
def text_of(problem: Problem) -> str:
    return json.dumps(problem.to_json())


def count(text: str, started_ns: int) -> None:
    """`text` is JSON: a problem, or a string that says why a call is none."""
    for listener in listeners:
        listener(text)
    with _lock:
        for folder, writer in writers.items():
            try:
                writer.count(text, started_ns)
            except OSError as error:
                leave(folder)
                if folder.is_dir():  # otherwise this process has outlived the capture
                    message = f"capture has stopped, as it cannot write in {folder}: {error}"
                    warnings.warn(message, CubekWarning, stacklevel=1)


def join(folder: Path) -> None:
    global writers
    with _lock:
        writers = {**writers, folder: Writer(folder)}


def leave(folder: Path) -> None:
    global writers
    with _lock:
        writers = {each: writer for each, writer in writers.items() if each != folder}


def folders() -> list[Path]:
    return list(writers)


def _after_fork() -> None:
    global writers, _lock
    writers, _lock = {folder: Writer(folder) for folder in writers}, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
