"""`cpu_depthwise`: a direct kernel for convolutions with one input channel in each group.

The tile is positions by channels, and the stage is the grid of threads: shares of the
output rows by shares of the channels. Nothing is read twice from afar, so there is no cache block.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from cubek.core.blueprint import Blueprint, Requirements
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.microkernel import CubePlanes, KernelEstimate, Microkernel
from cubek.core.routine import Candidate
from cubek.core.tiling import Size, TilingScheme, ceil_div, round_up
from cubek.core.vectorization import Vectorization
from cubek.kernels.cpu import cost
from cubek.kernels.cpu.isa import ISAS, Isa
from cubek.kernels.cpu.microkernel import FLOAT_BYTES, MAX_ROWS, call_refusal
from cubek.kernels.cpu.placement import (
    CpuRoutine,
    shares_refusal,
    thread_grids,
    unless_fields_unused,
)
from cubek.ops.conv.problem import FORWARD, ConvProblem

_ACROSS = ("positions", "channels")
_ONE = Size(1, 1, 1)

# (positions, vectors of channels), by the number of vector registers.
_TILES_ACROSS_CHANNELS = {
    32: ((4, 4), (6, 2), (5, 4), (4, 6), (8, 2), (2, 8), (8, 1)),
    16: ((4, 2), (6, 2), (3, 4), (8, 1)),
}
_VECTORS_ACROSS_POSITIONS = {32: (8, 7, 14, 4), 16: (6, 4)}


def _row_width(problem: ConvProblem) -> int:
    """The kernel's rows lie along the last axis that has more than one output."""
    return next((size for size in problem.output[:1:-1] if size > 1), 1)


@dataclass(frozen=True)
class DepthwiseSettings:
    isa: Isa
    positions: int
    channels: int
    across_channels: bool


