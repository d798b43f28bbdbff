"""The table that serves this process, and what has been planned from it."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

import cubek.kernels.cpu.launcher  # noqa: F401  (it can tell only of forks after its import)
from cubek.core.errors import CubekWarning, InputError
from cubek.core.hardware import Origin
from cubek.db.location import locate, store_exists
from cubek.kernels.discovery import find_device
from cubek.lookup.table import Table
from cubek.runtime import coverage
from cubek.runtime import planner as planning
from cubek.runtime.planner import Planner, is_disabled
from cubek.runtime.sources import Source, default_table, read_table
from cubek.runtime.staleness import Stale, parse_stale, require_fresh
from cubek.runtime.tally import Tally

REMEMBERED_CALLS = 16384

Remembered = tuple[Callable[..., Tensor], Tally]


class Serving(NamedTuple):
    """One value, so that no thread sees a new planner with the old one's launches."""

    planner: Planner
    launches: dict[Any, Remembered]

    def remember(self, key: object, launch: Callable[..., Tensor], tally: Tally) -> Remembered:
        if len(self.launches) >= REMEMBERED_CALLS:
            self.launches.clear()
        # Any later outcomes are gradients, which are seen if they run.
        launch = planning.watch(launch, tally.outcomes[0].missed if tally.outcomes else None)
        self.launches[key] = launch, tally
        return launch, tally


current = Serving(Planner(default_table), {})


def use(
    source: Source | None = None, *, device: str | None = None, stale: Stale = "vendor"
) -> None:
    """Serve from a table, its file, a bundle or a database; with none, from the default store.

    Entries that another toolchain measured go to torch with one warning. `stale="serve"` runs
    them, and `stale="error"` raises an InputError. After any error, what served still serves.

    `device`, "interpreter" or "stand-in", sends CPU tensors through the GPU kernels instead.
    """
    global current
    stale = parse_stale(stale)
    if is_disabled():
        current = Serving(Planner(Table()), {})
        return
    host = find_device(device) if device else None
    if host and host.hardware.origin != Origin.SIMULATED:
        raise InputError("device may be 'interpreter' or 'stand-in'; tensors name a real device")
    table = default_table() if source is None else read_table(source)
    if stale == "error":
        require_fresh(table, host)
    current = Serving(Planner(table, host, stale), {})
    coverage.review(current.planner)
    if source is None and not table and not store_exists():
        message = f"there is no store at {locate()}, so torch serves; run `cubek-tune sweep`"
        warnings.warn(message, CubekWarning, stacklevel=2)
