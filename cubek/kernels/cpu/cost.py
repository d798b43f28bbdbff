"""A CPU kernel's counts as a time. It only orders candidates, so its constants are round."""

from dataclasses import replace

from cubek.core.hardware import Hardware
from cubek.core.microkernel import KernelEstimate
from cubek.core.tiling import Size, ceil_div
from cubek.kernels.cpu.compiler import ISAS, Isa
from cubek.kernels.cpu.microkernel import FLOAT_BYTES, BlockedGemm
from cubek.ops.matmul.problem import MatmulProblem

# One core's rates, in bytes per microsecond.
L1_RATE = 200e3
_L2_RATE = 80e3
_FAR_RATE = 50e3
COPY_RATE = 40e3
TRANSPOSE_RATE = 15e3
SCALAR_RATE = 6e3

_TEAM_US = 4.0  # to wake and join OpenMP's threads
_TILE_US = 0.008  # to enter and leave the microkernel
_LANE_SUM_US = 0.002  # to reduce one vector to a float
SUMS_IN_FLIGHT = 8  # two FMA units, four cycles deep
_NARROW_VECTOR_COST = 1.1  # nothing on cores that split wide vectors, 2 on those that do not
_PREFETCH_STREAMS = 32  # pages that the L2 prefetcher follows at once
_PREFETCH_BYTES = 512
_PAGE_BYTES = 4096
_ASKING_SLIVERS = 8  # as in block.h


def time_us(
    hardware: Hardware,
    problem: MatmulProblem,
    kernel: BlockedGemm,
    share: Size,
    counts: KernelEstimate,
    pack_us: float | None = None,
) -> float:
    """`pack_us` is one share's time to pack, where that is not a plain copy."""
    tile = kernel.tile
    across = min(
        tile.vectors_across, share.n if tile.along_k else ceil_div(share.n, tile.isa.lanes)
    )
    sums = tile.rows * across
    multiply = counts.operations / (hardware.vector_tflops * 1e6 / hardware.workers)
    multiply *= max(1, SUMS_IN_FLIGHT / sums) * (1 + 0.25 * (tile.rows + across) / sums)
    multiply *= narrowness(hardware, tile.isa) * _element_cost(hardware, problem, kernel)
    depth = min(kernel.block.k, share.k)
    if tile.rows * depth * FLOAT_BYTES > hardware.l1_bytes * 0.75 and share.n > tile.cols:
        multiply *= 1.1  # the sliver of A falls out of L1

    fetch = counts.fetched_bytes / _L2_RATE
    row_bytes = problem.n * problem.element_bytes
    if not (kernel.pack_b or tile.along_k) and problem.n > tile.cols:
        # B is walked down its columns, a few cache lines to a row.
        pages = depth * min(1, row_bytes / _PAGE_BYTES)
        fetch *= 1 + min(3, pages / _PREFETCH_STREAMS / 2)
    if problem.b_layout == "row" and share.n < problem.n and not kernel.pack_b:
        # The prefetcher runs on into the next thread's columns.
        fetch *= 1 + min(1, _PREFETCH_BYTES / (share.n * problem.element_bytes))

    pack = _pack_us(problem, kernel, share, counts) if pack_us is None else pack_us
    tiles = ceil_div(share.m, tile.rows) * ceil_div(share.n, tile.cols) * counts.steps
    overhead = tiles * (_TILE_US + sums * _LANE_SUM_US * tile.along_k)
    is_cold = pack_us is None and problem.has_cold_weight and problem.b_layout == "col"
    a_bytes = min(kernel.block.m, share.m) * depth * FLOAT_BYTES
    if is_cold and a_bytes <= hardware.l2_bytes / 2:
        # However short the blocks of B are, they find A in a cache.
        if a_bytes > hardware.l1_bytes:
            fetch += share.m * share.k * FLOAT_BYTES * ceil_div(share.n, kernel.block.n) / _L2_RATE
        counts = replace(counts, loaded_bytes=0)
    tiles_us = float((multiply**4 + fetch**4) ** 0.25)
    each = tiles_us + pack + overhead
    if is_cold:
        each += _wait_us(hardware, problem, kernel, share, tiles_us)
    partial_bytes = (ceil_div(problem.k, share.k) - 1) * problem.m * problem.n * FLOAT_BYTES
    return on_team_us(hardware, counts, each) + partial_bytes / TRANSPOSE_RATE


def _pack_us(
    problem: MatmulProblem, kernel: BlockedGemm, share: Size, counts: KernelEstimate
) -> float:
    transposing = TRANSPOSE_RATE * (2 if problem.dtype == "bf16" else 1)  # it moves in pairs
    a_rate = transposing if problem.a_layout == "col" else COPY_RATE
    b_rate = transposing if problem.b_layout != kernel.tile.b_layout else COPY_RATE
    a_bytes = share.m * share.k * FLOAT_BYTES * kernel.pack_a
    return a_bytes / a_rate + (counts.packed_bytes - a_bytes) / b_rate


def _element_cost(hardware: Hardware, problem: MatmulProblem, kernel: BlockedGemm) -> float:
    """The time of a tile's arithmetic, over that of the same tile on floats."""
    if kernel.tile.isa.bf16_dot:
        # Zen doubles its rate with pairs. Intel's cores differ, so there both are tried alike.
        return 0.55 if "AMD" in hardware.name else 1
    if kernel.pack_b or problem.element_bytes == FLOAT_BYTES:
        return 1
    widening = 2 if problem.dtype == "bf16" and not kernel.tile.along_k else 1  # instructions
    return 1 + widening / kernel.tile.rows


def _wait_us(
    hardware: Hardware, problem: MatmulProblem, kernel: BlockedGemm, share: Size, tiles_us: float
) -> float:
    """For a B that lies along K in memory. All but its first block is read while tiles run."""
    block, rate = kernel.block, hardware.memory_gb_per_s * 1e3 / hardware.workers
    steps = ceil_div(share.k, block.k)
    read = share.n * share.k * problem.element_bytes / rate
    if kernel.tile.along_k and problem.m <= kernel.tile.rows and block.k >= problem.k:
        return max(read * (0.8 + 0.4 / kernel.tile.cols) - tiles_us, 0)  # its columns are streams
    if steps > 1 or share.k < problem.k:  # its lines are then read in pieces
        read *= 1 + min(1, _PREFETCH_BYTES / 4 * steps / (share.k * problem.element_bytes))
    asking = tiles_us * min(1, _ASKING_SLIVERS / ceil_div(share.m, kernel.tile.rows))
    return read - min(read, asking) * (1 - 1 / (steps * ceil_div(share.n, block.n)))


def narrowness(hardware: Hardware, isa: Isa) -> float:
    return 1 if isa.lanes == ISAS[hardware.features[0]].lanes else _NARROW_VECTOR_COST


def on_team_us(hardware: Hardware, counts: KernelEstimate, each_us: float) -> float:
    # Streams overlap the arithmetic in part.
    each_us += (counts.loaded_bytes + counts.stored_bytes) / _FAR_RATE / 2
    team = _TEAM_US if min(counts.cubes, hardware.workers) > 1 else 0
    return ceil_div(counts.cubes, hardware.workers) * each_us + team
