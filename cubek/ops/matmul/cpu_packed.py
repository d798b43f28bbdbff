"""`cpu_packed`: the product with a weight that is laid out ahead."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

from cubek.core.blueprint import Blueprint
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.microkernel import CubePlanes, KernelEstimate, Microkernel
from cubek.core.operand import Geometry
from cubek.core.routine import Candidate, accepted, refuse
from cubek.core.tiling import Level, Size, TilingScheme, ceil_div, next_power_of_two, round_up
from cubek.core.types import WEIGHT_TYPES
from cubek.kernels.cpu import cost
from cubek.kernels.cpu.compiler import CHUNK, ISAS, STRIP, Isa, Library
from cubek.kernels.cpu.microkernel import FLOAT_BYTES, PanelTile
from cubek.kernels.cpu.routine import (
    MAX_SCRATCH_BYTES,
    CpuRoutine,
    activation_number,
    packed,
    shares_refusal,
    thread_grids,
    with_no_other_fields,
)
from cubek.ops.matmul.problem import PACKED, MatmulProblem

_FORMATS = (PACKED, *WEIGHT_TYPES)  # as in panels.h
_PANELS = (16, 32, 64)
_DECODES = ("registers", "cache")
_KNOBS = {"isa": tuple(ISAS), "decode": _DECODES, "fetch": (1, 2, 4, 8), "panel": _PANELS}

# (rows, vectors across), by the number of vector registers.
_TILES = {
    32: ((6, 4), (8, 3), (8, 2), (12, 2), (5, 4), (4, 4), (3, 4), (2, 6), (1, 8), (1, 6), (1, 4)),
    16: ((6, 2), (4, 3), (8, 1), (5, 2), (4, 2), (3, 3), (2, 4), (1, 6), (1, 4)),
}


class _Integers(NamedTuple):
    """How an instruction set multiplies a weight that stays integers."""

    tiles: tuple[tuple[int, int], ...]
    decode_costs: dict[str, float]  # by the formats that it takes, as `_DECODE_COST`
    rate: float  # over multiply-adds
    most_rows: float = math.inf
    in_quads: bool = False  # as quads.h does, and not digits.h


_INTEGERS = {
    # The rate would be 4/3, but loads bind it.
    "avx512vnni": _Integers(
        ((4, 2), (3, 2), (2, 3), (1, 4), (1, 6)), {"int8": 3 / 4, "int4": 3 / 8}, 1.08
    ),
    # Each product takes an addition too, so only the decoding is quicker.
    "avx2bytes": _Integers(((2, 2), (1, 2)), {"int4": 1 / 4}, 0.85, most_rows=2),
    "avx2words": _Integers(
        ((4, 2), (3, 2), (2, 3), (1, 8), (1, 6), (1, 4)),
        {"int8": 1 / 2, "int4": 7 / 8, "mxfp4": 9 / 8},
        0.92,
        most_rows=12,
        in_quads=True,
    ),
}
_PLACES, _RUN = 3, 128  # as in digits.h
_DEPTHS = (256, 128, 512)
# With one sliver, memory is fastest if each strip is fetched only this many cache lines ahead.
_LINES_AHEAD = (16, 32, 64)
_WIDTHS = (1, 3, 6)  # tiles
_WIDEST_BLOCK = 4096  # its columns' addresses are kept on the stack
_A_BYTES = (2**22, 2**19)  # that a thread packs at a time: for the last cache, or for its L2
# Vector instructions for each vector of weights.
_DECODE_COST = {"fp32": 0, "bf16": 1, "fp16": 1.5, "int8": 2.5, "int4": 2.5, "fp8": 3.5, "mxfp4": 3}


def _tiles(isa: Isa) -> tuple[tuple[int, int], ...]:
    return _INTEGERS[isa.name].tiles if isa.byte_dot else _TILES[isa.registers]


def _strip_lines(problem: MatmulProblem) -> int:
    return STRIP * CHUNK * problem.b_type.bits // 8 // 64


@dataclass(frozen=True)
class PackedTile(PanelTile):
    staged: bool  # a block of the weight is decoded into the cache, and not by every tile
    fetches: int = 1  # cache lines that it asks for ahead, for each strip that it multiplies

    @property
    def in_quads(self) -> bool:
        return self.isa.byte_dot and _INTEGERS[self.isa.name].in_quads

    @property
    def in_digits(self) -> bool:
        return self.isa.byte_dot and not self.in_quads

    @property
    def defines(self) -> dict[str, int]:
        form = {"STAGED": self.staged, "DIGITS": self.in_digits, "QUADS": self.in_quads}
        return {"MR": self.rows, "NR": self.cols, **form, "FETCHES": self.fetches}

    @property
    def registers(self) -> int:
        if self.in_quads:  # a vector of the weight takes two, and one row needs only one at a time
            return self.rows * self.vectors + 2 * (self.vectors if self.rows > 1 else 1) + 4
        return super().registers + self.in_digits * (_PLACES - 1) * self.rows * self.vectors

    @property
    def run(self) -> int:
        """A block's depth is a multiple of it."""
        return _RUN if self.in_digits else CHUNK

    def refusal(self, problem: MatmulProblem) -> Refusal | None:
        if self.cols % self.isa.lanes or self.registers > self.isa.registers:
            return refuse(f"{self.isa.name}'s registers do not hold a {self.rows}x{self.cols} tile")
        if self.isa.bf16_dot and (self.staged or problem.b_type.name != "bf16"):
            return refuse(f"{self.isa.name} multiplies a bf16 weight as it lies, and no other")
        if self.isa.byte_dot:
            formats = _INTEGERS[self.isa.name].decode_costs
            is_taken = problem.dtype == "bf16" and problem.b_type.name in formats
            if problem.group_size % self.run or not is_taken:
                return refuse(
                    f"{self.isa.name} takes bf16 by {' or '.join(formats)}, "
                    f"with groups in multiples of {self.run}"
                )
        if self.in_quads and self.staged:
            return refuse(f"{self.isa.name} decodes in registers")
        if self.fetches > _strip_lines(problem):
            return refuse(f"a strip of this weight has fewer than {self.fetches} cache lines")
        if self.staged and problem.b_type.name == "fp32":
            return refuse("an fp32 weight has nothing to decode into the cache")
        return None


