"""Counting calls for every capture that this process is part of. It imports no framework."""

import json
import os
import threading
import warnings
from functools import lru_cache
from pathlib import Path
from time import monotonic_ns

from cubek.core.errors import CubekWarning
from cubek.core.problem import Problem
from cubek.runtime.capturing.spool import Writer

VARIABLE = "CUBEK_CAPTURE"  # the spool folders that a child joins, outermost first
ATTACHMENTS = "attachments"  # within a spool folder

_writers = {
    Path(name): Writer(Path(name))
    for name in os.environ.get(VARIABLE, "").split(os.pathsep)
    if name
}
_lock = threading.RLock()


def is_capturing() -> bool:
    return bool(_writers)


def record(problem: Problem) -> None:
    """Count one call. Outside a capture it does nothing."""
    if _writers:
        count(text_of(problem), monotonic_ns())


def attachments() -> Path | None:
    """A folder for a captured call's files, which all the capture's processes share.

    Its files end up in `NAME.attachments/` beside the sweep file `NAME.toml`.
    """
    folders = list(_writers)
    return folders[-1] / ATTACHMENTS if folders and folders[-1].is_dir() else None


@lru_cache(maxsize=4096)
def text_of(problem: Problem) -> str:
    return json.dumps(problem.to_json())


def count(text: str, started_ns: int) -> None:
    """`text` is JSON: a problem, or a string that says why a call is none."""
    with _lock:
        for folder, writer in _writers.items():
            try:
                writer.count(text, started_ns)
            except OSError as error:
                leave(folder)
                if folder.is_dir():  # otherwise this process has outlived the capture
                    message = f"capture has stopped, as it cannot write in {folder}: {error}"
                    warnings.warn(message, CubekWarning, stacklevel=1)


def join(folder: Path) -> None:
    global _writers
    with _lock:
        _writers = {**_writers, folder: Writer(folder)}


def leave(folder: Path) -> None:
    global _writers
    with _lock:
        _writers = {each: writer for each, writer in _writers.items() if each != folder}


def folders() -> list[Path]:
    return list(_writers)


def _after_fork() -> None:
    global _writers, _lock
    _writers, _lock = {folder: Writer(folder) for folder in _writers}, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
