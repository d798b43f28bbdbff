"""Reading the convolutions of Inductor's graph and their gradients, frozen or not."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from cubek.core.fields import epilogue_name
from cubek.core.operand import Geometry
from cubek.kernels import inductor_private
from cubek.kernels.layouts import Layout, Weight, key_of
from cubek.kernels.torch_private import suggest_memory_format
from cubek.kernels.vendor import IN_PLACE
from cubek.ops.conv.fields import (
    CHANNELS_LAST,
    CONTIGUOUS,
    DATA_GRAD,
    FORWARD,
    GRADIENTS,
    WEIGHT_GRAD,
)
from cubek.ops.conv.problem import ConvProblem
from cubek.ops.conv.vendor import CONVOLUTIONS, lies_as
from cubek.ops.conv.window import ConvTensor
from cubek.ops.matmul.problem import PACKED
from cubek.runtime.compile.nodes import (
    Context,
    Reading,
    activation_after,
    aten,
    holder,
    is_like,
    only_user,
    strides_in_order,
    value,
)


def _all_four(a: Any, b: Any, bias: Any = None, residual: Any = None) -> tuple[Any, ...]:
    return a, b, bias, residual


class Convolution(NamedTuple):
    """One pass, whose tensors are all dense in one memory format."""

    window: tuple[Any, ...]  # the stride, padding, dilation and groups
    is_channels_last: bool
    pass_: str = FORWARD
    activation: str = "none"
    constant: tuple[int, ...] = ()  # the shape of a weight that is laid out ahead
    output_padding: tuple[int, ...] = ()  # of a transposed call, which is a data gradient
    op: str = "conv"

    @property
    def may_overwrite(self) -> bool:
        """Its last operand is then a residual, or None."""
        return bool(self.constant)

    def shape(self, a: Tensor, b: Tensor) -> Sequence[Any]:
        filters, _, *taps = self.constant or b.shape
        axes = zip(a.shape[2:], taps, *self.window[:3], strict=True)
        if self.output_padding:
            grown = (
                (size - 1) * stride - 2 * padding + gap * (count - 1) + added + 1
                for (size, count, stride, padding, gap), added in zip(
                    axes, self.output_padding, strict=True
                )
            )
            return a.shape[0], b.shape[1] * self.window[3], *grown
        sizes = (
            (size + 2 * padding - gap * (count - 1) - 1) // stride + 1
            for size, count, stride, padding, gap in axes
        )
        return a.shape[0], filters, *sizes

    def strides(self, place: int, sizes: Sequence[Any]) -> Sequence[Any]:
        is_turned = self.is_channels_last and len(sizes) > 2
        order = (0, *range(2, len(sizes)), 1) if is_turned else range(len(sizes))
        return strides_in_order(sizes, order)

    def describe(
        self, operands: Sequence[Any], out: Tensor, precision: str
    ) -> tuple[ConvProblem, Geometry]:
        a, b, bias, residual = _all_four(*operands)
        x, w = {FORWARD: (a, b), DATA_GRAD: (out, b), WEIGHT_GRAD: (b, out)}[self.pass_]
        stride, padding, dilation, groups = self.window
        problem = ConvProblem(
            x.shape, self.constant or w.shape, str(a.dtype), pass_=self.pass_,
            stride=stride, padding=padding, dilation=dilation, groups=groups,
            layout=CHANNELS_LAST if self.is_channels_last else CONTIGUOUS,
            precision=precision, epilogue=epilogue_name(bias is not None, self.activation),
            weight_format=PACKED * bool(self.constant), residual=residual is not None,
        )  # fmt: skip
        return problem, problem.geometry

    def by_torch(self, *operands: Any, out: Tensor) -> Tensor:
        a, b, bias, residual = _all_four(*operands)
        *axes, groups = self.window
        if self.pass_ == FORWARD:
            w = b.weight.filters if self.constant else b
            result = CONVOLUTIONS[a.dim() - 2](a, w, bias, *self.window)
            IN_PLACE[self.activation](result if residual is None else result.add_(residual))
        else:
            of_weight = self.pass_ == WEIGHT_GRAD
            tensors = (a, b, out) if of_weight else (a, out, b)  # only the form of `out` is read
            window = (*axes, False, (0,) * (a.dim() - 2), groups)
            wanted = (not of_weight, of_weight, False)
            result = aten.convolution_backward.default(*tensors, None, *window, wanted)[of_weight]
        if lies_as(result, ConvTensor(tuple(out.shape), self.is_channels_last)):
            return result.as_strided_(out.shape, out.stride())
        return out.copy_(result)


class _Filters:
    """A constant weight. Its launches' orders cannot all be undone, so it keeps its own too."""

    def __init__(self, weight: Tensor, call: Convolution) -> None:
        self.filters = weight.to_dense()
        if self.filters.stride() != (strides := tuple(call.strides(1, weight.shape))):
            self.filters = self.filters.new_empty_strided(weight.shape, strides).copy_(self.filters)
        self.served: dict[str, Weight] = {}

    def laid_out(self, layout: Layout, moves: bool = True) -> Weight:
        """Torch's order is another for each size, so it gets the plain one, as from Inductor."""
        with torch.inference_mode(False):
            weight = layout.pack(Weight(self.filters)) if moves else Weight(self.filters)
        return self.served.setdefault(key_of(layout), weight)


