"""Telling the service which problems had no entry, and how often they ran."""

from collections import Counter
from http import HTTPStatus

from cubek.core.problem import Problem
from cubek.runtime.dispatch.tally import Ledger
from cubek.runtime.remote.chores import Chore, Notices
from cubek.runtime.remote.client import RejectedError, Service

MOST_IN_A_REPORT = 1000  # the service's limit
_LONGEST_PERIOD_S = 60.0
_BAD_BODY = (400, 413, 422)


class Reporter:
    """It reports the calls made after its start, so a forked child repeats none of its parent's."""

    def __init__(self, service: Service, ledger: Ledger, notices: Notices, period_s: float) -> None:
        self._service, self._ledger, self._notices = service, ledger, notices
        self._sent: Counter[tuple[str, Problem]] = ledger.misses()
        self.chore = Chore("cubek-misses", self._report, lambda: min(period_s, _LONGEST_PERIOD_S))

    def _report(self) -> None:
        owed = (self._ledger.misses(self.chore.rest) - self._sent).most_common()
        for start in range(0, len(owed), MOST_IN_A_REPORT):
            batch, misses = dict(owed[start : start + MOST_IN_A_REPORT]), []
            for (device, problem), calls in batch.items():
                misses.append({"device": device, "problem": problem.to_json(), "calls": calls})
                self.chore.rest()
            try:
                self._service.call("POST", "misses", {"misses": misses})
            except RejectedError as error:
                if error.status == HTTPStatus.FORBIDDEN:
                    self.chore.stop()
                    self._notices.give("read-only", f"{error}, so misses are no longer reported")
                    return
                if error.status not in _BAD_BODY:
                    self._notices.give("rejected", f"{error}, so misses wait")
                    return
                # It would refuse these again, and the others would wait behind them.
                self._notices.give("misses", f"{error}, so some misses are dropped")
            except Exception as error:  # nothing may end the thread
                self._notices.give("unavailable", f"{error}, so misses wait")
                return
            self._sent.update(batch)
