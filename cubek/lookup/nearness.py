"""Which problems may borrow each other's winners, and how near they are."""

import math
from collections.abc import Hashable

from cubek.core.conv import ConvProblem
from cubek.core.problem import Problem


def family(problem: Problem) -> Hashable:
    """What two problems must share for one's winner to say anything about the other."""
    shared = (problem.op, problem.dtype, problem.out_dtype, problem.precision, problem.epilogue)
    if isinstance(problem, ConvProblem):
        window = (problem.weight[2:], problem.stride, problem.dilation)
        grouping = (problem.groups > 1, problem.is_depthwise)
        return (*shared, problem.pass_, problem.layouts, window, grouping)
    return (*shared, problem.scaling, problem.a_layout, problem.b_layout)


def _sizes(problem: Problem) -> tuple[int, ...]:
    if isinstance(problem, ConvProblem):
        return (*problem.input, problem.weight[0])
    return problem.m, problem.n, problem.k, problem.batch


def size_ratios(one: Problem, other: Problem) -> list[float]:
    """The larger over the smaller, for each size of two problems of one family."""
    return [max(pair) / min(pair) for pair in zip(_sizes(one), _sizes(other), strict=True)]


def _align_bytes(problem: Problem) -> int:
    return min(problem.gemm.a_align_bytes, problem.gemm.b_align_bytes)


def distance(one: Problem, other: Problem) -> float:
    """Doublings of size, and half as much for each of alignment."""
    alignment = math.log2(_align_bytes(one) / _align_bytes(other))
    return math.hypot(*map(math.log2, size_ratios(one, other)), alignment / 2)
