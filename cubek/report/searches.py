"""What the stored trials say of how soon each search found its best."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from cubek.core.problem import Problem
from cubek.core.result import NOISE_FLOOR
from cubek.core.trial import State, Trial
from cubek.core.wording import ratio
from cubek.report.canvas import BAD, INK, OURS, VENDOR, Chart, Point, Symbol, canvas
from cubek.report.standings import bounded, spread

MAX_SEARCHES = 48  # whose trials are read
MAX_PLOTTED_SEARCHES = 6
FEWEST_TRIALS = 8  # these go by the estimate, so fewer show nothing of a search

_MAX_DOTS = 80

PROGRESS_KEY = (
    (Symbol(OURS, "stroke"), "best so far"),
    (Symbol(VENDOR), "one trial"),
    (Symbol(BAD, "cross"), "refused or failed"),
    (Symbol(INK, "stroke"), "vendor"),
)


@dataclass(frozen=True)
class Search:
    problem: Problem
    trials: Sequence[Trial]  # in the order tried

    def speedups(self) -> dict[int, float]:
        """By the trial's number, from 1."""
        return {
            number: 1 / bounded(trial.relative_time)
            for number, trial in enumerate(self.trials, 1)
            if trial.state == State.OK and trial.samples_us and not trial.contended
        }

    def failed(self) -> dict[int, Trial]:
        passed = (State.OK, State.DUPLICATE)
        return {n: trial for n, trial in enumerate(self.trials, 1) if trial.state not in passed}


def _settled_at(speedups: dict[int, float]) -> int:
    """The first trial within the noise of the best."""
    enough = max(speedups.values()) / (1 + NOISE_FLOOR)
    return next(number for number, speedup in speedups.items() if speedup >= enough)


def median_settling(searches: Sequence[Search]) -> int | None:
    numbers = [_settled_at(speedups) for search in searches if (speedups := search.speedups())]
    return statistics.median_high(numbers) if numbers else None


def progress_charts(name: str, searches: Sequence[Search]) -> list[Chart]:
    timed = spread(searches, MAX_PLOTTED_SEARCHES)
    return [_progress(f"{name}-{index}", search) for index, search in enumerate(timed)]


def _progress(name: str, search: Search) -> Chart:
    speedups, last = search.speedups(), len(search.trials)
    best = max(speedups.values())
    # From the end, so that each new best keeps the first trial that reached it.
    records = dict(reversed(list(zip(accumulate(speedups.values(), max), speedups, strict=True))))
    heights = sorted(records)
    timed = [Point(number, speedup) for number, speedup in speedups.items()]
    failed = [Point(number, 0) for number in search.failed()]
    with canvas(name, 250, 150, 38) as chart:
        chart.axes.axhline(1, color=INK, linewidth=0.8)
        chart.dots(spread(timed, _MAX_DOTS), Symbol(VENDOR), 9)
        chart.dots(spread(failed, _MAX_DOTS), Symbol(BAD, "cross"), 22)
        steps = [*(records[height] for height in heights), last + 0.5]
        chart.axes.step(steps, [*heights, best], where="post", color=OURS, linewidth=1.8, zorder=4)
        chart.axes.set(xlabel="trials", ylabel="speed-up", xlim=(0, last + 1))
        chart.axes.set_ylim(0, math.ceil(max(best, 1) * 11) / 10)
        chart.axes.locator_params("x", integer=True, nbins=5)
        chart.axes.locator_params("y", nbins=4, steps=[1, 2, 5, 10])
        svg = chart.svg("The best speed-up so far against trials")
    note = f"{ratio(best)} at trial {records[best]:,} of {last:,}"
    return Chart(svg, str(search.problem), note)
