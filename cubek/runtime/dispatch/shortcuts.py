"""Recognising a call that has been served before, in a fraction of the time that its key takes.

Dynamo's tensor guard compares types, dtypes, devices, sizes, strides, `requires_grad` and dispatch
keys in one step. The keys are taken as this thread would dispatch on them, so they also show
autocast, tracing, lazy negation and sparse layouts. Once a CPU kernel has brought `native.c` with
it, that reads the same facts of CPU tensors as a *signature*, several times as fast.

A call that matches nothing here goes through `guards.py`. Only one that has passed there is added.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from torch import Tensor, get_num_threads, is_grad_enabled

from cubek.kernels.cpu import native
from cubek.kernels.torch_private import (
    FORWARD_LEVEL_AT,
    dispatch_modes,
    forward_level,
    has_function_mode,
    in_functorch,
    tensor_guard,
)
from cubek.runtime.dispatch.guards import PLAIN_TYPES, Settings
from cubek.runtime.dispatch.tally import Tally

_MOST_ALIKE = 6  # under one key; each is tried in turn

_Launch = Callable[..., Tensor]
# How to read any further settings, what they were, and what serves.
_Shortcut = tuple[Settings | None, object, _Launch, Tally]
_Guarded = dict[Hashable, list[tuple[Callable[..., bool], _Shortcut]]]


class Shortcuts:
    """`take` gives a call's launch, and counts it. Its `form` is all of it but its tensors."""

    def __init__(self) -> None:
        self.guarded: _Guarded = {}
        self.by_signature: dict[bytes, dict[Hashable, _Shortcut]] = {}
        self.take: Callable[[Hashable, Any, Any, Any], _Launch | None]
        self.take = partial(_take_guarded, self.guarded)
        self._signature: Callable[..., bytes | None] | None = None

    def clear(self) -> None:
        self.guarded.clear()
        self.by_signature.clear()

    def add(
        self,
        form: Hashable,
        tensors: tuple[Any, ...],
        read_settings: Settings | None,
        launch: _Launch,
        tally: Tally,
    ) -> None:
        if not self._signature and native.is_loaded():
            self._signature = native.function("signature", *FORWARD_LEVEL_AT)
            self.take = native.function("take", *FORWARD_LEVEL_AT, self.by_signature, self.take)
        shortcut = read_settings, read_settings and read_settings(tensors[0]), launch, tally
        if signature := self._signature and self._signature(*tensors):
            self.by_signature.setdefault(signature, {})[form] = shortcut
        else:
            _add_guarded(self.guarded, form, tensors, shortcut)


def _take_guarded(known: _Guarded, form: Hashable, a: Any, b: Any, bias: Any) -> _Launch | None:
    if (
        type(a) not in PLAIN_TYPES
        or type(b) not in PLAIN_TYPES
        or has_function_mode()
        or dispatch_modes()  # Dynamo's guard looks past these
        or in_functorch()
        or forward_level() >= 0
    ):
        return None
    try:
        a_address, b_address = a.data_ptr(), b.data_ptr()
        alike = known.get((
            form, a.nbytes, b.nbytes, a_address & 15, b_address & 15, bias is None,
            get_num_threads(), is_grad_enabled(),
        ))  # fmt: skip
    except (RuntimeError, TypeError):  # no plain memory, or a form that cannot be hashed
        return None
    if alike and a_address and b_address:
        for matches, (read_settings, settings, launch, tally) in alike:
            if (matches(a, b) if bias is None else matches(a, b, bias) and bias.data_ptr()) and (
                read_settings is None or read_settings(a) == settings
            ):
                tally.calls += 1
                return launch
    return None


def _add_guarded(
    known: _Guarded, form: Hashable, tensors: tuple[Any, ...], shortcut: _Shortcut
) -> None:
    a, b, bias = tensors
    if a is b or bias is a or bias is b or not (a.numel() and b.numel()):
        return  # the guard would never match these
    key = (
        form, a.nbytes, b.nbytes, a.data_ptr() & 15, b.data_ptr() & 15, bias is None,
        get_num_threads(), is_grad_enabled(),
    )  # fmt: skip
    alike = known.setdefault(key, [])
    if len(alike) < _MOST_ALIKE and (
        matches := tensor_guard(*((a, b) if bias is None else tensors))
    ):
        alike.append((matches, shortcut))
