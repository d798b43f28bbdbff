"""The GPU's algorithms, each a point on independent axes. Each operation names its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum


class Buffering(StrEnum):
    SIMPLE = "simple"  # load a stage, then multiply it
    DOUBLE = "double"  # load later stages while multiplying this one
    SPECIALIZED = "specialized"  # the same, with planes that only load
    ORDERED = "ordered"  # two buffers for B and one for A


class Transport(StrEnum):
    SYNC = "sync"  # through registers
    ASYNC = "async"  # cp.async
    TMA = "tma"
    ANY = "any"  # pointer loads, as the compiler pipelines them


class Division(StrEnum):
    """Which thread loads which vector of a stage."""

    CYCLIC = "cyclic"  # all threads sweep the stage together
    STRIDED = "strided"  # a thread owns consecutive lines
    TILEWISE = "tilewise"  # a plane owns whole 16x16 tiles
    OWN_ROWS = "own_rows"  # a plane loads the rows that it multiplies
    ANY = "any"  # the compiler's choice, or TMA's


class Arithmetic(StrEnum):
    CMMA = "cmma"  # the device's widest cooperative instruction
    MMA = "mma"  # mma.sync
    ANY = "any"  # whatever the compiler picks for the block and the precision
    UNIT = "unit"  # fp32 multiply-adds on a register tile
    PLANE_SUM = "plane_sum"  # lanes along K, summed across the plane at every step
    LANE_SUMS = "lane_sums"  # lanes along K, summed once at the end
    COLUMNS = "columns"  # lanes along N, each walking K
    ELEMENTS = "elements"  # a thread for each output
    OWN = "own"  # an operation's own walk, for problems whose product has no use for tiles


@dataclass(frozen=True)
class Strategy:
    name: str
    buffering: Buffering
    transport: Transport
    product: Arithmetic
    lhs: Division = Division.ANY
    rhs: Division = Division.ANY

    @property
    def needs_gluon(self) -> bool:
        """Whether it fixes something that plain Triton leaves to the compiler."""
        chosen = self.buffering == Buffering.SPECIALIZED or self.product == Arithmetic.MMA
        return chosen or self.lhs != Division.ANY

    @property
    def is_deep(self) -> bool:
        """Whether it can keep a card busy, and so has something to gain from finer choices."""
        return self.buffering != Buffering.SIMPLE and self.transport != Transport.SYNC

    @property
    def prefetches(self) -> bool:
        """Whether a plain kernel loads its next tiles into registers by hand."""
        return self.buffering == Buffering.DOUBLE and self.transport == Transport.SYNC

    @property
    def is_direct(self) -> bool:
        """Whether it multiplies without any tile product."""
        return self.product not in (
            Arithmetic.CMMA,
            Arithmetic.MMA,
            Arithmetic.ANY,
            Arithmetic.UNIT,
        )


_CYCLIC, _STRIDED, _TILEWISE = Division.CYCLIC, Division.STRIDED, Division.TILEWISE
_LOADERS = {
    "cyclic": (Transport.SYNC, _CYCLIC, _CYCLIC),
    "strided": (Transport.SYNC, _STRIDED, _STRIDED),
    "tilewise": (Transport.SYNC, _TILEWISE, _TILEWISE),
    "hybrid": (Transport.SYNC, _TILEWISE, _CYCLIC),
    "async_cyclic": (Transport.ASYNC, _CYCLIC, _CYCLIC),
    "async_strided": (Transport.ASYNC, _STRIDED, _STRIDED),
    "tma": (Transport.TMA, Division.ANY, Division.ANY),
    "ordered": (Transport.SYNC, Division.OWN_ROWS, _CYCLIC),
}


def accelerated(algorithm: str, buffering: Buffering, loader: str) -> Iterator[Strategy]:
    """One for each instruction, with one of CubeK's loaders."""
    transport, lhs, rhs = _LOADERS[loader]
    if buffering == Buffering.SPECIALIZED and transport == Transport.SYNC:
        transport = Transport.ASYNC  # as CubeK's are, despite their names
    for product in (Arithmetic.CMMA, Arithmetic.MMA):
        yield Strategy(f"{algorithm}_{product}", buffering, transport, product, lhs, rhs)
