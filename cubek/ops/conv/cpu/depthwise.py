"""`cpu_depthwise`: a direct kernel for convolutions with one input channel in each group.

The tile is positions by channels, and the stage is the grid of threads: shares of the
output rows by shares of the channels. Nothing is read twice from afar, so there is no cache block.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from cubek.core.blueprint import Blueprint
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.microkernel import CubePlanes, KernelEstimate, Microkernel
from cubek.core.operand import Geometry
from cubek.core.routine import Candidate, accepted, refuse
from cubek.core.tiling import Size, TilingScheme, ceil_div, round_up
from cubek.kernels.cpu import cost
from cubek.kernels.cpu.compiler import ISAS, Isa, Library
from cubek.kernels.cpu.microkernel import FLOAT_BYTES, MAX_ROWS
from cubek.kernels.cpu.routine import (
    CpuRoutine,
    activation_number,
    packed,
    read_knobs,
    shares_refusal,
    thread_grids,
    with_no_other_fields,
)
from cubek.ops.conv.cpu.microkernel import allocated_bytes, pass_refusal
from cubek.ops.conv.cpu.routine import window_fields
from cubek.ops.conv.fields import FORWARD
from cubek.ops.conv.problem import ConvProblem

_ACROSS = ("positions", "channels")
_ONE = Size(1, 1, 1)
_TAP_US = 0.001  # to find where a tap of a tile reads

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
class DepthwiseTile(Microkernel[ConvProblem, "DepthwiseTile"]):
    """The outputs that one thread holds in vector registers while it walks the taps.

    It is its own settings. Loads need no alignment and edges are masked, so it constrains no width.
    """

    DECLINE: ClassVar[str] = "the tile does not suit this problem's layout or channels"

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
            return refuse(f"across channels, tile.n must be a multiple of {lanes}")
        if not self.across_channels and (self.positions % lanes or self.channels > 1):
            return refuse(
                f"across positions, tile.m must be a multiple of {lanes} and tile.n must be 1"
            )
        too_tall = self.across_channels and self.positions > MAX_ROWS
        if too_tall or self.registers > self.isa.registers:
            return refuse(f"the tile does not fit {self.isa.name}'s registers")
        return None

    def layout_refusal(self, problem: ConvProblem) -> Refusal | None:
        if problem.is_laid_out and not self.across_channels:
            return Refusal(Cause.LAYOUT, "a weight that is laid out ahead lies across channels")
        if self.across_channels and not problem.tensors[0].channels_last:
            return Refusal(Cause.LAYOUT, "vectors across channels need a channels-last input")
        return None

    @classmethod
    def settings(cls, hardware: Hardware) -> list["DepthwiseTile"]:
        settings: list[DepthwiseTile] = []
        for isa in ISAS.values():
            if isa.name not in hardware.features or not isa.is_general:
                continue
            for positions, vectors in _TILES_ACROSS_CHANNELS[isa.registers]:
                settings.append(cls(isa, positions, vectors * isa.lanes, True))
            for vectors in _VECTORS_ACROSS_POSITIONS[isa.registers]:
                settings.append(cls(isa, vectors * isa.lanes, 1, False))
        return settings

    @classmethod
    def admits(cls, item: ConvProblem) -> Refusal | None:
        if refusal := pass_refusal(item):
            return refusal
        if not item.is_depthwise:
            return Refusal(Cause.CALL, "needs one input channel in each group")
        return Refusal(Cause.CALL, "adds no residual") if item.residual else None

    @classmethod
    def candidates(cls, hardware: Hardware, item: ConvProblem, settings: Any) -> Iterator[Self]:
        tile: Self = settings
        channels, _ = tile.shared_channels(item)
        wasteful = tile.channels > max(channels, tile.isa.lanes)
        runs = tile.isa.name in hardware.features and not tile.refusal()
        if runs and not wasteful and not tile.layout_refusal(item):
            yield tile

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
        estimate.stored_bytes = rows * width * channels * item.element_bytes
        estimate.loaded_bytes = estimate.stored_bytes * x.elements // out.elements
        estimate.packed_bytes = estimate.stored_bytes * scatters
        estimate.registers = self.registers


class _LaidOutTile(DepthwiseTile):
    @property
    def defines(self) -> dict[str, int]:
        return super().defines | {"LAID_OUT": 1}


class CpuDepthwise(CpuRoutine[ConvProblem, DepthwiseTile]):
    op = "conv"
    name = "cpu_depthwise"
    microkernel = DepthwiseTile
    template = Path(__file__).with_suffix(".c")

    def tile(self, blueprint: Blueprint) -> DepthwiseTile:
        tiling, isa, across = read_knobs(blueprint, "across", _ACROSS)
        if tiling.partition != _ONE or tiling.tile.k != 1 or blueprint.split_k != 1:
            raise refuse(
                "it has no cache block and no K to split: partition, tile.k and split_k must be 1"
            )
        tile = DepthwiseTile(isa, tiling.tile.m, tiling.tile.n, across == "channels")
        return accepted(shares_refusal(tiling.stage) or tile.refusal() or tile)

    def library(self, problem: ConvProblem, blueprint: Blueprint) -> Library:
        usual = super().library(problem, blueprint)
        if not problem.is_laid_out:
            return usual
        return replace(usual, tile=_LaidOutTile(**vars(usual.tile)), fused=True)

    def filters(self, problem: ConvProblem, blueprint: Blueprint) -> tuple[int, ...]:
        return (problem.groups,) * problem.is_laid_out

    def place(
        self, hardware: Hardware, problem: ConvProblem, kernel: DepthwiseTile
    ) -> Iterator[Candidate]:
        rows = problem.positions // _row_width(problem)
        cols = ceil_div(*kernel.shared_channels(problem))
        for shares in thread_grids(hardware.workers, 1, rows, cols):
            yield self._candidate(hardware, problem, kernel, shares)

    def _adopt(self, hardware: Hardware, problem: ConvProblem, blueprint: Blueprint) -> Candidate:
        tile = self.tile(blueprint)
        shares = accepted(tile.layout_refusal(problem) or _shares(blueprint))
        return with_no_other_fields(self._candidate(hardware, problem, tile, shares), blueprint)

    def _candidate(
        self, hardware: Hardware, problem: ConvProblem, tile: DepthwiseTile, shares: Size
    ) -> Candidate:
        layouts = problem.layouts if tile.across_channels else None
        needs = {"conv_pass": FORWARD, "conv_layouts": layouts, "depthwise": True}
        needs["weight_format"] = problem.weight_format
        tiling = TilingScheme(Size(tile.positions, tile.channels, 1), _ONE, shares)
        knobs = {"across": _ACROSS[tile.across_channels]}
        blueprint = self.blueprint(problem, tile, knobs, needs, tiling=tiling)
        channels, unit = tile.shared_channels(problem)
        share = Size(
            ceil_div(problem.positions // _row_width(problem), shares.m),
            min(channels, round_up(ceil_div(channels, shares.n), unit)),
            problem.taps,
        )
        counts = KernelEstimate(cubes=shares.m * shares.n)
        tile.estimate(problem, share, CubePlanes(1, 1), counts)
        # It loads an operand for every multiplication, so its loads bind.
        loads = counts.fetched_bytes / cost.L1_RATE * cost.narrowness(hardware, tile.isa)
        each = loads + counts.steps * _TAP_US + counts.packed_bytes / cost.SCALAR_RATE
        return Candidate(blueprint, cost.on_team_us(hardware, counts, each))

    def scratch_bytes(self, problem: ConvProblem, blueprint: Blueprint, threads: int) -> int:
        floats = ceil_div(problem.tensors[1].elements * problem.element_bytes, FLOAT_BYTES)
        return allocated_bytes(floats) * self.tile(blueprint).across_channels

    def plan(
        self, problem: ConvProblem, blueprint: Blueprint, geometry: Geometry, threads: int
    ) -> bytes:
        shares = _shares(blueprint)
        image_step, filter_step, *_, pixel_step = problem.tensors[2].strides
        return packed(
            *window_fields(problem),
            *(problem.input[0], problem.groups, problem.group_outputs),
            *(image_step, filter_step, pixel_step),
            *(shares.m, shares.n, activation_number(problem)),
        )


def _shares(blueprint: Blueprint) -> Size:
    assert blueprint.tiling is not None
    return blueprint.tiling.stage
