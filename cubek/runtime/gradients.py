"""A product's gradients, as the same products that torch's own backward pass would run."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Multiply = Callable[[Tensor, Tensor], Tensor]


def _by_columns(matrix: Tensor) -> bool:
    return matrix.stride(0) == 1 and matrix.stride(1) == matrix.size(0)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])  # batched gradients have no rule for `flatten`


def product_gradients(
    multiply: Multiply, dy: Tensor, a: Tensor, b: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Those of A, B and a bias that are `wanted`, by `torch.matmul`'s rules for shapes."""
    a_shape, b_shape = a.shape, b.shape
    if b.dim() == 1:
        b, dy = b.unsqueeze(-1), dy.unsqueeze(-1)
    if a.dim() == 1:
        a, dy = a.unsqueeze(0), dy.unsqueeze(-2)
    if b.dim() == 2:
        a, dy = _rows(a), _rows(dy)
    da = db = None
    # A gradient is laid out as its matrix is, which saves the optimizer a copy.
    if wanted[0]:
        da = multiply(b, dy.mT).mT if b.dim() == 2 and _by_columns(a) else multiply(dy, b.mT)
        da = da.sum_to_size(a.shape).reshape(a_shape)
    if wanted[1]:
        db = multiply(dy.mT, a).mT if b.dim() == 2 and _by_columns(b) else multiply(a.mT, dy)
        db = db.sum_to_size(b.shape).reshape(b_shape)
    return da, db, _rows(dy).sum(0) if wanted[2] else None


def through_activation(
    activation: str, dy: Tensor, y: Tensor | None, sums: Callable[[], Tensor]
) -> Tensor:
    """The gradient of the sums. ReLU needs only its output; the others compute the sums again."""
    if activation == "none":
        return dy
    aten = torch.ops.aten
    if activation == "relu":
        gradient: Tensor = aten.threshold_backward(dy, y, 0)
    else:
        gradient = (aten.gelu_backward if activation == "gelu" else aten.silu_backward)(dy, sums())
    return gradient
