"""Timing rivals side by side, so that a clock that drifts treats them alike."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import count

from cubek.core.result import Timing

Sampler = Callable[[], float]  # each call measures once, in microseconds a launch

_DEVIATION_PER_MAD = 1.4826  # for normal noise
_CLEAR_LOSS = 1.3  # times the leader's, in two samples
_HOPELESS = 3.0  # in one
_LONG_SAMPLE_US = 1e4  # so long that a clock's jitter averages out
_YARDSTICK_SHARE = 0.2


class Yardstick:
    """The vendor's side of trials. Long samples are used again, or they would take most of a sweep.

    A new one is taken once that would use up only a fifth of the time, so drift is still followed.
    """

    def __init__(self, sampler: Sampler, clock_s: Callable[[], float] = time.perf_counter) -> None:
        self._sampler, self._clock_s = sampler, clock_s
        self._latest: deque[float] = deque(maxlen=3)
        self._due_s = 0.0

    def __call__(self) -> float:
        if (start := self._clock_s()) >= self._due_s:
            if (sample_us := self._sampler()) < _LONG_SAMPLE_US:
                return sample_us
            self._latest.append(sample_us)
            self._due_s = start + sample_us / 1e6 / _YARDSTICK_SHARE
        return statistics.median_low(self._latest)


def rounds(samplers: Sequence[Sampler]) -> Iterator[list[float]]:
    """One sample of each, without end. The order turns and reverses, so none always goes first."""
    size = len(samplers)
    for number in count():
        order = [(number // 2 + place) % size for place in range(size)]
        samples = {index: samplers[index]() for index in order[:: -1 if number % 2 else 1]}
        yield [samples[index] for index in range(size)]


def is_clear_loser(pairs: Sequence[Sequence[float]], leader: float | None) -> bool:
    """Whether (candidate, vendor) samples already rule out catching a `leader` relative time."""
    best = min(ours / vendor for ours, vendor in pairs)
    return leader is not None and best > leader * (_HOPELESS if len(pairs) == 1 else _CLEAR_LOSS)


def _rounded(time_us: float) -> float:
    return float(f"{time_us:.5g}")


def summarize(table: Sequence[Sequence[float]], host_us: Sequence[float]) -> list[Timing]:
    """A timing for each column of `table`, whose rows are rounds.

    What a whole round gained or lost is the clock's doing, and is taken out first.
    """
    typical = [statistics.median(column) for column in zip(*table, strict=True)]
    steady = []
    for row in table:
        pace = statistics.median(s / usual for s, usual in zip(row, typical, strict=True))
        # With one or two rivals, the clock cannot be told from their own noise.
        steady.append([sample / pace for sample in row] if len(row) > 2 else list(row))
    timings = []
    for column, host in zip(zip(*steady, strict=True), host_us, strict=True):
        middle = statistics.median(column)
        spread = _DEVIATION_PER_MAD * statistics.median(abs(sample - middle) for sample in column)
        timings.append(Timing(_rounded(middle), _rounded(spread), _rounded(host)))
    return timings
