"""What an optimized model's modules run when they are called: the hooks are switched here."""

import inspect
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from cubek.core import forks
from cubek.kernels import torch_private
from cubek.kernels.torch_private import (
    CALL,
    REPLICATE,
    SPARE_KEY,
    class_code,
    includes_key,
    is_profiling,
    module_called_in,
    never_compiled,
    runs_its_class,
    saved_tensor_hooks,
)
from cubek.runtime.compile.operators import is_exporting, is_left_to_our_backend
from cubek.runtime.dispatch import passes, serving
from cubek.runtime.dispatch.coverage import may_win
from cubek.runtime.dispatch.tally import thread
from cubek.runtime.intercept import hooks
from cubek.runtime.intercept.keepers import Keeper
from cubek.runtime.intercept.routing import Routing
from cubek.runtime.intercept.scope import also_recomputed, runs_as_it_is, within

_MOST_WATCHES = 64  # for one table
_PATIENCE = 32  # calls of a layer that only torch has served, until its door is taken away
_ATTRIBUTES = (CALL, REPLICATE, "__reduce_ex__")  # that a door gives its module
# A library may patch a class's `forward` at any time.
STOCK_LAYERS: dict[type, tuple[Any, Any]] = {
    kind: (class_code(kind), call)
    for each in hooks.OPERATIONS
    for kind, call in each.LAYERS.items()
    if all(inspect.getfile(code.__code__) == inspect.getfile(kind) for code in class_code(kind))
}
_MAKERS = tuple(meeting.make for meeting in hooks.KEEPERS)
_ONWARD = object()  # the last argument of a call that a keeper has passed on
_roots: "weakref.WeakSet[Door]" = weakref.WeakSet()


def _nothing() -> None:
    return None


class Door:
    """What calling a module runs. It refers to the module weakly, so that `del` frees a model.

    A layer's is open if the table could win the layer. The root's opens once a watched call has
    shown that the model's other products gain more than the hooks cost them.
    """

    def __init__(self, module: Module | None, is_open: bool, is_root: bool, freezes: bool) -> None:
        self._module: Callable[[], Any] = _nothing if module is None else weakref.ref(module)
        self.is_open, self.is_root, self.freezes = is_open, is_root, freezes
        self.keeper: Keeper | None = None
        self._planner: Callable[[], object] = _nothing  # weak, or its table would live on
        self._watched: set[object] = set()
        self._passes: passes.Passes = {}
        self._patience = math.inf if is_root else _PATIENCE

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, is_traced = self._module(), is_dynamo_compiling()
        if is_traced and (is_exporting() or is_left_to_our_backend()):
            return getattr(type(module), CALL)(module, *args, **kwargs)
        if not is_traced:
            called = module_called_in(sys._getframe(1), module)
            if called is not module:  # it was given another's `__dict__`
                attach(called, *self._settings)
                return called(*args, **kwargs)
            if self.is_root and self._planner() is not serving.current.planner:
                self.review(module)
            if self._passes and len(args) == 1 and type(args[0]) is Tensor:
                tally = self._passes.get(passes.kind_of(args[0]))
                if tally and not (self.keeper or includes_key(SPARE_KEY)):
                    tally.calls += 1
                    self._patience -= 1
                    if self._patience < 0:
                        detach(module)
                    return getattr(type(module), CALL)(module, *args, **kwargs)
            if len(args) == 2 and args[1] is _ONWARD:
                args = args[:1]
            elif self.keeper and len(args) == 1 and not kwargs and type(args[0]) is Tensor:
                return self.keeper.call(module, args[0], self._onward)
            if self.is_root and not self.is_open:  # it leaves the hooks as they are
                call = getattr(type(module), CALL)
                if self._is_due(args, kwargs) and not includes_key(SPARE_KEY):
                    return self._watch(module, partial(call, module, *args, **kwargs))
                return call(module, *args, **kwargs)
        kind = type(module)
        stock, call_layer = STOCK_LAYERS.get(kind, (None, None))
        is_plain_call = self.is_open and len(args) == 1 and not kwargs and type(args[0]) is Tensor
        if call_layer and is_plain_call and class_code(kind) == stock and runs_its_class(module):
            out = call_layer(module, args[0]) if is_traced or not is_profiling() else None
            if not is_traced and thread.passed:
                passes.remember(self._passes, args[0])
            elif not is_traced:
                self._patience = math.inf
            if out is not None:
                return out
        if is_traced:
            with nullcontext() if torch_private.is_tracing_a_branch() else Routing():
                return getattr(kind, CALL)(module, *args, **kwargs)
        saved_us, run = thread.saved_us, partial(getattr(kind, CALL), module, *args, **kwargs)
        out = through_hooks(self.is_open, bool(call_layer), run)
        if not self.is_root:  # a layer's gains are no reason to open the root's door
            thread.saved_us = saved_us
        return out

    def _onward(self, module: Module, x: Tensor) -> Any:
        return self(x, _ONWARD)

    @property
    def _settings(self) -> tuple[bool, bool, bool]:
        return self.is_open, self.is_root, self.freezes

    def keep_with(self, keeper: Keeper | None) -> None:
        before, self.keeper = self.keeper, keeper
        if before:
            before.release()

    @never_compiled
    def _is_due(self, args: Any, kwargs: Any) -> bool:
        """Whether this kind of call is yet to be watched."""
        if torch_private.is_tracing():
            return False
        kind: tuple[object, ...] = torch.is_grad_enabled(), torch_private.any_autocast()
        for each in (*args, *kwargs.values()) if kwargs else args:
            if type(each) is Tensor and not each.is_nested:
                kind += each.dtype, each.is_cpu or each.device, each.numel().bit_length()
        watched = self._watched
        if kind in watched or len(watched) >= _MOST_WATCHES or torch.compiler.is_compiling():
            return False
        watched.add(kind)
        return True

    @runs_as_it_is
    def _watch(self, model: Module, run: Callable[[], Any]) -> Any:
        for layer, is_won in _layers(model):
            if is_won and CALL not in vars(layer):  # it may gain in this kind of call
                attach(layer)
        thread.saved_us = 0.0
        out = within(True, False, run)
        if thread.saved_us > 0:
            self.is_open = True
            for layer, is_won in _layers(model):
                if not is_won and layer is not model and CALL not in vars(layer):
                    attach(layer, is_open=False)
        return out

    @never_compiled
    def review(self, model: Module) -> None:
        """Start afresh with the table that now serves."""
        self._planner, self._watched = weakref.ref(serving.current.planner), set()
        self.is_open, self._passes = False, {}
        tied = torch_private.tied_modules(model) if self.freezes else set()
        for layer, is_won in _layers(model):
            freezes = self.freezes and id(layer) not in tied
            keeper = next(filter(None, (make(layer, freezes) for make in _MAKERS)), None)
            if layer is model:
                self.is_open = is_won
                self.keep_with(keeper)
            elif not getattr(vars(layer).get(CALL), "is_root", False):
                detach(layer)
                if is_won or keeper:
                    attach(layer, is_won).keep_with(keeper)

    # Whatever copies a module's attributes must give the copy a door of its own.
    def replicate(self) -> Module:
        module = self._module()
        replica: Module = getattr(type(module), REPLICATE)(module)
        door = attach(replica, *self._settings)
        door._planner, door._watched = self._planner, self._watched
        return replica

    def reduce_module(self, protocol: int) -> tuple[Any, ...]:
        def without_ours(value: Any) -> Any:
            is_state = isinstance(value, dict) and CALL in value
            return {k: v for k, v in value.items() if k not in _ATTRIBUTES} if is_state else value

        module = self._module()
        kind: Any = type(module)
        make, arguments, *rest = kind.__reduce_ex__(module, protocol)
        arguments = tuple(map(without_ours, arguments))
        return remake, (make, arguments, *self._settings), *map(without_ours, rest)

    def __reduce__(self) -> tuple[Any, ...]:
        return _door, (None, *self._settings)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Door":
        return _door(memo.get(id(self._module())), *self._settings)