def _window(w: Any, *given: Any) -> tuple[Any, ...] | None:
    """From aten's arguments. None if they vary, or pad an output by more than a gradient has."""
    (*axes, groups), rank = given, value(w).dim() - 2
    if not all(type(each) is int for each in (groups, *(n for axis in axes for n in axis))):
        return None
    *window, added = (tuple(axis) * (rank // len(axis)) for axis in axes)
    return (*window, groups) if all(map(operator.lt, added, window[0])) else None


def _frozen(
    node: Node, context: Context, w: Tensor, bias: Any, window: tuple[Any, ...]
) -> list[Reading]:
    x: Any = node.args[0]
    residual, added = None, only_user(node, aten.add.Tensor)
    if added and added not in context.claimed and not added.kwargs:
        other = added.args[added.args[0] is node]
        sums = value(node)
        if (
            isinstance(other, Node)
            and other is not node
            and is_like(value(other), sums, sums.shape)
        ):
            residual = other
    nodes = (node, added) if added and residual else (node,)
    activation, after = activation_after(nodes[-1])
    call = Convolution(window, True, FORWARD, activation, tuple(w.shape))
    operands = (x, None, bias, residual)
    return [Reading(call, operands, (*nodes, *after), lambda: {1: holder(_Filters(w, call))})]


def _by_onednn(node: Node, context: Context) -> list[Reading]:
    _, packed, bias, padding, stride, dilation, groups, fused, *_ = node.args
    if fused != "none" or (w := context.constant(packed)) is None:
        return []
    window = _window(packed, stride, padding, dilation, [0], groups)
    return _frozen(node, context, w, bias, window) if window else []


def _lies_channels_last(context: Context, x: Node, w: Node) -> bool:
    formats = {suggest_memory_format(value(each)) for each in (x, w)}
    is_turned = context.is_channels_last and value(x).dim() == 4
    return is_turned or formats != {torch.contiguous_format}


def _with_bias(node: Node, site: Node) -> dict[Node, Node]:
    if bias := node.args[2]:
        shape = [-1, *(1 for _ in value(node).shape[2:])]
        column = site.graph.call_function(aten.reshape.default, (bias, shape))
        site = site.graph.call_function(aten.add.Tensor, (site, column))
    return {node: site}


def _forward(node: Node, context: Context) -> list[Reading]:
    arguments: Any = node.args
    x, w, bias, *axes, is_transposed, added, groups = arguments
    if not (window := _window(w, *axes, added, groups)) or value(x).dim() != value(w).dim():
        return []
    is_channels_last = _lies_channels_last(context, x, w)
    if is_transposed:
        added = tuple(added) * (len(window[0]) // len(added))
        call = Convolution(window, is_channels_last, DATA_GRAD, output_padding=added)
        return [Reading(call, (x, w), (node,), results=partial(_with_bias, node))]
    if is_channels_last and (constant := context.constant(w)) is not None:
        return _frozen(node, context, constant, bias, window)
    operands = (x, w, bias) if bias else (x, w)
    return [Reading(Convolution(window, is_channels_last), operands, (node,))]


def _gradients(node: Node, context: Context) -> list[Reading]:
    arguments: Any = node.args
    dy, x, w, _, *axes, is_transposed, added, groups, _ = arguments
    window = _window(w, *axes, added, groups)
    if not window or any(u.target is not operator.getitem for u in node.users):
        return []

    def results(place: int, site: Node) -> dict[Node, Node]:
        """Torch sums a bias's gradient only along with the weight's, so that goes too."""
        wanted: Any = node.args[-1]
        spared = (1, 2) if place else (0,)
        node.update_arg(10, [each and at not in spared for at, each in enumerate(wanted)])
        found = {user: site for user in node.users if user.args[1] == place}
        for of_bias in [user for user in node.users if place and user.args[1] == 2]:
            summed = (node.args[0], [0, *range(2, value(dy).dim())])
            with node.graph.inserting_before(node):
                found[of_bias] = node.graph.call_function(aten.sum.dim_IntList, summed)
        return found

    is_channels_last = _lies_channels_last(context, x, w)
    # A transposed call has the roles of the input and the output swapped.
    passes = (FORWARD, WEIGHT_GRAD) if is_transposed else GRADIENTS
    operands = (dy, w), (x, dy) if is_transposed else (dy, x)
    return [
        Reading(
            Convolution(window, is_channels_last, passes[place]),
            operands[place], (user,), like=(x, w)[place], results=partial(results, place),
        )
        for user in node.users
        for place in (0, 1)
        if user.args[1] == place and value(user) is not None
    ]  # fmt: skip


READERS = {
    aten.convolution: _forward,
    aten.convolution_backward: _gradients,
    inductor_private.MKLDNN_CONVOLUTION: _by_onednn,
}
