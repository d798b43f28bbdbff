"""What the service refuses, and how it says so."""

from cubek.core.errors import CubekError
from cubek.core.hardware import GIB
from cubek.core.problem import GemmProblem

MAX_BODY_BYTES = 2**20
MAX_PROBLEMS = 1000  # in one request
MAX_TRIALS = 1000
MAX_OPERATIONS = 2 * 10**14  # 8,192 tokens through the head of the largest open models is 4e13
MAX_OPERAND_BYTES = 32 * GIB  # tuning holds four copies
MAX_QUEUED = 10_000
MAX_MISSES = 100_000  # the least frequent make room for new ones
MAX_TRIES = 3
MAX_CALLS = 2**53  # a client that reads JSON numbers as doubles still gets them exactly


class RefusedError(CubekError):
    """A request that is not carried out. `status` is HTTP's."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def oversize(problem: GemmProblem) -> str:
    """The limit that `problem` passes, in words; empty if none."""
    if problem.operations > MAX_OPERATIONS:
        return (
            f"{problem} takes {problem.operations:.2g} operations, and the limit on problem size "
            f"is {MAX_OPERATIONS:.0e}"
        )
    if problem.operand_bytes > MAX_OPERAND_BYTES:
        return (
            f"{problem} has {problem.operand_bytes / GIB:,.1f} GiB of operands, and the limit on "
            f"problem size is {MAX_OPERAND_BYTES // GIB} GiB"
        )
    return ""
