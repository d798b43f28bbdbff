"""Keeping a convolution's extra memory under the size of its input plus its weight."""

from dataclasses import dataclass, replace

from cubek.core.tiling import Size, ceil_div, round_up
from cubek.kernels.cpu.conv_microkernel import ImplicitProduct, thin_cols
from cubek.kernels.cpu.microkernel import FLOAT_BYTES, BlockedGemm

_LINE = 16  # floats in a cache line
_ROOM = 7 / 8  # the allocator adds headers, and the system rounds up to pages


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


def _longest_share(length: int, unit: int, shares: int) -> int:
    return min(length, ceil_div(ceil_div(length, unit), shares) * unit)


def _thread_bytes(kernel: BlockedGemm, n: int, cols: int, depth: int) -> int:
    """What gemm.c allocates for blocks of `cols` by `depth`, in a matrix of `n` columns."""
    tile, line = kernel.tile, round_up(depth, _LINE) | _LINE
    floats = (tile.rows * kernel.pack_a + thin_cols(tile, n, depth)) * line
    if kernel.pack_b:
        floats += cols * (line if tile.along_k else depth)
    elif n < tile.isa.lanes and not tile.along_k:
        floats += tile.cols * depth
    return allocated_bytes(floats)


def fit(item: ImplicitProduct, kernel: BlockedGemm, shares: Size, threads: int) -> Fitted:
    """Give up splits of K, then block size, then threads, until the extra memory fits.

    What is left at the last is one thread with one tile's columns, a vector deep: under 10 KiB,
    which only the tiniest operands do not cover.
    """
    product, tile, lanes = item.product, kernel.tile, kernel.tile.isa.lanes
    x, weight, out = item.problem.tensors
    room = int((x.elements + weight.elements) * FLOAT_BYTES * _ROOM)
    copy_bytes = allocated_bytes(out.elements)
    # No share of K is empty, and the partial sums leave half the room to the blocks.
    splits = min(shares.k, ceil_div(product.k, lanes), 1 + room // 2 // copy_bytes)
    total = product.batch * shares.m * shares.n * splits
    partial_bytes, busy = (splits - 1) * copy_bytes, min(threads, total)

    cols = min(kernel.block.n, round_up(_longest_share(product.n, lanes, shares.n), tile.cols))
    depth = min(kernel.block.k, round_up(_longest_share(product.k, lanes, splits), lanes))
    block, left = kernel.block, room - partial_bytes
    while (each := _thread_bytes(kernel, product.n, cols, depth)) * busy > left:
        if kernel.pack_b and cols > tile.cols and (2 * cols > depth or depth <= lanes):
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
