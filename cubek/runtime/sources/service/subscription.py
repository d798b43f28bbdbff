"""One `use` of a service: its threads, the newest table that is ready, and the pin."""

import atexit
import math
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from itertools import product
from multiprocessing import util

from cubek.core import forks
from cubek.core.errors import CubekError, CubekWarning, InputError
from cubek.kernels.device import Device
from cubek.runtime.dispatch import coverage, staleness
from cubek.runtime.sources.service.chore import Chore
from cubek.runtime.sources.service.client import RejectedError, Stamp, UnavailableError
from cubek.runtime.sources.service.fetcher import START_S, Edition, Fetcher
from cubek.runtime.sources.service.planner import FleetPlanner

_POLL_S = 30.0
_PIN_S = 30.0
_DOWNLOAD_S = 300.0
_FIRST_RETRY_S = 1.0
_FLUSH_S = 2.0
_LONGEST_REPORT_PERIOD_S = 60.0
_MOST_IN_A_REPORT = 1000  # the service's limit
_BAD_BODY = (400, 413, 422)


@dataclass
class _Feed:
    """Even a pinned version changes, if a kernel in it is found wrong."""

    version: int | None  # None for whichever the service serves
    planner: FleetPlanner  # the last that was ready
    seen: Stamp | None  # even a table that cannot serve is downloaded only once


