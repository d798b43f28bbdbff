"""A forward convolution as the blocked product, with its input gathered as it is packed.

Its extra memory is kept under the size of its input plus its weight.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

from cubek.core.errors import Cause, Refusal
from cubek.core.fields import MAX_EXTENT
from cubek.core.hardware import Hardware
from cubek.core.microkernel import CubePlanes, KernelEstimate
from cubek.core.tiling import Size, ceil_div, round_up
from cubek.kernels.cpu.microkernel import FLOAT_BYTES, BlockedGemm, BlockSettings, RegisterTile
from cubek.ops.conv.fields import FORWARD
from cubek.ops.conv.problem import ConvProblem
from cubek.ops.matmul.problem import MatmulProblem

_LINE = 16  # floats in a cache line
_ROOM = 7 / 8  # the allocator adds headers, and the system rounds up to pages


def pass_refusal(problem: ConvProblem) -> Refusal | None:
    if problem.pass_ == FORWARD:
        return None
    return Refusal(Cause.CALL, f"runs the forward pass only, and this is {problem.pass_}")


@dataclass(frozen=True)
class ConvMatrices:
    """The product whose C is the output as it lies, so that tiles are stored as in a matmul.

    A contiguous output is weight x input, filters down and positions across, for each image and
    group. A channels-last one is input x weight, positions down and filters across, for each group.
    """

    problem: ConvProblem
    gemm: MatmulProblem
    filters_down: bool

    @staticmethod
    @lru_cache(maxsize=8)  # asked for again with each of a problem's candidates
    def of(problem: ConvProblem) -> "ConvMatrices":
        x, _, out = problem.tensors
        filters, depth = problem.group_outputs, problem.taps * problem.group_inputs
        if out.channels_last:
            sizes, batch, b_layout = (problem.positions, filters), problem.groups, "col"
        else:
            sizes, batch = (filters, out.pixels), min(x.shape[0] * problem.groups, MAX_EXTENT)
            b_layout = "col" if x.channels_last else "row"
        gemm = MatmulProblem(*sizes, depth, problem.dtype, batch=batch, b_layout=b_layout)
        return ConvMatrices(problem, gemm, not out.channels_last)

    def lie_ready(self, tile: RegisterTile) -> tuple[bool, bool]:
        """Whether the layouts let `tile` read A and B in place. The input must be pointwise."""
        channels_last = self.problem.tensors[0].channels_last
        is_float = self.problem.element_bytes == FLOAT_BYTES  # else A is widened as it is packed
        if self.filters_down:
            return is_float, channels_last == tile.along_k and tile.reads_in_place
        return is_float and channels_last, tile.along_k

    @property
    def gathers(self) -> bool:
        """Whether the input is anything but a strided matrix."""
        is_matrix = self.filters_down or self.problem.tensors[0].channels_last
        return not (self.problem.is_pointwise and is_matrix)


def thin_cols(tile: RegisterTile, cols: int, depth: int) -> int:
    """The columns past the last whole vector, where gemm.h takes them as dot products."""
    lanes = tile.isa.lanes
    is_thin = not tile.along_k and cols % lanes <= lanes // 4 and depth >= 4 * lanes
    return cols % lanes if is_thin else 0


@dataclass(frozen=True)
class BlockedConv(BlockedGemm):
    """It packs A a sliver at a time, and gathers whichever is the input."""

    @classmethod
    def settings(cls, hardware: Hardware) -> list[BlockSettings]:
        return [each for each in super().settings(hardware) if not each.is_streaming]

    @classmethod
    def admits(cls, item: Any) -> Refusal | None:
        if item.problem.is_laid_out:
            return Refusal(Cause.CALL, "reads a weight as the call has it")
        return pass_refusal(item.problem)

    @classmethod
    def candidates(cls, hardware: Hardware, item: Any, settings: BlockSettings) -> Iterator[Self]:
        if isinstance(tile := RegisterTile.best(hardware, item.gemm, settings.tile), Refusal):
            return
        a_ready, b_ready = item.lie_ready(tile)
        pack_a = not a_ready or (item.gathers and not item.filters_down)
        # A copy of what lies ready pays only for a B whose rows are far apart.
        for copies_b in (not b_ready,) if tile.along_k or not b_ready else (False, True):
            pack_b = copies_b or (item.gathers and item.filters_down)
            yield cls(tile, settings.block(hardware, item.gemm, pack_b), pack_a, pack_b)

    def estimate(
        self, item: Any, cube_space: Size, planes: CubePlanes, estimate: KernelEstimate
    ) -> None:
        super().estimate(item.gemm, cube_space, planes, estimate)
        again = ceil_div(cube_space.n, self.block.n) - 1  # each block of B packs the slivers anew
        estimate.packed_bytes += self.pack_a * again * cube_space.m * cube_space.k * FLOAT_BYTES
        if thin := thin_cols(self.tile, cube_space.n, min(self.block.k, cube_space.k)):
            padded = cube_space.n - thin + self.tile.isa.lanes
            # A dot product loads both its operands, and so costs about two columns.
            estimate.operations = estimate.operations * (cube_space.n + thin) // padded


@dataclass(frozen=True)
class Fitted:
    kernel: BlockedGemm
    shares: Size
    most_busy: int  # threads that may hold scratch memory at once, however many torch has
    thread_bytes: int
    partial_bytes: int

    @property
    def extra_bytes(self) -> int:
        return self.most_busy * self.thread_bytes + self.partial_bytes


def allocated_bytes(floats: int) -> int:
    return round_up(floats, _LINE) * FLOAT_BYTES


def _packed_row(floats: int) -> int:
    return round_up(floats, _LINE) | _LINE


def _longest_share(length: int, unit: int, shares: int) -> int:
    return min(length, ceil_div(ceil_div(length, unit), shares) * unit)


def _thread_bytes(kernel: BlockedGemm, n: int, cols: int, depth: int) -> int:
    """What gemm.h allocates for blocks of `cols` by `depth`, in a matrix of `n` columns."""
    tile, line = kernel.tile, _packed_row(depth)
    floats = (tile.rows * kernel.pack_a + thin_cols(tile, n, depth)) * line
    if kernel.pack_b:
        floats += cols * (line if tile.along_k else depth)
    elif n < tile.isa.lanes and not tile.along_k:
        floats += tile.cols * depth
    return allocated_bytes(floats)


def _sums_bytes(kernel: BlockedGemm, k: int, block: Size) -> int:
    """What gemm.h allocates for the sums of a C that is too narrow to hold them."""
    rows = block.m if block.k < k else kernel.tile.rows
    return allocated_bytes(rows * _packed_row(block.n))


def fit(item: ConvMatrices, kernel: BlockedGemm, shares: Size, threads: int) -> Fitted:
    """Give up splits of K, then block size, then threads, until the extra memory fits.

    What is left at the last is one thread with one tile's columns, a vector deep: under 10 KiB,
    which only the tiniest operands do not cover.
    """
    gemm, tile, lanes = item.gemm, kernel.tile, kernel.tile.isa.lanes
    x, weight, out = item.problem.tensors
    room = int((x.elements + weight.elements) * gemm.element_bytes * _ROOM)
    copy_bytes, is_float = allocated_bytes(out.elements), gemm.element_bytes == FLOAT_BYTES
    # No share of K is empty, and the partial sums leave half the room to the blocks.
    splits = max(1, min(shares.k, ceil_div(gemm.k, lanes), is_float + room // 2 // copy_bytes))
    total = gemm.batch * shares.m * shares.n * splits
    partial_bytes, busy = (splits > 1) * (splits - is_float) * copy_bytes, min(threads, total)
    keeps_sums = not is_float and splits == 1

    rows = min(kernel.block.m, round_up(_longest_share(gemm.m, tile.rows, shares.m), tile.rows))
    cols = min(kernel.block.n, round_up(_longest_share(gemm.n, lanes, shares.n), tile.cols))
    unit = lanes if is_float else 2 * _LINE
    depth = min(kernel.block.k, round_up(_longest_share(gemm.k, lanes, splits), unit))
    block, left = kernel.block, room - partial_bytes
    while True:
        sums = keeps_sums * _sums_bytes(kernel, gemm.k, Size(rows, cols, depth))
        each = sums + _thread_bytes(kernel, gemm.n, cols, depth)
        mostly_sums = 2 * sums > each
        can_narrow = cols > tile.cols and (kernel.pack_b or mostly_sums)
        if each * busy <= left:
            break
        if mostly_sums and depth < gemm.k and rows > tile.rows and (rows > cols or not can_narrow):
            rows = ceil_div(rows // tile.rows, 2) * tile.rows
            block = replace(block, m=rows)
        elif can_narrow and (mostly_sums or 2 * cols > depth or depth <= lanes):
            cols = ceil_div(cols // tile.cols, 2) * tile.cols
        elif depth > lanes:
            depth = round_up(ceil_div(depth, 2), lanes)
        else:
            break
        block = Size(block.m, cols, depth)
    if each > left and splits > 1:
        return fit(item, kernel, replace(shares, k=1), threads)
    most_busy = min(total, max(1, left // each)) if each else total
    return Fitted(
        replace(kernel, block=block), replace(shares, k=splits), most_busy, each, partial_bytes
    )
