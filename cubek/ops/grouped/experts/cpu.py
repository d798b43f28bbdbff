"""A layer of experts on a CPU, in one call."""

from pathlib import Path

from cubek.core.blueprint import Blueprint
from cubek.core.operand import Geometry
from cubek.kernels.cpu.routine import packed
from cubek.ops.grouped import cpu
from cubek.ops.grouped.cpu.routine import RaggedRoutine
from cubek.ops.grouped.experts.problem import GATES, ExpertsProblem
from cubek.ops.matmul.cpu import CpuGemm
from cubek.ops.matmul.cpu_packed import CpuPacked


class CpuExperts(RaggedRoutine[ExpertsProblem]):
    op = "experts"
    template = Path(cpu.__file__).with_name("layer.c")

    def widths(self, problem: ExpertsProblem) -> tuple[int, ...]:
        return problem.intermediate, problem.hidden

    def plan(
        self, problem: ExpertsProblem, blueprint: Blueprint, geometry: Geometry, threads: int
    ) -> bytes:
        size, width = problem.hidden, problem.intermediate
        return packed(
            *(*problem.rows_of, self.threads(blueprint)),
            *(GATES.index(problem.activation) + 1, problem.interleaved),  # as layer.c numbers them
            *self.shape(problem, blueprint, width, size, is_gated=True),
            *self.shape(problem, blueprint, size, width),
        )


ROUTINES = {
    each.name: each
    for each in (
        CpuExperts("cpu_experts", CpuGemm()),
        CpuExperts("cpu_experts_packed", CpuPacked()),
    )
}
