"""Reading two tensors as a problem and a geometry, by torch.matmul's rules."""

from dataclasses import dataclass
from itertools import zip_longest
from math import gcd, prod
from typing import Any

import torch
from torch import Tensor

from cubek.core.errors import Cause, Refusal
from cubek.core.fields import FULL_ALIGN_BYTES, MAX_EXTENT
from cubek.core.operand import Geometry
from cubek.core.types import INPUT_DTYPES, TYPES
from cubek.kernels.dtypes import DTYPE_NAMES
from cubek.ops.matmul import vendor
from cubek.ops.matmul.problem import MatmulProblem
from cubek.ops.matmul.vendor import PLAIN, Fusion

_SCATTERED = "its elements are not evenly spaced rows or columns"


@dataclass(frozen=True)
class _Matrices:
    """An operand as a stack of matrices. A vector is a matrix of one row or column."""

    batch_sizes: tuple[int, ...]
    batch_strides: tuple[int, ...]
    rows: int
    cols: int
    row_stride: int
    col_stride: int

    @classmethod
    def of(cls, tensor: Tensor, *, left: bool) -> "_Matrices":
        shape, strides = tuple(tensor.shape), tensor.stride()
        if len(shape) == 1:
            shape, strides = ((1, *shape), (0, *strides)) if left else ((*shape, 1), (*strides, 1))
        return cls(shape[:-2], strides[:-2], shape[-2], shape[-1], strides[-2], strides[-1])

    def batch_stride(self, batch_shape: tuple[int, ...]) -> int | None:
        """The one stride that steps through all of `batch_shape`, if there is one."""
        own = zip(self.batch_sizes[::-1], self.batch_strides[::-1], strict=True)
        step, covered = None, 1
        for size, (own_size, stride) in zip_longest(batch_shape[::-1], own, fillvalue=(1, 0)):
            assert isinstance(size, int)
            if size == 1:
                continue
            stride = stride if own_size > 1 else 0
            step = stride if step is None else step
            if stride != step * covered:
                return None
            covered *= size
        return step or 0

    def storage(self) -> tuple[str, int] | None:
        """The layout and the lead. The stride of an axis of one element means nothing."""
        by_rows = ("row", self.row_stride if self.rows > 1 else self.cols)
        by_cols = ("col", self.col_stride if self.cols > 1 else self.rows)
        if self.col_stride == 1 and by_rows[1] >= self.cols:
            return by_rows
        if self.row_stride == 1 and self.rows > 1 and by_cols[1] >= self.rows:
            return by_cols
        return by_rows if self.cols == 1 and by_rows[1] >= 1 else None


def can_multiply(a: torch.Size, b: torch.Size) -> bool:
    if not (len(a) and len(b)) or a[-1] != b[-2 if len(b) > 1 else 0]:
        return False
    batches = zip(a[:-2][::-1], b[:-2][::-1], strict=False)
    return all(x == y or 1 in (x, y) for x, y in batches)


def is_product(a: Tensor, b: Tensor) -> bool:
    """Whether there is arithmetic to do. If not, torch has the answer, or the error."""
    agree = a.dtype == b.dtype and a.device == b.device and can_multiply(a.shape, b.shape)
    return agree and a.numel() > 0 and b.numel() > 0


def _batch_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    pairs = zip_longest(a.shape[:-2][::-1], b.shape[:-2][::-1], fillvalue=1)
    return tuple(y if x == 1 else x for x, y in pairs)[::-1]


def is_ragged_stack(a: Tensor, b: Tensor) -> bool:
    """Whether both have batch axes, several in all, and no one stride steps through them."""
    if min(a.dim(), b.dim()) < 3 or max(a.dim(), b.dim()) < 4 or not is_product(a, b):
        return False
    batch_shape = _batch_shape(a, b)
    return any(_Matrices.of(t, left=True).batch_stride(batch_shape) is None for t in (a, b))


def product_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    return (*_batch_shape(a, b), *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ()))


