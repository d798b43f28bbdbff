"""Torch's own calls as a launch, at a chosen precision."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from cubek.core.fields import epilogue_name
from cubek.kernels import torch_private
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.kernels.launch import Launch
from cubek.kernels.vendor import ACTIVATIONS, IN_PLACE
from cubek.lookup.table import Hit, Table
from cubek.ops.matmul import weight_vendor
from cubek.ops.matmul.problem import MatmulProblem
from cubek.ops.matmul.quantized_vendor import Extras, block_product, scaled_product

# cuBLASLt adds a bias and applies an activation in the product's own launch, but neither of its
# activations is quite ours. Its GELU is the tanh form, so it is never used. Its ReLU differs only
# in turning NaN into 0: our kernels have to beat it, but it serves none of our calls.
_racing = False


class Fusion(NamedTuple):
    """The fields of a problem that A and B do not show."""

    has_bias: bool = False
    activation: str = "none"
    scaling: str = "none"
    out_dtype: str = ""  # given if, and only if, the inputs are fp8 or int8
    fast_accum: bool = False  # only for fp8

    @classmethod
    def of(cls, problem: MatmulProblem) -> Self:
        out_dtype = problem.out_dtype if problem.in_type.is_quantized else ""
        fast_accum = problem.precision == "fast"
        return cls(problem.has_bias, problem.activation, problem.scaling, out_dtype, fast_accum)

    @property
    def epilogue(self) -> str:
        return epilogue_name(self.has_bias, self.activation)


PLAIN = Fusion()


def vendor_launch(a: Tensor, b: Tensor, bias: None = None, *, out: Tensor | None = None) -> Tensor:
    """The plain product of 16- or 32-bit operands."""
    return torch.matmul(a, b) if out is None else torch.matmul(a, b, out=out)


def launch_for(problem: MatmulProblem) -> Launch:
    """It takes any shapes that torch.matmul does."""
    if problem.weight_format:
        return weight_vendor.launch_for(problem)
    return vendor_for_fusion(Fusion.of(problem))


@cache
def vendor_for_fusion(fusion: Fusion) -> Launch:
    if fusion.out_dtype:
        return partial(quantized_matmul, fusion)
    if fusion == PLAIN:
        return vendor_launch
    activate, rectifies = IN_PLACE[fusion.activation], fusion.activation == "relu"

    def launch(a: Tensor, b: Tensor, bias: Any = None, *, out: Tensor | None = None) -> Tensor:
        if rectifies and _racing and bias is not None and b.dim() == 2:
            return _folded(torch_private.addmm_activation, bias, a, b, out)
        return activate(_biased(a, b, out, bias))

    return launch


def _biased(a: Tensor, b: Tensor, out: Tensor | None, bias: Tensor | None) -> Tensor:
    if a.dim() == 1 and b.dim() == 2 and out is not None:
        _biased(a[None], b, out.view(1, -1), bias)  # torch.matmul would resize `out`
        return out
    if bias is None:
        return vendor_launch(a, b, out=out)
    if b.dim() == 2:
        return _folded(torch.addmm, bias, a, b, out)
    if a.dim() == b.dim() == 3 and len(a) == len(b):
        return torch.baddbmm(bias, a, b, out=out)
    return vendor_launch(a, b, out=out).add_(bias if b.dim() > 1 else bias[0])


def _folded(
    addmm: Callable[..., Tensor], bias: Tensor, a: Tensor, b: Tensor, out: Tensor | None
) -> Tensor:
    """Torch fuses a bias only with one matrix, so A's leading axes become its rows."""
    if a.dim() == 2:
        return addmm(bias, a, b, out=out)
    leading, (k, n) = a.shape[:-1], b.shape
    rows = a.reshape(prod(leading), k)
    if out is None:
        return addmm(bias, rows, b).view(*leading, n)
    addmm(bias, rows, b, out=out.view(len(rows), n))
    return out


def quantized_matmul(
    fusion: Fusion, a: Tensor, b: Tensor, *extras: Any, out: Tensor | None = None
) -> Tensor:
    """Torch's product of fp8 or int8 operands. With no `out`, autograd can follow it."""
    out_dtype = TORCH_DTYPES[fusion.out_dtype]
    multiply = block_product if fusion.scaling == "block" else scaled_product
    values = multiply(a, b, out, Extras(*extras), out_dtype, fusion.fast_accum)
    if values is out:
        return IN_PLACE[fusion.activation](values)
    if fusion.activation != "none":
        values = values if values.is_floating_point() else values.float()
        values = ACTIVATIONS[fusion.activation](values)
    return values.to(out_dtype) if out is None else out.copy_(values.view(out.shape))


def precision() -> str:
    """The precision that torch's own setting allows an fp32 matmul on a GPU."""
    # The older `allow_tf32` raises once a program has used this newer setting. Its public
    # spelling, `torch.backends.cuda.matmul.fp32_precision`, takes three times as long to read.
    return "tf32" if torch_private.fp32_precision("cuda", "matmul") == "tf32" else "ieee"


def is_racing() -> bool:
    return _racing


def is_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled()


def advice(problem: MatmulProblem, hit: Hit, table: Table, device: str) -> None:
    return None


@contextmanager
def racing(precision: str) -> Iterator[None]:
    """Hold torch to `precision`, so that it races on the same terms as our kernels."""
    global _racing
    setting = torch.backends.cuda.matmul
    before = _racing, setting.fp32_precision
    _racing = True
    setting.fp32_precision = "tf32" if precision == "tf32" else "ieee"  # "fast" is an argument
    try:
        yield
    finally:
        _racing, setting.fp32_precision = before