@dataclass(frozen=True)
class DepthwiseTile(Microkernel[ConvProblem, DepthwiseSettings]):
    """The outputs that one thread holds in vector registers while it walks the taps."""

    DECLINE: ClassVar[str] = "the tile does not suit this problem's layout or channels"
    template: ClassVar[str] = "depthwise.c"

    isa: Isa
    positions: int
    channels: int
    across_channels: bool  # what a vector holds; else it holds positions

    @property
    def sums(self) -> int:
        return self.positions * self.channels // self.isa.lanes

    @property
    def registers(self) -> int:
        """The sums, the inputs that slide past them, a weight and two halves of a load."""
        return self.sums * (1 if self.across_channels else 2) + 3

    @property
    def defines(self) -> dict[str, int]:
        down = self.positions if self.across_channels else self.sums
        return {"MR": down, "NR": self.channels, "ACROSS_CHANNELS": self.across_channels}

    def shared_channels(self, problem: ConvProblem) -> tuple[int, int]:
        """The channels that threads share out, and the unit that they do it in."""
        if self.across_channels:
            return problem.groups, self.isa.lanes
        return problem.weight[0], 1

    def refusal(self) -> Refusal | None:
        lanes = self.isa.lanes
        if self.across_channels and self.channels % lanes:
            return Refusal(
                Cause.BLUEPRINT, f"across channels, tile.n must be a multiple of {lanes}"
            )
        if not self.across_channels and (self.positions % lanes or self.channels > 1):
            return Refusal(
                Cause.BLUEPRINT,
                f"across positions, tile.m must be a multiple of {lanes} and tile.n must be 1",
            )
        too_tall = self.across_channels and self.positions > MAX_ROWS
        if too_tall or self.registers > self.isa.registers:
            return Refusal(Cause.BLUEPRINT, f"the tile does not fit {self.isa.name}'s registers")
        return None

    def layout_refusal(self, problem: ConvProblem) -> Refusal | None:
        if self.across_channels and not problem.tensors[0].channels_last:
            return Refusal(Cause.LAYOUT, "vectors across channels need a channels-last input")
        return None

    @classmethod
    def settings(cls, hardware: Hardware) -> list[DepthwiseSettings]:
        settings = []
        for isa in (isa for isa in ISAS.values() if isa.name in hardware.features):
            for positions, vectors in _TILES_ACROSS_CHANNELS[isa.registers]:
                settings.append(DepthwiseSettings(isa, positions, vectors * isa.lanes, True))
            for vectors in _VECTORS_ACROSS_POSITIONS[isa.registers]:
                settings.append(DepthwiseSettings(isa, vectors * isa.lanes, 1, False))
        return settings

    @classmethod
    def admits(cls, item: ConvProblem) -> Refusal | None:
        if not item.is_depthwise:
            return call_refusal(item) or Refusal(
                Cause.CALL, "needs one input channel in each group"
            )
        return call_refusal(item)

    @classmethod
    def candidates(
        cls, hardware: Hardware, item: ConvProblem, settings: DepthwiseSettings
    ) -> Iterator[Self]:
        tile = cls(settings.isa, settings.positions, settings.channels, settings.across_channels)
        channels, _ = tile.shared_channels(item)
        wasteful = tile.channels > max(channels, tile.isa.lanes)
        runs = tile.isa.name in hardware.features and not tile.refusal()
        if runs and not wasteful and not tile.layout_refusal(item):
            yield tile

    def vectorize(self, cube_space: Size, vectorization: Vectorization) -> None:
        # Loads need no alignment and edges are masked, so only the register's width binds.
        vectorization.divides("a", self.isa.lanes)
        vectorization.match("a", "out")
        if self.across_channels:
            vectorization.match("a", "b")
        else:
            vectorization.scalar("b")

    def estimate(
        self, item: ConvProblem, cube_space: Size, planes: CubePlanes, estimate: KernelEstimate
    ) -> None:
        """`cube_space` is output rows by `shared_channels`. A step is one tap of one tile."""
        (x, _, out), lanes, width = item.tensors, self.isa.lanes, _row_width(item)
        rows, channels = cube_space.m, cube_space.n
        tiles: float  # these two are for one row
        vectors: float
        if self.across_channels:
            rows *= item.group_outputs
            edges = min(width, 2 * ceil_div(item.padding[-1], item.stride[-1]))
            inner = width - edges
            wide = ceil_div(inner, self.positions) if inner >= self.positions else 0
            singles = edges if wide else width
            whole, rest = divmod(channels, self.channels)
            tiles = (wide + singles) * (whole + ceil_div(rest, lanes))
            vectors = (wide * self.positions + singles) * ceil_div(channels, lanes)
            loads = 1 + (wide + singles) / (wide * self.positions + singles)
            scatters = item.group_outputs > 1 or not out.channels_last
        else:
            height = min(rows, out.pixels // width)
            if height > 1:
                tiles = ceil_div(width, lanes) * ceil_div(height, self.sums) * channels / height
            else:
                tiles = ceil_div(width, self.positions) * channels
            vectors = tiles * self.sums
            adjacent = item.stride[-1] <= 2 and (not x.channels_last or item.groups == 1)
            loads = 2 * (item.stride[-1] if adjacent else lanes)  # they straddle cache lines
            if height > 1 and (down := item.axes[max(-2, -item.rank)]).dilation == 1:
                loads *= min(1, down.stride / down.taps + 1 / self.sums)  # the rest slide
            scatters = out.channels_last and not out.has_one_layout
        estimate.steps = int(rows * tiles * item.taps)
        estimate.operations = int(2 * rows * vectors * lanes * item.taps)
        estimate.fetched_bytes = int(rows * vectors * lanes * item.taps * loads) * FLOAT_BYTES
        estimate.stored_bytes = rows * width * channels * FLOAT_BYTES
        estimate.loaded_bytes = estimate.stored_bytes * x.elements // out.elements
        estimate.packed_bytes = estimate.stored_bytes * scatters
        estimate.registers = self.registers


def read_depthwise(blueprint: Blueprint) -> tuple[DepthwiseTile, Size] | Refusal:
    """The tile and the grid of threads that `blueprint` describes."""
    tiling, knobs = blueprint.tiling, blueprint.knobs
    isa = ISAS.get(str(knobs.get("isa")))
    if tiling is None or isa is None or knobs.get("across") not in _ACROSS or len(knobs) != 2:
        return Refusal(
            Cause.BLUEPRINT,
            f"needs a tiling and just two knobs: isa ({', '.join(ISAS)}) "
            f"and across ({', '.join(_ACROSS)})",
        )
    if tiling.partition != _ONE or tiling.tile.k != 1 or blueprint.split_k != 1:
        return Refusal(
            Cause.BLUEPRINT,
            "it has no cache block and no K to split: partition, tile.k and split_k must be 1",
        )
    tile = DepthwiseTile(isa, tiling.tile.m, tiling.tile.n, knobs["across"] == "channels")
    return shares_refusal(tiling.stage) or tile.refusal() or (tile, tiling.stage)


class CpuDepthwise(CpuRoutine[ConvProblem, DepthwiseTile]):
    op = "conv"
    name = "cpu_depthwise"
    microkernel = DepthwiseTile

    def item(self, problem: ConvProblem) -> ConvProblem:
        return problem

    def place(
        self, hardware: Hardware, problem: ConvProblem, kernel: DepthwiseTile
    ) -> Iterator[Candidate]:
        rows = problem.positions // _row_width(problem)
        cols = ceil_div(*kernel.shared_channels(problem))
        for shares in thread_grids(hardware.workers, 1, rows, cols):
            yield self._candidate(hardware, problem, kernel, shares)

    def _adopt(
        self, hardware: Hardware, problem: ConvProblem, blueprint: Blueprint
    ) -> Candidate | Refusal:
        described = read_depthwise(blueprint)
        if isinstance(described, Refusal):
            return described
        return described[0].layout_refusal(problem) or unless_fields_unused(
            self._candidate(hardware, problem, *described), blueprint
        )

    def _candidate(
        self, hardware: Hardware, problem: ConvProblem, tile: DepthwiseTile, shares: Size
    ) -> Candidate:
        blueprint = Blueprint(
            op=self.op,
            strategy=self.name,
            tiling=TilingScheme(Size(tile.positions, tile.channels, 1), _ONE, shares),
            knobs={"isa": tile.isa.name, "across": _ACROSS[tile.across_channels]},
            requires=Requirements(
                device_kind="cpu",
                features=(tile.isa.name,),
                dtype="fp32",
                conv_pass=FORWARD,
                conv_layouts=problem.layouts if tile.across_channels else None,
                depthwise=True,
            ),
        )
        channels, unit = tile.shared_channels(problem)
        share = Size(
            ceil_div(problem.positions // _row_width(problem), shares.m),
            min(channels, round_up(ceil_div(channels, shares.n), unit)),
            problem.taps,
        )
        counts = KernelEstimate(cubes=shares.m * shares.n)
        tile.estimate(problem, share, CubePlanes(1, 1), counts)
        return Candidate(blueprint, cost.direct_time_us(hardware, tile.isa, counts))
