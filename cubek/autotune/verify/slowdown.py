"""Telling a slowdown from noise, given a stored race and a new one of the same problem.

Two runs share neither clock nor load. So the leader's time is held against the rival that raced
beside it both times, and against its own old time, and must have grown by both measures.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto

from cubek.core.result import NOISE_FLOOR, Result, Timing


@dataclass(frozen=True)
class Allowance:
    """Factors by which two runs differ although each looks steady."""

    rivals: float  # in the ratio of two kernels
    machine: float  # in all times alike


# A CPU shares caches with neighbours that it cannot see, each process places its operands anew,
# and a busy sibling thread halves a core. A GPU's graph replays move only with its clock.
ALLOWANCES = {"cpu": Allowance(1.25, 2.0), "gpu": Allowance(1 + NOISE_FLOOR, 1.3)}


class Reading(Enum):
    STEADY = auto()
    SUSPECT = auto()  # slower, but spread or contention could explain it
    SLOWER = auto()


def _own(result: Result) -> Timing | None:
    own = result.own(captured=True)
    return own.timing if own else None


def _we_lead(result: Result) -> bool:
    own = _own(result)
    return own is not None and (result.no_vendor or own.time_us < result.vendor.time_us)


def leading(result: Result) -> Timing:
    """The fastest that may serve. The winner would not do: a wide spread alone changes it."""
    return (_own(result) if _we_lead(result) else None) or result.vendor


def read(old: Result, new: Result, tolerance: float, allowance: Allowance) -> Reading:
    """Whether `new` is slower than `old` by over `tolerance`. They share a timing method."""
    then, now = leading(old), leading(new)
    spread_us = math.hypot(then.spread_us, now.spread_us)
    tolerated_us = then.time_us * (1 + tolerance)

    # Past what a clock explains, it is no excuse that the rival slowed too. Another process is.
    excess_us = now.time_us - tolerated_us * allowance.machine
    if excess_us > spread_us and not new.contended:
        return Reading.SLOWER
    suspect = excess_us > 0

    rival_then, rival_now = (old.vendor, new.vendor) if _we_lead(old) else (_own(old), _own(new))
    if rival_then and rival_now:
        # A rival that sped up may just be better, which is no slowdown of the leader.
        pace = max(1.0, rival_now.time_us / rival_then.time_us)
        margin = allowance.machine if old.contended or new.contended else allowance.rivals
        excess_us = now.time_us - tolerated_us * pace * margin
        doubt = math.hypot(*(rival.spread_us / rival.time_us for rival in (rival_then, rival_now)))
        if excess_us > math.hypot(spread_us, then.time_us * pace * doubt):
            return Reading.SLOWER
        suspect |= now.time_us > tolerated_us * pace * allowance.rivals
    return Reading.SUSPECT if suspect else Reading.STEADY
