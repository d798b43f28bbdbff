"""`cubek.optimize`: a model's layers served from the table, with no change to what they hold.

A module keeps its class, parameters and hooks. Only one that gains gets a `forward` of its own.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import Module, functional
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily

from cubek.core.errors import InputError
from cubek.kernels.vendor.fusion import Fusion
from cubek.runtime import api, serving
from cubek.runtime.coverage import Convolution, Layer, Product, may_win
from cubek.runtime.planner import is_disabled
from cubek.runtime.rerouting import Probe, Rerouting

ModelT = TypeVar("ModelT", bound=Module)

_MOST_PROBES = 64  # for one table
_BY_RANK = {1: api.conv1d, 2: api.conv2d, 3: api.conv3d}
_LINEAR_FORWARD = nn.Linear.forward
_CONV_CODE = [(kind.forward, kind._conv_forward) for kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d)]
_FUNCTION_ATTRIBUTES = (
    "__code__",
    "__defaults__",
    "__func__",
    "__name__",
    "__qualname__",
    "__self__",
)
# Torch drops their fused inference kernels under any mode.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def optimize(model: ModelT) -> ModelT:
    """Serve `model`'s products and convolutions from the table of `cubek.use`. Returns it.

    The change is made in place, and `cubek.restore` undoes it.
    """
    root = _unwrapped(model, "optimize")
    if not is_disabled():
        restore(root)
        _realign(root)
        _serve_layers(root)
        _attach(root, "plain").probes = _Probes()
    return model


def restore(model: ModelT) -> ModelT:
    """Undo `optimize`, in place. Returns `model`."""
    for module in _unwrapped(model, "restore").modules():
        if isinstance(forward := vars(module).get("forward"), Forward):
            del vars(module)["forward"], vars(module)["_replicate_for_data_parallel"]
            if forward.previous is not None:
                vars(module)["forward"] = forward.previous
    return model


def _unwrapped(model: Module, verb: str) -> Module:
    if not isinstance(model, Module) or isinstance(model, torch.jit.ScriptModule):
        raise InputError(f"{verb} takes a torch.nn.Module in Python, not a {type(model).__name__}")
    compiled: Module | None = model._modules.get("_orig_mod")
    return model if compiled is None else compiled


def _realign(model: Module) -> None:
    """A weight mapped from a safetensors file may start at any byte, where no kernel reads it."""
    for weight in model.parameters():
        is_dense = type(weight) is nn.Parameter and weight.layout == torch.strided
        if is_dense and weight.is_cpu and weight.data_ptr() % weight.element_size():
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.data.clone()


class _Probes:
    """The kinds of call that a model has been watched on. A copy or a new table starts afresh."""

    def __init__(self) -> None:
        self._planner: Callable[[], object] = lambda: None  # weak, or its table would live on
        self._seen: set[object] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Probes, ()

    def is_due(self, model: Module, arguments: Iterator[object]) -> bool:
        if self._planner() is not (planner := serving.current.planner):
            self._planner, self._seen = weakref.ref(planner), set()
            _serve_layers(model)
        is_traced = torch._C._is_tracing() or torch.compiler.is_compiling()
        if is_traced or len(self._seen) >= _MOST_PROBES:
            return False
        kind: list[object] = [torch.is_grad_enabled(), torch._C._is_any_autocast_enabled()]
        for each in arguments:
            if type(each) is Tensor and not each.is_nested:
                kind += each.dtype, each.device, each.numel().bit_length()
        if (key := tuple(kind)) in self._seen:
            return False
        self._seen.add(key)
        return True


class Forward:
    """A module's `forward`. Saved models name its fields and `_blank_forward`, so they must stay.

    `role` is "linear" or "conv" for a stock layer; "scope" for a module whose own code is run under
    `Rerouting`; "pause" and "fused" for one that steps out of that; or "plain".
    """

    def __init__(self, module: Module, role: str) -> None:
        self.module, self.role = module, role
        self.previous: Callable[..., Any] | None = vars(module).get("forward")
        self.probes: _Probes | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank_forward, (type(self).__qualname__,), vars(self)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """What it stands in for. Libraries read a model's arguments from its signature."""
        return self.previous or type(self.module).forward.__get__(self.module)

    def __getattr__(self, name: str) -> Any:
        """`torch.export` reads a function's own attributes."""
        if name not in _FUNCTION_ATTRIBUTES:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            if self._is_stock(args, kwargs):
                return self._serve_layer(args[0])
            if self.role != "scope" and self.probes is None:
                return self._original(args, kwargs)
            with Rerouting():
                return self._original(args, kwargs)
        probes = self.probes
        if probes and probes.is_due(self.module, chain(args, kwargs.values())):
            return self._probe(args, kwargs)
        return self._run(args, kwargs)

    def _original(self, args: Any, kwargs: Any) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _is_stock(self, args: Any, kwargs: Any) -> bool:
        """Asked at each call, since a layer may be patched after it was optimized."""
        if len(args) != 1 or kwargs:
            return False
        if self.role == "linear":
            return type(self.module).forward is _LINEAR_FORWARD
        return self.role == "conv" and _is_stock_conv(self.module)

    def _serve_layer(self, x: Tensor) -> Tensor:
        layer: Any = self.module
        if self.role == "linear":
            return api.linear(x, layer.weight, layer.bias)
        return _convolve(layer, x)

    def _run(self, args: Any, kwargs: Any) -> Any:
        if self._is_stock(args, kwargs):
            return self._serve_layer(args[0])
        role, mode = self.role, _get_current_function_mode()
        if role == "scope" and not isinstance(mode, Rerouting):
            with Rerouting():
                return self._original(args, kwargs)
        if (role == "pause" and type(mode) is Rerouting) or (
            role == "fused" and isinstance(mode, Rerouting)
        ):
            with _pop_mode_temporarily():
                return self._original(args, kwargs)
        return self._original(args, kwargs)

    def _probe(self, args: Any, kwargs: Any) -> Any:
        if isinstance(_get_current_function_mode(), Rerouting):  # part of a larger model
            return self._run(args, kwargs)
        with Probe() as probe:
            out = self._run(args, kwargs)
        members = set(self.module.modules())
        for caller in set(probe.callers):
            _make_scope(caller if caller in members else self.module)
        return out

    def replicate(self) -> Module:
        """`DataParallel` copies a module's attributes, and this one must follow the copy."""
        replica: Module = type(self.module)._replicate_for_data_parallel(self.module)
        del vars(replica)["forward"]
        if self.previous is not None:
            vars(replica)["forward"] = self.previous
        _attach(replica, self.role)
        return replica


