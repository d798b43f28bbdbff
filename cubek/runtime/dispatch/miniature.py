"""A small call that runs the same machine code as a large one, so that checking it costs little."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import NamedTuple

from cubek.core.blueprint import Blueprint, Schedule
from cubek.core.errors import InputError, Refusal
from cubek.core.operand import Geometry
from cubek.core.problem import GemmProblem
from cubek.core.tiling import ceil_div
from cubek.kernels import selection
from cubek.kernels.device import Device

# A persistent cube must show its loop: two stages for each of two teams, or of two buffers.
STAGES_EACH = 4
_LONGEST_SIDE = 256  # of a stage

# Operations, and bytes of operands.
_HOST_BUDGET = (2**25, 2**20)
_CARD_BUDGET = (2**34, 2**25)
# For code that no call within the budget runs. A check holds about five times the operands.
_MOST_OPERATIONS, _MOST_BYTES = 2**35, 2**27

_LEAST_GAIN = 0.9


class Call(NamedTuple):
    problem: GemmProblem
    geometry: Geometry

    def spans(self) -> tuple[int, int]:
        """The elements that a matmul's A and B stretch over, gaps included."""
        problem, at = self.problem.gemm, self.geometry
        a, b = (
            (problem.batch - 1) * batch_stride + (elements // run - 1) * lead + run
            for batch_stride, lead, run, elements in (
                (at.a_batch, at.a_lead, problem.a_run, problem.m * problem.k),
                (at.b_batch, at.b_lead, problem.b_run, problem.k * problem.n),
            )
        )
        return a, b

    @property
    def is_dense(self) -> bool:
        return self.geometry == self.problem.geometry

    def share_of(self, operations: int, size_bytes: int) -> float:
        spread = 0 if self.is_dense else sum(self.spans()) * self.problem.element_bytes
        held = self.problem.operand_bytes + spread
        return max(self.problem.operations / operations, held / size_bytes)


def _smaller(problem: GemmProblem) -> Iterator[GemmProblem]:
    """Each with one size about halved, the largest first."""
    for _, sizes in sorted(problem.cuts(), key=lambda each: -each[0]):
        with suppress(InputError):  # the filter no longer fits
            yield replace(problem, **sizes)  # type: ignore[type-var]


def _has_stages(problem: GemmProblem, blueprint: Blueprint) -> bool:
    if blueprint.schedule != Schedule.PERSISTENT or blueprint.tiling is None:
        return True
    gemm = problem.gemm  # a cluster's two cubes take a stage together
    return prod(blueprint.tiling.cubes(ceil_div(gemm.m, 2), gemm.n, gemm.batch)) >= STAGES_EACH


def miniature(
    device: Device, problem: GemmProblem, blueprint: Blueprint, geometry: Geometry
) -> Call | None:
    """None where no call that a check can afford runs this code."""
    code = selection.code_key(device, problem, blueprint, geometry)
    budget = _HOST_BUDGET if device.torch_device == "cpu" else _CARD_BUDGET

    def alike(sized: GemmProblem) -> Iterator[Call]:
        """Long strides may be what selects the code, so the call's own are tried too."""
        for each in dict.fromkeys([sized.geometry, sized.spaced_like(geometry)]):
            with suppress(Refusal):
                forced = selection.force(device, sized, blueprint)
                if selection.code_key(device, sized, forced, each) == code:
                    yield Call(sized, each)

    if (call := next(alike(problem), None)) is None:
        return None
    while (share := call.share_of(*budget)) > 1:
        calls = (each for sized in _smaller(call.problem) for each in alike(sized))
        gains = (each for each in calls if each.share_of(*budget) <= _LEAST_GAIN * share)
        if (smaller := next(gains, None)) is None:
            break
        call = smaller
    if not _has_stages(call.problem, blueprint):
        larger = call.problem.grown(STAGES_EACH * _LONGEST_SIDE)
        grown = (each for sized in larger if _has_stages(sized, blueprint) for each in alike(sized))
        call = next(grown, call)
    return call if call.share_of(_MOST_OPERATIONS, _MOST_BYTES) <= 1 else None
