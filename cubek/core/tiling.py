"""CubeK's four nested levels of tiling."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from cubek.core.errors import InputError

Axis = Literal["m", "n", "k"]


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


@dataclass(frozen=True)
class Size:
    m: int
    n: int
    k: int

    def __post_init__(self) -> None:
        if min(self.m, self.n, self.k) < 1:
            raise InputError(f"sizes must be at least 1, not {self}")

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


@dataclass(frozen=True)
class GlobalPartition:
    """The stages that one cube works through. It has no K axis: splitting K is not tiling."""

    m: int = 1
    n: int = 1
    batches: int = 1

    def __post_init__(self) -> None:
        if min(self.m, self.n, self.batches) < 1:
            raise InputError("a global partition holds at least one stage on each axis")


class Level(IntEnum):
    ELEMENT = 0
    TILE = 1
    PARTITION = 2
    STAGE = 3
    GLOBAL_PARTITION = 4


@dataclass(frozen=True)
class TilingScheme:
    """Each level is counted in units of the one before it."""

    tile: Size  # elements of one instruction or register block
    partition: Size  # tiles of one plane, or one thread
    stage: Size  # partitions of one cube
    global_partition: GlobalPartition = GlobalPartition()

    def __post_init__(self) -> None:
        if self.stage.k != 1:
            raise InputError("a stage is one partition deep: stage.k must be 1")

    def count(self, child: Level, parent: Level, axis: Axis) -> int:
        """How many of `child` lie along `axis` in one `parent`."""
        if child > parent or (axis == "k" and child < parent == Level.GLOBAL_PARTITION):
            raise ValueError(f"a {parent.name} holds no {child.name} along {axis}")
        total = 1
        for size in (self.tile, self.partition, self.stage, self.global_partition)[child:parent]:
            total *= getattr(size, axis)
        return total

    def elements(self, level: Level) -> Size:
        """The elements that one tile, partition or stage covers."""
        m, n, k = (self.count(Level.ELEMENT, level, axis) for axis in ("m", "n", "k"))
        return Size(m, n, k)

    @property
    def partitions_per_stage(self) -> int:
        return self.stage.m * self.stage.n

    def cubes(self, m: int, n: int, batch: int) -> tuple[int, int, int]:
        """The cubes that cover an output, along M, N and the batch."""
        tile, partition, stage, whole = self.tile, self.partition, self.stage, self.global_partition
        return (
            ceil_div(m, tile.m * partition.m * stage.m * whole.m),
            ceil_div(n, tile.n * partition.n * stage.n * whole.n),
            ceil_div(batch, whole.batches),
        )
