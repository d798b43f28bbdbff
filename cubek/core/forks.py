"""Keeping a fork out of the steps that a child could not finish.

A child has only the thread that forked. It would wait for ever on any lock that another one held:
an import's, a compiler's or a database's.
"""

# These take locks of their own at a fork. Ours must wait before they do, so it registers after.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from cubek.core.errors import CubekWarning

PATIENCE_S = 10.0

# The wait ran out, so this process may hold a dead thread's locks and must start no such step.
is_torn = False

_changed = threading.Condition()
_inside: list[int] = []  # a thread's id, once for each step that it is in


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A step that a fork waits for. Any number of threads may be in one at a time."""
    with _changed:
        _inside.append(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _inside.remove(threading.get_ident())
            _changed.notify_all()


def _is_quiet() -> bool:
    return set(_inside) <= {threading.get_ident()}


def wait_for_others() -> None:
    with _changed:
        _changed.wait_for(_is_quiet, PATIENCE_S)


def _before() -> None:
    _changed.acquire()
    wait_for_others()


def _in_child() -> None:
    global _changed, _inside, is_torn
    was_quiet, _changed = _is_quiet(), threading.Condition()
    if not was_quiet:
        is_torn, _inside = True, [each for each in _inside if each == threading.get_ident()]
        message = "this process was forked while another thread was preparing a kernel"
        warnings.warn(f"{message}, so torch serves its new calls", CubekWarning, stacklevel=1)


os.register_at_fork(
    before=_before, after_in_parent=lambda: _changed.release(), after_in_child=_in_child
)
