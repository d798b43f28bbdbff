"""What a running service holds, and the chores that it does between requests."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cubek.core.errors import CubekError
from cubek.db.store import Store
from cubek.service.jobs import Jobs
from cubek.service.leases import Leases, Policy
from cubek.service.misses import Misses
from cubek.service.records import Records
from cubek.service.roster import Roster
from cubek.service.served import ServedTable

log = logging.getLogger("cubek.service")

_TICK_S = 1.0
_TIDY_S = 3600.0
_LONGEST_REST_S = 60.0
_REST = 9  # times as long as publishing took, which leaves requests most of the interpreter
_THOROUGH_REST = 100  # likewise, for reading every result


class ServiceState:
    def __init__(self, store: Store, policy: Policy) -> None:
        self.records = Records(store)
        self.roster = Roster(self.records, policy.lease_s)
        self.table = ServedTable(self.records, self.roster)
        self.jobs, self.misses = Jobs(self.records, self.roster), Misses(self.records)
        self.leases = Leases(self.records, self.roster, self.table, policy)
        self._stop = threading.Event()
        self._was_away = True

    @contextmanager
    def doing_chores(self) -> Iterator[None]:
        chores = (self._publish, self._publish_findings, self._watch_leases, self._tidy)
        threads = [threading.Thread(target=self._repeat, args=[c], daemon=True) for c in chores]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._stop.set()
            self.table.has_news.set()
            for thread in threads:
                thread.join(_TICK_S)

    def _repeat(self, chore: Callable[[], float]) -> None:
        """`chore` returns how long to wait before the next time."""
        wait_s, said = 0.0, ""
        while not self._stop.wait(wait_s):
            try:
                wait_s, said = chore(), ""
            except Exception as error:  # the database may come back
                if str(error) != said:
                    log.error("%s", error, exc_info=not isinstance(error, CubekError))
                wait_s, said = _TICK_S, str(error)

    def _publish(self) -> float:
        self.table.has_news.wait(_TICK_S)
        self.table.has_news.clear()
        start = time.thread_time()
        self.table.update()
        return _REST * (time.thread_time() - start)

    def _publish_findings(self) -> float:
        start = time.monotonic()
        self.table.update(thorough=True)
        return min(_TICK_S + _THOROUGH_REST * (time.monotonic() - start), _LONGEST_REST_S)

    def _watch_leases(self) -> float:
        was_away, self._was_away = self._was_away, True  # it stays so if the database fails us
        if was_away:
            self.leases.extend_all()
        self.roster.note_the_living()
        self.leases.expire()
        self._was_away = False
        return min(_TICK_S, self.leases.policy.lease_s / 4)

    def _tidy(self) -> float:
        for part in (self.jobs, self.roster, self.misses):
            part.forget_old(time.time())
        self.misses.wait_again(self.roster.live(), time.time() - _TIDY_S)
        return _TIDY_S
