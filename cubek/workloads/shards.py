"""Dealing a workload out to several machines, which need not talk to each other."""

import heapq
import re
import reprlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from cubek.core.codec import canonical_key
from cubek.core.errors import InputError
from cubek.workloads.work import Work

# A problem's compiles and checks take about as long as timing this many operations does.
_FIXED_OPERATIONS = 10**10


def parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise InputError(
            f"--shard is {reprlib.repr(text)}; give i/n with i from 1 to n, as in 1/4 to 4/4"
        )
    return int(found[1]), int(found[2])


def shard(works: Sequence[Work], number: int, count: int) -> list[Work]:
    """Share `number` of `count`, of about equal cost, whatever order `works` come in.

    A range stays whole, since its points are timed against each other.
    """
    units: dict[str, list[Work]] = defaultdict(list)
    for work in works:
        for key in [str(each) for each in work.ranges] or [canonical_key(work.problem)]:
            units[key].append(work)
    costs = {
        key: sum(_FIXED_OPERATIONS + work.problem.operations for work in members)
        for key, members in units.items()
    }
    loads = [(0, each) for each in range(1, min(count, len(units)) + 1)]
    mine = set()
    for key in sorted(units, key=lambda key: (-costs[key], key)):
        load, taker = loads[0]
        heapq.heapreplace(loads, (load + costs[key], taker))
        if taker == number:
            mine.add(key)
    taken = {work.problem for key in mine for work in units[key]}
    return [
        replace(work, ranges=tuple(each for each in work.ranges if str(each) in mine))
        for work in works
        if work.problem in taken
    ]
