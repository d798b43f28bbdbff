"""Which part of a problem each cube of a launch grid works on."""

import math
from dataclasses import dataclass
from enum import StrEnum

from cubek.core.errors import Cause, InputError, Refusal
from cubek.core.tiling import ceil_div

Triple = tuple[int, int, int]


class OrderKind(StrEnum):
    ROW_MAJOR = "row_major"
    COL_MAJOR = "col_major"
    SWIZZLE_ROW = "swizzle_row"
    SWIZZLE_COL = "swizzle_col"


class PlanKind(StrEnum):
    FROM_PROBLEM = "from_problem"
    FLATTENED = "flattened"
    SM_FIRST = "sm_first"
    CUBE_FIRST = "cube_first"
    SPREAD = "spread"


def swizzle(index: int, steps: int, length: int, width: int) -> tuple[int, int]:
    """(step, across) of a serpentine walk through strips `width` wide.

    The strips cut an axis of `length`. The last one narrows to what is left, so that any width
    visits every position once.
    """
    strip, within = divmod(index, steps * width)
    strip_width = min(width, length - strip * width)
    step, across = divmod(within, strip_width)
    if step % 2:
        across = strip_width - 1 - across
    if strip % 2:
        step = steps - 1 - step
    return step, strip * width + across


@dataclass(frozen=True)
class CubeOrder:
    """The sequence in which consecutive cubes visit the output, which decides what L2 reuses."""

    kind: OrderKind = OrderKind.ROW_MAJOR
    width: int = 1

    def __post_init__(self) -> None:
        swizzled = self.kind in (OrderKind.SWIZZLE_ROW, OrderKind.SWIZZLE_COL)
        if self.width < 1 or (self.width > 1 and not swizzled):
            raise InputError(f"the order {self.kind} cannot have width {self.width}")
        if swizzled and self.width == 1:
            by_rows = self.kind == OrderKind.SWIZZLE_ROW
            object.__setattr__(self, "kind", OrderKind("row_major" if by_rows else "col_major"))

    def position(self, index: int, x_cubes: int, y_cubes: int) -> Triple:
        z, within = divmod(index, x_cubes * y_cubes)
        match self.kind:
            case OrderKind.ROW_MAJOR:
                x, y = divmod(within, y_cubes)
            case OrderKind.COL_MAJOR:
                y, x = divmod(within, x_cubes)
            case OrderKind.SWIZZLE_ROW:
                y, x = swizzle(within, y_cubes, x_cubes, self.width)
            case OrderKind.SWIZZLE_COL:
                x, y = swizzle(within, x_cubes, y_cubes, self.width)
        return x, y, z

    def __str__(self) -> str:
        return f"{self.kind}({self.width})" if self.width > 1 else str(self.kind)


@dataclass(frozen=True)
class CountPlan:
    """The shape of the launch grid.

    `sm_slack` bounds the idle cubes of the two SM plans, as a share of the multiprocessors:
    0 is CubeK's Exact, 1 its Full, and a share between them its Ratio.
    """

    kind: PlanKind = PlanKind.FROM_PROBLEM
    sm_slack: float = 0.0

    def __post_init__(self) -> None:
        by_sm = self.kind in (PlanKind.SM_FIRST, PlanKind.CUBE_FIRST)
        if not 0 <= self.sm_slack <= (1 if by_sm else 0):
            raise InputError(f"the count plan {self.kind} cannot have sm_slack {self.sm_slack}")
        object.__setattr__(self, "sm_slack", float(self.sm_slack))


def allocate_sms(sms: int, cubes: int, slack: float) -> tuple[int, int]:
    """(multiprocessors used, cubes on each): the most SMs that leave few enough cubes idle."""
    limit = math.ceil(sms * slack)
    used = next(
        divisor for divisor in range(sms, 0, -1) if sms % divisor == 0 and -cubes % divisor <= limit
    )
    return used, ceil_div(cubes, used)


def spread(cubes: int, max_grid: tuple[int, ...]) -> Triple | None:
    """The least grid that holds `cubes` within the limits, preferring a larger z, then y."""
    max_x, max_y, max_z = max_grid
    grids = [
        (ceil_div(ceil_div(cubes, z), y), y, z)
        for z in (max_z >> shift for shift in range(max_z.bit_length()))
        for y in (max_y >> shift for shift in range(max_y.bit_length()))
    ]
    return min((grid for grid in grids if grid[0] <= max_x), key=math.prod, default=None)


@dataclass(frozen=True)
class CubeMapping:
    """An order and a count plan, resolved for one problem on one device."""

    counts: Triple
    grid: Triple
    kind: PlanKind
    order: CubeOrder

    def locate(self, cube: Triple) -> Triple | None:
        """The work of the cube at this place in the grid; None for one that exits at once."""
        if self.kind == PlanKind.FROM_PROBLEM:
            return cube
        index = cube[0] + self.grid[0] * (cube[1] + self.grid[1] * cube[2])
        if index >= math.prod(self.counts):
            return None
        return self.order.position(index, self.counts[0], self.counts[1])


def map_cubes(
    counts: Triple, order: CubeOrder, plan: CountPlan, sms: int, max_grid: tuple[int, ...]
) -> CubeMapping | Refusal:
    """Lay `counts` cubes out as `plan` asks, or spread them where that passes a grid limit."""
    total = math.prod(counts)
    grid: Triple | None = None
    match plan.kind:
        case PlanKind.FROM_PROBLEM:
            if all(count <= limit for count, limit in zip(counts, max_grid, strict=True)):
                grid = counts
        case PlanKind.FLATTENED:
            if total < max_grid[0]:
                grid = (total, 1, 1)
        case PlanKind.SM_FIRST | PlanKind.CUBE_FIRST:
            used, each = allocate_sms(sms, total, plan.sm_slack)
            x, y = (used, each) if plan.kind == PlanKind.SM_FIRST else (each, used)
            if x < max_grid[0] and y < max_grid[1]:
                grid = (x, y, 1)
    if grid is not None:
        return CubeMapping(counts, grid, plan.kind, order)
    if grid := spread(total, max_grid):
        return CubeMapping(counts, grid, PlanKind.SPREAD, order)
    return Refusal(Cause.GRID, f"{total:,} cubes do not fit this device's largest grid")