@runs_as_it_is
def through_hooks(is_open: bool, is_layer: bool, run: Callable[[], Any]) -> Any:
    """With this thread's hooks on or off, however they were."""
    if is_open and (saving := saved_tensor_hooks(True)):
        run = partial(also_recomputed, saving[0], run)
    return run() if is_open == includes_key(SPARE_KEY) else within(is_open, is_layer, run)


def _door(module: Module | None, is_open: bool, is_root: bool, freezes: bool = False) -> Door:
    """One with no module finds it at its first call."""
    hooks.serve_in_scopes()
    door = _door_class(type(module).__qualname__)(module, is_open, is_root, freezes)
    if is_root:
        _roots.add(door)
    return door


def optimized_models() -> list[Module]:
    pairs = ((door, door._module()) for door in list(_roots))
    return [model for door, model in pairs if model is not None and vars(model).get(CALL) is door]


@forks.uninterrupted()
def _review_all() -> None:
    """A program may call only parts of its model, as with an encoder and a decoder."""
    for model in optimized_models():
        vars(model)[CALL].review(model)


serving.on_new_table.append(_review_all)


@cache
def _door_class(name: str) -> type[Door]:
    """Dynamo limits how often one code object is compiled, so each module class gets its own."""
    call = FunctionType(Door.__call__.__code__.replace(), globals())
    return type(f"Door[{name}]", (Door,), {"__call__": call, "__module__": __name__})


def attach(
    module: Module, is_open: bool = True, is_root: bool = False, freezes: bool = False
) -> Door:
    door = _door(module, is_open, is_root, freezes)
    vars(module).update(zip(_ATTRIBUTES, (door, door.replicate, door.reduce_module), strict=True))
    return door


def detach(module: Module) -> None:
    if isinstance(door := vars(module).get(CALL), Door):
        door.keep_with(None)
        for name in _ATTRIBUTES:
            vars(module).pop(name, None)  # another thread may be doing the same


def remake(make: Callable[..., Module], arguments: Any, *settings: bool) -> Module:
    """Saved models name this function, so it must stay where it is."""
    attach(module := make(*arguments), *settings)
    return module


def _layers(model: Module) -> Iterator[tuple[Module, bool]]:
    """Torch's own layers, and whether the table could win each at any size, dtype or pass."""
    planner = serving.current.planner
    for module in model.modules():
        if sketches := hooks.layer_sketches(module):
            yield module, any(may_win(planner, sketch) for sketch in sketches)