@cache
def _forward_class(name: str) -> type[Forward]:
    """Dynamo limits how often one code object is compiled, so each module class gets its own."""
    call = FunctionType(Forward.__call__.__code__.replace(), globals())
    return type(name, (Forward,), {"__call__": call, "__module__": __name__})


def _blank_forward(name: str) -> Forward:
    return object.__new__(_forward_class(name))


def _is_stock_conv(layer: Any) -> bool:
    kind = type(layer)
    patched = "_conv_forward" in layer.__dict__
    return not patched and any(
        kind.forward is forward and kind._conv_forward is inner for forward, inner in _CONV_CODE
    )


def _convolve(layer: Any, x: Tensor) -> Tensor:
    padding = layer.padding
    try:
        padded = x
        if layer.padding_mode != "zeros":
            padding = 0
            padded = functional.pad(x, layer._reversed_padding_repeated_twice, layer.padding_mode)
        convolve = _BY_RANK[len(layer.kernel_size)]
        return convolve(
            padded, layer.weight, layer.bias, layer.stride, padding, layer.dilation, layer.groups
        )
    except InputError:  # the model should see torch's own error
        out: Tensor = type(layer).forward(layer, x)
        return out


def _attach(module: Module, role: str) -> Forward:
    """A module that has a role already keeps it, unless that only passes calls on."""
    forward = vars(module).get("forward")
    if not isinstance(forward, Forward):
        forward = _forward_class(f"Forward[{type(module).__qualname__}]")(module, role)
        vars(module).update(forward=forward, _replicate_for_data_parallel=forward.replicate)
    elif forward.role == "plain" or (forward.role == "pause" and role == "scope"):
        forward.role = role
    return forward


def _make_scope(module: Module) -> None:
    _attach(module, "scope")
    waiting = list(module.children())
    while waiting:
        child = waiting.pop()
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            waiting += child.children()
        elif any(True for _ in child.children()) and not isinstance(child, torch.jit.ScriptModule):
            _attach(child, "pause")


def _serve_layers(model: Module) -> None:
    planner = serving.current.planner
    for module in model.modules():
        if isinstance(module, _FUSED):
            _attach(module, "fused")
        elif stock := _stock_layer(module):
            role, layers = stock
            if any(may_win(planner, layer) for layer in layers):
                _attach(module, role)


def _stock_layer(module: Any) -> tuple[str, list[Layer]] | None:
    """The role and passes of a module that runs torch's own code for a linear layer or a conv."""
    own = vars(module).get("forward")
    if (own.previous if isinstance(own, Forward) else own) is not None:
        return None
    if isinstance(module, nn.Linear) and type(module).forward is _LINEAR_FORWARD:
        n, k, epilogue = module.out_features, module.in_features, _epilogue(module)
        gradients = [Product(0, k, n, "", "row", "none"), Product(n, k, 0, "", "row", "none")]
        return "linear", [Product(0, n, k, "", "col", epilogue), *gradients]
    if _is_stock_conv(module):
        taps, stride = tuple(module.kernel_size), tuple(module.stride)
        weight = (module.out_channels, module.in_channels // module.groups, *taps)
        input = (0, module.in_channels, *(0 for _ in taps))
        return "conv", [Convolution(input, weight, stride, module.groups, "", _epilogue(module))]
    return None


def _epilogue(layer: Any) -> str:
    return Fusion(layer.bias is not None).epilogue
