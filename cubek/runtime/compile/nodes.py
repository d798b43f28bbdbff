"""What an operation reads from the nodes of Inductor's graph, and the patterns that they share."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from cubek.core.operand import Geometry
from cubek.core.problem import GemmProblem
from cubek.kernels import inductor_private
from cubek.kernels.layouts import Layout, Weight

aten = torch.ops.aten
_CAST = torch.ops.prims.convert_element_type.default
_SUMS = object()  # in a pattern
_ADD, _MULTIPLY = aten.add.Tensor, aten.mul.Tensor
_ERF = (aten.erf.default, (_MULTIPLY, _SUMS, math.sqrt(0.5)))
# As Inductor has decomposed them.
_ACTIVATIONS: tuple[tuple[str, Any], ...] = (
    ("relu", (aten.relu.default, _SUMS)),
    ("gelu", (_MULTIPLY, (_MULTIPLY, _SUMS, 0.5), (_ADD, _ERF, 1))),
    ("silu", (_MULTIPLY, _SUMS, (aten.sigmoid.default, _SUMS))),
    ("silu", (aten.div.Tensor, _SUMS, (_ADD, (aten.exp.default, (aten.neg.default, _SUMS)), 1))),
)
_LONGEST_PATTERN = 4


class Call(Protocol):
    """All of a launch but its tensors. It is a value, and its `repr` names it in generated code."""

    @property
    def op(self) -> str: ...

    def shape(self, a: Tensor, b: Tensor) -> Sequence[Any]:
        """The result's, in sizes that may be symbols."""

    def strides(self, place: int, sizes: Sequence[Any]) -> Sequence[Any] | None:
        """Those that an operand must have, or None for any. The result's place is -1."""

    def describe(
        self, operands: Sequence[Any], out: Tensor, precision: str
    ) -> tuple[GemmProblem, Geometry]:
        """Reads no memory. Raises a Refusal or an InputError where no problem describes it."""

    def by_torch(self, *operands: Any, out: Tensor) -> Tensor:
        """Returns `out` or what lies alike, and keeps no tensor: it may be in a graph's pool."""


class Constant(Protocol):
    """A weight that is kept in the orders that its launches read."""

    served: dict[str, Weight]  # by the `repr` of the layout

    def laid_out(self, layout: Layout, moves: bool = True) -> Weight: ...


def holder(weight: Constant) -> Tensor:
    """A graph's constants are tensors, so this one stands for the weight, and lives as long."""
    tensor = torch.zeros(1, 1, device="cpu")  # one of fewer axes would be inlined
    vars(tensor)["weight"] = weight
    return tensor


class Reading(NamedTuple):
    """Some nodes that one launch could replace."""

    call: Call
    operands: tuple[Node | None, ...]  # as the launch takes them
    nodes: tuple[Node, ...]  # the launch goes just before the last
    constants: Callable[[], dict[int, Tensor]] = dict  # by place, the operands that it makes
    like: Node | None = None  # what has the result's shape, where the operands do not tell it
    # Given the launch's node, what replaces which nodes. By default it replaces the last.
    results: Callable[[Node], dict[Node, Node]] | None = None


class Context(NamedTuple):
    packs: bool  # a constant weight is laid out ahead
    is_channels_last: bool  # Inductor runs this graph's convolutions so
    claimed: set[Node]  # by the readings so far

    def constant(self, node: Any) -> Tensor | None:
        """A frozen weight, which may be in oneDNN's order."""
        if not self.packs or getattr(node, "op", None) != "get_attr":
            return None
        found: Tensor = value(node)
        return found if inductor_private.is_frozen(found) and found.is_cpu else None


class Lowering(Protocol):
    READERS: dict[Any, Callable[[Node, Context], Sequence[Reading]]]  # by operator


def operator_of(node: Node) -> Any:
    """Inductor names some by their default overload. The others take other arguments."""
    packet = getattr(node.target, "overloadpacket", None)
    return packet if node.target is getattr(packet, "default", None) else node.target


def value(node: Any) -> Any:
    """Its fake tensor, or a constant itself."""
    if node.op == "get_attr":
        return getattr(node.graph.owning_module, node.target)
    return node.meta.get("val")


def is_like(tensor: Any, other: Tensor, shape: Sequence[Any]) -> bool:
    """Whether it has the other's dtype and device, and that shape in every call."""
    if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.device) != (
        other.dtype,
        other.device,
    ):
        return False
    return statically_known_true(sym_eq(tuple(tensor.shape), tuple(shape)))


def strides_in_order(sizes: Sequence[Any], order: Sequence[int]) -> list[Any]:
    """Of a dense tensor, whose axes are listed from the outermost."""
    return [
        math.prod(sizes[inner] for inner in order[order.index(axis) + 1 :])
        for axis in range(len(sizes))
    ]


def only_user(node: Node, *targets: Any) -> Node | None:
    user = next(iter(node.users), None)
    return user if user and len(node.users) == 1 and user.target in targets else None


def _matches(found: Any, pattern: Any, sums: Node, nodes: list[Node]) -> bool:
    if not isinstance(pattern, tuple):
        return found is sums if pattern is _SUMS else found == pattern
    target, *arguments = pattern
    if not isinstance(found, Node) or found.target != target or found.kwargs:
        return False
    if len(found.args) != len(arguments):
        return False
    is_alike = all(_matches(*pair, sums, nodes) for pair in zip(found.args, arguments, strict=True))
    nodes.append(found)
    return is_alike


def activation_after(sums: Node) -> tuple[str, tuple[Node, ...]]:
    """The activation that alone reads the sums, and its nodes; or "none"."""
    if (wide := only_user(sums, _CAST)) and wide.args[1] == torch.float32:
        name, inner = activation_after(wide)
        narrow = only_user(inner[-1], _CAST) if inner else None
        is_whole = narrow and narrow.args[1] == value(sums).dtype
        return (name, (wide, *inner, narrow)) if narrow and is_whole else ("none", ())
    ends = [sums]
    for _ in range(_LONGEST_PATTERN):
        ends = [user for end in ends[:2] for user in end.users]
        for end, (name, pattern) in ((end, each) for end in ends for each in _ACTIVATIONS):
            nodes: list[Node] = []
            if _matches(end, pattern, sums, nodes):
                users = {user for each in (sums, *nodes[:-1]) for user in each.users}
                return (name, tuple(nodes)) if users <= set(nodes) else ("none", ())
    return "none", ()
