"""Recognising a call that has been served before, in half the time that making its key takes.

Dynamo's tensor guard compares types, dtypes, devices, sizes, strides, `requires_grad` and dispatch
keys in one step. The keys are taken as this thread would dispatch on them, so they also show
autocast, tracing, lazy negation and sparse layouts. A call that matches nothing here goes through
`guards.py`, and only one that has passed there is added.
"""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, get_num_threads, is_grad_enabled

from cubek.kernels.torch_private import (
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
# The tensors' guard, how to read any further settings, what they were, and what serves.
Shortcuts = dict[
    Hashable, list[tuple[Callable[..., bool], Settings | None, object, _Launch, Tally]]
]


def take(known: Shortcuts, form: Hashable, a: Any, b: Any, bias: Any = None) -> _Launch | None:
    """The launch for this call, which is then counted. `form` is all of it but its tensors."""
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
        for matches, read_settings, settings, launch, tally in alike:
            if (matches(a, b) if bias is None else matches(a, b, bias) and bias.data_ptr()) and (
                read_settings is None or read_settings(a) == settings
            ):
                tally.calls += 1
                return launch
    return None


def add(
    known: Shortcuts,
    form: Hashable,
    tensors: tuple[Any, ...],
    read_settings: Settings | None,
    launch: _Launch,
    tally: Tally,
) -> None:
    a, b, bias = tensors
    if a is b or bias is a or bias is b or not (a.numel() and b.numel()):
        return  # `take` would never match these
    key = (
        form, a.nbytes, b.nbytes, a.data_ptr() & 15, b.data_ptr() & 15, bias is None,
        get_num_threads(), is_grad_enabled(),
    )  # fmt: skip
    alike = known.setdefault(key, [])
    if len(alike) < _MOST_ALIKE and (
        matches := tensor_guard(*((a, b) if bias is None else tensors))
    ):
        alike.append((matches, read_settings, read_settings and read_settings(a), launch, tally))
