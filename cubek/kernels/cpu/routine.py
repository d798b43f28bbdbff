"""`cpu_gemm` and `cpu_conv`, which run the same blocked product, and the list of CPU strategies."""

from collections.abc import Iterator
from typing import Any

from cubek.core.blueprint import Blueprint, Requirements
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.microkernel import CubePlanes, KernelEstimate
from cubek.core.routine import Candidate, Routine
from cubek.core.tiling import Size, ceil_div, round_up
from cubek.kernels.cpu import cost
from cubek.kernels.cpu.conv_microkernel import BlockedConv, GatheringTile, ImplicitProduct
from cubek.kernels.cpu.depthwise import CpuDepthwise
from cubek.kernels.cpu.microkernel import BlockedGemm, RegisterTile
from cubek.kernels.cpu.placement import (
    CpuRoutine,
    knobs_of,
    read_blueprint,
    thread_grids,
    tiling_of,
    unless_fields_unused,
)
from cubek.kernels.cpu.scratch import fit
from cubek.ops.conv.problem import FORWARD, ConvProblem
from cubek.ops.matmul.problem import MatmulProblem

_MAX_SPLIT_OUTPUTS = 2**16  # each share of K has a copy of C, which must stay in its L2
_MIN_SPLIT_DEPTH = 32


def _grids(hardware: Hardware, problem: MatmulProblem, tile: RegisterTile) -> list[Size]:
    rows, cols = ceil_div(problem.m, tile.rows), ceil_div(problem.n, tile.isa.lanes)
    grids = thread_grids(hardware.workers, problem.batch, rows, cols)
    splits = min(hardware.workers // problem.batch, problem.k // _MIN_SPLIT_DEPTH)
    if splits > 1 and problem.batch * problem.m * problem.n <= _MAX_SPLIT_OUTPUTS:
        grids.append(Size(1, 1, splits))
    return grids


def _share(problem: MatmulProblem, tile: RegisterTile, shares: Size) -> tuple[Size, KernelEstimate]:
    """One thread's part of a matrix, and the counts that its microkernel goes on to fill in."""
    share = Size(
        min(problem.m, round_up(ceil_div(problem.m, shares.m), tile.rows)),
        min(problem.n, round_up(ceil_div(problem.n, shares.n), tile.isa.lanes)),
        ceil_div(problem.k, shares.k),
    )
    return share, KernelEstimate(cubes=problem.batch * shares.m * shares.n * shares.k)


class CpuGemm(CpuRoutine[MatmulProblem, BlockedGemm]):
    op = "matmul"
    name = "cpu_gemm"
    microkernel = BlockedGemm

    def item(self, problem: MatmulProblem) -> MatmulProblem:
        return problem

    def place(
        self, hardware: Hardware, problem: MatmulProblem, kernel: BlockedGemm
    ) -> Iterator[Candidate]:
        for shares in _grids(hardware, problem, kernel.tile):
            yield self._candidate(hardware, problem, kernel, shares)

    def _adopt(
        self, hardware: Hardware, problem: MatmulProblem, blueprint: Blueprint
    ) -> Candidate | Refusal:
        described = read_blueprint(blueprint)
        if isinstance(described, Refusal):
            return described
        return unless_fields_unused(self._candidate(hardware, problem, *described), blueprint)

    def _candidate(
        self, hardware: Hardware, problem: MatmulProblem, kernel: BlockedGemm, shares: Size
    ) -> Candidate:
        blueprint = Blueprint(
            strategy=self.name,
            tiling=tiling_of(kernel, shares),
            split_k=shares.k,
            knobs=knobs_of(kernel),
            requires=Requirements(
                device_kind="cpu",
                features=(kernel.tile.isa.name,),
                dtype="fp32",
                a_layout=None if kernel.pack_a else "row",
                b_layout=None if kernel.pack_b else kernel.unpacked_b_layout,
                max_outputs=_MAX_SPLIT_OUTPUTS if shares.k > 1 else None,
            ),
        )
        share, counts = _share(problem, kernel.tile, shares)
        kernel.estimate(problem, share, CubePlanes(1, 1), counts)
        return Candidate(blueprint, cost.time_us(hardware, problem, kernel, share, counts))


class CpuConv(CpuRoutine[ConvProblem, BlockedConv]):
    op = "conv"
    name = "cpu_conv"
    microkernel = BlockedConv

    def item(self, problem: ConvProblem) -> ImplicitProduct:
        return ImplicitProduct.of(problem)

    def place(
        self, hardware: Hardware, problem: ConvProblem, kernel: BlockedConv
    ) -> Iterator[Candidate]:
        item = self.item(problem)
        for shares in _grids(hardware, item.product, kernel.gemm.tile):
            # As it will run, so that no two candidates come to the same launch.
            fitted = fit(item, kernel.gemm, shares, hardware.workers)
            yield self._candidate(hardware, problem, fitted.kernel, fitted.shares)

    def _adopt(
        self, hardware: Hardware, problem: ConvProblem, blueprint: Blueprint
    ) -> Candidate | Refusal:
        described = read_blueprint(blueprint, GatheringTile)
        if isinstance(described, Refusal):
            return described
        kernel, shares = described
        lie_ready = self.item(problem).lie_ready(kernel.tile)
        for name, packed, ready in zip(
            "ab", (kernel.pack_a, kernel.pack_b), lie_ready, strict=True
        ):
            if not (packed or ready):
                return Refusal(Cause.LAYOUT, f"with these layouts, this tile must pack {name}")
        return unless_fields_unused(self._candidate(hardware, problem, kernel, shares), blueprint)

    def _candidate(
        self, hardware: Hardware, problem: ConvProblem, kernel: BlockedGemm, shares: Size
    ) -> Candidate:
        item = self.item(problem)
        blueprint = Blueprint(
            op=self.op,
            strategy=self.name,
            tiling=tiling_of(kernel, shares),
            split_k=shares.k,
            knobs=knobs_of(kernel),
            requires=Requirements(
                device_kind="cpu",
                features=(kernel.tile.isa.name,),
                dtype="fp32",
                max_outputs=_MAX_SPLIT_OUTPUTS if shares.k > 1 else None,
                conv_pass=FORWARD,
                conv_layouts=problem.layouts,
                pointwise=not item.packs_input(kernel),
            ),
        )
        share, counts = _share(item.product, kernel.tile, shares)
        BlockedConv(kernel).estimate(item, share, CubePlanes(1, 1), counts)
        return Candidate(blueprint, cost.conv_time_us(hardware, item, kernel, share, counts))


CPU_ROUTINES: tuple[Routine[Any, Any], ...] = (CpuGemm(), CpuConv(), CpuDepthwise())
