"""Whole HTML pages that need nothing from outside: the report, and plain listings in its look."""

from collections.abc import Sequence
from dataclasses import dataclass

from cubek.lookup.table import Table
from cubek.report.searches import MAX_FAILURES, PROGRESS_KEY
from cubek.report.sections import MAX_DEVICES, TrialSource, by_device, section
from cubek.report.speed_charts import MAX_ROOFLINES
from cubek.report.standings import StaleMark
from cubek.report.templating import fill, require_extra
from cubek.report.win_map import MAX_MAPS


@dataclass(frozen=True)
class Listing:
    """A table of text. A header that starts with ">" is of a column of numbers."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str | int | float]]
    empty: str = ""  # said in place of a table with no rows


def render_report(
    table: Table,
    trials: TrialSource | None,
    *,
    links: Sequence[tuple[str, str]] = (),
    stale: StaleMark | None = None,
) -> str:
    """`stale` gives the mark of a result that is out of date, and an empty one for any other.

    Without it none is marked: finding the current toolchain imports torch, and a server's is not
    the one that its workers and clients have.
    """
    require_extra()
    devices = by_device(table, stale)
    return fill(
        "report.html",
        title="Tuning report",
        links=links,
        refresh_s=None,
        devices=devices,
        sections=[section(device, trials, stale) for device in devices[:MAX_DEVICES]],
        has_trials=trials is not None,
        progress_key=PROGRESS_KEY,
        max_failures=MAX_FAILURES,
        max_maps=MAX_MAPS,
        max_rooflines=MAX_ROOFLINES,
    )


def render_listings(
    title: str,
    listings: Sequence[Listing],
    *,
    links: Sequence[tuple[str, str]] = (),
    refresh_s: int | None = None,
) -> str:
    """`links` are the navigation bar's, as (text, href). Every row given is listed."""
    return fill("listings.html", title=title, listings=listings, links=links, refresh_s=refresh_s)
