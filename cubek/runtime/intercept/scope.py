"""Having the hooks of `optimize` on for one call, and for that call's part of a backward pass."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cubek.kernels import torch_private
from cubek.kernels.torch_private import SPARE_KEY, include_key, never_compiled
from cubek.runtime.dispatch.tally import thread
from cubek.runtime.intercept import hooks

# A compiled function runs a door as it is where Dynamo has given up on that frame.
runs_as_it_is = partial(never_compiled, nor_its_calls=False)
_NODES = {f"{name.title().replace('_', '')}Backward0" for name in hooks.READERS}


@runs_as_it_is
def within(is_open: bool, is_layer: bool, run: Callable[[], Any]) -> Any:
    """A layer has one product, so where that made its result no graph need be searched."""
    first = torch_private.next_node_number() if is_open and torch.is_grad_enabled() else None
    include_key(SPARE_KEY, is_open)
    try:
        out = run()
    finally:
        include_key(SPARE_KEY, not is_open)
    if first is not None and not torch.compiler.is_compiling():
        # A view's own node is dropped if the view is then changed in place.
        for node in {torch_private.base_of(each).grad_fn for each in _tensors(out)}:
            if node and torch_private.node_number(node) >= first:
                is_all = is_layer and node.name() in _NODES
                node.register_prehook(
                    _open_for_this_node if is_all else partial(_serve_gradients, first)
                )
    return out


@runs_as_it_is
def also_recomputed(pack_hook: object, run: Callable[[], Any]) -> Any:
    """For a door inside a checkpoint, which will open for its second run as for its first."""
    before, thread.saving = thread.saving, pack_hook
    try:
        return run()
    finally:
        thread.saving = before


@never_compiled
def _tensors(value: Any, depth: int = 4) -> Iterator[Tensor]:
    if type(value) is Tensor:
        yield value
    elif depth and not isinstance(value, Module | Tensor | torch.fx.Proxy):
        inside = value
        if not isinstance(value, Mapping | list | tuple):
            inside = vars(value) if type(value).__dictoffset__ else ()
        members: Iterable[Any] = inside.values() if isinstance(inside, Mapping) else inside
        for member in members:
            yield from _tensors(member, depth - 1)


@never_compiled
def _serve_gradients(first: int, gradients: object) -> None:
    """Marks the products' nodes from number `first` to this one, once a backward pass gets here."""
    if torch.compiler.is_compiling():
        return
    waiting = [start := torch_private.current_node()]
    while waiting:
        node = waiting.pop()
        if node and torch_private.node_number(node) >= first and __name__ not in node.metadata:
            node.metadata[__name__] = True
            waiting += (earlier for earlier, _ in node.next_functions)
            if node is not start and _may_multiply(node):
                node.register_prehook(_open_for_this_node)
    if _may_multiply(start):
        _open_for_this_node(gradients)


def _may_multiply(node: Any) -> bool:
    """A function written in Python may be a checkpoint, which runs its part of the model again."""
    return node.name() in _NODES or isinstance(node, torch.autograd.function.BackwardCFunction)


@never_compiled
def _open_for_this_node(gradients: object) -> None:
    include_key(SPARE_KEY, True)  # the engine puts a thread's keys back after each node
