"""A mode that hands torch's plain products and convolutions to the serving calls."""

import inspect
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module, functional

from cubek.core.errors import InputError
from cubek.runtime import api, serving
from cubek.runtime.guards import HarmlessMode


def _matmul(input: Any, other: Any, *more: Any, **options: Any) -> Tensor | None:
    return None if more or options else api.matmul(input, other)


def _stacks(axes: int, input: Any, mat2: Any, *more: Any, **options: Any) -> Tensor | None:
    """`mm` and `bmm`, which unlike `matmul` broadcast nothing."""
    fits = input.dim() == mat2.dim() == axes and input.shape[:-2] == mat2.shape[:-2]
    return _matmul(input, mat2, *more, **options) if fits else None


def _addmm(*arguments: Any, **options: Any) -> Tensor | None:
    if options or len(arguments) != 3:
        return None
    bias, a, b = arguments
    fits = a.dim() == b.dim() == 2 and bias.shape == b.shape[1:]
    return api.linear(a, b.t(), bias) if fits else None


def _linear(input: Any, weight: Any, bias: Any = None, **options: Any) -> Tensor | None:
    return None if options else api.linear(input, weight, bias)


def _convolve(convolve: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor | None:
    try:
        return convolve(*arguments, **options)
    except InputError:  # the model should see torch's own error
        return None


_ROUTES: dict[Any, Callable[..., Tensor | None]] = {
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    **dict.fromkeys((torch.mm, Tensor.mm), partial(_stacks, 2)),
    **dict.fromkeys((torch.bmm, Tensor.bmm), partial(_stacks, 3)),
    **dict.fromkeys((torch.addmm, Tensor.addmm), _addmm),
    functional.linear: _linear,
    torch.conv1d: partial(_convolve, api.conv1d),
    torch.conv2d: partial(_convolve, api.conv2d),
    torch.conv3d: partial(_convolve, api.conv3d),
}


def _may_be_recomputed() -> bool:
    """A checkpoint runs its function again outside this mode, and must save the same tensors."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks
    return torch.is_grad_enabled() and hooks(True) is not None


class Rerouting(HarmlessMode):
    """Every torch call under it costs a few microseconds, so it is kept to where it pays."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _ROUTES and (is_dynamo_compiling() or not _may_be_recomputed()):
            out = self.route(_ROUTES[func], args, kwargs)
            if out is not None:
                return out
        return func(*args, **kwargs)

    def route(self, serve: Callable[..., Tensor | None], args: Any, kwargs: Any) -> Tensor | None:
        return serve(*args, **kwargs)


class Probe(Rerouting):
    """It also notes the modules whose own code made a call that one of our kernels served."""

    def __init__(self) -> None:
        super().__init__()
        self.callers: list[Module | None] = []

    def route(self, serve: Callable[..., Tensor | None], args: Any, kwargs: Any) -> Tensor | None:
        if is_dynamo_compiling():
            return serve(*args, **kwargs)
        ledger = serving.current.planner.ledger
        before = ledger.own_calls()
        out = serve(*args, **kwargs)
        if ledger.own_calls() > before:
            frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
            calls = (frame for frame in frames if frame.f_code is Module._call_impl.__code__)
            self.callers.append(next((frame.f_locals["self"] for frame in calls), None))
        return out
