"""What borrowing costs, measured by leaving each of a table's own problems out in turn."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from cubek.core.hardware import Hardware
from cubek.core.result import Result
from cubek.core.tiling import ceil_div
from cubek.lookup.borrowing import Neighbourhoods, borrow

_MOST_LEFT_OUT = 2000  # an even sample of a larger table says as much, and keeps exports quick


@dataclass(frozen=True, kw_only=True)
class Loss:
    """The cost of what a problem would be lent, over that of its own winner."""

    geomean: float | None  # of the measured ones
    worst: float | None
    measured: int  # what they would be lent ran in their race
    unmeasured: int  # it did not
    isolated: int  # nothing is near enough to lend to them


def measure_loss(hardware: Hardware, entries: Sequence[Result], near: Neighbourhoods) -> Loss:
    ratios, unmeasured, isolated = [], 0, 0
    for entry in entries[:: ceil_div(len(entries), _MOST_LEFT_OUT) or 1]:
        loan = borrow(entry.problem, hardware, near.around(entry.problem))
        if loan is None:
            isolated += 1
        elif timing := entry.timing_of(loan.blueprint):
            ratios.append(max(1.0, timing.cost_us(False) / entry.best_us))
        else:
            unmeasured += 1
    return Loss(
        geomean=round(statistics.geometric_mean(ratios), 4) if ratios else None,
        worst=round(max(ratios), 4) if ratios else None,
        measured=len(ratios),
        unmeasured=unmeasured,
        isolated=isolated,
    )
