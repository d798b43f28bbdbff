"""A matrix product, with everything about it that can change which kernel wins."""

import math
import re
import reprlib
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from operator import attrgetter
from typing import Any, ClassVar, Self

from cubek.core.blueprint import Requirements
from cubek.core.codec import SPARSE
from cubek.core.errors import Cause, InputError, Refusal
from cubek.core.fields import (
    EPILOGUES,
    FULL_ALIGN_BYTES,
    WIDEST_VECTOR,
    about_half,
    parse_choice,
    parse_extent,
    parse_precision,
)
from cubek.core.operand import Geometry, Operand, dense_strides
from cubek.core.problem import BATCH_WEIGHT, K_WEIGHT, GemmProblem
from cubek.core.tiling import ceil_div, round_up
from cubek.core.types import OUTPUT_DTYPES, TYPES, WEIGHT_TYPES, DType, parse_dtype

_LONG_M = 8192
_COLD_WEIGHTS = 2**16  # in one layer; models with smaller ones are a few megabytes

LAYOUTS = ("row", "col")
SCALINGS = ("none", "tensor", "row", "block")
SCALE_BLOCK = 128  # block scaling has a scale for each 1x128 of A, and each 128x128 of B
PACKED = "packed"  # a weight of the input's own type, which is constant
WEIGHT_FORMATS = ("none", PACKED, *WEIGHT_TYPES)
# What Inductor gives a frozen weight to: MKL in fp32 where the rows are fixed, and else oneDNN.
MKL, ONEDNN = "mkl", "onednn"
TIMES_SIGN = re.compile("[xX\N{MULTIPLICATION SIGN}]")


def parse_shape(text: str) -> tuple[int, int, int]:
    """M, N and K from `MxNxK`."""
    sizes = [size.strip() for size in TIMES_SIGN.split(text)]
    if len(sizes) != 3 or not all(re.fullmatch("[0-9]{1,30}", size) for size in sizes):
        raise InputError(
            f"{reprlib.repr(text)} is not a shape; write MxNxK in whole numbers, as in 64x4096x1024"
        )
    m, n, k = map(int, sizes)
    return m, n, k


class _Keyed(GemmProblem):
    __slots__ = ("field_values",)  # no field, so it is in no stored key, comparison or pickle


