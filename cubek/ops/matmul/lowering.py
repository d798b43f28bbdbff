"""Reading the products of Inductor's graph, frozen or not."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from operator import getitem
from typing import Any, NamedTuple, Self

import torch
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
from cubek.ops.matmul.problem import MKL, ONEDNN, PACKED, MatmulProblem
from cubek.ops.matmul.vendor import Fusion, vendor_for_fusion
from cubek.ops.matmul.weights import PackedWeight
from cubek.runtime.compile.nodes import (
    Context,
    Reading,
    activation_after,
    aten,
    holder,
    is_like,
    only_user,
    operator_of,
    strides_in_order,
    value,
)

_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
_FEWEST_JOINED = 3  # their results are no longer dense, which attention does not mind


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

    def by_torch(self, *operands: Any, out: Tensor) -> Tensor:
        return vendor_for_fusion(Fusion(self.has_bias))(*operands, out=out)


class Layer(NamedTuple):
    """Of a constant weight."""

    n: int
    has_bias: bool
    activation: str
    rival: str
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
            rival=self.rival, epilogue=epilogue_name(self.has_bias, self.activation),
        )  # fmt: skip
        return problem, problem.geometry

    def by_torch(self, *operands: Any, out: Tensor) -> Tensor:
        x, held, bias, _ = operands
        sums = functional.linear(x, held.weight.unpacked(), bias)
        return out.copy_(IN_PLACE[self.activation](sums))


class _Frozen(NamedTuple):
    """A node that multiplies by a constant weight."""

    node: Node
    x: Node
    weight: Tensor  # [N, K]
    bias: Node | None
    rival: str

    @classmethod
    def of(cls, node: Node, context: Context) -> Self | None:
        arguments: Any = node.args
        if (operator := operator_of(node)) is inductor_private.MKL_LINEAR:
            (x, _, w, bias, _), rival = arguments, MKL
        elif operator is inductor_private.MKLDNN_LINEAR and arguments[3] == "none":
            (x, w, bias), rival = arguments[:3], ONEDNN
        elif operator in (aten.mm, aten.addmm) and (operands := _operands(node)):
            (x, w, bias), rival = (*operands, None)[:3], ""
        else:
            return None
        if (weight := context.constant(w)) is None or weight.dtype not in INPUTS:
            return None
        return cls(node, x, weight if rival else weight.t(), bias, rival)

    def activation(self) -> tuple[str, tuple[Node, ...]]:
        return activation_after(only_user(self.node, aten.reshape.default) or self.node)


def _operands(node: Node) -> tuple[Node, ...] | None:
    """Those of one of aten's products, if a launch takes them as they are."""
    arguments: Any = node.args
    *added, a, b = arguments
    is_plain = value(a).dtype in INPUTS and all(scale == 1 for scale in node.kwargs.values())
    is_row = not added or is_like(value(added[0]), value(b), value(b).shape[-1:])
    return (a, b, *added) if is_plain and is_row else None


def _alone(layer: _Frozen) -> Reading:
    node, x, weight, bias, rival = layer
    activation, after = layer.activation()

    def constants() -> dict[int, Tensor]:
        return {1: holder(PackedWeight.of(weight.to_dense()))}

    def results(site: Node) -> dict[Node, Node]:
        if after and (reshape := only_user(node, aten.reshape.default)):
            site = site.graph.call_function(aten.reshape.default, (site, reshape.args[1]))
        return {(node, *after)[-1]: site}

    call = Layer(len(weight), bias is not None, activation, rival)
    return Reading(call, (x, None, bias, None), (node, *after), constants, results=results)


def _joined(layers: Sequence[_Frozen]) -> Reading:
    """As attention's queries, keys and values: their input is then packed once, for one launch."""
    first, ends = layers[0], [0, *accumulate(len(each.weight) for each in layers)]

    def constants() -> dict[int, Tensor]:
        weight = PackedWeight.of(torch.cat([each.weight.to_dense() for each in layers]))
        biases = {2: torch.cat([value(each.bias) for each in layers])} if first.bias else {}
        return {1: holder(weight), **biases}

    def results(site: Node) -> dict[Node, Node]:
        return {
            each.node: site.graph.call_function(aten.slice.Tensor, (site, -1, start, end))
            for each, (start, end) in zip(layers, pairwise(ends), strict=True)
        }

    call = Layer(ends[-1], first.bias is not None, "none", first.rival)
    nodes = tuple(each.node for each in reversed(layers))
    return Reading(call, (first.x, None, first.bias, None), nodes, constants, results=results)


def _is_returned(node: Node) -> bool:
    """Itself or as a view. The caller expects it dense, and in memory of its own."""
    aliases = (getitem, inductor_private.KEEP_STRIDE_ORDER)
    return node.op == "output" or any(
        _is_returned(user)
        for user in node.users
        if user.op == "output"
        or operator_of(user) in aliases
        or getattr(user.target, "is_view", False)
    )


def _read(node: Node, context: Context) -> list[Reading]:
    if not (layer := _Frozen.of(node, context)):
        operands = _operands(node) if operator_of(node) in _PRODUCTS else None
        return [Reading(Product(len(operands) > 2), operands, (node,))] if operands else []
    siblings = [
        each
        for user in sorted(layer.x.users)
        if user not in context.claimed and (each := _Frozen.of(user, context))
        if (each.x, each.rival, each.activation()[0]) == (layer.x, layer.rival, "none")
        if not _is_returned(user)
        if (context.constant(each.bias) is not None if layer.bias else each.bias is None)
    ]
    is_first = len(siblings) >= _FEWEST_JOINED and siblings[0].node is node
    return [_joined(siblings) if is_first else _alone(layer)]


READERS = dict.fromkeys(
    (*_PRODUCTS, inductor_private.MKL_LINEAR, inductor_private.MKLDNN_LINEAR), _read
)
