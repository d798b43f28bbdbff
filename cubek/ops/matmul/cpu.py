"""`cpu_gemm`: the blocked product, on matrices with the call's strides."""

from pathlib import Path
from typing import Any

from cubek.core.blueprint import Blueprint
from cubek.core.operand import Geometry
from cubek.core.tiling import Size, ceil_div
from cubek.kernels.cpu.microkernel import BlockedGemm
from cubek.kernels.cpu.routine import BlockedRoutine, blocking, packed
from cubek.ops.matmul.cpu_packed import CpuPacked
from cubek.ops.matmul.problem import MatmulProblem


class CpuGemm(BlockedRoutine[MatmulProblem]):
    op = "matmul"
    name = "cpu_gemm"
    microkernel = BlockedGemm
    template = Path(__file__).with_suffix(".c")

    def matrices(self, problem: MatmulProblem) -> MatmulProblem:
        return problem

    def needs(self, problem: MatmulProblem, kernel: BlockedGemm) -> dict[str, Any]:
        return {
            "a_layout": None if kernel.pack_a else "row",
            "b_layout": None if kernel.pack_b else kernel.tile.b_layout,
        }

    def plan(
        self, problem: MatmulProblem, blueprint: Blueprint, geometry: Geometry, threads: int
    ) -> bytes:
        kernel, shares = self.read(blueprint)
        a_strides = (geometry.a_lead, 1) if problem.a_layout == "row" else (1, geometry.a_lead)
        b_strides = (1, geometry.b_lead) if problem.b_layout == "row" else (geometry.b_lead, 1)
        splits = min(shares.k, ceil_div(problem.k, kernel.tile.isa.lanes))  # so that none is empty
        return packed(
            *(problem.m, problem.n, problem.k, problem.batch),
            *(geometry.a_batch, *a_strides, geometry.b_batch, *b_strides),
            *blocking(problem, kernel, Size(shares.m, shares.n, splits)),
        )


ROUTINES = {each.name: each for each in (CpuGemm(), CpuPacked())}
