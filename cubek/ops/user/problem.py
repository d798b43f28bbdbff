"""A call of a user's own Triton kernel, with everything about it that can change the winner."""

import math
import reprlib
from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

from cubek.core.errors import InputError
from cubek.core.problem import Point, Problem

CONFIG_STRATEGY = "config"  # a blueprint whose knobs are those of one `triton.Config`
MAX_SIZE = 2**63 - 1


@dataclass(frozen=True, order=True, slots=True)
class KernelProblem(Problem):
    """It names the kernel, and holds none of its code.

    `keys` are the key arguments that are positive whole numbers, and `sizes` their values. Where
    the kernel allows it, calls that differ only in those borrow each other's winners. `traits` must
    match: each is `argument=value`, for a tensor's dtype or for any other key argument.
    """

    op: ClassVar[str] = "kernel"

    name: str
    keys: tuple[str, ...] = ()
    sizes: tuple[int, ...] = ()
    traits: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for field in ("keys", "sizes", "traits"):
            object.__setattr__(self, field, tuple(getattr(self, field)))
        for text in (self.name, *self.keys, *self.traits):
            if not (isinstance(text, str) and text and text.isprintable()):
                raise InputError(f"{reprlib.repr(text)} is not a name; give printable text")
        if len(self.keys) != len(self.sizes):
            raise InputError(
                f"there are {len(self.keys)} keys and {len(self.sizes)} sizes; give one for each"
            )
        for key, size in zip(self.keys, self.sizes, strict=True):
            if type(size) is not int or not 1 <= size <= MAX_SIZE:
                raise InputError(f"{key} is {reprlib.repr(size)}; give a whole number from 1")

    @property
    def family(self) -> Hashable:
        return self.op, self.name, self.keys, self.traits

    @property
    def extents(self) -> tuple[int, ...]:
        return self.sizes or (1,)

    @property
    def caption(self) -> str:
        return f"{self.name}({', '.join(self.keys)})"

    def point(self, device_kind: str) -> Point:
        # Triton compiles apart for sizes that 16 does not divide.
        return (*map(math.log2, self.extents), *(float(size % 16 > 0) for size in self.extents))

    def __str__(self) -> str:
        sizes = (f"{key}={size}" for key, size in zip(self.keys, self.sizes, strict=True))
        return " ".join([self.name, *sizes, *self.traits])


PROBLEM = KernelProblem
