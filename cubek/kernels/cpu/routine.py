"""`cpu_gemm`: how threads share a problem, and what a blueprint means on a CPU.

The tile is the register block, the partition the cache block, and the stage the grid of threads.
"""

from collections.abc import Iterator
from dataclasses import replace

from cubek.core.blueprint import Blueprint, Requirements
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.matmul import MatmulProblem
from cubek.core.microkernel import CubePlanes, KernelEstimate
from cubek.core.routine import Candidate, Routine
from cubek.core.tiling import Level, Size, TilingScheme, ceil_div, round_up
from cubek.kernels.cpu import cost
from cubek.kernels.cpu.isa import ISAS
from cubek.kernels.cpu.microkernel import BlockedGemm, RegisterTile

MAX_SCRATCH_BYTES = 64 * 2**20  # for one thread; past any cache, so no useful block needs more
MAX_SHARES = 4096
_MAX_BLOCK = 2**32
_MAX_SPLIT_OUTPUTS = 2**16  # each share of K has a copy of C, which must stay in its L2
_MIN_SPLIT_DEPTH = 32
_PACKING = {"none": (False, False), "a": (True, False), "b": (False, True), "ab": (True, True)}


def read_blueprint(blueprint: Blueprint) -> tuple[BlockedGemm, Size] | Refusal:
    """The microkernel and the grid of threads that `blueprint` describes."""
    tiling, knobs = blueprint.tiling, blueprint.knobs
    isa, packing = ISAS.get(str(knobs.get("isa"))), _PACKING.get(str(knobs.get("pack")))
    if tiling is None or isa is None or packing is None or len(knobs) != 2:
        return Refusal(
            Cause.BLUEPRINT,
            f"needs a tiling and just two knobs: isa ({', '.join(ISAS)}) "
            f"and pack ({', '.join(_PACKING)})",
        )
    if tiling.tile.k not in (1, isa.lanes):
        return Refusal(Cause.BLUEPRINT, f"tile.k must be 1, or {isa.lanes} for vectors along K")
    tile = RegisterTile(isa, tiling.tile.m, tiling.tile.n, along_k=tiling.tile.k > 1)
    block = tiling.elements(Level.PARTITION)
    kernel = BlockedGemm(tile, block, *packing)
    if kernel.scratch_bytes > MAX_SCRATCH_BYTES or max(block.m, block.n) > _MAX_BLOCK:
        return Refusal(Cause.BLUEPRINT, f"a cache block of {block} is larger than any cache")
    if tiling.partitions_per_stage * blueprint.split_k > MAX_SHARES:
        return Refusal(Cause.THREADS, f"a matrix may be cut into at most {MAX_SHARES} shares")
    return tile.refusal() or (kernel, Size(tiling.stage.m, tiling.stage.n, blueprint.split_k))


class CpuGemm(Routine[MatmulProblem, BlockedGemm]):
    op = "matmul"
    name = "cpu_gemm"
    microkernel = BlockedGemm

    def item(self, problem: MatmulProblem) -> MatmulProblem:
        return problem

    def device_refusal(self, hardware: Hardware, problem: MatmulProblem) -> Refusal | None:
        if ISAS.keys().isdisjoint(hardware.features):
            return Refusal(
                Cause.FEATURE, f"needs AVX2, AVX-512 or NEON, which {hardware.name} lacks"
            )
        return None

    def place(
        self, hardware: Hardware, problem: MatmulProblem, kernel: BlockedGemm
    ) -> Iterator[Candidate]:
        rows = ceil_div(problem.m, kernel.tile.rows)
        cols = ceil_div(problem.n, kernel.tile.isa.lanes)
        grids = _thread_grids(hardware.workers, problem.batch, rows, cols)
        splits = min(hardware.workers // problem.batch, problem.k // _MIN_SPLIT_DEPTH)
        if splits > 1 and problem.batch * problem.m * problem.n <= _MAX_SPLIT_OUTPUTS:
            grids.append(Size(1, 1, splits))
        for shares in grids:
            yield self._candidate(hardware, problem, kernel, shares)

    def _adopt(
        self, hardware: Hardware, problem: MatmulProblem, blueprint: Blueprint
    ) -> Candidate | Refusal:
        described = read_blueprint(blueprint)
        if isinstance(described, Refusal):
            return described
        candidate = self._candidate(hardware, problem, *described)
        if candidate.blueprint != replace(blueprint, requires=candidate.blueprint.requires):
            return Refusal(
                Cause.BLUEPRINT,
                "a CPU has no use for an order, count plan, global partition, pipeline depth or "
                "atomics; leave them at their defaults",
            )
        return candidate

    def _candidate(
        self, hardware: Hardware, problem: MatmulProblem, kernel: BlockedGemm, shares: Size
    ) -> Candidate:
        tile, block = kernel.tile.size, kernel.block
        blueprint = Blueprint(
            strategy=self.name,
            tiling=TilingScheme(
                tile,
                Size(block.m // tile.m, block.n // tile.n, block.k // tile.k),
                Size(shares.m, shares.n, 1),
            ),
            split_k=shares.k,
            knobs={
                "isa": kernel.tile.isa.name,
                "pack": "a" * kernel.pack_a + "b" * kernel.pack_b or "none",
            },
            requires=Requirements(
                device_kind="cpu",
                features=(kernel.tile.isa.name,),
                dtype="fp32",
                a_layout=None if kernel.pack_a else "row",
                b_layout=None if kernel.pack_b else kernel.unpacked_b_layout,
                max_outputs=_MAX_SPLIT_OUTPUTS if shares.k > 1 else None,
            ),
        )
        share = Size(
            min(problem.m, round_up(ceil_div(problem.m, shares.m), tile.m)),
            min(problem.n, round_up(ceil_div(problem.n, shares.n), kernel.tile.isa.lanes)),
            ceil_div(problem.k, shares.k),
        )
        counts = KernelEstimate(cubes=problem.batch * shares.m * shares.n * shares.k)
        kernel.estimate(problem, share, CubePlanes(1, 1), counts)
        return Candidate(blueprint, cost.time_us(hardware, problem, kernel, share, counts))


def _thread_grids(threads: int, batch: int, rows: int, cols: int) -> list[Size]:
    """Ways to cut one matrix of `rows` by `cols` units: not at all, or so as to use the team."""
    grids = {(1, 1)}
    for team in {threads, ceil_div(threads, batch), max(1, threads // 4)}:
        cuts = (cut for cut in range(1, team + 1) if team % cut == 0)
        grids |= {(min(cut, rows), min(team // cut, cols)) for cut in cuts}
    return [Size(down, across, 1) for down, across in sorted(grids)]


CPU_ROUTINES = (CpuGemm(),)
