"""What `cubek-tune exec` does to a process, whose models it cannot reach or change.

Torch's own layers are met in their classes, at less than a hook's cost. Hooks have the other calls.
"""

import atexit
import math
import os
import sys
import weakref
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from cubek.core.operation import part
from cubek.kernels import torch_private
from cubek.kernels.torch_private import (
    CALL,
    any_autocast,
    calls_its_class,
    class_code,
    is_profiling,
)
from cubek.lookup.table import Table
from cubek.runtime.dispatch import passes, serving
from cubek.runtime.dispatch.coverage import may_win
from cubek.runtime.dispatch.passes import Passes, kind_of
from cubek.runtime.dispatch.tally import thread
from cubek.runtime.intercept import hooks
from cubek.runtime.intercept.doors import STOCK_LAYERS, through_hooks
from cubek.runtime.intercept.scope import runs_as_it_is
from cubek.runtime.stats import stats

_PATIENCE = 1024

# By id, since a layer must show no sign of us. None for one that the table cannot win.
_layers: dict[int, Passes | None] = {}
# By class: the calls that torch may yet serve before we leave it. Endless once ours has served.
_patience: dict[Any, float] = {}
_calls: dict[Any, Any] = {}  # by class: what we made its `__call__`
serving.on_new_table.append(_layers.clear)


def serve(table: Table) -> None:
    """On every thread. Operators and layers that the table cannot win are left alone."""
    hooks.serve(table)
    while _patience:
        _leave(_patience.popitem()[0])
    won = {entry.problem.op for entry in table.entries if entry.problem.product and entry.served()}
    for kind in STOCK_LAYERS.keys() & {kind for op in won for kind in part(op, "call").LAYERS}:
        _patience[kind] = _PATIENCE
        kind.__call__ = _calls[kind] = _class_call(kind)  # type: ignore[method-assign]


def _leave(kind: Any) -> None:
    """What the program has since put there stays."""
    with suppress(AttributeError):  # another thread has left it
        if vars(kind).get("__call__") is _calls[kind]:
            del kind.__call__


@torch_private.constant_while_tracing
def _stay() -> bool:
    """Leaving a class would have Dynamo compile again."""
    _patience.update(dict.fromkeys(_patience, math.inf))
    return True


def _class_call(kind: Any) -> Any:
    stock, call_layer = STOCK_LAYERS[kind]

    @torch_private.never_compiled
    def serve_layer(layer: Any, x: Tensor) -> Any:
        known = _layers[id(layer)] if id(layer) in _layers else _meet(layer)
        if known is None or class_code(kind) != stock or is_profiling():
            return None
        if not calls_its_class(layer):
            return None
        out = call_layer(layer, x)
        if thread.passed:
            passes.remember(known, x)
        elif out is not None:
            _patience[kind] = math.inf
        # A hook that was taken off may be wanted again, as when training follows an evaluation.
        if out is None and hooks.taken_off and is_grad_enabled() and not any_autocast():
            hooks.serve_in_scopes()
            return through_hooks(True, True, partial(getattr(kind, CALL), layer, x))
        return out

    @runs_as_it_is
    def call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() and _stay():
            return super(kind, layer).__call__(*args, **kwargs)
        if (known := _layers.get(id(layer), ())) is not None:
            is_plain = type(layer) is kind and len(args) == 1 and type(args[0]) is Tensor
            is_open = is_plain and not (kwargs or (known and kind_of(args[0]) in known))
            if is_open and (out := serve_layer(layer, args[0])) is not None:
                return out
        _patience[kind] -= 1
        if _patience[kind] < 0:
            _leave(kind)
        return super(kind, layer).__call__(*args, **kwargs)

    return call


def _meet(layer: Module) -> Passes | None:
    planner = serving.current.planner
    is_won = any(may_win(planner, sketch) for sketch in hooks.layer_sketches(layer))
    weakref.finalize(layer, _layers.pop, id(layer), None).atexit = False
    return _layers.setdefault(id(layer), {} if is_won else None)


def say_at_exit(is_first: bool) -> None:
    """The program's first process always speaks, and another if it made calls."""
    atexit.register(_say_who_served, os.getpid(), is_first)


def _say_who_served(pid: int, is_first: bool) -> None:
    if pid != os.getpid():  # a fork, whose counts start as its parent's
        return
    counted = stats(Module())
    parts = [counted.summary] if counted.layers or counted.reasons else []
    left = (kind.__name__ for kind, calls in _patience.items() if calls < 0)
    if unpaid := ", ".join([*hooks.taken_off, *left]):
        parts.append(f"torch served more, uncounted, once hooking {unpaid} had not paid")
    elif any(known is None or known for known in _layers.copy().values()):
        parts.append("calls that went straight to torch are not counted")
    if is_first and not parts:
        parts.append("torch served every call, as the table could win none of them")
    if parts:
        who = "" if is_first else f" (process {pid})"
        with suppress(AttributeError, OSError, ValueError):  # there is no stderr, or it is closed
            sys.stderr.write(f"cubek-tune{who}: {'; '.join(parts)}\n")
