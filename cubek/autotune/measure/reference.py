"""The right answer, worked out in float64, and how far from it a right kernel may be."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from cubek.core.operation import part
from cubek.core.problem import GemmProblem
from cubek.core.types import TYPES

_ULP = TYPES["fp32"].roundoff
_TF32_ROUNDOFF = 2.0**-9  # of a product of two inputs, each cut to 10 bits
# Hopper's tensor cores sum fp8 products in 14 bits, and truncate. A kernel must move that sum
# into fp32 at least this often, unless the caller has asked for fast accumulation.
_FP8_SUM_ROUNDOFF = 2.0**-13
_FP8_RUN = 256
_FP8_STEP = 32  # the terms of one instruction
_STEEPEST_ACTIVATION = 1.13  # GELU's slope, at sqrt(2)


class Bound(NamedTuple):
    """One element may be off by `relative` times its own size, plus `absolute`."""

    relative: float
    absolute: float


EXACT = Bound(0.0, 0.0)


def epilogue_bound(problem: GemmProblem) -> Bound:
    """For exact sums: rounding the output, and a few fp32 roundings before it.

    The absolute part is for where a bias cancels the sum, or erf cancels 1.
    """
    return Bound(problem.out_type.roundoff + 8 * _ULP, 64 * _ULP)


def integer_bound(problem: GemmProblem) -> Bound:
    return epilogue_bound(problem) if problem.activation in ("gelu", "silu") else EXACT


def _sum_error(problem: GemmProblem) -> float:
    """K roundings of a sum of about sqrt(K), from standard normal inputs.

    They cancel where they go to nearest, and add up where tensor cores truncate.
    """
    k = problem.gemm.k
    if not problem.in_type.is_float:
        return 0.0
    error = _ULP * (64 + 16 * k + k * math.sqrt(k))
    if problem.precision == "tf32":
        error += _TF32_ROUNDOFF * 8 * math.sqrt(k)
    if problem.in_type.has_short_sums:
        # Each term is cut towards zero beside a running sum of up to 4 deviations; 4 more
        # deviations allow for how K such errors add.
        run = k if problem.precision == "fast" else min(k, _FP8_RUN)
        error += _FP8_SUM_ROUNDOFF * 16 * math.sqrt(run * k)
    if problem.precision == "fast":
        # Each step also cuts the running sum. That seldom changes sign, so these cuts add up.
        error += _FP8_SUM_ROUNDOFF * 2 * math.sqrt(k) * k / _FP8_STEP
    return error


def error_bound(problem: GemmProblem, gain: float = 1.0) -> Bound:
    """For random inputs whose products, once scaled, are `gain` times standard normal ones."""
    if not problem.out_type.is_float:
        return EXACT
    relative = _TF32_ROUNDOFF if problem.precision == "tf32" else 0.0
    absolute = gain * _sum_error(problem)
    if not problem.is_fused:  # the output is rounded, and so is the reference
        return Bound(relative + problem.out_type.roundoff + 2 * _ULP, absolute)
    last = epilogue_bound(problem)
    return Bound(relative + last.relative, _STEEPEST_ACTIVATION * absolute + last.absolute)


def activate(values: Tensor, activation: str) -> Tensor:
    match activation:
        case "relu":
            return values.clamp(min=0)
        case "gelu":
            return values * torch.erfc(values * -math.sqrt(0.5)) / 2
        case "silu":
            return values * torch.sigmoid(values)
    return values


class Check(Protocol):
    """What an operation's `check` module has, for a problem that comes down to a product."""

    def reference(self, problem: Any, dtype: torch.dtype, *operands: Tensor | None) -> Tensor:
        """The result in float64, rounded to `dtype` and laid out as `problem.result`."""

    def edit_first_output(
        self, problem: Any, a: Tensor, b: Tensor, edit: Callable[[Tensor, Tensor], None]
    ) -> None:
        """For `inputs`: call `edit` on matrices whose first row and column are its terms."""

    def inputs_for(self, problem: Any) -> Any:
        """`inputs`, or a module like it: `write_integers` and `write_random` each give a Bound."""

    def routings(self, problem: Any, operands: tuple[Any, ...]) -> list[dict[int, Tensor]]:
        """Operands, by their place, that timed calls take in turn in place of random ones."""

    def scratch_bytes(self, problem: Any) -> int:
        """What the reference, torch and our kernels may allocate besides the operands."""


def no_routings(problem: Any, operands: tuple[Any, ...]) -> list[dict[int, Tensor]]:
    return [{}]


def check_of(problem: GemmProblem) -> Check:
    check: Check = part(problem.op, "check")
    return check
