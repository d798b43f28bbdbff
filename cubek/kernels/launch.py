"""What every back end's launcher is given and gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakSet

from cubek.core.operand import Geometry, dense_strides
from cubek.core.problem import GemmProblem

if TYPE_CHECKING:
    from torch import Tensor


# A kernel bound to one problem and geometry. It takes a tensor for each of the problem's
# `operands`, then perhaps the keyword `out`, and trusts them all to match.
Launch = Callable[..., "Tensor"]


def out_strides_of(problem: GemmProblem, geometry: Geometry) -> tuple[int, ...]:
    """A call may give its result more axes than its problem does, and is then contiguous."""
    result = problem.result
    return (
        result.strides if result.shape == geometry.out_shape else dense_strides(geometry.out_shape)
    )


# Those that read only their operands' addresses and dtypes, so that any view will stand for an
# operand. A wrapper is not among them unless it is added.
BY_ADDRESS: WeakSet[Launch] = WeakSet()


@dataclass(frozen=True)
class Compiled:
    """What a compiler made of a blueprint."""

    listing: str
    listing_suffix: str
    shared_bytes: int = 0
    registers: int | None = None
    spill_bytes: int | None = None
    serialized: bool = False  # the assembler waits for each wgmma before it starts the next


@dataclass(frozen=True)
class Built:
    """What a sweep learns from a compile, before it times anything."""

    # Equal for blueprints that run the same machine code in the same way. Empty: not known.
    identity: str = ""
    spill_bytes: int = 0
    serialized: bool = False
    fingerprint: str = ""  # where the compile has done most of that work
