"""The points nearest to a target, found without visiting them all. SciPy's is not at hand here."""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from cubek.core.problem import Point

_LEAF_POINTS = 16
_SAMPLED_POINTS = 16  # enough to tell which axis is the widest


class _Fork(NamedTuple):
    axis: int
    cut: float
    below: "_Node"
    above: "_Node"


_Node = _Fork | list[int]


class KdTree:
    def __init__(self, points: Sequence[Point]) -> None:
        self._points = points
        self._root = self._grow(list(range(len(points))), list(zip(*points, strict=True)))

    def _grow(self, members: list[int], columns: list[tuple[float, ...]]) -> _Node:
        if len(members) <= _LEAF_POINTS:
            return members
        sample = map(self._points.__getitem__, members[:: len(members) // _SAMPLED_POINTS])
        widths = [max(values) - min(values) for values in zip(*sample, strict=True)]
        axis, half = widths.index(max(widths)), len(members) // 2
        members.sort(key=columns[axis].__getitem__)
        halves = (self._grow(part, columns) for part in (members[:half], members[half:]))
        return _Fork(axis, columns[axis][members[half]], *halves)

    def nearest(self, target: Point, max_leaves: int) -> Iterator[tuple[float, int]]:
        """Distances and indices, nearest first, among the `max_leaves` nearest leaves.

        The limit matters where the target is far from everything, and all leaves look alike.
        """
        found: list[tuple[float, int]] = []
        ties = count()
        # Each branch waits with how far the target lies outside it, along each axis.
        branches = [(0.0, next(ties), self._root, (0.0,) * len(target))]
        while branches and max_leaves:
            least, _, node, gaps = heapq.heappop(branches)
            while found and found[0][0] < least:
                yield heapq.heappop(found)
            while isinstance(node, _Fork):
                axis, gap = node.axis, target[node.axis] - node.cut
                node, far = (node.below, node.above) if gap < 0 else (node.above, node.below)
                wider = (*gaps[:axis], abs(gap), *gaps[axis + 1 :])
                heapq.heappush(branches, (math.hypot(*wider), next(ties), far, wider))
            for index in node:
                heapq.heappush(found, (math.dist(target, self._points[index]), index))
            max_leaves -= 1
        yield from sorted(found)
