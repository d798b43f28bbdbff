"""One `use` of a service: its threads, the newest table that is ready, and the pin."""

import atexit
import os
from collections.abc import Callable
from multiprocessing import util
from typing import NamedTuple

from cubek.core import forks
from cubek.core.errors import CubekError, InputError
from cubek.kernels.device import Device
from cubek.runtime.dispatch import coverage, staleness
from cubek.runtime.remote.chores import Chore, Notices
from cubek.runtime.remote.client import Download, RejectedError, UnavailableError
from cubek.runtime.remote.editions import START_S, Edition, Fetcher
from cubek.runtime.remote.misses import Reporter
from cubek.runtime.remote.planner import FleetPlanner

_POLL_S = 30.0
_PIN_S = 30.0
_DOWNLOAD_S = 300.0
_FIRST_RETRY_S = 1.0
_FLUSH_S = 2.0


class _Pin(NamedTuple):
    version: int
    planner: FleetPlanner | None  # None until the service has been reached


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
        self._fetcher, self._notices = Fetcher(url), Notices()
        self._poll_s = poll_s or _POLL_S
        edition = self._fetcher.fetch(version, START_S)
        if stale == "error":
            staleness.require_fresh(edition.table, host)
        self.serving = self._newest = FleetPlanner(edition, host, stale, reports)
        self._pin = _Pin(version, self._newest if edition.stamp else None) if version else None
        self._seen = edition.stamp  # even one that cannot serve is downloaded only once
        self._retry_s = _FIRST_RETRY_S if edition.fault else None
        self.warning = ""
        if edition.fault:
            self.warning = f"{edition.warning} until it answers and `cubek.refresh()` is called"
            self._notices.given.add("unavailable")
        self._reporter: Reporter | None = None

    def start(self) -> None:
        """In a forked child too, where the parent's threads and whatever they held are gone."""
        self._poller = Chore("cubek-table", self._poll, self._period_s)
        self._poller.start()
        if self.serving.reports and "read-only" not in self._notices.given:
            service, ledger = self._fetcher.service, self.serving.ledger
            self._reporter = Reporter(service, ledger, self._notices, self._poll_s)
            self._reporter.chore.start()
        _running.add(self)

    def stop(self) -> None:
        _running.discard(self)
        self._poller.stop()
        if self._reporter:
            self._reporter.chore.run_now(_FLUSH_S)
            self._reporter.chore.stop()

    def due(self) -> FleetPlanner:
        """What should serve after a refresh."""
        pin = self._pin
        ready = pin.planner if pin else self._newest
        return ready if ready and ready.stamp not in (None, self.serving.stamp) else self.serving

    def ask_now(self, wait_s: float) -> None:
        if self._reporter:
            self._reporter.chore.run_now(0)
        self._poller.run_now(wait_s)

    def unpin(self) -> None:
        self._pin = None

    def pin(self, version: int, wait_s: float | None) -> None:
        """If it raises, the pin is as it was."""
        at_hand = (each for each in (self.serving, self._newest) if each.version == version)
        if (planner := next(at_hand, None)) is None:
            limit_s = _PIN_S if wait_s is None else min(max(wait_s, 0.001), _DOWNLOAD_S)
            edition = self._fetcher.fetch(version, limit_s)
            if edition.stamp is None:
                raise CubekError(f"cannot switch to version {version}: {edition.fault}")
            planner = self._prepare(edition, lambda: None)
        self._pin = _Pin(version, planner)

    def _period_s(self) -> float:
        """A process that started without the service tries sooner at first."""
        return min(self._poll_s, self._retry_s or self._poll_s)

    def _poll(self) -> None:
        self._retry_s = self._retry_s and 2 * self._retry_s
        for step in (self._fetch_pinned, self._fetch_newest, self._catch_up):
            try:
                step()
            except _StoppedError:
                return
            except Exception as error:  # nothing may end the thread
                topics = {UnavailableError: "unavailable", RejectedError: "rejected"}
                if not self._poller.is_stopped:
                    message = f"{error}, so the table stays as it is"
                    self._notices.give(topics.get(type(error), type(error)), message)

    def _fetch_pinned(self) -> None:
        if (pin := self._pin) and pin.planner:
            self._fetcher.copies.keep(pin.version, is_current=False)
        elif pin and (download := self._fetcher.service.table(pin.version, None, _DOWNLOAD_S)):
            planner = self._take(download)
            if self._pin is pin:
                self._pin = _Pin(pin.version, planner)

    def _fetch_newest(self) -> None:
        if download := self._fetcher.service.table(None, self._seen, _DOWNLOAD_S):
            try:
                self._newest = self._take(download)
            finally:  # and no sooner, or a child forked meanwhile would never get this table
                self._seen = download.stamp
        if self._newest.stamp and self._newest.stamp == self._seen:
            self._fetcher.copies.keep(self._newest.stamp.version, is_current=True)
        if (pin := self._pin) is None or pin.planner:
            self._retry_s = None

    def _catch_up(self) -> None:
        """A table may wait long for its refresh, while calls of new shapes come."""
        if (waiting := self._newest).stamp != self.serving.stamp:
            self._ready(waiting, self._rest)

    def _take(self, download: Download) -> FleetPlanner:
        try:
            edition = self._fetcher.read(download, self._poller.rest)
        except UnavailableError as error:  # this is news, even after an outage
            raise InputError(str(error)) from None
        self._fetcher.copies.write(download)
        return self._prepare(edition, self._rest)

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

    def _rest(self) -> None:
        if self._poller.is_stopped:
            raise _StoppedError
        self._poller.rest()


class _StoppedError(Exception):
    pass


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
