"""What the CPU's strategies have in common: how threads share work, and what a blueprint means.

The tile is the register block, the partition the cache block, and the stage the grid of threads.
"""

from dataclasses import replace

from cubek.core.blueprint import Blueprint
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.routine import Candidate, Kernel, Op, Routine
from cubek.core.tiling import Level, Size, TilingScheme, ceil_div
from cubek.kernels.cpu.isa import ISAS
from cubek.kernels.cpu.microkernel import BlockedGemm, RegisterTile

MAX_SCRATCH_BYTES = 64 * 2**20  # for one thread; past any cache, so no useful block needs more
MAX_SHARES = 4096
_MAX_BLOCK = 2**32
_PACKING = {"none": (False, False), "a": (True, False), "b": (False, True), "ab": (True, True)}


class CpuRoutine(Routine[Op, Kernel]):
    def refusal(self, hardware: Hardware, problem: Op) -> Refusal | None:
        if problem.op != self.op:
            return Refusal(Cause.CALL, f"it is a strategy for {self.op}, not for {problem.op}")
        return super().refusal(hardware, problem)

    def device_refusal(self, hardware: Hardware, problem: Op) -> Refusal | None:
        if ISAS.keys().isdisjoint(hardware.features):
            return Refusal(
                Cause.FEATURE, f"needs AVX2, AVX-512 or NEON, which {hardware.name} lacks"
            )
        return None


def unless_fields_unused(candidate: Candidate, given: Blueprint) -> Candidate | Refusal:
    """`candidate`, which was made from the fields of `given` that its strategy reads."""
    if candidate.blueprint != replace(given, requires=candidate.blueprint.requires):
        return Refusal(
            Cause.BLUEPRINT,
            "a CPU has no use for an order, count plan, global partition, pipeline depth or "
            "atomics; leave them at their defaults",
        )
    return candidate


def shares_refusal(shares: Size) -> Refusal | None:
    if shares.m * shares.n * shares.k > MAX_SHARES:
        return Refusal(Cause.THREADS, f"a matrix may be cut into at most {MAX_SHARES} shares")
    return None


def thread_grids(threads: int, batch: int, rows: int, cols: int) -> list[Size]:
    """Ways to cut one matrix of `rows` by `cols` units: not at all, or so as to use the team."""
    grids = {(1, 1)}
    for team in {threads, ceil_div(threads, batch), max(1, threads // 4)}:
        cuts = (cut for cut in range(1, team + 1) if team % cut == 0)
        grids |= {(min(cut, rows), min(team // cut, cols)) for cut in cuts}
    return [Size(down, across, 1) for down, across in sorted(grids)]


def read_blueprint(
    blueprint: Blueprint, tile_type: type[RegisterTile] = RegisterTile
) -> tuple[BlockedGemm, Size] | Refusal:
    """The blocked product and the grid of threads that `blueprint` describes."""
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
    tile = tile_type(isa, tiling.tile.m, tiling.tile.n, along_k=tiling.tile.k > 1)
    block = tiling.elements(Level.PARTITION)
    kernel = BlockedGemm(tile, block, *packing)
    if kernel.scratch_bytes > MAX_SCRATCH_BYTES or max(block.m, block.n) > _MAX_BLOCK:
        return Refusal(Cause.BLUEPRINT, f"a cache block of {block} is larger than any cache")
    shares = Size(tiling.stage.m, tiling.stage.n, blueprint.split_k)
    return shares_refusal(shares) or tile.refusal() or (kernel, shares)


def tiling_of(kernel: BlockedGemm, shares: Size) -> TilingScheme:
    tile, block = kernel.tile.size, kernel.block
    return TilingScheme(
        tile,
        Size(block.m // tile.m, block.n // tile.n, block.k // tile.k),
        Size(shares.m, shares.n, 1),
    )


def knobs_of(kernel: BlockedGemm) -> dict[str, int | str | bool]:
    packing = "a" * kernel.pack_a + "b" * kernel.pack_b or "none"
    return {"isa": kernel.tile.isa.name, "pack": packing}
