"""A grouped product as an operator, for compiled graphs and for autograd."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from cubek.ops.grouped import eager, vendor
from cubek.ops.grouped.plans import Stack
from cubek.ops.matmul.weights import by_handle
from cubek.runtime.compile.operators import differentiable, ops, register

_Gradients = Sequence[Tensor | None]


def grouped_matmul(a: Tensor, b: Stack, offs: Tensor, text: str | None) -> Tensor:
    if isinstance(b, Tensor):
        out: Tensor = ops.grouped_matmul(a, b, offs, text)
    else:
        out = ops.packed_grouped_matmul(a, offs, b.handle, b.shape[1], text)
    return out


def _backward(
    dy: Tensor, y: None, wanted: Sequence[bool], a: Tensor, b: Tensor, offs: Tensor, text: Any
) -> _Gradients:
    if text and text[0] == "{":  # a blueprint is for one pass
        text = None

    def product(left: Tensor, right: Tensor) -> Tensor:
        return grouped_matmul(left, right, offs, text)

    dy = dy.contiguous()
    if b.dim() == 2:
        da = product(b, dy.mT).t() if wanted[0] else None
        return da, product(a.t(), dy) if wanted[1] else None, None
    da = product(dy, b.mT) if wanted[0] else None
    if not wanted[1]:
        return da, None, None
    # In the weight's own order, or autograd would copy it into that.
    return da, product(dy.t(), a).mT if b.stride(1) == 1 else product(a.t(), dy), None


def _fake(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    stack = offs.shape if b.dim() == 2 else ()
    return a.new_empty((*stack, a.shape[0], b.shape[-1]))


def _input_gradient(dy: Tensor, offs: Tensor, handle: int, k: int, strategy: None) -> Tensor:
    return vendor.in_turn(dy, offs, k, by_handle[handle].input_gradient)


register("grouped_matmul", "Tensor a, Tensor b, Tensor offs", eager.grouped_matmul, _fake)
differentiable("grouped_matmul", 3, _backward, autocasts=False)
# In a graph, a quantized stack is a number.
register(
    "packed_grouped_matmul",
    "Tensor a, Tensor offs, SymInt weight, SymInt n",
    lambda a, offs, handle, n, strategy: eager.grouped_matmul(a, by_handle[handle], offs, strategy),
    lambda a, offs, handle, n: a.new_empty((a.shape[0], n)),
)
register(
    "packed_grouped_gradient",
    "Tensor dy, Tensor offs, SymInt weight, SymInt k",
    _input_gradient,
    lambda dy, offs, handle, k: dy.new_empty((dy.shape[0], k)),
)
differentiable(
    "packed_grouped_matmul",
    2,
    lambda dy, y, wanted, a, offs, handle, *_: (
        ops.packed_grouped_gradient(dy, offs, handle, a.shape[1], None),
        None,
    ),
    autocasts=False,
)
