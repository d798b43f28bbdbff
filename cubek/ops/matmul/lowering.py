"""Reading the products of Inductor's graph, frozen or not."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from cubek.core.errors import Cause, Refusal
from cubek.core.fields import epilogue_name
from cubek.core.operand import Geometry
from cubek.kernels import inductor_private
from cubek.kernels.dtypes import DTYPE_NAMES
from cubek.kernels.vendor import IN_PLACE
from cubek.ops.matmul import reading
from cubek.ops.matmul.packed import INPUTS
from cubek.ops.matmul.problem import PACKED, MatmulProblem
from cubek.ops.matmul.vendor import Fusion, vendor_for_fusion
from cubek.ops.matmul.weights import PackedWeight
from cubek.runtime.compile.nodes import (
    Context,
    Reading,
    activation_after,
    aten,
    is_like,
    only_user,
    strides_in_order,
    value,
)


class Product(NamedTuple):
    """Of operands as they lie."""

    has_bias: bool
    op: str = "matmul"

    def shape(self, a: Tensor, b: Tensor) -> Sequence[Any]:
        return *a.shape[:-1], b.shape[-1]

    def strides(self, place: int, sizes: Sequence[Any]) -> Sequence[Any] | None:
        return None if place in (0, 1) else strides_in_order(sizes, range(len(sizes)))

    def describe(
        self, operands: Sequence[Any], out: Tensor, precision: str
    ) -> tuple[MatmulProblem, Geometry]:
        # A site has its own check of their addresses.
        a, b = (t.new_empty_strided(t.shape, t.stride(), device="meta") for t in operands[:2])
        if not reading.is_product(a, b):
            raise Refusal(Cause.CALL, "there is nothing to multiply")
        if isinstance(read := reading.describe(a, b, precision, Fusion(self.has_bias)), Refusal):
            raise read
        return read

    def by_torch(self, *operands: Any, out: Tensor) -> object:
        return vendor_for_fusion(Fusion(self.has_bias))(*operands, out=out)


class Layer(NamedTuple):
    """Of a constant weight."""

    n: int
    has_bias: bool
    activation: str
    op: str = "matmul"

    def shape(self, a: Tensor, b: Tensor) -> Sequence[Any]:
        return *a.shape[:-1], self.n

    def strides(self, place: int, sizes: Sequence[Any]) -> Sequence[Any]:
        return strides_in_order(sizes, range(len(sizes)))

    def describe(
        self, operands: Sequence[Any], out: Tensor, precision: str
    ) -> tuple[MatmulProblem, Geometry]:
        *rows, k = operands[0].shape
        problem = MatmulProblem(
            prod(rows), self.n, k, DTYPE_NAMES[out.dtype], weight_format=PACKED,
            epilogue=epilogue_name(self.has_bias, self.activation),
        )  # fmt: skip
        return problem, problem.geometry

    def by_torch(self, *operands: Any, out: Tensor) -> object:
        x, held, bias, _ = operands
        sums = functional.linear(x, held.weight.unpacked(), bias)
        return out.copy_(IN_PLACE[self.activation](sums))


def _layer(node: Node, x: Any, weight: Tensor, bias: Any, by_rows: bool = True) -> list[Reading]:
    """`by_rows`, the weight is [N, K]."""
    if weight.dtype not in INPUTS or value(x).dtype != weight.dtype:
        return []
    reshape = only_user(node, aten.reshape.default)
    activation, after = activation_after(reshape or node)
    reshape = reshape if after else None

    def packed() -> PackedWeight:
        return PackedWeight.of(weight.to_dense() if by_rows else weight.t())

    def finish(site: Node) -> Node:
        if reshape is None:
            return site
        return site.graph.call_function(aten.reshape.default, (site, reshape.args[1]))

    call = Layer(weight.shape[not by_rows], bias is not None, activation)
    return [Reading(call, (x, None, bias, None), (node, *after), packed, finish=finish)]


def _by_mkl(node: Node, context: Context) -> list[Reading]:
    x, _, unpacked, bias, _ = node.args
    return [] if (w := context.constant(unpacked)) is None else _layer(node, x, w, bias)


def _by_onednn(node: Node, context: Context) -> list[Reading]:
    x, packed, bias, fused, *_ = node.args
    w = context.constant(packed) if fused == "none" else None
    return [] if w is None else _layer(node, x, w, bias)


def _product(node: Node, context: Context) -> list[Reading]:
    arguments: Any = node.args
    *added, a, b = arguments
    bias = added[0] if added else None
    if any(scale != 1 for scale in node.kwargs.values()) or value(a).dtype not in INPUTS:
        return []
    if bias and not is_like(value(bias), value(b), value(b).shape[-1:]):
        return []
    if value(b).dim() == 2 and (w := context.constant(b)) is not None:
        return _layer(node, a, w, bias, by_rows=False)
    return [Reading(Product(bool(added)), (a, b, *added), (node,))]


READERS = {
    **dict.fromkeys((aten.mm, aten.addmm, aten.bmm, aten.baddbmm), _product),
    inductor_private.MKL_LINEAR: _by_mkl,
    inductor_private.MKLDNN_LINEAR: _by_onednn,
}
