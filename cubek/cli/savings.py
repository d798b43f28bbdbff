"""What a sweep's winners would save the program whose call counts it was given."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

from cubek.core.codec import Json
from cubek.core.result import Result
from cubek.workloads.work import Work

_SLACK = 1.25  # a program that is all products may take a little less than their races predict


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
            f"on {self.device}, expect to {verb} {_duration(abs(self.saved_us))}: "
            f"{abs(self.share):.0%} of the {_duration(self.vendor_us)} that "
            f"{self.calls:,} {'call takes' if self.calls == 1 else 'calls take'} untuned"
        )
        if self.captured_us and self.captured_share is not None:
            text += (
                f", and {abs(self.captured_share):.0%} of the {_duration(self.captured_us)} that "
                "the captured program ran from its first call to its last"
            )
        if self.untimed_calls:
            text += f"; {self.untimed_calls:,} more calls were not timed"
        return text


def _duration(time_us: float) -> str:
    for unit, size in (("s", 1e6), ("ms", 1e3)):
        if time_us >= size:
            return f"{time_us / size:,.1f} {unit}"
    return f"{time_us:.1f} us"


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
