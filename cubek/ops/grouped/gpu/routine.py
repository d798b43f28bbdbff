"""A grouped product's GPU strategies: the shared microkernel, on stages that the offsets place."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from cubek.core.blueprint import Blueprint, Requirements
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.microkernel import KernelEstimate
from cubek.core.operand import Geometry
from cubek.core.tiling import ceil_div, next_power_of_two, round_up
from cubek.kernels.gpu.planning.instructions import GROUP_INSTRUCTIONS, is_nvidia
from cubek.kernels.gpu.planning.kernel import GpuKernel, Task
from cubek.kernels.gpu.planning.placement import FLAT, ONE_STAGE, Placement
from cubek.kernels.gpu.planning.routine import CubeRoutine
from cubek.kernels.gpu.planning.staging import StagedMatmul
from cubek.kernels.gpu.planning.strategy import Arithmetic, Buffering, Strategy, Transport
from cubek.ops.grouped.gpu.launches import Fusion, RaggedLaunch, plan_ragged
from cubek.ops.grouped.problem import FORWARD, GroupedProblem

PIPELINED = Strategy("grouped_pipelined", Buffering.DOUBLE, Transport.ANY, Arithmetic.ANY)
TMA = Strategy("grouped_tma", Buffering.DOUBLE, Transport.TMA, Arithmetic.ANY)

_NARROW = 32  # columns, up to which no wider stage is offered
_STEP = 64  # up to which no depth of a stage is known to pad a group less than another
_PLACEMENT_REGISTERS = 8  # the offsets, and where a stage lies in its group


@lru_cache(maxsize=64)
def _mean_rows(problem: GroupedProblem) -> tuple[float, ...]:
    odds = [rank**-problem.skew for rank in range(1, problem.groups + 1)]
    each = problem.rows / sum(odds)
    return tuple(each * odd for odd in odds)


@lru_cache(maxsize=512)
def _row_stages(problem: GroupedProblem, block_m: int) -> int:
    """As many as a call is likely to have. A long group's last stage is half empty."""
    means = _mean_rows(problem)
    return math.ceil(sum(-math.expm1(-rows) * max(1, rows / block_m + 0.5) for rows in means))


@dataclass(frozen=True)
class RaggedTask(Task):
    """Its problem is one group, as long as the one that a row is likely to find itself in."""

    grouped: GroupedProblem


@lru_cache(maxsize=256)
def _task(strategy: Strategy, problem: GroupedProblem) -> RaggedTask:
    if problem.pass_ == FORWARD:
        usual = math.ceil(sum(rows * rows for rows in _mean_rows(problem)) / problem.rows)
        gemm = replace(problem.gemm, m=min(usual, problem.rows))
    else:  # odd, since a group may end anywhere in a step
        usual = max(problem.gemm.k, 4)
        gemm = replace(problem.gemm, k=round_up(usual, min(next_power_of_two(usual), _STEP)) - 1)
    return RaggedTask(strategy, gemm, problem)


@dataclass(frozen=True)
class RaggedMatmul(StagedMatmul):
    @property
    def narrows_copies(self) -> bool:
        """A narrow weight's few words are copied in any way, since no other strategy reads them."""
        return super().narrows_copies and not (self.task.codes and self.task.problem.n <= _NARROW)

    @property
    def prefetched_registers(self) -> int:
        """Past a step's first 32 of K, ptxas fetches about half of mma.sync's operands early."""
        block, (down, across) = self.block, self.product.owners
        later = self.lines_bytes(block.m // down, block.n // across, max(0, block.k - 32))
        return later // 2 // (4 * self.planes.width)

    def placement_fault(self, placement: Placement) -> str | None:
        is_flat = (placement.count_plan, placement.global_partition) == (FLAT, ONE_STAGE)
        if placement.cuts_k or not is_flat:
            return (
                "its groups take the flattened plan, and no split_k, stream_k or global partition"
            )
        return super().placement_fault(placement)


class GpuGrouped(CubeRoutine[GroupedProblem]):
    op = "grouped"
    splits = ()

    def __init__(self, strategy: Strategy, microkernel: type[RaggedMatmul] = RaggedMatmul) -> None:
        super().__init__(strategy)
        self.microkernel = microkernel

    def item(self, problem: GroupedProblem) -> Task:
        return _task(self.strategy, problem)

    def device_refusal(self, hardware: Hardware, problem: GroupedProblem) -> Refusal | None:
        if self.strategy.transport == Transport.TMA and problem.pass_ != FORWARD:
            return Refusal(Cause.CALL, "a box would add the next group's rows to a weight gradient")
        if self.strategy.transport == Transport.TMA and not self.item(problem).allows_matrix_unit:
            return Refusal(
                Cause.PRECISION, "it feeds tensor cores, which cannot multiply IEEE fp32"
            )
        limits = Requirements(device_kind="gpu", weight_format=problem.weight_format)
        return problem.unmet(limits) or super().device_refusal(hardware, problem)

    def count(self, hardware: Hardware, kernel: GpuKernel, placement: Placement) -> KernelEstimate:
        counts, task = super().count(hardware, kernel, placement), kernel.task
        counts.registers += _PLACEMENT_REGISTERS
        if kernel.instruction not in GROUP_INSTRUCTIONS:  # as kernels that spilled have shown
            counts.registers += round(1.5 * counts.loads_per_step)
            if placement.several_stages:  # the offsets of its stores are kept through the walk
                counts.registers += kernel.block.m * kernel.block.n // kernel.threads // 2
        assert isinstance(kernel, RaggedMatmul) and isinstance(task, RaggedTask)
        if kernel.instruction == "mma" and is_nvidia(hardware) and not task.codes:
            counts.registers += kernel.prefetched_registers
        problem, gemm = task.grouped, task.problem
        if problem.pass_ == FORWARD:
            counts.cubes = _row_stages(problem, kernel.block.m) * ceil_div(gemm.n, kernel.block.n)
            surplus_rows = gemm.batch * gemm.m - problem.rows
            counts.minimum_bytes -= surplus_rows * (gemm.n + gemm.k) * gemm.element_bytes
        elif placement.several_stages:
            counts.registers += round(4 * counts.loads_per_step)  # each group has its own addresses
        return counts

    def requirements(self, kernel: GpuKernel, shared_bytes: int) -> Requirements:
        """A family has one layout."""
        return replace(super().requirements(kernel, shared_bytes), a_layout=None, b_layout=None)

    def plan(
        self,
        hardware: Hardware,
        problem: GroupedProblem,
        blueprint: Blueprint,
        geometry: Geometry,
        fused: Fusion | None = None,
    ) -> RaggedLaunch:
        kernel = self.microkernel.read(hardware, self.item(problem), blueprint)
        placement = Placement.of(blueprint)
        return plan_ragged(hardware, problem, kernel, placement, geometry.least_stages, fused)


ROUTINES = {strategy.name: GpuGrouped(strategy) for strategy in (PIPELINED, TMA)}
