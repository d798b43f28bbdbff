"""The tensors that a launch is given, as values."""

from dataclasses import dataclass
from math import prod

from cubek.core.types import DType


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Operand:
    """A tensor with no gaps, as a sweep makes it for a problem."""

    type: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...] = (1,)
    offset: int = 0  # elements by which it starts after a fully aligned address
    scales: "Operand | None" = None  # that its values stand to be multiplied by
    zero_points: "Operand | None" = None  # that are first taken from them, one for each scale

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.elements * self.type.bits // 8


@dataclass(frozen=True)
class Geometry:
    """Where a call's elements lie, in elements. A lead is the stride of the non-contiguous axis.

    A batch stride of zero repeats one matrix. An operation whose problem says all there is to say
    of its operands leaves the four strides at zero.
    """

    a_batch: int
    a_lead: int
    b_batch: int
    b_lead: int
    out_shape: tuple[int, ...]
    least_stages: int = 1  # that each persistent cube takes, if there are as many
