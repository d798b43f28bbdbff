"""`cpu_conv_phases`: a data gradient, or a transposed convolution, as forward convolutions.

The positions of the result that are equal modulo the stride form a phase, which only some taps
reach. Each phase is a plain convolution by those taps, so no zero is ever multiplied.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import gcd, prod
from typing import TYPE_CHECKING, Any, NamedTuple

from cubek.core.blueprint import Blueprint
from cubek.core.errors import Cause, InputError, Refusal
from cubek.core.hardware import Hardware
from cubek.core.operand import Geometry
from cubek.core.tiling import Size
from cubek.kernels.cpu.microkernel import BlockedGemm
from cubek.kernels.cpu.routine import Loader
from cubek.kernels.launch import Launch
from cubek.ops.conv.cpu.microkernel import ConvMatrices
from cubek.ops.conv.cpu.routine import CpuConv
from cubek.ops.conv.fields import DATA_GRAD, FORMATS
from cubek.ops.conv.problem import ConvProblem
from cubek.ops.conv.window import Axis

if TYPE_CHECKING:
    from torch import Tensor

_MOST_PHASES = 64  # each is a launch and two copies


class _Run(NamedTuple):
    """A phase along one axis."""

    taps: range
    dilation: int
    padding: int
    read: slice  # of its convolution's output
    written: slice  # of the result


class _Phase(NamedTuple):
    problem: ConvProblem
    taps: tuple[Any, ...]  # this and the next two are indexes
    read: tuple[Any, ...]
    written: tuple[Any, ...]


def _runs(axis: Axis) -> Iterator[_Run]:
    """Tap t adds position p of the operand to p * stride + t * dilation - padding."""
    step = axis.stride // gcd(axis.stride, axis.dilation)
    for first in range(min(step, axis.taps)):
        taps, gap = range(first, axis.taps, step), step * axis.dilation // axis.stride
        shift, start = divmod(first * axis.dilation - axis.padding, axis.stride)
        if count := len(range(start, axis.size, axis.stride)):
            # Its position j sums the operand's from j - shift - span to j - shift.
            span = (len(taps) - 1) * gap
            padding = max(0, shift + span, count - shift - axis.out_size)
            offset = padding - shift - span
            yield _Run(
                taps, gap, padding, slice(offset, offset + count), slice(start, None, axis.stride)
            )


@lru_cache(maxsize=256)
def _phases(problem: ConvProblem) -> list[_Phase]:
    """The first has the most taps."""
    layout = FORMATS[problem.tensors[2].channels_last]
    phases = []
    for runs in product(*map(_runs, problem.axes)):
        taps, gaps, padding, read, written = zip(*runs, strict=True)
        forward = ConvProblem(
            problem.output, (problem.input[1], problem.group_outputs, *map(len, taps)),
            problem.dtype, padding=padding, dilation=gaps, groups=problem.groups, layout=layout,
        )  # fmt: skip
        picked = tuple(slice(each.start, None, each.step) for each in taps)
        phases.append(_Phase(forward, (..., *picked), (..., *read), (..., *written)))
    return phases


def _largest(problem: ConvProblem) -> ConvProblem:
    return _phases(problem)[0].problem if problem.pass_ == DATA_GRAD else problem


class CpuConvPhases(CpuConv):
    name = "cpu_conv_phases"

    def item(self, problem: ConvProblem) -> ConvMatrices:
        return super().item(_largest(problem))

    def device_refusal(self, hardware: Hardware, problem: ConvProblem) -> Refusal | None:
        if problem.pass_ != DATA_GRAD:
            return Refusal(Cause.CALL, f"runs the {DATA_GRAD} pass, not {problem.pass_}")
        try:
            runs = problem.gemm_batch <= _MOST_PHASES * problem.groups and _phases(problem)
        except InputError as error:  # padded for a phase, it passes a problem's limits
            return Refusal(Cause.CALL, str(error))
        if not runs:
            return Refusal(Cause.CALL, f"needs from 1 to {_MOST_PHASES} phases that a tap reaches")
        return super().device_refusal(hardware, problem)

    def fitted(
        self, hardware: Hardware, problem: ConvProblem, kernel: BlockedGemm, shares: Size
    ) -> tuple[BlockedGemm, Size]:
        """One phase may be pointwise and the next not, so the input is always packed."""
        down = self.item(problem).filters_down
        packing = replace(kernel, pack_a=kernel.pack_a or not down, pack_b=kernel.pack_b or down)
        return super().fitted(hardware, problem, packing, shares)

    def needs(self, problem: ConvProblem, kernel: BlockedGemm) -> dict[str, Any]:
        if (needs := super().needs(problem, kernel))["pointwise"]:
            raise Refusal(Cause.LAYOUT, "its phases differ, so it must pack the input")
        return needs | {"conv_pass": DATA_GRAD}

    def scratch_bytes(self, problem: ConvProblem, blueprint: Blueprint, threads: int) -> int:
        first = _largest(problem)
        held = first.result.size_bytes + 2 * prod(first.weight) * first.element_bytes
        return super().scratch_bytes(first, blueprint, threads) + held

    def plan(
        self, problem: ConvProblem, blueprint: Blueprint, geometry: Geometry, threads: int
    ) -> bytes:
        forward = super().plan
        phases = (each.problem for each in _phases(problem))
        return b"".join(forward(each, blueprint, each.geometry, threads) for each in phases)

    def bind(
        self,
        load: Loader,
        problem: ConvProblem,
        blueprint: Blueprint,
        geometry: Geometry,
        threads: int,
    ) -> Launch:
        library, phases, result = self.library(problem, blueprint), _phases(problem), problem.result
        plans = (
            CpuConv.plan(self, each.problem, blueprint, each.problem.geometry, threads)
            for each in phases
        )
        launches = [
            load(library, plan, each.problem, each.problem.geometry)
            for plan, each in zip(plans, phases, strict=True)
        ]
        has_gaps = len(phases) < problem.gemm_batch // problem.groups
        groups, spatial = problem.groups, tuple(range(3, 3 + problem.rank))

        def launch(
            dy: "Tensor", w: "Tensor", bias: None = None, *, out: "Tensor | None" = None
        ) -> "Tensor":
            out = dy.new_empty_strided(result.shape, result.strides) if out is None else out
            if has_gaps:
                out.zero_()
            filters = w.detach().unflatten(0, (groups, -1)).transpose(1, 2)
            for run, (forward, taps, read, written) in zip(launches, phases, strict=True):
                wanted = forward.tensors[1]
                own = w.new_empty_strided(wanted.shape, wanted.strides)
                own.unflatten(0, (groups, -1)).copy_(filters[taps].flip(spatial))
                out[written] = run(dy, own)[read]
            return out

        return launch
