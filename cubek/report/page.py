"""Whole HTML pages that need nothing from outside: the report, and plain listings in its look."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from cubek.core.problem import Problem
from cubek.core.toolchain import Toolchain
from cubek.core.trial import Trial
from cubek.lookup.table import Table
from cubek.report.templating import fill


@dataclass(frozen=True)
class Listing:
    """A table of text. A header that starts with ">" is of a column of numbers."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str | int | float]]
    empty: str = ""  # said in place of a table with no rows
    note: str = ""


class TrialSource(Protocol):
    def trials(self, device: str, problem: Problem, toolchain: Toolchain) -> list[Trial]: ...


def render_report(
    table: Table, trials: TrialSource | None, *, links: Sequence[tuple[str, str]] = ()
) -> str:
    rows = [(device.id, device.name) for device in table.devices.values()]
    devices = Listing("Devices", ("id", "name"), rows, "Nothing is tuned yet.")
    return render_listings("Tuning report", [devices], links=links)


def render_listings(
    title: str,
    listings: Sequence[Listing],
    *,
    links: Sequence[tuple[str, str]] = (),
    refresh_s: int | None = None,
) -> str:
    """`links` are the navigation bar's, as (text, href). Every row given is listed."""
    return fill("listings.html", title=title, listings=listings, links=links, refresh_s=refresh_s)
