"""Which thread loads which vector of a tile, which is `lines` runs of `run` contiguous elements."""

from dataclasses import dataclass
from functools import cache

from cubek.kernels.gpu.planning.strategy import Division

LANES = 32
TILE_SIDE = 16

Pair = tuple[int, int]


@dataclass(frozen=True)
class ThreadLayout:
    """Each pair is (across lines, along a run). The pattern repeats until it covers the tile."""

    each: Pair  # elements of one thread
    lanes: Pair  # threads of one plane
    planes: Pair

    @property
    def line_bits(self) -> int:
        """The bits of a line's number that tell threads apart. All threads share the others."""
        return self.each[0] * (self.lanes[0] * self.planes[0] - 1)


def cyclic(run: int, vector: int, planes: int) -> ThreadLayout:
    lanes_along = min(LANES, run // vector)
    planes_along = min(planes, run // vector // lanes_along)
    return ThreadLayout(
        (1, vector), (LANES // lanes_along, lanes_along), (planes // planes_along, planes_along)
    )


def _strided(lines: int, sweep: ThreadLayout) -> ThreadLayout:
    return ThreadLayout(
        (lines // (sweep.lanes[0] * sweep.planes[0]), sweep.each[1]), sweep.lanes, sweep.planes
    )


def _whole_tiles(width: int, vector: int, planes: Pair) -> ThreadLayout:
    """A plane covers 16 lines by `width` elements before the next plane starts."""
    lanes_along = min(LANES, width // vector)
    lanes = (LANES // lanes_along, lanes_along)
    return ThreadLayout((TILE_SIDE // lanes[0], vector), lanes, planes)


@cache
def divide(
    division: Division, lines: int, run: int, vector: int, planes: int, rows_are_lines: bool
) -> ThreadLayout | str:
    """The layout; or why there is none that gives every thread work and differs from cyclic."""
    if lines * run < vector * planes * LANES:
        return f"a {lines}x{run} tile has fewer vectors than there are threads to load them"
    sweep = cyclic(run, vector, planes)
    match division:
        case Division.STRIDED:
            layout = _strided(lines, sweep)
        case Division.TILEWISE:
            if (lines // TILE_SIDE) * (run // TILE_SIDE) < planes:
                return f"a {lines}x{run} tile has fewer 16x16 tiles than there are planes"
            along = min(planes, run // TILE_SIDE)
            layout = _whole_tiles(TILE_SIDE, vector, (planes // along, along))
        case Division.OWN_ROWS if rows_are_lines:
            return _whole_tiles(run, vector, (planes, 1))
        case Division.OWN_ROWS:
            return _whole_tiles(TILE_SIDE, vector, (1, planes))
        case _:
            return sweep
    return (
        f"on a {lines}x{run} tile, {division} loading is cyclic loading"
        if layout == sweep
        else layout
    )
