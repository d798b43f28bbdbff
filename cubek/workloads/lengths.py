"""What a capture's problems stand for: sizes that vary, and lengths that it has yet to meet."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from cubek.core.problem import GemmProblem, Problem
from cubek.lookup.borrowing import BORROW_RATIO
from cubek.workloads.ranges import ShapeRange, Span
from cubek.workloads.spelling import spellings
from cubek.workloads.work import Work, merge

_ANY_SIZE = 16  # as aligned as a size can be, so that no other field is reset
_OWN_ENTRY_SHARE = 1 / 3  # a size with more of its range's calls is tuned as it is


def line_of(problem: Problem, axis: int = 0) -> Problem:
    """What is the same for problems that differ in one extent, as one layer's do in length."""
    if not (product := problem.product):
        return problem
    sizes = product.extents
    return product.with_extents((*sizes[:axis], _ANY_SIZE, *sizes[axis + 1 :]))


def _lines(problems: Iterable[Problem], axis: int) -> Iterator[list[GemmProblem]]:
    """Each in order of size."""
    lines, ops = defaultdict(list), spellings()
    for problem in problems:
        if problem.product and axis < len(ops[problem.op].ranged):
            lines[line_of(problem, axis)].append(problem.product)
    return (sorted(line, key=lambda each: each.extents) for line in lines.values())


def fold(calls: Mapping[Any, int]) -> list[Work]:
    """Problems that differ in one size become a range, whose points get the calls nearest them."""
    ops, left = spellings(), dict(calls)
    folded: dict[Problem, list[Work]] = {}
    for axis in range(max(len(each.ranged) for each in ops.values())):
        for line in _lines(left, axis):
            # Layers differ in the other sizes too, so it takes more to show that one varies.
            if len(line) < ops[line[0].op].varies_from * (2 if axis else 1):
                continue
            span = Span(line[0].extents[axis], line[-1].extents[axis])
            shapes, weights = (
                ShapeRange(line[-1], ((axis, span),)),
                dict.fromkeys(span.first_points(), 0),
            )
            most = _OWN_ENTRY_SHARE * sum(calls[problem] for problem in line)
            for problem in line:
                if (size := problem.extents[axis]) in weights or calls[problem] <= most:
                    weights[span.nearest_point(size)] += left.pop(problem)
            folded[line[0]] = [
                Work(shapes.at({axis: size}), max(count, 1), ranges=(shapes,))
                for size, count in weights.items()
            ]
    own = {problem: [Work(problem, count)] for problem, count in left.items()} | folded
    return [work for problem in calls for work in own.get(problem, ())]


def unmet_lengths(works: Iterable[Work]) -> list[GemmProblem]:
    """Longer calls of the same layers, close enough to lend to all between. The busiest are first.

    A lead over torch at one length says little about another, so they are raced and not assumed.
    """
    ops, calls = spellings(), {work.problem: work.calls for work in merge(works)}

    def work_of(line: list[GemmProblem]) -> int:
        return sum(calls[problem] * problem.operations for problem in line)

    found = []
    for line in sorted(_lines(calls, 0), key=work_of, reverse=True):
        if not (long := ops[line[0].op].long_length(line[0])):
            continue
        lengths = [problem.extents[0] for problem in line]
        goal = max(long, lengths[-1] + 1) if lengths[-1] <= 2 * long else 0
        # Halfway to the next captured length is near enough.
        ends = [*(length / BORROW_RATIO / 2 for length in lengths[1:]), goal]
        for problem, length, end in zip(line, lengths, ends, strict=True):
            while length < end:
                found.append(problem.with_length(length := length * BORROW_RATIO))
    return found