class Subscription:
    """It gets tables ready. Switching to one is its caller's business."""

    def __init__(
        self,
        url: str,
        host: Device | None,
        stale: staleness.Stale,
        version: int | None,
        reports: bool,
        poll_s: float | None,
    ) -> None:
        self._fetcher, self._poll_s = Fetcher(url), poll_s or _POLL_S
        edition = self._fetcher.fetch(version, START_S)
        if stale == "error":
            staleness.require_fresh(edition.table, host)
        self.serving = FleetPlanner(edition, host, stale, reports)
        self._current = _Feed(None, self.serving, edition.stamp)
        self._pin = _Feed(version, self.serving, edition.stamp) if version else None
        # A process that started without the service tries sooner at first.
        self._retry_s = _FIRST_RETRY_S if edition.fault else math.inf
        self._warned: set[object] = {UnavailableError} if edition.fault else set()
        until = "until it answers and `cubek.refresh()` is called"
        self.warning = f"{edition.warning} {until}" if edition.fault else ""

    def start(self) -> None:
        """In a forked child too, where the parent's threads and whatever they held are gone."""
        self._reported = self.serving.ledger.misses()  # so a child repeats none of its parent's
        period_s = min(self._poll_s, _LONGEST_REPORT_PERIOD_S)
        self._poller = Chore("cubek-table", self._poll, lambda: min(self._poll_s, self._retry_s))
        self._reporter = Chore("cubek-misses", self._report, lambda: period_s)
        self._poller.start()
        if self.serving.reports and HTTPStatus.FORBIDDEN not in self._warned:
            self._reporter.start()
        _running.add(self)

    def stop(self) -> None:
        _running.discard(self)
        self._poller.stop()
        self._reporter.run_now(_FLUSH_S)
        self._reporter.stop()

    def due(self) -> FleetPlanner:
        """What should serve after a refresh."""
        ready = (self._pin or self._current).planner
        return self.serving if ready.stamp in (None, self.serving.stamp) else ready

    def ask_now(self, wait_s: float) -> None:
        self._reporter.run_now(0)
        self._poller.run_now(wait_s)

    def unpin(self) -> None:
        self._pin = None

    def pin(self, version: int, wait_s: float | None) -> None:
        """If it raises, the pin is as it was."""
        at_hand = (*(feed.planner for feed in self._feeds()), self.serving)
        if (planner := next((each for each in at_hand if each.version == version), None)) is None:
            limit_s = _PIN_S if wait_s is None else min(max(wait_s, 0.001), _DOWNLOAD_S)
            edition = self._fetcher.fetch(version, limit_s)
            if edition.stamp is None:
                raise CubekError(f"cannot switch to version {version}: {edition.fault}")
            planner = self._prepare(edition, lambda: None)
        if not (self._pin and self._pin.planner is planner):
            self._pin = _Feed(version, planner, planner.stamp)

    def _feeds(self) -> list[_Feed]:
        return [feed for feed in (self._pin, self._current) if feed]

    def _warn_once(self, topic: object, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            with suppress(CubekWarning):  # a filter that raises it would only end the thread
                warnings.warn(message, CubekWarning, stacklevel=1)

    def _poll(self) -> None:
        next_retry_s = math.inf
        for step, feed in product((self._download, self._catch_up), self._feeds()):
            try:
                step(feed)
            except Exception as error:  # nothing may end the thread
                if self._poller.is_stopped:
                    return
                next_retry_s = 2 * self._retry_s
                self._warn_once(type(error), f"{error}, so the table stays as it is")
        self._retry_s = next_retry_s

    def _download(self, feed: _Feed) -> None:
        if download := self._fetcher.service.table(feed.version, feed.seen, _DOWNLOAD_S):
            try:
                edition = self._fetcher.read(download, self._poller.rest)
                self._fetcher.copies.write(download)
                feed.planner = self._prepare(edition, self._poller.rest)
            except UnavailableError as error:  # this is news, even after an outage
                raise InputError(str(error)) from None
            finally:  # and no sooner, or a child forked meanwhile would never get this table
                feed.seen = download.stamp
        if feed.seen and feed.seen == feed.planner.stamp:
            self._fetcher.copies.keep(feed.seen.version, is_current=feed.version is None)

    def _catch_up(self, feed: _Feed) -> None:
        """A table may wait long for its refresh, while calls of new shapes come."""
        if feed.planner.stamp != self.serving.stamp:
            self._ready(feed.planner, self._poller.rest)

    def _prepare(self, edition: Edition, rest: Callable[[], None]) -> FleetPlanner:
        planner = self.serving.successor(edition)
        if planner.stale == "error":
            with forks.uninterrupted():
                planner.require_fresh()
        self._ready(planner, rest)
        return planner

    def _ready(self, planner: FleetPlanner, rest: Callable[[], None]) -> None:
        if forks.is_torn:
            return
        planner.compile_ahead(rest)
        # Or the switch would ask these on the caller's thread, and scan the table there.
        for place, layer in coverage.asked_of(self.serving):
            with forks.uninterrupted():
                coverage.may_win(planner, layer, place)
            rest()

    def _report(self) -> None:
        owed = (self.serving.ledger.misses(self._reporter.rest) - self._reported).most_common()
        for start in range(0, len(owed), _MOST_IN_A_REPORT):
            batch, misses = dict(owed[start : start + _MOST_IN_A_REPORT]), []
            for (device, problem), calls in batch.items():
                misses.append({"device": device, "problem": problem.to_json(), "calls": calls})
                self._reporter.rest()
            try:
                self._fetcher.service.call("POST", "misses", {"misses": misses})
            except Exception as error:  # nothing may end the thread
                status = error.status if isinstance(error, RejectedError) else None
                if status == HTTPStatus.FORBIDDEN:
                    self._reporter.stop()
                    return self._warn_once(status, f"{error}, so misses are no longer reported")
                if status not in _BAD_BODY:
                    return self._warn_once(type(error), f"{error}, so misses wait")
                # It would refuse these again, and the others would wait behind them.
                self._warn_once(_BAD_BODY, f"{error}, so some misses are dropped")
            self._reported.update(batch)


_running: set[Subscription] = set()


def _restart() -> None:
    for subscription in list(_running):
        subscription.start()


def _finish() -> None:
    if running := list(_running):
        for subscription in running:
            subscription.stop()
        forks.wait_for_others()  # an exit in the middle of a compile can abort the process


def _finish_with_process(_: object = None) -> None:
    """A child that `multiprocessing` forks runs its finalizers, but nothing of `atexit`."""
    util.Finalize(None, _finish, exitpriority=0)


os.register_at_fork(after_in_child=_restart)
atexit.register(_finish)
_finish_with_process()
util.register_after_fork(Subscription, _finish_with_process)
