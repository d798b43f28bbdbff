"""A product's strategies on a GPU, under CubeK's names, and how its matrices are bound."""

from collections.abc import Iterator
from dataclasses import replace

from cubek.core.operand import Geometry
from cubek.kernels.gpu.launches import Binding, matrix_input, matrix_output, size_divisors
from cubek.kernels.gpu.planning.kernel import GpuKernel, Task
from cubek.kernels.gpu.planning.placement import Placement
from cubek.kernels.gpu.planning.routine import GpuRoutine
from cubek.kernels.gpu.planning.strategy import (
    Arithmetic,
    Buffering,
    Strategy,
    Transport,
    accelerated,
)
from cubek.ops.matmul.problem import MatmulProblem

_FAMILIES = {
    Buffering.DOUBLE: ("tma", "async_cyclic", "async_strided", "cyclic", "tilewise", "hybrid"),
    Buffering.SPECIALIZED: ("tma", "cyclic", "strided"),
    Buffering.SIMPLE: ("tma", "async_cyclic", "async_strided", "cyclic", "strided", "tilewise"),
}
_ONE_OR_TWO = (Buffering.SIMPLE, Buffering.DOUBLE)


def _strategies() -> Iterator[Strategy]:
    """Likeliest winners first."""
    yield Strategy("matmul_pipelined", Buffering.DOUBLE, Transport.ANY, Arithmetic.ANY)
    for buffering, loaders in _FAMILIES.items():
        for loader in loaders:
            yield from accelerated(f"matmul_{buffering}_{loader}", buffering, loader)
    yield from accelerated("matmul_ordered_double", Buffering.ORDERED, "ordered")
    for name, buffering, product in (
        *((f"matmul_{each}_unit", each, Arithmetic.UNIT) for each in _ONE_OR_TWO),
        ("vecmat_plane_parallel", Buffering.SIMPLE, Arithmetic.LANE_SUMS),
        ("vecmat_unit_perpendicular", Buffering.SIMPLE, Arithmetic.COLUMNS),
        *((f"matmul_{each}_vecmat", each, Arithmetic.PLANE_SUM) for each in _ONE_OR_TWO),
        ("matmul_naive", Buffering.SIMPLE, Arithmetic.ELEMENTS),
    ):
        yield Strategy(name, buffering, Transport.SYNC, product)


class GpuMatmul(GpuRoutine[MatmulProblem]):
    op = "matmul"

    def item(self, problem: MatmulProblem) -> Task:
        return Task(self.strategy, problem)

    def bind(self, kernel: GpuKernel, placement: Placement, geometry: Geometry) -> Binding:
        problem, block = kernel.task.problem, kernel.span
        m, n, k, batch = problem.extents
        wide = max(geometry.a_lead, geometry.b_lead, n) * max(block.m, block.n, block.k) >= 2**31
        lhs, rhs = kernel.operand_forms(wide)
        inputs = (
            matrix_input(lhs, (batch, m, k), geometry.a_batch, geometry.a_lead),
            matrix_input(rhs, (batch, k, n), geometry.b_batch, geometry.b_lead),
        )
        divisors = size_divisors(kernel, kernel.widths["out"])
        out, box = matrix_output(replace(kernel.output_form(placement), wide=wide), (batch, m, n))
        # It has no sizes of its own, but a kernel cannot go without the argument.
        return Binding(problem, divisors, inputs, out, box, (m, n, batch), own=0, own_divisors=1)


ROUTINES = {strategy.name: GpuMatmul(strategy) for strategy in _strategies()}
