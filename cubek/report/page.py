"""Whole HTML pages that need nothing from outside: the report, and plain listings in its look."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol

from cubek.core.hardware import Hardware
from cubek.core.problem import Problem
from cubek.core.toolchain import Toolchain
from cubek.core.trial import Trial
from cubek.core.usage import Usage
from cubek.lookup.table import Table
from cubek.report import refusals, searches
from cubek.report.savings import Gain, gains
from cubek.report.speed_charts import MAX_ROOFLINES, histogram, rooflines
from cubek.report.standings import StaleMark, Standing, Summary, is_real, spread, summarize
from cubek.report.templating import fill, require_extra
from cubek.report.win_map import MAX_MAPS, win_maps

MAX_DEVICES = 8  # with a section of their own
MAX_LISTED = 200
MAX_GAINS = 12

_UNFOLDED = 10  # rows at each end of a long list
_MAX_TOOLCHAINS = 4


class TrialSource(Protocol):
    def trials(self, device: str, problem: Problem, toolchain: Toolchain) -> list[Trial]: ...

    def usages(self) -> list[Usage]: ...


@dataclass(frozen=True)
class DeviceResults:
    anchor: str  # an id is the user's text, and may not suit a link
    hardware: Hardware
    standings: Sequence[Standing]
    summary: Summary

    @property
    def is_real(self) -> bool:
        return is_real(self.hardware)


@dataclass(frozen=True)
class Row:
    standing: Standing
    marks: Sequence[str]
    bar_percent: float  # of the cell, from its middle; negative for a loss
    folded: bool


def by_device(table: Table, stale: StaleMark | None) -> list[DeviceResults]:
    """Real devices first, and of those the one with the most results."""
    devices = []
    for index, (device, entries) in enumerate(groupby(table.entries, lambda entry: entry.device)):
        hardware, standings = table.devices[device], list(map(Standing, entries))
        summary = summarize(hardware, standings, stale)
        devices.append(DeviceResults(f"device-{index + 1}", hardware, standings, summary))
    return sorted(devices, key=lambda each: (not each.is_real, -len(each.standings)))


def time_saved(table: Table, source: TrialSource | None, stale: StaleMark | None) -> list[Gain]:
    """Torch serves a stale entry, and a simulated device's times rank nothing."""
    real = (each for each in table.entries if is_real(table.devices[each.device]))
    usages = source.usages() if source else []
    return gains([each for each in real if not (stale and stale(each))], usages) if usages else []


def _rows(device: DeviceResults, stale: StaleMark | None) -> list[Row]:
    if device.is_real:
        listed = sorted(device.standings, key=lambda each: -(each.own_speedup or 0))
        if len(listed) > MAX_LISTED:
            # Those with no kernel of ours come last, and must not crowd out the losses.
            raced = [each for each in listed if each.own]
            unraced = listed[len(raced) :][: max(_UNFOLDED // 2, MAX_LISTED - len(raced))]
            cut = len(raced) + len(unraced) - MAX_LISTED
            listed = [*raced[: MAX_LISTED // 2], *raced[MAX_LISTED // 2 + cut :], *unraced]
    else:
        listed = spread(device.standings, MAX_LISTED)
    doublings = [min(max(math.log2(each.own_speedup or 1), -3), 3) for each in listed]
    widest = max(0.5, *map(abs, doublings))
    folded = range(_UNFOLDED, len(listed) - _UNFOLDED) if len(listed) > 3 * _UNFOLDED else ()
    return [
        Row(each, each.marks(stale), round(50 * doubling / widest, 1), index in folded)
        for index, (each, doubling) in enumerate(zip(listed, doublings, strict=True))
    ]


def _searches(device: DeviceResults, source: TrialSource | None) -> list[searches.Search]:
    if source is None:
        return []
    results = (each.result for each in spread(device.standings, searches.MAX_SEARCHES))
    read = (
        searches.Search(each.problem, source.trials(each.device, each.problem, each.toolchain))
        for each in results
    )
    return [search for search in read if search.trials]


def _section(
    device: DeviceResults, source: TrialSource | None, stale: StaleMark | None
) -> dict[str, object]:
    hardware, standings, name = device.hardware, device.standings, device.anchor
    # Times that rank nothing are drawn nowhere.
    fair = [each for each in standings if not each.result.contended] if device.is_real else []
    read = _searches(device, source)
    undisturbed = {each.result.problem for each in fair}
    timed = [search for search in read if search.problem in undisturbed and search.speedups()]
    long = [search for search in timed if len(search.trials) >= searches.FEWEST_TRIALS]
    operations = groupby(standings, lambda each: each.result.problem.op)
    toolchains = Counter(each.result.toolchain for each in standings)
    return {
        "device": device,
        "operations": {op: summarize(hardware, list(group)) for op, group in operations},
        "toolchains": toolchains.most_common(_MAX_TOOLCHAINS),
        "more_toolchains": max(0, len(toolchains) - _MAX_TOOLCHAINS),
        "rows": _rows(device, stale),
        "histogram": histogram(f"{name}-all", fair) if len(fair) > 3 * _UNFOLDED else None,
        "rooflines": rooflines(f"{name}-roofline", hardware, fair),
        "maps": win_maps(f"{name}-map", fair),
        "searches": len(read),
        "long_searches": len(long),
        "short_searches": len(timed) - len(long),
        "progress": searches.progress_charts(f"{name}-search", long),
        "settling": searches.median_settling(long),
        "outcomes": Counter(x.state for search in read for x in search.trials).most_common(),
        "failures": refusals.failures(read),
        "planning": refusals.plan_again(hardware, [each.result for each in standings]),
    }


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
        sections=[_section(device, trials, stale) for device in devices[:MAX_DEVICES]],
        gains=time_saved(table, trials, stale),
        max_gains=MAX_GAINS,
        fewest_trials=searches.FEWEST_TRIALS,
        has_trials=trials is not None,
        progress_key=searches.PROGRESS_KEY,
        max_failures=refusals.MAX_FAILURES,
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
