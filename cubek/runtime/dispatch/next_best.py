"""What serves a weight that is laid out ahead, where the table names no kernel of ours.

Torch needs such a weight in an order of its own, so it serves only where it plainly won.
"""

from contextlib import suppress
from functools import lru_cache

from cubek.core.blueprint import Blueprint
from cubek.core.errors import Refusal
from cubek.core.problem import GemmProblem
from cubek.core.result import Result
from cubek.core.tiling import next_power_of_two
from cubek.kernels import selection
from cubek.kernels.device import Device

_LONGEST = 512  # rows, past which an estimate picks the same blueprint


def next_best(device: Device, problem: GemmProblem, entry: Result | None) -> Blueprint:
    """Our best in the entry's race, or else by estimate. Raises a Refusal if we have none."""
    if entry and (own := entry.own(deterministic=True)):
        with suppress(Refusal):
            return selection.force(device, problem, own.blueprint)
    # By doublings, which bounds the compiles.
    length = min(next_power_of_two(problem.extents[0]), _LONGEST)
    return _estimated(device, problem.with_length(length))


@lru_cache(maxsize=1024)
def _estimated(device: Device, problem: GemmProblem) -> Blueprint:
    return selection.infer(device, problem, f"{problem.op}_auto")
