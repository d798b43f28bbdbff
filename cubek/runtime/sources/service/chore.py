"""Work on a thread of its own, which must not get in the way of calls."""

import queue
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress

_WORK_S, _REST_S = 0.0002, 0.0005
_JITTER = 0.2

# Its own generator: the program's may be seeded alike on every rank, and must not be advanced.
_random = random.SystemRandom()


class Chore:
    """It runs `work` every `period_s()` seconds, and whenever it is asked to."""

    def __init__(self, name: str, work: Callable[[], None], period_s: Callable[[], float]) -> None:
        self._work, self._period_s = work, period_s
        self._asks: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()
        self._awaited_until = self._rested_at = 0.0
        self.is_stopped = True
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self.is_stopped = False
        self._thread.start()

    def run_now(self, wait_s: float) -> None:
        """Waits, that long at most, for the end of a run that begins after this call."""
        if self.is_stopped:
            return
        self._awaited_until = time.monotonic() + wait_s
        self._asks.put(done := threading.Event())
        if not self.is_stopped:  # or the thread may have ended before it saw this
            done.wait(min(wait_s, threading.TIMEOUT_MAX))
        self._awaited_until = 0.0

    def stop(self) -> None:
        self.is_stopped = True
        self._asks.put(threading.Event())

    def rest(self) -> None:
        """Torch lets go of the GIL in each call, and a busy thread then keeps it for 5 ms."""
        if self.is_stopped:
            raise CancelledError
        now = time.monotonic()
        if now - self._rested_at > _WORK_S and now > self._awaited_until:
            time.sleep(_REST_S)
            self._rested_at = time.monotonic()

    def _run(self) -> None:
        while not self.is_stopped:
            asks = []
            pause_s = self._period_s() * _random.uniform(1 - _JITTER, 1 + _JITTER)
            with suppress(queue.Empty):
                asks.append(self._asks.get(timeout=min(pause_s, threading.TIMEOUT_MAX / 2)))
                while True:
                    asks.append(self._asks.get_nowait())
            with suppress(CancelledError):
                self.rest()
                self._work()
            for ask in asks:
                ask.set()
        while not self._asks.empty():
            self._asks.get().set()
