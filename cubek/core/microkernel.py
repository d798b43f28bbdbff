"""CubeK's Microkernel trait: what one owner of a piece of work runs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self, TypeVar

from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.tiling import Size

Item = TypeVar("Item", contravariant=True)
Settings = TypeVar("Settings")


@dataclass(frozen=True)
class CubePlanes:
    count: int
    width: int

    @property
    def threads(self) -> int:
        return self.count * self.width


class Vectorization:
    """How many elements one access to each operand may move: the most that meets all it is told."""

    def __init__(self, operands: Iterable[str], ceiling: int) -> None:
        self.widths = dict.fromkeys(operands, 1 << (ceiling.bit_length() - 1))

    def divides(self, operand: str, length: int) -> None:
        """The width must divide `length`: an access, a masked extent or an alignment."""
        self.widths[operand] = math.gcd(self.widths[operand], length)


@dataclass
class KernelEstimate:
    """Counts that hold on any device. A routine and each microkernel fill in the ones they own."""

    # The routine's: the whole launch.
    cubes: int = 1
    resident_cubes: int = 0  # if set, this many stay and share out the work of `cubes`
    balanced: bool = False  # they share it out by steps, so that there are no waves
    launches: int = 1
    threads: int = 1  # of one cube
    multiplying_threads: int = 1
    loader_registers: int = 0  # of each of the other threads
    register_shares: int = 1  # with loaders, a cube takes this fraction of an SM's registers
    minimum_bytes: int = 0
    reduced_bytes: int = 0  # partial sums that a second launch adds
    atomics: int = 0  # of one cube
    gathered_bytes: int = 0  # partial sums that the last cube of a stage reads back
    starts_early: bool = False  # the launch's start overlaps the end of the one before
    writes_overlap: bool = False  # a cube multiplies its next stage while it writes this one
    # The staging's: one cube.
    steps: int = 0
    steps_ahead: float = 0  # being loaded while one is multiplied
    barriers_per_step: int = 1
    run_bytes: float = 1  # contiguous, in the loads
    loads_per_step: float = 0  # instructions of one thread
    loaded_bytes: int = 0
    multicast_bytes: int = 0  # of those, the ones that another cube fetches for it
    stored_bytes: int = 0
    packed_bytes: int = 0  # copied on the way, through registers
    shared_bytes: int = 0
    # The tile product's: one cube.
    instruction: str = "vector"
    operations: int = 0  # with padding
    fetched_bytes: int = 0  # into registers, from the stage
    may_serialize: bool = False  # wgmma takes A from registers, and often one at a time
    exposed_sums: int = 0  # added up while the tensor cores stand still
    registers: int = 0  # per thread, at least


class Microkernel(Protocol[Item, Settings]):
    """A frozen value: the choice that the hardware settled, sized by its settings.

    One may hold another that it is built from, and then hands `vectorize` and `estimate` on to it.
    `cube_space` is the part of the problem that one cube covers; where cubes lie is the routine's
    business.
    """

    DECLINE: ClassVar[str]

    @classmethod
    def settings(cls, hardware: Hardware) -> Sequence[Settings]:
        """The settings worth trying on this device, the default first."""
        ...

    @classmethod
    def candidates(cls, hardware: Hardware, item: Item, settings: Settings) -> Iterator[Self]:
        """Every way this device can run `item` at `settings`, best first; perhaps none."""
        ...

    @classmethod
    def admits(cls, item: Item) -> Refusal | None:
        """Why no device runs `item` this way; None where one may."""
        return None

    @classmethod
    def decline(cls, settings: Settings) -> str:
        """What a device lacks when `candidates` is empty at `settings`."""
        return cls.DECLINE

    @classmethod
    def best(cls, hardware: Hardware, item: Item, settings: Settings) -> Self | Refusal:
        """The first candidate, for one built on this; else `admits` or `decline` says why."""
        if refusal := cls.admits(item):
            return refusal
        for candidate in cls.candidates(hardware, item, settings):
            return candidate
        return Refusal(Cause.DECLINED, cls.decline(settings))

    def vectorize(self, cube_space: Size, vectorization: Vectorization) -> None:
        """Add what this microkernel's own accesses require of the operands' widths, if anything."""
        return None

    def estimate(
        self, item: Item, cube_space: Size, planes: CubePlanes, estimate: KernelEstimate
    ) -> None:
        """Fill in the counts that this microkernel owns."""
        ...