@dataclass(frozen=True, order=True, slots=True)
class MatmulProblem(_Keyed):
    """`batch` products of an MxK matrix A and a KxN matrix B, into a row-major output.

    `align_bytes` is 16 for operands as aligned as new tensors of their shape. It is lower for a
    view whose address or strides are less aligned than that. Descriptions of the same call
    compare equal: a field that cannot matter is reset to its default.

    8-bit products are multiplied by a scale for A and one for B: `scaling` is "tensor" for one
    number each, "row" for one per row of A and column of B, or "block". Then comes the
    `epilogue`: a bias per column, an activation, or both.

    With a `weight_format`, B is a linear layer's weight that is laid out ahead of the call. A
    quantized one has a scale, and perhaps a zero point, for each `group_size` of a column's K; 0
    stands for all of K. A packed one races torch's plain product, unless it names the `rival` that
    a compiled graph would run, which has packed the weight too.

    `precision` is what the caller allows: "tf32" for fp32 inputs, or "fast" for fp8 ones, which
    is torch's `use_fast_accum`.
    """

    op: ClassVar[str] = "matmul"
    GPU_ALIGNMENT_WEIGHT: ClassVar[float] = 4.0  # it narrows every load
    LENGTH: ClassVar[str] = "m"

    m: int
    n: int
    k: int
    dtype: str = "fp32"
    _: KW_ONLY
    batch: int = 1
    out_dtype: str = ""  # `dtype`; for 8-bit inputs bf16, or int32 for plain int8 sums
    a_layout: str = "row"
    b_layout: str = "row"
    align_bytes: int = FULL_ALIGN_BYTES
    precision: str = "ieee"
    epilogue: str = "none"
    scaling: str = "none"
    weight_format: str = field(default="", metadata=SPARSE)
    group_size: int = field(default=0, metadata=SPARSE)
    zero_points: bool = field(default=False, metadata=SPARSE)
    rival: str = field(default="", metadata=SPARSE)

    def __post_init__(self) -> None:
        def settle(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        for name in ("m", "n", "k", "batch"):
            settle(name, parse_extent(name, getattr(self, name)))
        settle("dtype", parse_dtype(self.dtype))
        settle("epilogue", parse_choice("epilogue", self.epilogue, EPILOGUES))
        settle("scaling", parse_choice("scaling", self.scaling, SCALINGS))
        usual = "bf16" if self.in_type.is_quantized else self.dtype
        if not (self.in_type.is_float or self.is_fused):
            usual = self.sum_dtype
        settle("out_dtype", parse_dtype(self.out_dtype or usual, OUTPUT_DTYPES))
        settle("precision", parse_precision(self.precision, self.dtype))
        if self.weight_format or self.group_size or self.zero_points is not False or self.rival:
            for name, value in self._weight_fields().items():
                settle(name, value)
        # A single row is stored the same way in both layouts.
        for name, rows in (("a_layout", self.m), ("b_layout", self.k)):
            layout = parse_choice(name, getattr(self, name), LAYOUTS)
            is_weight = name == "b_layout" and self.weight_format  # which its layout orders
            settle(name, layout if rows > 1 or is_weight else "row")
        allowed = [size for size in (1, 2, 4, 8, 16) if size >= self.element_bytes]
        if self.align_bytes not in allowed:
            raise InputError(
                f"align_bytes is {reprlib.repr(self.align_bytes)}; "
                f"for {self.dtype} use {' or '.join(map(str, allowed))}"
            )
        natural = max(map(self.run_align_bytes, (self.a_run, self.b_run)))
        given = int(self.align_bytes)
        settle("align_bytes", given if given < natural else FULL_ALIGN_BYTES)
        settle("field_values", _field_values(self))

    def _weight_fields(self) -> dict[str, object]:
        name = parse_choice("weight_format", self.weight_format or "none", WEIGHT_FORMATS)
        group = parse_extent("group_size", self.group_size, least=0)
        if not isinstance(self.zero_points, bool):
            raise InputError(f"zero_points is {reprlib.repr(self.zero_points)}; give true or false")
        if group and name not in WEIGHT_TYPES:
            raise InputError("group_size is for a quantized weight; give its weight_format too")
        if self.zero_points and name not in ("int8", "int4"):
            raise InputError("zero_points is for a weight_format of int8 or int4")
        rival = parse_choice("rival", self.rival or "none", ("none", MKL, ONEDNN))
        if rival != "none" and name != PACKED:
            raise InputError("rival is for a weight_format of packed")
        if name == "none":
            return {"weight_format": "", "rival": ""}
        group = group if group < self.k else 0
        rival = "" if rival == "none" else rival
        return {"weight_format": name, "group_size": group, "b_layout": "col", "rival": rival}

    def to_json(self) -> dict[str, Any]:
        # A sweep file that gives MXFP4 no group means its usual one.
        said = {"group_size": self.group_size} if self.weight_format == "mxfp4" else {}
        return GemmProblem.to_json(self) | said

    @property
    def has_quantized_weight(self) -> bool:
        return self.weight_format in WEIGHT_TYPES

    @property
    def is_laid_out(self) -> bool:
        return bool(self.weight_format)

    @property
    def has_cold_weight(self) -> bool:
        is_layer = self.batch == 1 and (self.b_layout == "col" or self.has_bias)
        return is_layer and self.n * self.k >= _COLD_WEIGHTS

    @property
    def b_type(self) -> DType:
        return WEIGHT_TYPES.get(self.weight_format) or self.in_type

    @property
    def groups(self) -> int:
        """The scales of one column of a quantized weight."""
        return ceil_div(self.k, self.group_size or self.k)

    @property
    def is_fused(self) -> bool:
        return self.epilogue != "none" or self.scaling != "none"

    @property
    def gemm(self) -> Self:
        """The matrix product that a problem comes down to."""
        return self

    @property
    def a_run(self) -> int:
        """The length of A's contiguous axis."""
        return self.k if self.a_layout == "row" else self.m

    @property
    def b_run(self) -> int:
        """The length of B's contiguous axis."""
        return self.n if self.b_layout == "row" else self.k

    def run_align_bytes(self, run: int) -> int:
        """The alignment of every row of a new tensor whose rows hold `run` elements."""
        return math.gcd(FULL_ALIGN_BYTES, run * self.element_bytes)

    @property
    def a_align_bytes(self) -> int:
        """What divides A's address, its strides and its contiguous length, in bytes."""
        return min(self.align_bytes, self.run_align_bytes(self.a_run))

    @property
    def b_align_bytes(self) -> int:
        """What divides B's address, its strides and its contiguous length, in bytes."""
        return min(self.align_bytes, self.run_align_bytes(self.b_run))

    @property
    def operations(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def operand_bytes(self) -> int:
        # Quicker than `operands`.
        inputs = (self.m * self.in_type.bits + self.n * self.b_type.bits) * self.k // 8
        return self.batch * (inputs + self.m * self.n * self.out_type.size_bytes)

    def _scales(self) -> tuple[Operand | None, Operand | None]:
        def dense(*shape: int) -> Operand:
            return Operand(TYPES["fp32"], shape, dense_strides(shape))

        if self.has_quantized_weight:
            return None, dense(self.n, self.groups)
        match self.scaling:
            case "tensor":
                return dense(1), dense(1)
            case "row":
                return dense(self.m), dense(self.n)
            case "block":
                steps = ceil_div(self.k, SCALE_BLOCK)
                return dense(self.m, steps), dense(steps, ceil_div(self.n, SCALE_BLOCK))
        return None, None

    def _matrix(self, rows: int, cols: int, layout: str, scales: Operand | None) -> Operand:
        stack = (self.batch,) * (self.batch > 1)
        strides = (rows * cols,) * len(stack) + ((cols, 1) if layout == "row" else (1, rows))
        offset = self.align_bytes % FULL_ALIGN_BYTES // self.element_bytes
        return Operand(self.in_type, (*stack, rows, cols), strides, offset, scales)

    @property
    def operands(self) -> tuple[Operand | None, ...]:
        a_scales, b_scales = self._scales()
        a = self._matrix(self.m, self.k, self.a_layout, a_scales)
        b = self._matrix(self.k, self.n, self.b_layout, b_scales)
        bias = Operand(self.out_type, (self.n,)) if self.has_bias else None
        if self.weight_format:
            b = replace(b, type=self.b_type, zero_points=b_scales if self.zero_points else None)
            return a, b, bias, None, b.scales, b.zero_points
        if a.scales:
            return a, b, bias, a.scales, b.scales
        return (a, b, bias) if bias else (a, b)

    @property
    def result(self) -> Operand:
        shape = self.geometry.out_shape
        return Operand(self.out_type, shape, dense_strides(shape))

    @property
    def geometry(self) -> Geometry:
        m, n, k = self.m, self.n, self.k
        if self.batch == 1:
            return Geometry(0, self.a_run, 0, self.b_run, (m, n))
        return Geometry(m * k, self.a_run, k * n, self.b_run, (self.batch, m, n))

    def spaced_like(self, geometry: Geometry) -> Geometry:
        dense = self.geometry
        a_batch = dense.a_batch // dense.a_lead * geometry.a_lead
        b_batch = dense.b_batch // dense.b_lead * geometry.b_lead
        return Geometry(a_batch, geometry.a_lead, b_batch, geometry.b_lead, dense.out_shape)

    @property
    def family(self) -> Hashable:
        types = (self.dtype, self.out_dtype, self.precision, self.epilogue, self.scaling)
        weight = (self.weight_format, self.group_size, self.zero_points, self.rival)
        return self.op, *types, self.a_layout, self.b_layout, *weight

    @property
    def caption(self) -> str:
        weight = f", {self.weight_format} weights" if self.weight_format else ""
        return f"{self.op} {self.dtype}{weight}{', block scales' * (self.scaling == 'block')}"

    @property
    def extents(self) -> tuple[int, ...]:
        return self.m, self.n, self.k, self.batch

    def with_extents(self, extents: tuple[int, ...]) -> Self:
        m, n, k, batch = extents
        return replace(self, m=m, n=n, k=k, batch=batch)

    def telling_lengths(self, longest: Iterable[int]) -> Iterable[int]:
        # Alignment follows M where A is column-major, and a long M may outgrow the usual grid.
        most = round_up(max(_LONG_M, *longest), WIDEST_VECTOR)
        return 1, 2, 3, 4, 8, WIDEST_VECTOR, most - 4, most - 1, most

    def cuts(self) -> Iterator[tuple[int, dict[str, Any]]]:
        is_blocked = self.scaling == "block"
        for name, weight in {"m": 1, "n": 1, "k": K_WEIGHT, "batch": BATCH_WEIGHT}.items():
            # A misplaced scale shows only among several.
            if name != "k" or self.k >= 4 * (self.group_size or SCALE_BLOCK * is_blocked):
                yield getattr(self, name) * weight, {name: about_half(getattr(self, name))}

    def grown(self, more: int) -> Iterator[Self]:
        yield replace(self, m=self.m + more)

    def impossibility(self) -> Refusal | None:
        if self.weight_format:
            if self.in_type.is_quantized:
                return Refusal(Cause.DTYPE, "a weight_format takes fp32, bf16 or fp16 inputs")
            if (self.batch, self.a_layout, self.align_bytes) != (1, "row", FULL_ALIGN_BYTES):
                return Refusal(Cause.LAYOUT, "a weight_format takes one aligned, row-major A")
        if self.scaling == "block" and not (self.in_type.has_short_sums and self.batch == 1):
            return Refusal(Cause.DTYPE, "block scaling takes one pair of fp8 matrices")
        if not self.in_type.is_quantized:
            if self.scaling != "none":
                return Refusal(Cause.DTYPE, "only fp8 and int8 inputs take scales")
            if self.out_dtype != self.dtype:
                return Refusal(Cause.DTYPE, "only fp8 and int8 inputs take another out_dtype")
        elif not self.out_type.is_float and (self.in_type.is_float or self.is_fused):
            return Refusal(
                Cause.DTYPE, "an int32 output takes int8 inputs, and no scale or epilogue"
            )
        return None

    def boxed_output_refusal(self) -> Refusal | None:
        if self.n * self.out_type.size_bytes % FULL_ALIGN_BYTES:
            return Refusal(
                Cause.ALIGNMENT, f"needs output rows aligned to {FULL_ALIGN_BYTES} bytes"
            )
        return None

    def unmet(self, requires: Requirements) -> Refusal | None:
        for cause, name in (
            (Cause.DTYPE, "dtype"),
            (Cause.PRECISION, "precision"),
            (Cause.LAYOUT, "a_layout"),
            (Cause.LAYOUT, "b_layout"),
        ):
            needed, given = getattr(requires, name), getattr(self, name)
            if needed not in (None, given):
                return Refusal(cause, f"needs {name} {needed}, not {given}")
        if requires.weight_format != self.weight_format:
            needed, given = requires.weight_format or "none", self.weight_format or "none"
            return Refusal(Cause.DTYPE, f"needs weight_format {needed}, not {given}")
        if requires.block_scales != (self.scaling == "block"):
            verb = "needs" if requires.block_scales else "does not take"
            return Refusal(Cause.DTYPE, f"{verb} block scales")
        for name, limit in (("m", requires.max_m), ("n", requires.max_n), ("k", requires.max_k)):
            if limit and getattr(self, name) > limit:
                return Refusal(Cause.GRID, f"serves {name} of up to {limit:,}")
        if requires.max_outputs and self.batch * self.m * self.n > requires.max_outputs:
            return Refusal(Cause.GRID, f"serves outputs of up to {requires.max_outputs:,} elements")
        aligned = min(self.a_align_bytes, self.b_align_bytes)
        if aligned < requires.align_bytes:
            return Refusal(
                Cause.ALIGNMENT,
                f"needs rows aligned to {requires.align_bytes} bytes; "
                f"these are aligned to {aligned}",
            )
        return None

    def __str__(self) -> str:
        details = {
            f"batch={self.batch}": self.batch > 1,
            f"out={self.out_dtype}": self.out_dtype != self.dtype,
            "a=col": self.a_layout == "col",
            "b=col": self.b_layout == "col" and not self.weight_format,
            f"weight={self.weight_format}": self.weight_format,
            f"group={self.group_size}": self.group_size,
            "zero_points": self.zero_points,
            f"rival={self.rival}": self.rival,
            f"align={self.align_bytes}": self.align_bytes < FULL_ALIGN_BYTES,
            self.precision: self.precision != "ieee",
            f"scaling={self.scaling}": self.scaling != "none",
            self.epilogue: self.epilogue != "none",
        }
        shown = [detail for detail, applies in details.items() if applies]
        return " ".join([f"{self.m}x{self.n}x{self.k}", self.dtype, *shown])


_field_values = attrgetter(*(each.name for each in fields(MatmulProblem)))
PROBLEM = MatmulProblem