def gathered(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Dense copies of the operands, which `describe` never refuses for their layout."""
    if a.dim() > 2 and b.dim() > 2:
        batch = _batch_shape(a, b)
        a, b = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)
    dense = torch.contiguous_format
    return a.clone(memory_format=dense), b.clone(memory_format=dense)


def scattered(a: Tensor, b: Tensor) -> tuple[bool, bool]:
    """Torch copies an operand that is neither rows nor columns, such as a broadcast gradient."""
    return _Matrices.of(a, left=True).storage() is None, _Matrices.of(
        b, left=False
    ).storage() is None


def describe(
    a: Tensor, b: Tensor, precision: str = "ieee", fusion: Fusion = PLAIN, at_any_byte: bool = False
) -> tuple[MatmulProblem, Geometry] | Refusal:
    """For operands that pass `is_product`.

    A weight in a mapped file may start in the middle of an element. `at_any_byte` reads that as an
    aligned one, which a CPU's loads allow.
    """
    if DTYPE_NAMES.get(a.dtype) not in INPUT_DTYPES:
        return Refusal(Cause.DTYPE, f"our kernels do not take {a.dtype}")
    if TYPES[DTYPE_NAMES[a.dtype]].is_quantized and not fusion.out_dtype:
        return Refusal(Cause.DTYPE, f"our kernels take {a.dtype} only in cubek.scaled_matmul")
    lhs, rhs = _Matrices.of(a, left=True), _Matrices.of(b, left=False)
    batch_shape = _batch_shape(a, b)
    a_batch, b_batch = lhs.batch_stride(batch_shape), rhs.batch_stride(batch_shape)
    a_storage, b_storage = lhs.storage(), rhs.storage()
    if a_batch is None or b_batch is None or a_storage is None or b_storage is None:
        return Refusal(Cause.LAYOUT, f"an operand is a view, and {_SCATTERED}")
    (a_layout, a_lead), (b_layout, b_lead) = a_storage, b_storage
    m, n, k, batch = lhs.rows, rhs.cols, lhs.cols, prod(batch_shape)

    # Over one B, a stack of evenly spaced rows is one tall matrix, but for scales that
    # count the rows of one.
    if batch > 1 and b_batch == 0 and a_layout == "row" and fusion.scaling != "row":
        spacing = a_lead if m > 1 else a_batch
        if a_batch == m * spacing and spacing >= k:
            m, batch, a_batch, a_lead = m * batch, 1, 0, spacing
    if max(m, n, k, batch) > MAX_EXTENT:
        return Refusal(Cause.GRID, f"our kernels take sizes up to {MAX_EXTENT:,}")

    size, align_bytes = a.element_size(), FULL_ALIGN_BYTES
    for tensor, run, strides in (
        (a, k if a_layout == "row" else m, (a_batch, a_lead)),
        (b, n if b_layout == "row" else k, (b_batch, b_lead)),
    ):
        natural = gcd(FULL_ALIGN_BYTES, run * size)
        address = 0 if at_any_byte and tensor.data_ptr() % size else tensor.data_ptr()
        actual = gcd(natural, address, *(stride * size for stride in strides))
        if actual < natural:
            align_bytes = min(align_bytes, actual)
    if align_bytes < size:
        return Refusal(Cause.ALIGNMENT, "an operand starts in the middle of an element")
    problem = MatmulProblem(
        m, n, k, DTYPE_NAMES[a.dtype], batch=batch,
        a_layout=a_layout, b_layout=b_layout, align_bytes=align_bytes,
        precision="fast" if fusion.fast_accum else precision,
        epilogue=fusion.epilogue, scaling=fusion.scaling, out_dtype=fusion.out_dtype,
    )  # fmt: skip
    return problem, Geometry(a_batch, a_lead, b_batch, b_lead, product_shape(a, b))


def weight_problem(x: Tensor, n: int, on_gpu: bool, **fields: Any) -> MatmulProblem:
    """That of a layer with `n` outputs on `x`. `fields` describe its weight and epilogue."""
    k, dtype = x.shape[-1], DTYPE_NAMES[x.dtype]
    usual: dict[str, Any] = {"dtype": dtype, "precision": vendor.precision() if on_gpu else "ieee"}
    return MatmulProblem(x.numel() // k, n, k, out_dtype=dtype, **usual | fields)
