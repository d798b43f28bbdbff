"""A matmul's strategy, run on each group's rows. A blueprint's stage is its number of threads."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from cubek.core.blueprint import Blueprint
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.microkernel import KernelEstimate
from cubek.core.operand import Geometry
from cubek.core.routine import Candidate, accepted, refuse
from cubek.core.tiling import Size, next_power_of_two, round_up
from cubek.kernels.cpu import cost
from cubek.kernels.cpu.compiler import STRIP, Library, Tile
from cubek.kernels.cpu.microkernel import FLOAT_BYTES, BlockedGemm
from cubek.kernels.cpu.routine import CpuRoutine, packed, shares_refusal
from cubek.ops.grouped.problem import FORWARD, GroupedProblem, Ragged
from cubek.ops.matmul.cpu import CpuGemm
from cubek.ops.matmul.cpu_packed import CpuPacked, PackedGemm
from cubek.ops.matmul.problem import MatmulProblem

Op = TypeVar("Op", bound=Ragged)
_Kernel = BlockedGemm | PackedGemm

_ALONE = Size(1, 1, 1)
_CHUNK_BYTES = 2**21  # of a group's rows, packed. Its B is read again for each such chunk
_MOST_ROWS = 512


class RaggedRoutine(CpuRoutine[Op, Any]):
    def __init__(self, name: str, each: CpuGemm | CpuPacked) -> None:
        self.name, self.microkernel, self._each = name, each.microkernel, each

    @abstractmethod
    def widths(self, problem: Op) -> tuple[int, ...]:
        """Where a run of a quantized stack's columns may start."""

    def item(self, problem: Op) -> MatmulProblem:
        return replace(problem.gemm, batch=1)

    def device_refusal(self, hardware: Hardware, problem: Op) -> Refusal | None:
        if problem.is_laid_out and any(width % STRIP for width in self.widths(problem)):
            return Refusal(Cause.ALIGNMENT, f"needs quantized matrices {STRIP} columns at a time")
        if problem.is_laid_out and self.microkernel is BlockedGemm:
            return Refusal(Cause.DTYPE, "does not take quantized weights")
        return super().device_refusal(hardware, problem)

    def place(self, hardware: Hardware, problem: Op, kernel: Any) -> Iterator[Candidate]:
        item = self.item(problem)
        # One group may have many times the usual rows.
        longest = next_power_of_two(max(item.m, problem.rows_of[0]))
        rows = min(longest, _MOST_ROWS, max(_CHUNK_BYTES // FLOAT_BYTES // item.k, 64))
        kernel = replace(kernel, block=replace(kernel.block, m=round_up(rows, kernel.tile.rows)))
        if isinstance(kernel, BlockedGemm):
            kernel = replace(kernel, pack_a=True)  # which is the gather
        one = self._each.candidate(hardware, item, kernel, _ALONE)
        for threads in sorted({1, max(hardware.workers // 4, 1), hardware.workers}):
            yield self._of_all(hardware, problem, one, threads)

    def _of_all(self, hardware: Hardware, problem: Op, one: Candidate, threads: int) -> Candidate:
        assert one.blueprint.tiling
        tiling = replace(one.blueprint.tiling, stage=Size(1, threads, 1))
        blueprint = replace(one.blueprint, op=self.op, strategy=self.name, tiling=tiling)
        each_us = one.estimate_us * problem.operations / self.item(problem).operations / threads
        return Candidate(
            blueprint, cost.on_team_us(hardware, KernelEstimate(cubes=threads), each_us)
        )

    def _adopt(self, hardware: Hardware, problem: Op, blueprint: Blueprint) -> Candidate:
        kernel, shares = self._each.read(blueprint)
        if shares.m * shares.k > 1:
            raise refuse("threads share the groups by their work; give them all as stage.n")
        if isinstance(kernel, BlockedGemm) and not kernel.pack_a:
            raise refuse("rows are packed as they are gathered: pack a or ab")
        assert blueprint.tiling
        alone = replace(blueprint.tiling, stage=_ALONE)
        one = replace(blueprint, op=self._each.op, strategy=self._each.name, tiling=alone)
        forced = accepted(
            shares_refusal(shares) or self._each.force(hardware, self.item(problem), one)
        )
        return self._of_all(hardware, problem, forced, shares.n)

    def tile(self, blueprint: Blueprint) -> Tile:
        return self._each.tile(blueprint)

    def panel(self, blueprint: Blueprint) -> int:
        return self._each.panel(blueprint)

    def library(self, problem: Op, blueprint: Blueprint) -> Library:
        each = self._each.library(self.item(problem), blueprint)
        return replace(each, template=self.template, fused=problem.is_fused)

    def threads(self, blueprint: Blueprint) -> int:
        return self._each.read(blueprint)[1].n

    def shape(
        self, problem: Op, blueprint: Blueprint, width: int, k: int, is_gated: bool = False
    ) -> tuple[int, ...]:
        """The `struct shape` of ragged.h."""
        n = width * (1 + is_gated)
        kernel: _Kernel = self._each.read(blueprint)[0]
        sizes = n, k, *((1, n) if problem.b_layout == "row" else (k, 1)), width
        if isinstance(kernel, PackedGemm):
            return *sizes, *kernel.walk(problem.one_group(n, k)), 0
        block = kernel.block
        # A product that is less deep than the one that the block was made for gets a wider block.
        cols = block.n * max(min(block.k, problem.gemm.k) // k, 1)
        return *sizes, 0, 0, block.m, cols, block.k, kernel.pack_b


class CpuGrouped(RaggedRoutine[GroupedProblem]):
    op = "grouped"
    template = Path(__file__).with_name("product.c")

    def widths(self, problem: GroupedProblem) -> tuple[int, ...]:
        return (problem.n,)

    def plan(
        self, problem: GroupedProblem, blueprint: Blueprint, geometry: Geometry, threads: int
    ) -> bytes:
        sizes = (problem.rows, problem.groups, self.threads(blueprint), problem.pass_ != FORWARD)
        return packed(*sizes, *self.shape(problem, blueprint, problem.n, problem.k))
