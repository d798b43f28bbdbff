"""A CPU kernel's counts as a time. It only orders candidates, so its constants are round."""

from cubek.core.hardware import Hardware
from cubek.core.microkernel import KernelEstimate
from cubek.core.tiling import Size, ceil_div
from cubek.kernels.cpu.conv_microkernel import ImplicitProduct
from cubek.kernels.cpu.isa import Isa
from cubek.kernels.cpu.microkernel import FLOAT_BYTES, BlockedGemm
from cubek.ops.matmul.problem import MatmulProblem

# One core's rates, in bytes per microsecond.
_L1_RATE = 200e3
_L2_RATE = 80e3
_FAR_RATE = 50e3
_COPY_RATE = 40e3
_TRANSPOSE_RATE = 15e3
_SCALAR_RATE = 6e3

_TEAM_US = 4.0  # to wake and join OpenMP's threads
_TILE_US = 0.008  # to enter and leave the microkernel
_TAP_US = 0.001  # to find where a tap of a direct tile reads
_LANE_SUM_US = 0.002  # to reduce one vector to a float
_SUMS_IN_FLIGHT = 8  # two FMA units, four cycles deep
_NARROW_VECTOR_COST = 1.1  # nothing on cores that split wide vectors, 2 on those that do not
_PREFETCH_STREAMS = 32  # pages that the L2 prefetcher follows at once
_PREFETCH_BYTES = 512
_PAGE_BYTES = 4096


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
    multiply *= max(1, _SUMS_IN_FLIGHT / sums) * (1 + 0.25 * (tile.rows + across) / sums)
    if tile.isa.name != hardware.features[0]:
        multiply *= _NARROW_VECTOR_COST
    depth = min(kernel.block.k, share.k)
    if tile.rows * depth * FLOAT_BYTES > hardware.l1_bytes * 0.75 and share.n > tile.cols:
        multiply *= 1.1  # the sliver of A falls out of L1

    fetch = counts.fetched_bytes / _L2_RATE
    row_bytes = problem.n * FLOAT_BYTES
    if not (kernel.pack_b or tile.along_k) and problem.n > tile.cols:
        # B is walked down its columns, a few cache lines to a row.
        pages = depth * min(1, row_bytes / _PAGE_BYTES)
        fetch *= 1 + min(3, pages / _PREFETCH_STREAMS / 2)
    if problem.b_layout == "row" and share.n < problem.n and not kernel.pack_b:
        # The prefetcher runs on into the next thread's columns.
        fetch *= 1 + min(1, _PREFETCH_BYTES / (share.n * FLOAT_BYTES))

    transposes = (kernel.pack_a and problem.a_layout == "col") or (
        kernel.pack_b and problem.b_layout != kernel.unpacked_b_layout
    )
    pack = counts.packed_bytes / (_TRANSPOSE_RATE if transposes else _COPY_RATE)
    pack = pack if pack_us is None else pack_us
    tiles = ceil_div(share.m, tile.rows) * ceil_div(share.n, tile.cols) * counts.steps
    overhead = tiles * (_TILE_US + sums * _LANE_SUM_US * tile.along_k)
    # Streams overlap the arithmetic in part.
    traffic = (counts.loaded_bytes + counts.stored_bytes) / _FAR_RATE / 2
    each = float((multiply**4 + fetch**4) ** 0.25) + pack + overhead + traffic
    partial_bytes = (ceil_div(problem.k, share.k) - 1) * problem.m * problem.n * FLOAT_BYTES
    return _on_team_us(hardware, counts, each) + partial_bytes / _TRANSPOSE_RATE


def _on_team_us(hardware: Hardware, counts: KernelEstimate, each_us: float) -> float:
    team = _TEAM_US if min(counts.cubes, hardware.workers) > 1 else 0
    return ceil_div(counts.cubes, hardware.workers) * each_us + team


def _input_rate(item: ImplicitProduct, kernel: BlockedGemm) -> float:
    """How fast a convolution's input is packed, which depends on what lies together in it."""
    problem, (x, weight, _) = item.problem, item.problem.tensors
    into_lines = kernel.tile.along_k or not item.filters_down
    if not item.gathers:
        return _COPY_RATE if x.channels_last == into_lines else _TRANSPOSE_RATE
    if into_lines:
        in_runs = x.channels_last and (weight.channels_last or weight.has_one_layout)
        return _COPY_RATE if in_runs else _SCALAR_RATE
    if x.channels_last or problem.stride[-1] not in (1, 2, 4):
        return _SCALAR_RATE / 2
    return _COPY_RATE / problem.stride[-1] * kernel.tile.isa.lanes / 16


def conv_time_us(
    hardware: Hardware,
    item: ImplicitProduct,
    kernel: BlockedGemm,
    share: Size,
    counts: KernelEstimate,
) -> float:
    b_bytes = kernel.pack_b * share.n * share.k * FLOAT_BYTES * ceil_div(share.m, kernel.block.m)
    a_bytes = counts.packed_bytes - b_bytes
    input_bytes, weight_bytes = (b_bytes, a_bytes) if item.filters_down else (a_bytes, b_bytes)
    weight_rate = _COPY_RATE if item.filters_down or kernel.tile.along_k else _TRANSPOSE_RATE
    pack_us = input_bytes / _input_rate(item, kernel) + weight_bytes / weight_rate
    return time_us(hardware, item.product, kernel, share, counts, pack_us)


def direct_time_us(hardware: Hardware, isa: Isa, counts: KernelEstimate) -> float:
    """A kernel that loads an operand for every multiplication, so that its loads bind."""
    loads = counts.fetched_bytes / _L1_RATE
    if isa.name != hardware.features[0]:
        loads *= _NARROW_VECTOR_COST
    traffic = (counts.loaded_bytes + counts.stored_bytes) / _FAR_RATE / 2
    each = loads + counts.steps * _TAP_US + counts.packed_bytes / _SCALAR_RATE + traffic
    return _on_team_us(hardware, counts, each)
