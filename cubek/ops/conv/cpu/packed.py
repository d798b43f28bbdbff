"""`cpu_conv_packed` and `cpu_winograd`: convolutions with a weight that is laid out ahead."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import ClassVar, Self

from cubek.core.blueprint import Blueprint
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.microkernel import CubePlanes, KernelEstimate, Microkernel
from cubek.core.operand import Geometry
from cubek.core.routine import Candidate, accepted, refuse
from cubek.core.tiling import Level, Size, TilingScheme, ceil_div, round_up
from cubek.kernels.cpu import cost
from cubek.kernels.cpu.compiler import CHUNK, ISAS, STRIP, Library
from cubek.kernels.cpu.microkernel import FLOAT_BYTES, PanelTile
from cubek.kernels.cpu.routine import (
    CpuRoutine,
    activation_number,
    packed,
    read_knobs,
    shares_refusal,
    thread_grids,
    with_no_other_fields,
)
from cubek.ops.conv.cpu.routine import window_fields
from cubek.ops.conv.problem import ConvProblem
from cubek.ops.matmul.problem import PACKED

# Each row of a tile has its address in a register, so none is taller than 8.
_TILES = {"avx512": ((6, 64), (8, 48), (8, 32), (8, 16)), "avx2": ((6, 16),), "neon": ((6, 16),)}
_ROWS = range(3, 9)
_SIDES = {"direct": 0, "f2": 2, "f4": 4}  # of the outputs that one row of a product makes
_FEW_CHANNELS = 16  # a tap of fewer is too short to be a run
# By side. With fewer, a transform does not repay itself, or its error nears the check's bound.
_LEAST_CHANNELS = {0: 0, 2: 16, 4: 64}
_MOST_ROOM_BYTES = 2**23  # for a thread's block of rows
_KEPT_WEIGHT_BYTES = 2**18  # so few stay in any L2 from one block of rows to the next
_PIECES = 16  # in a share, so that a thread that ends early can take some
# With this many rows each, threads share out only rows. In a model they then find their inputs in
# their own caches, which a race of one layer cannot show.
_OWN_ROWS = 96
_MEMORY_COST = 2.0  # of reading a weight between multiplications, over a bare stream


@dataclass(frozen=True)
class FilterTile(PanelTile):
    side: int  # of a Winograd tile, or 0

    @property
    def size(self) -> Size:
        return Size(self.rows, self.cols, CHUNK)

    @property
    def defines(self) -> dict[str, int]:
        return {"MR": self.rows, "NR": self.cols, "SIDE": self.side, "FORMAT": 0, "ZEROS": 0}


@dataclass(frozen=True)
class DirectConv(Microkernel[ConvProblem, FilterTile]):
    """One thread's walk: for a block of output pixels, each panel of filters, a block at a time."""

    DECLINE: ClassVar[str] = "no tile suits this problem"
    SIDES: ClassVar[tuple[int, ...]] = (0,)
    SLIVERS: ClassVar[tuple[int, ...]] = (8, 17, 34)
    DEPTHS: ClassVar[tuple[int, ...]] = (128, 512)

    tile: FilterTile
    block: Size

    @classmethod
    def settings(cls, hardware: Hardware) -> list[FilterTile]:
        widest = next(name for name in _TILES if name in hardware.features)
        return [
            FilterTile(ISAS[widest], rows, cols, side)
            for rows, cols in _TILES[widest]
            for side in cls.SIDES
        ]

    @classmethod
    def admits(cls, item: ConvProblem) -> Refusal | None:
        if not item.is_laid_out:
            return Refusal(Cause.CALL, "needs a weight that is laid out ahead")
        return None

    @classmethod
    def candidates(
        cls, hardware: Hardware, item: ConvProblem, settings: FilterTile
    ) -> Iterator[Self]:
        tile = settings
        if tile.cols > round_up(item.group_outputs, STRIP):
            return
        needed = ceil_div(cls(tile, tile.size).rows(item), tile.rows)
        for slivers in dict.fromkeys(min(each, needed) for each in cls.SLIVERS):
            for depth in cls.DEPTHS[: 1 if item.gemm.k <= cls.DEPTHS[0] else None]:
                yield cls(tile, Size(slivers * tile.rows, tile.cols, depth))

    def rows(self, item: ConvProblem) -> int:
        return item.positions

    def run(self, item: ConvProblem) -> int:
        """The elements of a filter that meet neighbours in the input."""
        joins = item.input[1] < _FEW_CHANNELS and item.groups == item.dilation[-1] == 1
        return item.group_inputs * (item.weight[-1] if joins else 1)

    def filter_bytes(self, item: ConvProblem) -> int:
        """Those that it reads of one filter."""
        return item.gemm.k * item.element_bytes

    def _copies(self, item: ConvProblem) -> bool:
        return item.dtype != "fp32" or self.run(item) > item.group_inputs

    def row_bytes(self, item: ConvProblem) -> int:
        """What a thread may hold for each row of its block."""
        runs = item.gemm.k // self.run(item)
        copied = self._copies(item) * round_up(self.run(item) * item.groups, STRIP)
        return (self.tile.cols + runs * (2 + copied)) * FLOAT_BYTES

    def fields(self, item: ConvProblem) -> tuple[int, ...]:
        """Those of its `struct plan` after the blocks. Blocks of K are near-equal."""
        run, deepest = self.run(item), self.block.k
        runs = item.gemm.k // run
        together = ceil_div(runs, ceil_div(runs, max(1, deepest // round_up(run, CHUNK))))
        depth = round_up(ceil_div(run, ceil_div(run, deepest)), CHUNK)
        span = run // item.group_inputs
        return *window_fields(item), span, together, depth, self._copies(item)

    def estimate(
        self, item: ConvProblem, cube_space: Size, planes: CubePlanes, estimate: KernelEstimate
    ) -> None:
        m, n, k = cube_space.m, cube_space.n, cube_space.k
        estimate.operations = 2 * m * n * k
        estimate.steps = ceil_div(k, self.block.k)
        estimate.packed_bytes = m * k * item.groups * FLOAT_BYTES * (item.dtype != "fp32")
        # Of a block of rows, which should stay in L2.
        read = min(item.taps, prod(item.stride)) * item.input[1] * item.element_bytes
        estimate.shared_bytes = min(m, self.block.m) * (read + self.row_bytes(item))
        estimate.loaded_bytes = m * read


@dataclass(frozen=True)
class WinogradConv(DirectConv):
    """Its rows are tiles of the output. It takes all of K at once."""

    SIDES: ClassVar[tuple[int, ...]] = (2, 4)
    SLIVERS: ClassVar[tuple[int, ...]] = (2, 3, 5, 9, 17, 34)
    DEPTHS: ClassVar[tuple[int, ...]] = (CHUNK,)

    @classmethod
    def admits(cls, item: ConvProblem) -> Refusal | None:
        if refusal := super().admits(item):
            return refusal
        if item.filter_size != (3, 3) or max(*item.stride, *item.dilation, item.groups) > 1:
            return Refusal(Cause.CALL, "needs a 3x3 filter, with no stride, dilation or groups")
        return None

    @property
    def points(self) -> int:
        return (self.tile.side + 2) ** 2

    def rows(self, item: ConvProblem) -> int:
        return item.input[0] * prod(ceil_div(size, self.tile.side) for size in item.output[2:])

    def filter_bytes(self, item: ConvProblem) -> int:
        return self.points * item.group_inputs * FLOAT_BYTES

    def row_bytes(self, item: ConvProblem) -> int:
        return self.points * (item.group_inputs + self.tile.cols) * FLOAT_BYTES

    def fields(self, item: ConvProblem) -> tuple[int, ...]:
        return *item.input[2:], *item.output[2:], *item.padding

    def estimate(
        self, item: ConvProblem, cube_space: Size, planes: CubePlanes, estimate: KernelEstimate
    ) -> None:
        m, n, channels = cube_space.m, cube_space.n, item.group_inputs
        estimate.operations = 2 * m * n * channels * self.points
        estimate.steps = self.points
        estimate.packed_bytes = m * self.points * (channels + n) * FLOAT_BYTES
        estimate.shared_bytes = min(m, self.block.m) * self.row_bytes(item)
        estimate.loaded_bytes = m * self.tile.side**2 * channels * item.element_bytes


def _panels(problem: ConvProblem, tile: FilterTile) -> int:
    return problem.groups * ceil_div(problem.group_outputs, tile.cols)


def _share(problem: ConvProblem, kernel: DirectConv, shares: Size) -> Size:
    cols = ceil_div(_panels(problem, kernel.tile), shares.n) * kernel.tile.cols
    return Size(ceil_div(kernel.rows(problem), shares.m), cols, problem.gemm.k)


def _time_us(hardware: Hardware, problem: ConvProblem, kernel: DirectConv, shares: Size) -> float:
    tile, share = kernel.tile, _share(problem, kernel, shares)
    counts = KernelEstimate(cubes=shares.m * shares.n)
    kernel.estimate(problem, share, CubePlanes(1, 1), counts)
    blocks = ceil_div(share.m, kernel.block.m)
    height = share.m / ceil_div(share.m, tile.rows)
    multiply = counts.operations / (hardware.vector_tflops * 1e6 / hardware.workers)
    multiply *= max(1, (tile.rows - 2) / height) * (1 + 0.5 * (1 / height + 1 / tile.vectors))
    multiply *= 1 + 4 * counts.steps * 2 * share.m * share.n / counts.operations  # sums in and out
    block_bytes = tile.cols * kernel.filter_bytes(problem) / counts.steps
    multiply *= 1 + (0.12 if tile.side else 0.04) * (block_bytes > 0.8 * hardware.l1_bytes)
    multiply *= 1 + 0.2 / (blocks * share.n / tile.cols)  # few pieces are hard to help with
    spilt = counts.shared_bytes / hardware.l2_bytes
    multiply *= 1 + 0.3 * min(spilt, 2) ** 2
    weight_bytes = share.n * kernel.filter_bytes(problem)
    # Later blocks of rows find the weight in L2 if it fits, and else in the last cache.
    again = 0.5 if spilt + weight_bytes / hardware.l2_bytes > 0.8 else 0.02
    fetch = weight_bytes * _MEMORY_COST / (hardware.memory_gb_per_s * 1e3 / hardware.workers)
    fetch *= (1 + 1 / shares.m) / 2 + again * (blocks - 1)  # threads fetch for each other
    multiply *= 1 + 0.1 / min(kernel.block.m / tile.rows, 16)  # each block starts on cold lines
    each = float((multiply**2 + fetch**2) ** 0.5) + counts.packed_bytes / cost.COPY_RATE
    return cost.on_team_us(hardware, counts, each)


class CpuConvPacked(CpuRoutine[ConvProblem, DirectConv]):
    op = "conv"
    name = "cpu_conv_packed"
    microkernel = DirectConv
    template = Path(__file__).with_name("direct.c")

    def place(
        self, hardware: Hardware, problem: ConvProblem, kernel: DirectConv
    ) -> Iterator[Candidate]:
        tile, seen = kernel.tile, kernel.block.m // kernel.tile.rows
        slivers = ceil_div(kernel.rows(problem), tile.rows)
        lower = max((each for each in kernel.SLIVERS if each < seen), default=0)
        for shares in thread_grids(hardware.workers, 1, slivers, _panels(problem, tile)):
            is_new = lower < ceil_div(slivers, shares.m)  # or a shorter block is the same launch
            if is_new and (shares.n == 1 or kernel.rows(problem) < _OWN_ROWS * shares.m * shares.n):
                yield self._candidate(hardware, problem, kernel, shares)

    def survey(self, hardware: Hardware, problem: ConvProblem) -> Iterator[Candidate | Refusal]:
        """The best of each way to sum opens a search, as the estimate compares those worst."""
        outcomes = list(super().survey(hardware, problem))
        ranked = sorted(
            (c for c in outcomes if isinstance(c, Candidate)), key=lambda c: -c.estimate_us
        )
        bests = {each.blueprint.knobs["sums"]: each for each in ranked}.values()
        opens = not problem.is_depthwise
        return (
            replace(c, opens=opens) if isinstance(c, Candidate) and c in bests else c
            for c in outcomes
        )

    def _candidate(
        self, hardware: Hardware, problem: ConvProblem, kernel: DirectConv, shares: Size
    ) -> Candidate:
        tile, block = kernel.tile, kernel.block
        tiling = TilingScheme(tile.size, Size(block.m // tile.rows, 1, block.k // CHUNK), shares)
        knobs = {"sums": next(name for name, side in _SIDES.items() if side == tile.side)}
        needs = {"weight_format": PACKED, "min_channels": _LEAST_CHANNELS[tile.side]}
        blueprint = self.blueprint(problem, tile, knobs, needs, tiling=tiling)
        return Candidate(blueprint, _time_us(hardware, problem, kernel, shares))

    def _adopt(self, hardware: Hardware, problem: ConvProblem, blueprint: Blueprint) -> Candidate:
        adopted = self._candidate(hardware, problem, *self.read(blueprint))
        return with_no_other_fields(adopted, blueprint)

    def read(self, blueprint: Blueprint) -> tuple[DirectConv, Size]:
        """Its kernel and its grid of threads. Raises a Refusal."""
        names = [name for name, side in _SIDES.items() if side in self.microkernel.SIDES]
        tiling, isa, name = read_knobs(blueprint, "sums", names)
        tile = FilterTile(isa, tiling.tile.m, tiling.tile.n, _SIDES[name])
        if tile.rows not in _ROWS or tile.cols % STRIP or tiling.tile.k != CHUNK:
            raise refuse(
                f"a tile has 3 to 8 rows, a multiple of {STRIP} columns and a k of {CHUNK}"
            )
        if tile.registers > isa.registers or isa.bf16_dot:
            raise refuse(f"{isa.name} does not hold a {tile.rows}x{tile.cols} tile of floats")
        if tiling.partition.n != 1:
            raise refuse("it takes one panel at a time: partition.n must be 1")
        kernel = self.microkernel(tile, tiling.elements(Level.PARTITION))
        return accepted(shares_refusal(tiling.stage) or (kernel, tiling.stage))

    def tile(self, blueprint: Blueprint) -> FilterTile:
        return self.read(blueprint)[0].tile

    def library(self, problem: ConvProblem, blueprint: Blueprint) -> Library:
        """One build serves every epilogue, which spares a model's tuning most compiles."""
        return Library(self.template, self.tile(blueprint), True, problem.dtype)

    def plan(
        self, problem: ConvProblem, blueprint: Blueprint, geometry: Geometry, threads: int
    ) -> bytes:
        kernel, shares = self.read(blueprint)
        tile, share = kernel.tile, _share(problem, kernel, shares)
        most = round_up(ceil_div(_MOST_ROOM_BYTES, kernel.row_bytes(problem)), tile.rows)
        rows = min(kernel.block.m, most)
        together = ceil_div(share.n // tile.cols * ceil_div(share.m, rows), _PIECES)
        refetches = share.n * kernel.filter_bytes(problem) > _KEPT_WEIGHT_BYTES
        return packed(
            *(kernel.rows(problem), problem.group_inputs, problem.group_outputs, problem.groups),
            *(rows, together, shares.m, shares.n, refetches, activation_number(problem)),
            *kernel.fields(problem),
        )

    def filters(self, problem: ConvProblem, blueprint: Blueprint) -> tuple[int, ...]:
        kernel = self.read(blueprint)[0]
        return problem.groups, kernel.tile.cols, kernel.run(problem), kernel.tile.side


class CpuWinograd(CpuConvPacked):
    name = "cpu_winograd"
    microkernel = WinogradConv
    template = Path(__file__).with_name("winograd.c")