@dataclass(frozen=True)
class _Build(PackedTile):
    format: int = 0
    zero_points: bool = False

    @property
    def defines(self) -> dict[str, int]:
        return super().defines | {"FORMAT": self.format, "ZEROS": self.zero_points}


@dataclass(frozen=True)
class PackedGemm(Microkernel[MatmulProblem, PackedTile]):
    """One thread's walk over its columns of the weight, a block at a time."""

    DECLINE: ClassVar[str] = "no tile suits this problem"

    tile: PackedTile
    block: Size
    panel: int

    @classmethod
    def settings(cls, hardware: Hardware) -> list[PackedTile]:
        present = [isa for isa in ISAS.values() if isa.feature in hardware.features]
        integer_lanes = max((isa.lanes for isa in present if isa.byte_dot), default=0)
        return [
            PackedTile(isa, rows, vectors * isa.lanes, staged)
            for isa in present
            if isa.lanes == integer_lanes or not isa.byte_dot
            for rows, vectors in _tiles(isa)
            for staged in (False, True)
        ]

    @classmethod
    def admits(cls, item: MatmulProblem) -> Refusal | None:
        if not item.weight_format:
            return Refusal(Cause.CALL, "needs a weight that is laid out ahead")
        if item.group_size % CHUNK:
            return Refusal(Cause.ALIGNMENT, f"needs groups in multiples of {CHUNK}")
        return None

    @classmethod
    def candidates(
        cls, hardware: Hardware, item: MatmulProblem, settings: PackedTile
    ) -> Iterator[Self]:
        tile, has_one_sliver = settings, item.m <= settings.rows
        is_idle = tile.rows >= 2 * item.m or (tile.staged and has_one_sliver)
        if is_idle or (tile.rows <= 2 and item.m > 4 * tile.rows) or tile.refusal(item):
            return
        if tile.isa.byte_dot and item.m > _INTEGERS[tile.isa.name].most_rows:
            return
        # The slivers share out the fetching, so that it overlaps as much arithmetic as it can.
        slivers = ceil_div(item.m, tile.rows)
        tile = replace(tile, fetches=next_power_of_two(ceil_div(_strip_lines(item), slivers)))
        short = [lines // _strip_lines(item) * CHUNK for lines in _LINES_AHEAD]
        longest = Size(*(next_power_of_two(size) for size in (item.m, item.n, max(item.k, CHUNK))))
        blocks = (
            Size(
                round_up(min(max(a_bytes // FLOAT_BYTES // longest.k, 32), longest.m), tile.rows),
                min(width, ceil_div(longest.n, tile.cols)) * tile.cols,
                max(min(depth, longest.k), tile.run),
            )
            for depth in (short if has_one_sliver else _DEPTHS)
            for width in (_WIDTHS[:1] if has_one_sliver else _WIDTHS)
            for a_bytes in _A_BYTES
        )
        for block in dict.fromkeys(blocks):
            for panel in (each for each in _PANELS if each in (STRIP, tile.cols)):
                yield cls(tile, block, panel)

    def walk(self, item: MatmulProblem) -> tuple[int, ...]:
        """The depth that shares a scale, how many such there are, and the block as it runs."""
        block, depth = self.block, round_up(item.k, CHUNK)
        rows = min(block.m, round_up(ceil_div(max(_A_BYTES), depth), self.tile.rows))  # a long K
        # Blocks of near-equal depth, which end where groups do if they can.
        unit = item.group_size if 0 < item.group_size <= block.k else max(self.tile.run, 2 * CHUNK)
        even = round_up(ceil_div(depth, ceil_div(depth, block.k)), unit)
        return item.group_size or depth, item.groups, rows, block.n, even

    def estimate(
        self, item: MatmulProblem, cube_space: Size, planes: CubePlanes, estimate: KernelEstimate
    ) -> None:
        m, n, k = cube_space.m, cube_space.n, cube_space.k
        estimate.operations = 2 * round_up(m, self.tile.rows) * n * k
        estimate.loaded_bytes = n * k * item.b_type.bits // 8 * ceil_div(m, self.block.m)
        estimate.packed_bytes = m * k * FLOAT_BYTES
        estimate.fetched_bytes = estimate.packed_bytes * ceil_div(n, self.block.n)
        groups = 1 if self.tile.staged else item.groups
        if self.tile.isa.byte_dot:  # cutting A costs as much again
            estimate.packed_bytes *= 2
        if self.tile.in_digits:  # a run ends as a group does
            groups = ceil_div(k, _RUN)
        blocks = ceil_div(k, self.block.k)
        estimate.steps = max(blocks if m > self.tile.rows else min(blocks, 2), groups)
        estimate.registers = self.tile.registers


def _arithmetic(isa: Isa, problem: MatmulProblem) -> tuple[float, float]:
    """The instructions that decode a vector of weights, and its products' rate over fp32's."""
    if isa.byte_dot:
        integers = _INTEGERS[isa.name]
        slowing = 1.3 if integers.in_quads and problem.zero_points else 1  # at every quad
        return integers.decode_costs[problem.b_type.name], integers.rate / slowing
    if isa.bf16_dot:
        return 0, 1.5
    return _DECODE_COST[problem.b_type.name] + problem.zero_points, 1


def _time_us(
    hardware: Hardware, problem: MatmulProblem, kernel: PackedGemm, share: Size, threads: int
) -> float:
    counts, tile, block = KernelEstimate(), kernel.tile, kernel.block
    kernel.estimate(problem, share, CubePlanes(1, 1), counts)
    decode, rate = _arithmetic(tile.isa, problem)
    rows = min(block.m, share.m)
    extra = (decode + 4) / rows if tile.staged else decode / tile.rows
    extra += 0.25 * (tile.rows + tile.vectors) / (tile.rows * tile.vectors)  # loads
    extra += (6 + 24 / tile.rows) * counts.steps / share.k  # each ends by adding to sums in memory
    if decode and not tile.staged and tile.registers + tile.vectors + 1 >= tile.isa.registers:
        # Decoding runs short of registers. With none to spare, each of its steps may spill.
        is_full = tile.registers == tile.isa.registers and not tile.isa.byte_dot
        extra += 0.05 * (decode if is_full else 1)
    if rows > tile.rows:  # a block shares L2 with the next one, with A and with the sums
        held = block.n * block.k * (problem.b_type.bits / 4 + FLOAT_BYTES * tile.staged)
        extra += 0.3 * (held / hardware.l2_bytes) ** 2
    edge_sums = tile.rows if tile.rows > 1 else max(tile.vectors // 4 * 2, 1)  # as in packed.h
    extra += share.n % tile.cols / share.n * (max(cost.SUMS_IN_FLIGHT / edge_sums, 1.4) - 1)
    core_rate = hardware.vector_tflops * 1e6 / hardware.workers * rate
    multiply = counts.operations / core_rate * (1 + extra) * cost.narrowness(hardware, tile.isa)
    a_stays = rows * share.k * FLOAT_BYTES <= hardware.l2_bytes / 2
    multiply += counts.fetched_bytes / (cost.L1_RATE * (2 if a_stays else 0.5))
    fetch = counts.loaded_bytes / (hardware.memory_gb_per_s * 1e3 / hardware.workers)
    if rows <= tile.rows:  # each strip is a stream, and memory serves many best
        ahead = block.k // CHUNK * _strip_lines(problem)
        fetch *= 1 + 0.5 * STRIP / tile.cols + 0.02 * abs(math.log2(ahead / _LINES_AHEAD[0]))
    else:
        fetch *= 1.4
    each = float((multiply**3 + fetch**3) ** (1 / 3)) + counts.packed_bytes / cost.TRANSPOSE_RATE
    return cost.on_team_us(hardware, KernelEstimate(cubes=threads), each)


class CpuPacked(CpuRoutine[MatmulProblem, PackedGemm]):
    op = "matmul"
    name = "cpu_packed"
    microkernel = PackedGemm
    template = Path(__file__).with_suffix(".c")

    def place(
        self, hardware: Hardware, problem: MatmulProblem, kernel: PackedGemm
    ) -> Iterator[Candidate]:
        rows, cols = ceil_div(problem.m, kernel.tile.rows), ceil_div(problem.n, STRIP)
        for shares in thread_grids(hardware.workers, 1, rows, cols):
            yield self.candidate(hardware, problem, kernel, shares)

    def candidate(
        self, hardware: Hardware, problem: MatmulProblem, kernel: PackedGemm, shares: Size
    ) -> Candidate:
        tile, block = kernel.tile, kernel.block
        partition = Size(block.m // tile.rows, block.n // tile.cols, block.k // CHUNK)
        blueprint = self.blueprint(
            problem,
            tile,
            {"decode": _DECODES[tile.staged], "fetch": tile.fetches, "panel": kernel.panel},
            {"weight_format": problem.weight_format},
            tiling=TilingScheme(Size(tile.rows, tile.cols, CHUNK), partition, shares),
        )
        cols = round_up(ceil_div(problem.n, shares.n), STRIP)
        share = Size(ceil_div(problem.m, shares.m), cols, problem.k)
        return Candidate(blueprint, _time_us(hardware, problem, kernel, share, shares.m * shares.n))

    def _adopt(self, hardware: Hardware, problem: MatmulProblem, blueprint: Blueprint) -> Candidate:
        kernel, shares = self.read(blueprint)
        adopted = kernel.tile.refusal(problem) or self.candidate(hardware, problem, kernel, shares)
        return with_no_other_fields(accepted(adopted), blueprint)

    def tile(self, blueprint: Blueprint) -> PackedTile:
        return self.read(blueprint)[0].tile

    def library(self, problem: MatmulProblem, blueprint: Blueprint) -> Library:
        format, tile = _FORMATS.index(problem.weight_format), self.tile(blueprint)
        build = _Build(**vars(tile), format=format, zero_points=problem.zero_points)
        return Library(self.template, build, problem.is_fused, problem.dtype)

    def plan(
        self, problem: MatmulProblem, blueprint: Blueprint, geometry: Geometry, threads: int
    ) -> bytes:
        kernel, shares = self.read(blueprint)
        sizes = (problem.m, problem.n, problem.k, *kernel.walk(problem))
        return packed(*sizes, shares.m, shares.n, activation_number(problem))

    def panel(self, blueprint: Blueprint) -> int:
        return self.read(blueprint)[0].panel

    def read(self, blueprint: Blueprint) -> tuple[PackedGemm, Size]:
        """Its kernel and its grid of threads. Raises a Refusal."""
        tiling, knobs = blueprint.tiling, blueprint.knobs
        if not (tiling and all(knobs.get(name) in values for name, values in _KNOBS.items())):
            wanted = (f"{name} ({', '.join(map(str, values))})" for name, values in _KNOBS.items())
            raise refuse(f"needs a tiling and these knobs: {'; '.join(wanted)}")
        if tiling.tile.k != CHUNK:
            raise refuse(f"tile.k must be {CHUNK}")
        block = tiling.elements(Level.PARTITION)
        if (
            block.m + block.k
        ) * block.n * FLOAT_BYTES > MAX_SCRATCH_BYTES or block.n > _WIDEST_BLOCK:
            raise refuse(f"a cache block of {block} is larger than any cache")
        isa, staged = ISAS[str(knobs["isa"])], knobs["decode"] == "cache"
        tile = PackedTile(isa, tiling.tile.m, tiling.tile.n, staged, int(knobs["fetch"]))
        kernel = PackedGemm(tile, block, int(knobs["panel"]))
        return accepted(shares_refusal(tiling.stage) or (kernel, tiling.stage))
