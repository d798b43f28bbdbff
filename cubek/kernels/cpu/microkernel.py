"""The CPU's two microkernels: a register tile, and the cache blocking built around it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from cubek.core.errors import Refusal
from cubek.core.hardware import Hardware
from cubek.core.microkernel import CubePlanes, KernelEstimate, Microkernel
from cubek.core.routine import refuse
from cubek.core.tiling import Size, ceil_div, next_power_of_two, round_up
from cubek.kernels.cpu.compiler import ISAS, Isa
from cubek.ops.matmul.problem import MatmulProblem

FLOAT_BYTES = 4
MAX_ROWS = 12  # each row of a tile takes a general register, of which x86 has 15

# (rows, vectors across) and, along K, (rows, columns); by the number of vector registers.
_TILES_ALONG_N = {
    32: ((6, 4), (8, 3), (12, 2), (4, 6), (2, 8), (1, 8), (1, 4)),
    16: ((6, 2), (4, 3), (2, 5), (1, 4)),  # one row is bound by B, which streams faster if narrow
}
_TILES_ALONG_K = {
    32: ((4, 6), (5, 5), (2, 8), (1, 8), (1, 4), (8, 3), (8, 1)),
    16: ((3, 4), (4, 3), (2, 4), (1, 8), (8, 1), (4, 1)),
}

_DEPTHS = (512, 256, 1024, 4096)
_WHOLE_DEPTH = 16384  # for one sliver along K, whose lines of B then run on unbroken
_STREAMING_DEPTHS = (8, 32)  # few enough rows of B for the prefetcher to follow each one
_L2_SHARES = (0.5, 0.25)  # for the block of B; A and C pass through the rest
_PACKED_A_BYTES = 4 * 2**20  # a core's usual share of the last cache
_COLD_BLOCK_BYTES = 32 * 1024  # many times what is in flight from memory, and little to wait for


@dataclass(frozen=True)
class RegisterTile(Microkernel[MatmulProblem, "RegisterTile"]):
    """The part of C that one thread holds in vector registers while it walks K.

    It is its own settings. Loads need no alignment and edges overlap, so it constrains no width.
    """

    DECLINE: ClassVar[str] = "the tile is taller or wider than this problem has use for"

    isa: Isa
    rows: int
    cols: int
    along_k: bool  # vectors run along K, not along N

    @property
    def size(self) -> Size:
        return Size(self.rows, self.cols, self.isa.lanes if self.along_k else 1)

    @property
    def vectors_across(self) -> int:
        return self.cols if self.along_k else self.cols // self.isa.lanes

    @property
    def b_layout(self) -> str:
        """The layout of B that it can read where it lies."""
        return "col" if self.along_k else "row"

    @property
    def reads_in_place(self) -> bool:
        """Whether it can at all. A vector along N needs pairs along K, and no layout has those."""
        return self.along_k or not self.isa.bf16_dot

    @property
    def registers(self) -> int:
        """The sums, the shorter side of their operands, and one more in passing."""
        return self.rows * self.vectors_across + min(self.rows, self.vectors_across) + 1

    @property
    def defines(self) -> dict[str, int]:
        return {"MR": self.rows, "NR": self.cols, "DOT": self.along_k}

    def refusal(self) -> Refusal | None:
        if not self.along_k and self.cols % self.isa.lanes:
            return refuse(f"tile.n must be a multiple of {self.isa.lanes}")
        if self.rows > MAX_ROWS or self.registers > self.isa.registers:
            return refuse(f"a {self.size} tile does not fit {self.isa.name}'s registers")
        return None

    @classmethod
    def settings(cls, hardware: Hardware) -> list["RegisterTile"]:
        return [
            cls(isa, rows, across * (1 if along_k else isa.lanes), along_k)
            for isa in ISAS.values()
            if isa.name in hardware.features
            for along_k, tiles in ((False, _TILES_ALONG_N), (True, _TILES_ALONG_K))
            for rows, across in tiles[isa.registers]
        ]

    @classmethod
    def candidates(cls, hardware: Hardware, item: MatmulProblem, settings: Any) -> Iterator[Self]:
        tile: Self = settings
        wasteful = tile.rows >= 2 * item.m or (tile.along_k and tile.cols >= 2 * item.n + 6)
        suits = tile.isa.is_general or (tile.isa.bf16_dot and item.dtype == "bf16")
        if tile.isa.name in hardware.features and suits and not wasteful and not tile.refusal():
            yield tile

    def estimate(
        self, item: MatmulProblem, cube_space: Size, planes: CubePlanes, estimate: KernelEstimate
    ) -> None:
        slivers = ceil_div(cube_space.m, self.rows)
        cols = round_up(cube_space.n, self.cols if self.along_k else self.isa.lanes)
        estimate.operations = 2 * slivers * self.rows * cols * cube_space.k
        estimate.fetched_bytes = slivers * cols * cube_space.k * FLOAT_BYTES
        estimate.registers = self.registers


@dataclass(frozen=True)
class BlockSettings:
    tile: RegisterTile
    depth: int
    l2_share: float

    @property
    def is_streaming(self) -> bool:
        return self.depth in _STREAMING_DEPTHS

    def block(self, hardware: Hardware, item: MatmulProblem, pack_b: bool) -> Size:
        """Blocks stop growing at the problem's size, so that equal walks are equal values."""
        tile = self.tile
        depth = min(self.depth, max(next_power_of_two(item.k), tile.size.k))
        rows = min(_PACKED_A_BYTES // (depth * FLOAT_BYTES), next_power_of_two(item.m))
        cols, room = next_power_of_two(item.n), int(hardware.l2_bytes * self.l2_share)
        # With one sliver no block of B is read twice, so none need fit the cache.
        if item.m > tile.rows or pack_b:
            widens = pack_b and not tile.isa.bf16_dot
            cols = min(cols, room // (depth * (FLOAT_BYTES if widens else item.element_bytes)))
        if item.element_bytes < FLOAT_BYTES:  # a sliver's sums then lie in scratch memory
            cols = min(cols, room // (tile.rows * FLOAT_BYTES))
        return Size(round_up(rows, tile.rows), round_up(max(cols, 1), tile.cols), depth)


@dataclass(frozen=True)
class BlockedGemm(Microkernel[MatmulProblem, BlockSettings]):
    """One thread's walk over its share of C, a cache block at a time."""

    DECLINE: ClassVar[str] = RegisterTile.DECLINE

    tile: RegisterTile
    block: Size
    pack_a: bool
    pack_b: bool

    @property
    def scratch_bytes(self) -> int:
        """The packing buffers of one thread, before padding."""
        lines = self.block.m * self.pack_a + (self.block.n if self.pack_b else self.tile.cols)
        return lines * self.block.k * FLOAT_BYTES

    @classmethod
    def settings(cls, hardware: Hardware) -> list[BlockSettings]:
        return [
            BlockSettings(tile, depth, l2_share)
            for tile in RegisterTile.settings(hardware)
            for depth in _DEPTHS + ((_WHOLE_DEPTH,) if tile.along_k else _STREAMING_DEPTHS)
            for l2_share in _L2_SHARES
        ]

    @classmethod
    def candidates(
        cls, hardware: Hardware, item: MatmulProblem, settings: BlockSettings
    ) -> Iterator[Self]:
        if isinstance(tile := RegisterTile.best(hardware, item, settings.tile), Refusal):
            return
        one_sliver = item.m <= tile.rows
        if settings.depth == _WHOLE_DEPTH and not one_sliver:
            return
        b_in_place = item.b_layout == tile.b_layout and tile.reads_in_place
        packs_a = item.a_layout == "col" or item.element_bytes < FLOAT_BYTES
        for pack_b in (False, True) if b_in_place else (True,):
            if pack_b and (settings.is_streaming or (one_sliver and b_in_place)):
                continue
            block = settings.block(hardware, item, pack_b)
            if not packs_a:
                yield cls(tile, block, False, pack_b)
            if packs_a or (item.n > block.n and not one_sliver):
                yield cls(tile, block, True, pack_b)
            if item.has_cold_weight and tile.along_k and not (pack_b or one_sliver):
                # Each block asks for the next, so short ones keep memory busy from the start.
                cols = _COLD_BLOCK_BYTES // (min(block.k, item.k) * item.element_bytes)
                short = replace(block, n=min(block.n, round_up(cols, tile.cols)))
                yield cls(tile, short, packs_a, pack_b)

    def estimate(
        self, item: MatmulProblem, cube_space: Size, planes: CubePlanes, estimate: KernelEstimate
    ) -> None:
        a_bytes = cube_space.m * cube_space.k * FLOAT_BYTES
        b_bytes = cube_space.n * cube_space.k * FLOAT_BYTES * ceil_div(cube_space.m, self.block.m)
        estimate.steps = ceil_div(cube_space.k, self.block.k)
        narrowing = FLOAT_BYTES // item.element_bytes
        estimate.loaded_bytes = (
            a_bytes * ceil_div(cube_space.n, self.block.n) + b_bytes // narrowing
        )
        estimate.packed_bytes = a_bytes * self.pack_a + b_bytes * self.pack_b
        estimate.stored_bytes = cube_space.m * cube_space.n * FLOAT_BYTES * estimate.steps
        self.tile.estimate(item, cube_space, planes, estimate)
        if self.tile.isa.bf16_dot or not self.pack_b:
            estimate.fetched_bytes //= narrowing


@dataclass(frozen=True)
class PanelTile:
    """A register tile over a weight that lies in panels."""

    isa: Isa
    rows: int
    cols: int

    @property
    def vectors(self) -> int:
        return self.cols // self.isa.lanes

    @property
    def registers(self) -> int:
        return (self.rows + 1) * self.vectors + 1
