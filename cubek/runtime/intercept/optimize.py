"""`cubek.optimize`: a model whose own calls of torch the hooks serve.

No module's code is replaced. Some get a door, which has the hooks on or off while they run.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from itertools import chain
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from cubek.core.errors import InputError
from cubek.kernels import torch_private
from cubek.kernels.torch_private import (
    CALL,
    REPLICATE,
    SPARE_KEY,
    class_code,
    includes_key,
    never_compiled,
    runs_its_class,
)
from cubek.runtime.dispatch import serving
from cubek.runtime.dispatch.coverage import may_win
from cubek.runtime.dispatch.planner import is_disabled
from cubek.runtime.dispatch.tally import thread
from cubek.runtime.intercept import hooks
from cubek.runtime.intercept.routing import Routing, is_exporting
from cubek.runtime.intercept.scope import runs_as_it_is, within

ModelT = TypeVar("ModelT", bound=Module)

_MOST_WATCHES = 64  # for one table
_ATTRIBUTES = (CALL, REPLICATE, "__reduce_ex__")  # that a door gives its module
# A library may patch a class's `forward` at any time.
_LAYERS: dict[type, tuple[Any, Any]] = {
    kind: (class_code(kind), call)
    for each in hooks.OPERATIONS
    for kind, call in each.LAYERS.items()
    if all(inspect.getfile(code.__code__) == inspect.getfile(kind) for code in class_code(kind))
}


def optimize(model: ModelT) -> ModelT:
    """Serve `model`'s products and convolutions from the table of `cubek.use`. Returns it.

    The change is made in place, and `cubek.restore` undoes it.
    """
    root = _unwrapped(model, "optimize")
    if not is_disabled():
        restore(root)
        _realign(root)
        attach(root, is_root=True).review(root)
    return model


def restore(model: ModelT) -> ModelT:
    """Undo `optimize`, in place. Returns `model`."""
    for module in _unwrapped(model, "restore").modules():
        _detach(module)
    return model


def _unwrapped(model: Module, verb: str) -> Module:
    if not isinstance(model, Module) or isinstance(model, torch.jit.ScriptModule):
        raise InputError(f"{verb} takes a torch.nn.Module in Python, not a {type(model).__name__}")
    return torch_private.uncompiled(model)


def _realign(model: Module) -> None:
    """A weight mapped from a safetensors file may start at any byte, where no kernel reads it."""
    for weight in model.parameters():
        is_dense = type(weight) is nn.Parameter and weight.layout == torch.strided
        if is_dense and weight.is_cpu and weight.data_ptr() % weight.element_size():
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.data.clone()


class _Door:
    """What calling a module runs. It refers to the module weakly, so that `del` frees a model.

    A layer's is open if the table could win the layer. The root's opens once a watched call has
    shown that something else in the model gains.
    """

    def __init__(self, module: Module, is_open: bool, is_root: bool) -> None:
        self._module: Callable[[], Any] = weakref.ref(module)
        self.is_open, self.is_root = is_open, is_root
        self._planner: Callable[[], object] = lambda: None  # weak, or its table would live on
        self._watched: set[object] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, is_traced = self._module(), is_dynamo_compiling()
        kind = type(module)
        run = getattr(kind, CALL)
        if is_traced and is_exporting():
            return run(module, *args, **kwargs)
        if self.is_root and not is_traced and self._planner() is not serving.current.planner:
            self.review(module)
        is_plain_call = self.is_open and len(args) == 1 and not kwargs and type(args[0]) is Tensor
        stock, call_layer = _LAYERS.get(kind, (None, None))
        if call_layer and is_plain_call and class_code(kind) == stock and runs_its_class(module):
            out = call_layer(module, args[0])
            if out is not None:
                return out
        if is_traced:
            with nullcontext() if torch_private.is_tracing_a_branch() else Routing():
                return run(module, *args, **kwargs)
        was_open = includes_key(SPARE_KEY)
        if self.is_root and self._is_due(args, kwargs) and not was_open:
            return self._watch(module, partial(run, module, *args, **kwargs))
        is_open = self.is_open or (self.is_root and was_open)
        if is_open != was_open:
            return within(is_open, bool(call_layer), partial(run, module, *args, **kwargs))
        gains = thread.gains
        out = run(module, *args, **kwargs)
        if not self.is_root:  # a layer's gains are no reason to open the root's door
            thread.gains = gains
        return out

    @never_compiled
    def _is_due(self, args: Any, kwargs: Any) -> bool:
        """Whether this kind of call is yet to be watched."""
        if self.is_open or len(self._watched) >= _MOST_WATCHES:
            return False
        if torch_private.is_tracing() or torch.compiler.is_compiling():
            return False
        kind: list[object] = [torch.is_grad_enabled(), torch_private.any_autocast()]
        for each in chain(args, kwargs.values()):
            if type(each) is Tensor and not each.is_nested:
                kind += each.dtype, each.device, each.numel().bit_length()
        is_new = (key := tuple(kind)) not in self._watched
        self._watched.add(key)
        return is_new

    @runs_as_it_is
    def _watch(self, model: Module, run: Callable[[], Any]) -> Any:
        gains = thread.gains
        out = within(True, False, run)
        if thread.gains > gains:
            self.is_open = True
            for layer, is_won in _layers(model):
                if not is_won and layer is not model and CALL not in vars(layer):
                    attach(layer, is_open=False)
        return out

    @never_compiled
    def review(self, model: Module) -> None:
        """Start afresh with the table that now serves."""
        self._planner, self._watched = weakref.ref(serving.current.planner), set()
        self.is_open = False
        for layer, is_won in _layers(model):
            if layer is model:
                self.is_open = is_won
            elif not getattr(vars(layer).get(CALL), "is_root", False):
                (attach if is_won else _detach)(layer)

    # Whatever copies a module's attributes must give the copy a door of its own.
    def replicate(self) -> Module:
        module = self._module()
        replica: Module = getattr(type(module), REPLICATE)(module)
        door = attach(replica, self.is_open, self.is_root)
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
        return remake, (make, arguments, self.is_open, self.is_root), *map(without_ours, rest)

    def __reduce__(self) -> tuple[Any, ...]:
        return _door, (self._module(), self.is_open, self.is_root)


def _door(module: Module, is_open: bool, is_root: bool) -> _Door:
    hooks.serve_in_scopes()
    return _door_class(type(module).__qualname__)(module, is_open, is_root)


@cache
def _door_class(name: str) -> type[_Door]:
    """Dynamo limits how often one code object is compiled, so each module class gets its own."""
    call = FunctionType(_Door.__call__.__code__.replace(), globals())
    return type(f"Door[{name}]", (_Door,), {"__call__": call, "__module__": __name__})


def attach(module: Module, is_open: bool = True, is_root: bool = False) -> _Door:
    door = _door(module, is_open, is_root)
    vars(module).update(zip(_ATTRIBUTES, (door, door.replicate, door.reduce_module), strict=True))
    return door


def _detach(module: Module) -> None:
    if isinstance(vars(module).get(CALL), _Door):
        for name in _ATTRIBUTES:
            del vars(module)[name]


def remake(make: Callable[..., Module], arguments: Any, is_open: bool, is_root: bool) -> Module:
    """Saved models name this function, so it must stay where it is."""
    attach(module := make(*arguments), is_open, is_root)
    return module


def _layers(model: Module) -> Iterator[tuple[Module, bool]]:
    """Torch's own layers, and whether the table could win each at any size, dtype or pass."""
    planner = serving.current.planner
    for module in model.modules():
        if sketches := [
            sketch for each in hooks.OPERATIONS for sketch in each.layer_sketches(module)
        ]:
            yield module, any(may_win(planner, sketch) for sketch in sketches)
