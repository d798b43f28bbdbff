"""Any operation that can be tuned."""

from typing import Any, cast

from cubek.core.codec import decode
from cubek.core.conv import ConvProblem
from cubek.core.kernel import KernelProblem
from cubek.core.matmul import MatmulProblem

GemmProblem = MatmulProblem | ConvProblem  # those that come down to a product, which we can plan
Problem = MatmulProblem | ConvProblem | KernelProblem

OPS = (MatmulProblem.op, ConvProblem.op)
ALL_OPS = (*OPS, KernelProblem.op)


def problem_from_json(data: Any) -> Problem:
    return cast(Problem, decode(cast(Any, Problem), data))
