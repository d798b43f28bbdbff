"""Any operation that can be tuned."""

from typing import Any, cast

from cubek.core.codec import decode
from cubek.core.conv import ConvProblem
from cubek.core.matmul import MatmulProblem

Problem = MatmulProblem | ConvProblem

OPS = (MatmulProblem.op, ConvProblem.op)


def problem_from_json(data: Any) -> Problem:
    return cast(Problem, decode(cast(Any, Problem), data))
