"""What a grouped product is checked against."""

import sys
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from cubek.autotune.measure import inputs
from cubek.autotune.measure.bench import product_rig
from cubek.autotune.measure.operands import Slots
from cubek.autotune.measure.reference import Bound, error_bound
from cubek.kernels.layouts import Weight, dequantized
from cubek.ops.grouped import routings as made_up
from cubek.ops.grouped.problem import FORWARD, GroupedProblem, Ragged
from cubek.ops.grouped.vendor import runs
from cubek.ops.matmul import weight_inputs

_SPARE_ROWS = 8  # one in so many lies past the last group


def inputs_for(problem: GroupedProblem) -> ModuleType:
    return sys.modules[__name__]


def _ends(problem: GroupedProblem, has_spare_rows: bool) -> Tensor:
    rows = problem.rows - has_spare_rows * (problem.rows // _SPARE_ROWS)
    return made_up.ends_of(made_up.lopsided(problem)[:rows], problem.groups)


def edit_first_output(
    problem: GroupedProblem, a: Tensor, b: Tensor, edit: Callable[[Tensor, Tensor], None]
) -> None:
    if problem.pass_ == FORWARD:
        edit(a, b[0])
    else:
        end = int(_ends(problem, True)[0])
        edit(a[:, :end], b[:end])


def _write(
    write: tuple[Callable[..., Bound], Callable[..., Bound]],
    problem: GroupedProblem,
    generator: torch.Generator,
    a: Slots,
    b: Slots,
    *of_b: Any,
) -> Bound:
    """As for a matmul. A quantized stack is the one weight of all its groups' columns."""
    if not problem.weight_format:
        return write[0](problem, generator, a, b)
    columns = problem.groups * problem.n
    whole = replace(problem.gemm, m=problem.rows, n=columns, batch=1)
    b = replace(b, shape=(problem.k, columns), strides=(1, problem.k))
    return write[1](whole, generator, a, b, None, None, *of_b)


def write_integers(
    problem: GroupedProblem,
    generator: torch.Generator,
    a: Slots,
    b: Slots,
    ends: Tensor,
    *of_b: Any,
) -> Bound:
    ends.copy_(_ends(problem, True))
    return _write(
        (inputs.write_integers, weight_inputs.write_integers), problem, generator, a, b, *of_b
    )


def write_random(
    problem: GroupedProblem,
    generator: torch.Generator,
    a: Slots,
    b: Slots,
    ends: Tensor,
    *of_b: Any,
) -> Bound:
    ends.copy_(_ends(problem, False))
    bound = _write(
        (inputs.write_random, weight_inputs.write_random), problem, generator, a, b, *of_b
    )
    return bound if problem.pass_ == FORWARD else error_bound(replace(problem.gemm, k=problem.rows))


def routings(problem: GroupedProblem, operands: tuple[Any, ...]) -> list[dict[int, Tensor]]:
    drawn = (made_up.ends_of(each, problem.groups) for each in made_up.typical(problem))
    return [{2: ends.to(operands[0].device)} for ends in drawn]


def scratch_bytes(problem: Ragged) -> int:
    """One group's matrix in float64, and where it is quantized, unpacked copies of all."""
    n, k = problem.extents[1:3]
    return 32 * n * k + problem.is_laid_out * 6 * problem.operand_bytes * 8 // problem.b_type.bits


def exact_matrix(problem: Ragged, group: int, b: Tensor, *of_b: Tensor | None) -> Tensor:
    """One group's B, in float64."""
    n = b.shape[2]
    scales = (None if each is None else each[group * n : (group + 1) * n] for each in of_b)
    weight = Weight(b[group].t(), *scales)
    return dequantized(weight, problem.weight_format, problem.group_size, torch.float64).t()


def reference(
    problem: GroupedProblem, dtype: torch.dtype, a: Tensor, b: Tensor, ends: Tensor, *of_b: Any
) -> Tensor:
    out = a.new_zeros(problem.result.shape, dtype=dtype)
    for group, rows in enumerate(runs(ends, problem.rows)):
        if rows.stop == rows.start:
            continue
        if problem.pass_ == FORWARD:
            out[rows] = a[rows].double() @ exact_matrix(problem, group, b, *of_b)
        else:
            out[group] = a[:, rows].double() @ b[rows].double()
    return out


rig = product_rig
