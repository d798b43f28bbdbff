"""Layers whose problem is not one that torch's dispatcher would see, so it is read at the layer.

They are frozen ones, other packages' quantized ones, and those that torch runs as many calls.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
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

_Run = Callable[[Any, Any], Any]


class Keeper(ABC):
    """Serves one layer's calls under one table. It must not refer to the layer.

    `x` is the layer's input, or a tuple where it takes several.
    """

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
    def problem(self, layer: Any, x: Any) -> Problem | None:
        """What `serve` would ask for."""

    @abstractmethod
    def serve(self, layer: Any, x: Any) -> Tensor | None:
        """None leaves the call to the layer."""

    @never_compiled
    def call(self, layer: Any, x: Any, onward: _Run, serves: bool = True) -> Any:
        self.calls += 1
        self._inside.append(None)
        try:
            if not self.is_stock(layer):
                return onward(layer, x)
            if recorder.writers or not serves or has_function_mode():
                return self._recorded(layer, x, onward, serves)
            out = None if self.is_resting else self.serve(layer, x)
            return onward(layer, x) if out is None else out
        finally:
            self._inside.pop()

    def _recorded(self, layer: Any, x: Any, onward: _Run, serves: bool) -> Any:
        """A capture gets the layer's problem, in place of whatever is run for it."""
        was_counted, started_ns = thread.counted, monotonic_ns()
        is_under_a_mode = has_function_mode() and guards.are_modes_harmless()
        try:
            # The layer's own code may need a default device, so only ours runs without it.
            with no_function_modes() if is_under_a_mode else nullcontext():
                problem = self.problem(layer, x) if recorder.writers and not was_counted else None
                thread.counted = was_counted or problem is not None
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


class Meeting(ABC):
    """Where the calls of one kind of layer reach a keeper, though the layer has no door."""

    def __init__(self, make: Maker, could_serve: Callable[[Any], bool]) -> None:
        self.make = make
        self.could_serve = could_serve  # whether such a keeper could ask for a given problem
        self.captures = self.serves = self.is_everywhere = False
        self._unoptimized: WeakKeyDictionary[Module, Keeper] = WeakKeyDictionary()

    def update(self, captures: bool, serves: bool, has_doors: bool) -> None:
        self._unoptimized.clear()
        self.captures, self.serves, self.is_everywhere = captures, serves, captures or serves
        self.arrange(has_doors)

    @abstractmethod
    def arrange(self, has_doors: bool) -> None:
        """Start or stop taking calls."""

    def call_unoptimized(self, layer: Any, x: Any, onward: _Run) -> Any:
        if not (keeper := self.make(layer, False)):
            return onward(layer, x)
        return self._unoptimized.setdefault(layer, keeper).call(layer, x, onward, self.serves)


def keeper_at(layer: Any) -> Keeper | None:
    """The one that its door has."""
    return getattr(vars(layer).get(CALL), "keeper", None)


class ClassMeeting(Meeting):
    """In the call of a class whose layers take one tensor."""

    def __init__(self, kind: Any, make: Maker, could_serve: Callable[[Any], bool]) -> None:
        super().__init__(make, could_serve)
        self._kind = kind

    def arrange(self, has_doors: bool) -> None:
        kind = self._kind

        def onward(layer: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(super(kind, layer), CALL)(*args, **kwargs)

        def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
            is_plain = not (is_dynamo_compiling() or kwargs) and len(args) == 1
            if is_plain and type(args[0]) is Tensor and not keeper_at(layer):
                return self.call_unoptimized(layer, args[0], onward)
            return onward(layer, *args, **kwargs)

        if self.is_everywhere:
            setattr(kind, CALL, call)
        elif CALL in vars(kind):
            delattr(kind, CALL)
