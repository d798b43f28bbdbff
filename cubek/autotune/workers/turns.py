"""One tuner at a time on a device, among all processes and users of this machine."""

import fcntl
import itertools
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cubek.autotune.interfaces import StoppedError
from cubek.core.folders import make_sticky
from cubek.kernels.device import Device

_POLL_S = 0.1


def _lock_path(name: str) -> Path:
    if not (chosen := os.environ.get("CUBEK_LOCKS")):
        # With no folder of its own, since whoever made that could replace every file in it.
        return Path(tempfile.gettempdir(), f"cubek-{name}.lock")
    with suppress(FileExistsError):
        Path(chosen).mkdir(parents=True)
        Path(chosen).chmod(0o1777)
    make_sticky(Path(chosen))
    return Path(chosen, f"{name}.lock")


def _open_lock(path: Path) -> int:
    """No link is followed and nothing is written, so what another user left there does no harm."""
    with suppress(FileExistsError):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        os.fchmod(descriptor, 0o666)
        return descriptor
    try:
        # Linux refuses O_CREAT for another user's file in a sticky folder.
        return os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        reason = f"{error.strerror}; remove this lock, or set CUBEK_LOCKS to another folder"
        raise OSError(error.errno, reason, str(path)) from None


def _take(lock: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


@contextmanager
def turn(
    device: Device, tell: Callable[[str], None], stop: threading.Event | None = None
) -> Iterator[None]:
    """The system frees the lock when its holder dies, however it dies."""
    if device.lock_name is None:
        yield
        return
    lock = _open_lock(_lock_path(device.lock_name))
    try:
        for tries in itertools.count():
            if stop and stop.is_set():
                raise StoppedError
            if _take(lock):
                break
            if tries == 1:
                tell(f"waiting for another tuner to finish with {device.name}")
            time.sleep(_POLL_S)
        yield
    finally:
        fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough where a forked child has it too
        os.close(lock)
