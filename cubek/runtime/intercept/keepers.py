"""Layers whose weight is kept in a form of ours: frozen ones, and other packages' quantized ones.

Such a layer's problem is not the one that torch's dispatcher would see, so it is read at the layer.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from time import monotonic_ns
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from cubek.core.problem import Problem
from cubek.kernels.torch_private import CALL, has_function_mode, never_compiled, no_function_modes
from cubek.runtime.dispatch import guards
from cubek.runtime.dispatch.tally import thread
from cubek.runtime.intercept import hollow, recorder

# Packing costs some tens of calls, so a weight that is wanted back again and again is left plain.
_FREE_PACKS, _CALLS_FOR_A_PACK = 16, 1024

_Run = Callable[[Any, Tensor], Any]


class Keeper(ABC):
    """Serves one layer's calls under one table. It must not refer to the layer."""

    def __init__(self, freezes: bool) -> None:
        self.freezes = freezes
        self.is_resting = False  # the table has no use for it
        self.packs = self.calls = 0
        self.emptied: Tensor | None = None
        self.husk = hollow.FILLED
        self._inside: list[None] = []  # one for each thread

    @abstractmethod
    def is_stock(self, layer: Any) -> bool:
        """Whether a call of the layer is its product and no more."""

    @abstractmethod
    def problem(self, layer: Any, x: Tensor) -> Problem | None:
        """What `serve` would ask for."""

    @abstractmethod
    def serve(self, layer: Any, x: Tensor) -> Tensor | None:
        """None leaves the call to the layer."""

    @never_compiled
    def call(self, layer: Any, x: Tensor, onward: _Run, serves: bool = True) -> Any:
        self.calls += 1
        self._inside.append(None)
        try:
            if not self.is_stock(layer):
                return onward(layer, x)
            if has_function_mode() and guards.obstacle(x, x) is guards.HARMLESS_MODE:
                with no_function_modes():
                    return self._recorded(layer, x, onward, serves)
            if recorder.writers or not serves:
                return self._recorded(layer, x, onward, serves)
            out = None if self.is_resting else self.serve(layer, x)
            return onward(layer, x) if out is None else out
        finally:
            self._inside.pop()

    def _recorded(self, layer: Any, x: Tensor, onward: _Run, serves: bool) -> Any:
        """A capture gets the layer's problem, in place of whatever is run for it."""
        was_counted, started_ns = thread.counted, monotonic_ns()
        problem = self.problem(layer, x) if recorder.writers and not was_counted else None
        thread.counted = was_counted or problem is not None
        try:
            out = self.serve(layer, x) if serves and not self.is_resting else None
            out = onward(layer, x) if out is None else out
        finally:
            thread.counted = was_counted
        if problem:
            recorder.count(recorder.text_of(problem), started_ns)
        return out

    def may_pack(self) -> bool:
        return self.packs < _FREE_PACKS + self.calls // _CALLS_FOR_A_PACK

    def may_empty(self) -> bool:
        """Another thread's kernel may be reading the layer's memory by its address."""
        return self.freezes and len(self._inside) == 1

    def release(self) -> None:
        """Leave the layer as it would be had it never been kept."""
        with hollow.one_at_a_time():
            if self.emptied is not None:
                hollow.fill(self.emptied)
            self.emptied = None


# It takes a layer, and whether that is to be frozen.
Maker = Callable[[Any, bool], Keeper | None]

_unoptimized: WeakKeyDictionary[Module, Keeper] = WeakKeyDictionary()


def meet_everywhere(makers: Mapping[type, Maker], is_wanted: bool, serves: bool) -> None:
    """For `capture` and `exec`: start or stop passing every call of these classes to a keeper."""
    _unoptimized.clear()
    for kind, make in makers.items():
        if is_wanted:
            setattr(kind, CALL, _class_call(kind, make, serves))
        elif CALL in vars(kind):
            delattr(kind, CALL)


def _class_call(kind: Any, make: Maker, serves: bool) -> Callable[..., Any]:
    def onward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(kind, layer), CALL)(*args, **kwargs)

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or kwargs or len(args) != 1 or type(args[0]) is not Tensor:
            return onward(layer, *args, **kwargs)
        has_its_own = getattr(vars(layer).get(CALL), "keeper", None)
        if has_its_own or not (keeper := make(layer, False)):
            return onward(layer, *args)
        return _unoptimized.setdefault(layer, keeper).call(layer, args[0], onward, serves)

    return call
