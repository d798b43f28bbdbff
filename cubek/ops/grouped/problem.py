"""A product in groups. It says how rows tend to fall among them, never how one call's did."""

import reprlib
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import lru_cache
from operator import attrgetter
from typing import Any, ClassVar, Self

from cubek.core.blueprint import Requirements
from cubek.core.codec import SPARSE
from cubek.core.errors import Cause, InputError, Refusal
from cubek.core.fields import (
    MAX_EXTENT,
    WIDEST_VECTOR,
    about_half,
    parse_choice,
    parse_extent,
    parse_precision,
)
from cubek.core.operand import Operand, dense_strides
from cubek.core.problem import K_WEIGHT, GemmProblem, Point
from cubek.core.tiling import ceil_div
from cubek.core.types import TYPES, WEIGHT_TYPES, DType, parse_dtype
from cubek.ops.matmul.problem import LAYOUTS, MatmulProblem

FORWARD, WEIGHT_GRAD = PASSES = ("forward", "weight_grad")
DTYPES = ("fp32", "bf16", "fp16")
MOST_GROUPS = 2**16
# A call is taken to have this one, since learning its own would make a GPU wait for the host.
# The busiest of 128 experts then has six times its share.
USUAL_SKEW = 0.5
COLD_WEIGHTS = 2**18  # in one stack; a model with smaller ones fits a CPU's caches
_MOST_ON_GPU = 1024  # groups, since each cube holds all their offsets
_MOST_SKEW = 4
_LONG = 8192


def dense(type: DType, *shape: int) -> Operand:
    return Operand(type, shape, dense_strides(shape))


