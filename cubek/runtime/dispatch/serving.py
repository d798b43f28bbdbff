"""The table that serves this process, and what has been planned from it."""

import os
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from cubek.core import forks
from cubek.core.errors import CubekWarning, InputError
from cubek.core.hardware import Origin
from cubek.db.location import locate, store_exists
from cubek.kernels.discovery import find_device
from cubek.lookup.table import Table
from cubek.runtime.dispatch import coverage, first_check
from cubek.runtime.dispatch.planner import Planner, is_disabled
from cubek.runtime.dispatch.shortcuts import Shortcuts
from cubek.runtime.dispatch.staleness import Stale, parse_stale, require_fresh
from cubek.runtime.sources.built_in import DefaultPlanner
from cubek.runtime.sources.service import options
from cubek.runtime.sources.service.client import is_service
from cubek.runtime.sources.store import Source, default_table, read_table

if TYPE_CHECKING:
    from cubek.runtime.sources.service.subscription import Subscription

REMEMBERED_CALLS = 16384


@dataclass(frozen=True, slots=True, eq=False)
class Serving:
    """One value, so that no thread sees a new planner with the old one's launches."""

    planner: Planner
    launches: dict[Any, Any]
    subscription: "Subscription | None" = None
    shortcuts: Shortcuts = field(default_factory=Shortcuts)  # to some of `launches`

    def forget(self) -> None:
        self.launches.clear()
        self.shortcuts.clear()

    def remember(self, key: object, value: Any) -> Any:
        if len(self.launches) >= REMEMBERED_CALLS:
            self.forget()
        self.launches[key] = value
        return value


current = Serving(DefaultPlanner(default_table), {})
first_check.on_late_pass = lambda: current.forget()

_switching = threading.Lock()  # calls never take it


def _renew_lock() -> None:
    global _switching
    _switching = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


on_new_table: list[Callable[[], None]] = []


def _announce(planner: Planner) -> None:
    coverage.review(planner)
    for listener in on_new_table:
        listener()


def _replace(serving: Serving) -> None:
    global current
    with _switching:
        previous, current = current, serving
        if serving.subscription:
            serving.subscription.start()
    _announce(serving.planner)
    if previous.subscription:
        previous.subscription.stop()


@forks.uninterrupted()
def use(
    source: Source | None = None,
    *,
    device: str | None = None,
    stale: Stale = "vendor",
    version: int | None = None,
    report_misses: bool = False,
    poll_s: float | None = None,
) -> None:
    """Serve from a table, its file, a bundle, a database or a service; else the default store.

    Only the default store has a card's built-in table beneath it.

    Entries that another toolchain measured go to torch with one warning. `stale="serve"` runs
    them, and `stale="error"` raises an InputError. After any error, what served still serves.

    `device`, "interpreter" or "stand-in", sends CPU tensors through the GPU kernels instead.

    The rest are for a service's URL. It is asked for a new table every `poll_s` seconds, which
    serves after `refresh`. `version` pins one. `report_misses` sends it the untuned problems.
    """
    stale = parse_stale(stale)
    options.check_use(source, version, report_misses, poll_s)
    if is_disabled():
        _replace(Serving(Planner(Table()), {}))
        return
    host = find_device(device) if device else None
    if host and host.hardware.origin != Origin.SIMULATED:
        raise InputError("device may be 'interpreter' or 'stand-in'; tensors name a real device")
    if is_service(source):
        from cubek.runtime.sources.service.subscription import (
            Subscription,  # it hooks forks and the exit
        )

        subscription = Subscription(source, host, stale, version, report_misses, poll_s)
        _replace(Serving(subscription.serving, {}, subscription))
        if subscription.warning:
            warnings.warn(subscription.warning, CubekWarning, stacklevel=2)
        return
    table = default_table() if source is None else read_table(source)
    if stale == "error":
        require_fresh(table, host)
    if source is not None:
        _replace(Serving(Planner(table, host, stale), {}))
        return
    _replace(Serving(planner := DefaultPlanner(table, host, stale), {}))
    if planner.is_idle(None) and not store_exists():
        unless = " where no built-in table does" * planner.awaits_cuda
        message = (
            f"there is no store at {locate()}, so torch serves{unless}; run `cubek-tune sweep`"
        )
        warnings.warn(message, CubekWarning, stacklevel=2)


def refresh(
    version: int | Literal["latest"] | None = None, *, wait_s: float | None = None
) -> int | None:
    """Switch to the service's newest table that is ready. Returns the version that now serves.

    With no argument it waits for nothing. `wait_s` first asks the service, for that long at most.
    A `version` is fetched if need be, and stays until another is named or "latest" unpins it.
    """
    global current
    if version is not None or wait_s is not None:
        options.check_refresh(version, wait_s)
    if (subscription := current.subscription) is None:
        if isinstance(version, int) and not is_disabled():
            raise InputError("only a service's tables have versions; give `cubek.use` its URL")
        return None
    if isinstance(version, int):
        subscription.pin(version, wait_s)
    else:
        if version:
            subscription.unpin()
        if wait_s is not None:
            subscription.ask_now(wait_s)
    if subscription.due() is not subscription.serving:
        with _switching:
            planner = subscription.due()
            if current.subscription is subscription and planner is not current.planner:
                current = Serving(planner, {}, subscription)
                subscription.serving = planner
                _announce(planner)
    return subscription.serving.version
