"""What a sweep's winners would save the program whose call counts it was given."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from heapq import nlargest
from pathlib import PurePath

from cubek.core.codec import Json
from cubek.core.problem import Problem
from cubek.core.result import Result
from cubek.core.usage import Usage
from cubek.core.wording import duration
from cubek.workloads.work import Work

_SLACK = 1.25  # a program that is all products may take a little less than their races predict
_DEAREST = 4


@dataclass(frozen=True)
class Saving:
    """On one device. Times are those of an eager call, times the calls."""

    device: str
    problems: int
    calls: int
    untimed_calls: int  # of problems with no result
    vendor_us: float
    saved_us: float
    captured_us: int | None  # the program's own time, where the calls are all from captures

    @property
    def is_of_a_program(self) -> bool:
        """A plain list of shapes has one call of each."""
        return self.captured_us is not None or self.calls > self.problems

    @property
    def share(self) -> float:
        return self.saved_us / self.vendor_us

    @property
    def captured_share(self) -> float | None:
        """None also where the calls alone take longer here: the capture ran on something else."""
        if self.captured_us is None or self.vendor_us > _SLACK * self.captured_us:
            return None
        return min(1.0, self.saved_us / self.captured_us)

    def to_json(self) -> Json:
        return asdict(self) | {"share": self.share, "captured_share": self.captured_share}

    def __str__(self) -> str:
        verb = "save" if self.saved_us >= 0 else "lose"
        text = (
            f"on {self.device}, expect to {verb} {duration(abs(self.saved_us))}: "
            f"{abs(self.share):.0%} of the {duration(self.vendor_us)} that "
            f"{self.calls:,} {'call takes' if self.calls == 1 else 'calls take'} untuned"
        )
        if self.captured_us and self.captured_share is not None:
            text += (
                f", and {abs(self.captured_share):.0%} of the {duration(self.captured_us)} that "
                "the captured program ran from its first call to its last"
            )
        if self.untimed_calls:
            text += f"; {self.untimed_calls:,} more calls were not timed"
        return text


def savings(
    results: Iterable[Result], works: Sequence[Work], captured_us: int | None
) -> list[Saving]:
    """A range's points are no calls of a program's, unless a capture has counted them."""
    calls = {work.problem: work.calls for work in works if captured_us or not work.ranges}
    by_device: dict[str, list[Result]] = {}
    for result in results:
        if result.problem in calls:
            by_device.setdefault(result.device, []).append(result)
    found = []
    for device, timed in by_device.items():
        count = sum(calls[each.problem] for each in timed)
        vendor_us = sum(calls[each.problem] * each.vendor.cost_us(False) for each in timed)
        served_us = sum(calls[each.problem] * each.winner().timing.cost_us(False) for each in timed)
        untimed = sum(calls.values()) - count
        saved_us = vendor_us - served_us
        found.append(Saving(device, len(timed), count, untimed, vendor_us, saved_us, captured_us))
    return found


@dataclass(frozen=True)
class Gain:
    """What one model or sweep file saves on one device."""

    title: str
    saving: Saving
    dearest: list[tuple[Problem, Saving]]  # the problems that take the most of torch's time


def gains(results: Sequence[Result], usages: Iterable[Usage]) -> list[Gain]:
    found = []
    for usage in usages:
        works = {work.problem: work for work in map(Work, usage.problems, usage.calls)}
        own = [each for each in results if each.problem in works]
        # A report may be passed on, so it shows no more of a path than tells files apart.
        title = "/".join(PurePath(usage.name).parts[-2:]).lstrip("/")
        for saving in savings(own, list(works.values()), usage.captured_us or None):
            parts = (
                (each.problem, savings([each], [works[each.problem]], None)[0])
                for each in own
                if each.device == saving.device
            )
            found.append(Gain(title, saving, nlargest(_DEAREST, parts, lambda x: x[1].vendor_us)))
    return found
