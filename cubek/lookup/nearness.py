"""Which problems may borrow each other's winners, and how near they are."""

import math
from collections.abc import Hashable

from cubek.core.conv import ConvProblem
from cubek.core.kernel import KernelProblem
from cubek.core.matmul import MatmulProblem
from cubek.core.problem import Problem

Point = tuple[float, ...]

# What halving an operand's alignment counts for, in doublings of size. On a GPU it narrows every
# load of a matmul. A convolution's operands are repacked, and a CPU loads from any address.
_GPU_MATMUL_ALIGNMENT = 4.0
_OTHER_ALIGNMENT = 0.05
_ODD_SIZE = 1.0  # Triton compiles a user's kernel apart for sizes that 16 does not divide


def family(problem: Problem) -> Hashable:
    """What two problems must share for one's winner to say anything about the other."""
    if isinstance(problem, KernelProblem):
        return problem.op, problem.name, problem.keys, problem.traits
    shared = (problem.op, problem.dtype, problem.out_dtype, problem.precision, problem.epilogue)
    if isinstance(problem, ConvProblem):
        window = (problem.weight[2:], problem.stride, problem.dilation)
        grouping = (problem.groups > 1, problem.is_depthwise)
        return (*shared, problem.pass_, problem.layouts, window, grouping)
    return (*shared, problem.scaling, problem.a_layout, problem.b_layout)


def sizes(problem: Problem) -> tuple[int, ...]:
    if isinstance(problem, KernelProblem):
        return problem.sizes or (1,)
    if isinstance(problem, ConvProblem):
        return (*problem.input, problem.weight[0])
    return problem.m, problem.n, problem.k, problem.batch


def size_ratio(one: Problem, other: Problem) -> float:
    """The largest factor by which two problems of one family differ in any size."""
    return max(max(pair) / min(pair) for pair in zip(sizes(one), sizes(other), strict=True))


def point(problem: Problem, device_kind: str) -> Point:
    """Where a problem lies in its family. One unit is a doubling of one size."""
    if isinstance(problem, KernelProblem):
        own = sizes(problem)
        return (*map(math.log2, own), *(_ODD_SIZE * bool(size % 16) for size in own))
    narrows = device_kind == "gpu" and isinstance(problem, MatmulProblem)
    weight, gemm = _GPU_MATMUL_ALIGNMENT if narrows else _OTHER_ALIGNMENT, problem.gemm
    return (
        *map(math.log2, sizes(problem)),
        weight * math.log2(gemm.a_align_bytes),
        weight * math.log2(gemm.b_align_bytes),
    )
