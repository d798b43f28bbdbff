"""A column-major BLAS call, restated as the torch call that makes it."""

import reprlib
from dataclasses import dataclass, replace
from math import gcd

from cubek.core.errors import InputError
from cubek.core.fields import FULL_ALIGN_BYTES
from cubek.core.problem import Problem
from cubek.core.types import INPUT_DTYPES, OUTPUT_DTYPES, parse_dtype
from cubek.ops.matmul.problem import MatmulProblem
from cubek.workloads.reading import UnsupportedError


@dataclass(frozen=True)
class BlasOperand:
    dtype: str  # as the tool spells it
    transpose: str
    lead: int = 0  # in elements, as the stride is; 0 where the tool does not say
    batch_stride: int | None = None

    @property
    def layout(self) -> str:
        """That of the torch operand in the same memory."""
        if self.transpose.upper() not in ("N", "T", "C"):
            raise InputError(f"a transpose is {reprlib.repr(self.transpose)}; use N or T")
        return "row" if self.transpose.upper() == "N" else "col"


@dataclass(frozen=True)
class BlasCall:
    """In BLAS's own terms, where the output is m x n and column-major."""

    m: int
    n: int
    k: int
    a: BlasOperand
    b: BlasOperand
    out_dtype: str
    batch: int = 1
    precision: str = "ieee"
    epilogue: str = "none"
    scaling: str = "none"

    def problem(self) -> MatmulProblem:
        """Torch gets a row-major output by asking for its transpose: it swaps the operands."""
        left, right = self.b, self.a
        dtype = foreign_dtype(left.dtype)
        if foreign_dtype(right.dtype) != dtype:
            raise UnsupportedError("operands of two dtypes are not tuned")
        problem = MatmulProblem(
            self.n, self.m, self.k, dtype, batch=self.batch,
            out_dtype=foreign_dtype(self.out_dtype, OUTPUT_DTYPES),
            a_layout=left.layout, b_layout=right.layout,
            precision=self.precision, epilogue=self.epilogue, scaling=self.scaling,
        )  # fmt: skip
        check_servable(problem)
        shares_right = right.batch_stride == 0 and problem.a_layout == "row"
        if shares_right and left.batch_stride == problem.m * (left.lead or problem.k):
            problem = replace(problem, m=problem.m * problem.batch, batch=1)
        return replace(problem, align_bytes=_align_bytes(problem, left, right))


def foreign_dtype(name: str, allowed: tuple[str, ...] = INPUT_DTYPES) -> str:
    """Our name for torch's `Half`, or for BLAS's `f16_r`."""
    plain = name.strip().lower().removeprefix("torch.").removesuffix("_r")
    try:
        return parse_dtype(plain, allowed)
    except InputError:
        role = "outputs" if allowed == OUTPUT_DTYPES else "inputs"
        raise UnsupportedError(
            f"{role} of dtype {reprlib.repr(name)} are not tuned, only {', '.join(allowed)}"
        ) from None


def check_servable(problem: Problem) -> None:
    if (product := problem.product) and (refusal := product.impossibility()):
        raise UnsupportedError(f"{product.dtype} into {product.out_dtype} is not tuned: {refusal}")


def _align_bytes(problem: MatmulProblem, left: BlasOperand, right: BlasOperand) -> int:
    """Below 16 only for a view whose strides are less aligned than a new tensor's."""
    align_bytes = FULL_ALIGN_BYTES
    for operand, run, size in (
        (left, problem.a_run, problem.m * problem.k),
        (right, problem.b_run, problem.k * problem.n),
    ):
        lead = operand.lead if size > run else 0  # a single row has no next one
        step = (operand.batch_stride or 0) if problem.batch > 1 else 0
        actual = problem.run_align_bytes(gcd(run, lead, step))
        if actual < problem.run_align_bytes(run):
            align_bytes = min(align_bytes, actual)
    return align_bytes