class Ragged(GemmProblem):
    """What the two problems of this folder share. Their dataclasses have these fields."""

    __slots__ = ("field_values",)

    dtype: str
    b_layout: str
    skew: float
    precision: str
    weight_format: str
    group_size: int
    zero_points: bool

    @property
    @abstractmethod
    def rows_of(self) -> tuple[int, int, int]:
        """What is routed, to how many groups each goes, and the groups."""

    def _settle(self, sizes: Iterable[str], longest_k: int) -> None:
        def settle(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        for name in sizes:
            most = {"most": MOST_GROUPS} if name in ("groups", "experts", "top_k") else {}
            settle(name, parse_extent(name, getattr(self, name), **most))
        settle("dtype", parse_dtype(self.dtype, DTYPES))
        settle("precision", parse_precision(self.precision, self.dtype))
        if type(self.skew) not in (int, float) or not 0 <= self.skew <= _MOST_SKEW:
            raise InputError(f"skew is {reprlib.repr(self.skew)}; give 0 (even) to {_MOST_SKEW}")
        settle("skew", round(abs(float(self.skew)), 3))
        weight = MatmulProblem(
            1, 1, longest_k, weight_format=self.weight_format, group_size=self.group_size,
            zero_points=self.zero_points,
        )  # fmt: skip
        # A stack that is not quantized is read where it lies, frozen or not.
        settle("weight_format", weight.weight_format * weight.has_quantized_weight)
        settle("group_size", weight.group_size)
        layout = parse_choice("b_layout", self.b_layout, LAYOUTS)
        settle("b_layout", "col" if self.weight_format else layout)

    def _key(self) -> None:
        values = attrgetter(*(each.name for each in fields(self)))(self)  # type: ignore[arg-type]
        object.__setattr__(self, "field_values", (self.op, *values))

    def to_json(self) -> dict[str, Any]:
        said = {"group_size": self.group_size} if self.weight_format == "mxfp4" else {}
        return GemmProblem.to_json(self) | said

    @property
    def out_dtype(self) -> str:
        return self.dtype

    @property
    def b_type(self) -> DType:
        return WEIGHT_TYPES.get(self.weight_format) or self.in_type

    @property
    def is_laid_out(self) -> bool:
        return bool(self.weight_format)

    @property
    def busy_groups(self) -> int:
        """How many have rows, were the routing even."""
        count, each, groups = self.rows_of
        return max(round(groups * (1 - (1 - each / groups) ** count)), 1)

    @property
    def rows_each(self) -> int:
        return ceil_div(self.rows_of[0] * self.rows_of[1], self.busy_groups)

    @lru_cache(maxsize=256)  # noqa: B019 (a listing asks for it thousands of times)
    def one_group(self, n: int, k: int) -> MatmulProblem:
        """The products of the busy groups, were all as long."""
        return MatmulProblem(
            self.rows_each, n, k, self.dtype, batch=self.busy_groups, b_layout=self.b_layout,
            precision=self.precision, weight_format=self.weight_format,
            group_size=self.group_size, zero_points=self.zero_points,
        )  # fmt: skip

    def stack(self, n: int, k: int) -> Operand:
        """A B for each group. Scales and zero points are those of one weight of all their rows."""
        groups = self.rows_of[2]
        strides = (n * k, *((n, 1) if self.b_layout == "row" else (1, k)))
        stack = Operand(self.b_type, (groups, k, n), strides)
        if not self.weight_format:
            return stack
        scales = dense(TYPES["fp32"], groups * n, ceil_div(k, self.group_size or k))
        return replace(stack, scales=scales, zero_points=scales if self.zero_points else None)

    @property
    def _types(self) -> tuple[object, ...]:
        weight = (self.b_layout, self.weight_format, self.group_size, self.zero_points)
        return self.op, self.dtype, self.precision, *weight

    @property
    def caption(self) -> str:
        return f"{self.op} {self.dtype}{f', {self.weight_format} weights' * self.is_laid_out}"

    def point(self, device_kind: str) -> Point:
        return (*GemmProblem.point(self, device_kind), self.skew)

    def telling_lengths(self, longest: Iterable[int]) -> Iterable[int]:
        return *(2**power for power in range(_LONG.bit_length())), 3, max(_LONG, *longest)

    def _cuts(self, weights: dict[str, int], depths: tuple[str, ...]) -> Iterator[tuple[int, Any]]:
        for name, weight in weights.items():
            # A misplaced scale shows only among several.
            if name not in depths or getattr(self, name) >= 4 * self.group_size:
                yield getattr(self, name) * weight, {name: about_half(getattr(self, name))}

    def grown(self, more: int) -> Iterator[Self]:
        yield self.with_length(self.extents[0] + more)

    def boxed_output_refusal(self) -> Refusal | None:
        return Refusal(Cause.ALIGNMENT, "TMA cannot write a group, which may end at any row")

    def unmet(self, requires: Requirements) -> Refusal | None:
        groups, longest = self.rows_of[2], 2 * max(self.extents[1:3])
        if requires.device_kind == "gpu" and (
            groups > _MOST_ON_GPU or groups * longest > MAX_EXTENT
        ):
            limits = f"{_MOST_ON_GPU:,} groups, with {MAX_EXTENT // 2:,} columns in all"
            return Refusal(Cause.GRID, f"a GPU's kernels serve up to {limits}")
        return self.gemm.unmet(requires)

    def _details(self, usual_layout: str) -> list[str]:
        details = {
            f"b={self.b_layout}": self.b_layout != usual_layout and not self.weight_format,
            f"weight={self.weight_format}": self.weight_format,
            f"group={self.group_size}": self.group_size,
            "zero_points": self.zero_points,
            self.precision: self.precision != "ieee",
            f"skew={self.skew:g}": self.skew != USUAL_SKEW,
        }
        return [self.dtype, *(detail for detail, applies in details.items() if applies)]


@dataclass(frozen=True, order=True, slots=True)
class GroupedProblem(Ragged):
    """`F.grouped_mm` of `rows` by `k`, in `groups` runs of rows that each have a `k` by `n` matrix.

    The "weight_grad" pass sums over each group's rows: it multiplies `k` by `rows` with `rows` by
    `n`. The group of rank r has a share of the rows that goes as r to the power of minus `skew`.
    The weight's fields are as in a MatmulProblem.
    """

    op: ClassVar[str] = "grouped"
    LENGTH: ClassVar[str] = "rows"
    WEIGHT_PLACES: ClassVar = ((1, 3, 4),)

    rows: int
    n: int
    k: int
    groups: int
    dtype: str = "fp32"
    _: KW_ONLY
    pass_: str = FORWARD
    b_layout: str = "row"
    skew: float = USUAL_SKEW
    precision: str = "ieee"
    weight_format: str = field(default="", metadata=SPARSE)
    group_size: int = field(default=0, metadata=SPARSE)
    zero_points: bool = field(default=False, metadata=SPARSE)

    def __post_init__(self) -> None:
        self._settle(("rows", "n", "k", "groups"), parse_extent("k", self.k))
        object.__setattr__(self, "pass_", parse_choice("pass", self.pass_, PASSES))
        if self.pass_ == WEIGHT_GRAD:
            if self.weight_format:
                raise InputError("a quantized weight has no gradient; leave the pass at forward")
            object.__setattr__(self, "b_layout", "row")
        self._key()

    @property
    def epilogue(self) -> str:
        return "none"

    @property
    def a_layout(self) -> str:
        """Either way, a row of the call lies in one run."""
        return "row" if self.pass_ == FORWARD else "col"

    @property
    def rows_of(self) -> tuple[int, int, int]:
        return self.rows, 1, self.groups

    @property
    def gemm(self) -> MatmulProblem:
        if self.pass_ == FORWARD:
            return self.one_group(self.n, self.k)
        return MatmulProblem(
            self.k, self.n, ceil_div(self.rows, self.groups), self.dtype, batch=self.groups,
            a_layout="col", precision=self.precision,
        )  # fmt: skip

    @property
    def operands(self) -> tuple[Operand | None, ...]:
        """A, B, the groups' ends, and B's scales and zero points."""
        a, ends = dense(self.in_type, self.rows, self.k), dense(TYPES["int32"], self.groups)
        if self.pass_ == FORWARD:
            b = self.stack(self.n, self.k)
        else:
            a = replace(a, shape=a.shape[::-1], strides=a.strides[::-1])
            b = dense(self.in_type, self.rows, self.n)
        return a, b, ends, b.scales, b.zero_points

    @property
    def result(self) -> Operand:
        if self.pass_ == FORWARD:
            return dense(self.in_type, self.rows, self.n)
        return dense(self.in_type, self.groups, self.k, self.n)

    @property
    def operations(self) -> int:
        return 2 * self.rows * self.n * self.k

    @property
    def has_cold_weight(self) -> bool:
        return self.pass_ == FORWARD and self.groups * self.n * self.k >= COLD_WEIGHTS

    @property
    def family(self) -> Hashable:
        return *self._types, self.pass_

    @property
    def extents(self) -> tuple[int, ...]:
        return self.rows, self.n, self.k, self.groups

    def with_extents(self, extents: tuple[int, ...]) -> Self:
        rows, n, k, groups = extents
        return replace(self, rows=rows, n=n, k=k, groups=groups)

    def cuts(self) -> Iterator[tuple[int, dict[str, Any]]]:
        return self._cuts({"rows": 1, "n": 1, "k": K_WEIGHT, "groups": WIDEST_VECTOR}, ("k",))

    def __str__(self) -> str:
        sizes = f"{self.rows}x{self.n}x{self.k} in {self.groups} groups"
        return " ".join([sizes, *self._details("row"), *[self.pass_] * (self.pass_ != FORWARD)])


PROBLEM = GroupedProblem
