"""What every operation's problem answers. The classes themselves are in `cubek.ops`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self

from cubek.core.codec import Coded, decode
from cubek.core.errors import InputError, Refusal
from cubek.core.hardware import Hardware
from cubek.core.operand import Geometry, Operand
from cubek.core.operation import OPS, part
from cubek.core.types import TYPES, DType

if TYPE_CHECKING:
    from cubek.core.blueprint import Blueprint, Requirements
    from cubek.ops.matmul.problem import MatmulProblem

Point = tuple[float, ...]

# When a problem is cut down for a check, many tiles show more than long sums or many matrices.
K_WEIGHT, BATCH_WEIGHT = 4, 256


class Problem(Coded, ABC):
    """A frozen value with everything about a call that can change which kernel wins."""

    __slots__ = ()

    op: ClassVar[str]

    @classmethod
    def kinds(cls) -> dict[str, type[Self]]:
        """By `op`. JSON with none is of the first."""
        return {op: kind for op in OPS if issubclass(kind := part(op, "problem").PROBLEM, cls)}

    @property
    @abstractmethod
    def family(self) -> Hashable:
        """What two problems must share for one's winner to say anything about the other."""

    @property
    @abstractmethod
    def extents(self) -> tuple[int, ...]:
        """The sizes in which the problems of a family differ."""

    @abstractmethod
    def point(self, device_kind: str) -> Point:
        """Where it lies in its family. One unit is a doubling of one size."""

    @property
    @abstractmethod
    def caption(self) -> str:
        """Names the problems that one chart can compare."""

    @property
    def but_for_length(self) -> Hashable:
        """The same for one layer's calls, which differ only in their rows or their batch."""
        return self.family, self.extents[1:]

    def size_ratio(self, other: "Problem") -> float:
        """The largest factor by which two problems of one family differ in any size."""
        return max(max(pair) / min(pair) for pair in zip(self.extents, other.extents, strict=True))

    @property
    def operations(self) -> int:
        """0 where it is not known."""
        return 0

    @property
    def product(self) -> "GemmProblem | None":
        """Itself, if our kernels run it. We can compile, bundle and model only those."""
        return None

    def refusal(self, blueprint: "Blueprint", hardware: Hardware) -> Refusal | None:
        """Why a blueprint that the device can run cannot run this problem."""
        return None


class GemmProblem(Problem):
    """One that comes down to a matrix product, which our kernels are built from."""

    __slots__ = ()

    field_values: tuple[object, ...]  # a dict finds these with no call into Python

    # What halving an operand's alignment counts for on a GPU, in doublings of size.
    GPU_ALIGNMENT_WEIGHT: ClassVar[float] = 0.05
    LENGTH: ClassVar[str]  # the name of the size that varies from call to call of one layer
    # Among the operands, of each weight: its values, scales and zero points.
    WEIGHT_PLACES: ClassVar[tuple[tuple[int, int, int], ...]] = ((1, 4, 5),)

    if TYPE_CHECKING:

        @property
        def dtype(self) -> str: ...
        @property
        def out_dtype(self) -> str: ...
        @property
        def precision(self) -> str: ...
        @property
        def epilogue(self) -> str: ...

    @property
    @abstractmethod
    def gemm(self) -> "MatmulProblem": ...

    @property
    @abstractmethod
    def operands(self) -> tuple[Operand | None, ...]:
        """What a launch takes, in order. It starts with A and B.

        A single product's go on with the bias, A's and B's scales, and B's zero points. One
        that the problem lacks is None, or is left off the end.
        """

    @property
    @abstractmethod
    def result(self) -> Operand: ...

    @abstractmethod
    def unmet(self, requires: "Requirements") -> Refusal | None:
        """Which of a blueprint's requirements of the call this problem does not meet."""

    @abstractmethod
    def boxed_output_refusal(self) -> Refusal | None:
        """TMA writes boxes with no gaps, into rows that are aligned."""

    @abstractmethod
    def with_extents(self, extents: tuple[int, ...]) -> Self:
        """Raises an InputError where they describe no call. The first is the one named `LENGTH`."""

    @abstractmethod
    def telling_lengths(self, longest: Iterable[int]) -> Iterable[int]:
        """The lengths that may need other machine code than the rest, up to those `longest`."""

    @abstractmethod
    def cuts(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Fields that about halve one size, each with how much that size is worth cutting."""

    @abstractmethod
    def grown(self, more: int) -> Iterator[Self]:
        """With `more` rows or columns in its product, by a change that keeps its machine code."""

    def impossibility(self) -> Refusal | None:
        """What a problem can describe but nothing here runs, the vendor included."""
        return None

    def require_possible(self) -> None:
        if refusal := self.impossibility():
            raise InputError(
                f"{self}: {refusal}; change the dtype, or leave that field at its default"
            )

    @property
    def geometry(self) -> Geometry:
        """That of `operands`."""
        return Geometry(0, 0, 0, 0, self.result.shape)

    def spaced_like(self, geometry: Geometry) -> Geometry:
        """With another call's leads, and each matrix after the last."""
        return self.geometry

    @property
    def caption(self) -> str:
        return f"{self.op} {self.dtype}"

    def with_length(self, length: int) -> Self:
        return self.with_extents((length, *self.extents[1:]))

    def point(self, device_kind: str) -> Point:
        # A CPU loads from any address.
        weight = (self if device_kind == "gpu" else GemmProblem).GPU_ALIGNMENT_WEIGHT
        gemm = self.gemm
        alignments = (
            weight * math.log2(gemm.a_align_bytes),
            weight * math.log2(gemm.b_align_bytes),
        )
        return (*map(math.log2, self.extents), *alignments)

    def refusal(self, blueprint: "Blueprint", hardware: Hardware) -> Refusal | None:
        outcome = blueprint.requires.call_refusal(self) or blueprint.mapping(self.gemm, hardware)
        return outcome if isinstance(outcome, Refusal) else None

    @property
    def product(self) -> Self:
        return self

    @property
    def in_type(self) -> DType:
        return TYPES[self.dtype]

    @property
    def out_type(self) -> DType:
        return TYPES[self.out_dtype]

    @property
    def sum_dtype(self) -> str:
        return TYPES[self.dtype].summed_in

    @property
    def element_bytes(self) -> int:
        return TYPES[self.dtype].bits // 8

    @property
    def has_bias(self) -> bool:
        return self.epilogue.startswith("bias")

    @property
    def activation(self) -> str:
        """Either "none", "relu", "gelu" (the exact one) or "silu"."""
        return self.epilogue.removeprefix("bias").lstrip("_") or "none"

    @property
    def is_fused(self) -> bool:
        return self.epilogue != "none"

    @property
    def is_laid_out(self) -> bool:
        """Whether B is a constant weight that lies in the order which its kernel reads."""
        return False

    @property
    def has_cold_weight(self) -> bool:
        """Whether B is a weight of a model that is too large for a CPU's caches."""
        return False

    @property
    def operand_bytes(self) -> int:
        """A, B and the result together: the least traffic that most kernels need."""
        return sum(each.size_bytes for each in (*self.operands[:2], self.result) if each)


def problem_from_json(data: Any) -> Problem:
    return decode(Problem, data)  # type: ignore[type-abstract]
