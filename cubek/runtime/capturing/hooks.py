"""Hooks in torch's dispatcher, just above its CPU and GPU kernels.

There they see every thread, the backward pass and compiled graphs' library calls, after autocast
and with no mode on the stack. They sit at BackendSelect, which these operators leave free:
replacing a back end's kernel would displace other libraries' and hold the GIL while it ran.
"""

import threading
from collections.abc import Callable, Iterable
from time import monotonic_ns
from typing import Any

import torch
from torch._C import DisableTorchFunction, DispatchKey, DispatchKeySet
from torch.library import Library

from cubek.core import forks
from cubek.runtime.capturing import applying, aten, describing, own_calls, recorder
from cubek.runtime.capturing.own_calls import thread

_torch_c: Any = torch._C  # these parts are not all in torch's annotations
_BELOW = _torch_c._dispatch_keyset_full_after(DispatchKey.BackendSelect)
_DENSE = frozenset(DispatchKeySet(key).raw_repr() for key in (DispatchKey.CPU, DispatchKey.CUDA))

_lock = threading.Lock()
_libraries: dict[str, Library] = {}
_served: set[str] = set()
_watching = False


def watch(watching: bool) -> None:
    """Start or stop counting every operator's calls."""
    global _watching
    _watching = watching
    _update()


def serve(names: Iterable[str]) -> None:
    """Serve these operators from the table, and no others."""
    global _served
    _served = set(names)
    _update()


@forks.uninterrupted()
def _update() -> None:
    with _lock:
        wanted = set(aten.READERS) if _watching else _served
        if bool(wanted) != bool(_libraries):
            own_calls.mark(bool(wanted))
        for name in _libraries.keys() - wanted:
            _libraries.pop(name)._destroy()
        for name in wanted - _libraries.keys():
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
            if operator is not None:
                library = _libraries[name] = Library("aten", "IMPL")
                library.impl(name, _hook(name, operator), "BackendSelect", with_keyset=True)


def _hook(name: str, operator: Any) -> Callable[..., Any]:
    read, by_torch = aten.READERS[name], operator.redispatch

    def hook(keys: Any, *arguments: Any, **options: Any) -> Any:
        keys = keys & _BELOW
        serves, counts = name in _served and not thread.planned, recorder.is_capturing()
        if thread.counted or not (serves or counts) or keys.raw_repr() not in _DENSE:
            return by_torch(keys, *arguments, **options)
        thread.counted, started_ns = True, monotonic_ns()
        try:
            with DisableTorchFunction():
                call = read(*arguments, **{k: v for k, v in options.items() if k != "out"})
                result = applying.run(call, options.get("out")) if serves else None
                if result is None:
                    result = by_torch(keys, *arguments, **options)
                if counts and call is not None:
                    for text in describing.texts(call):
                        recorder.count(text, started_ns)
                return result
        finally:
            thread.counted = False

    # Or Dynamo would compile the hook, where a compiled function runs an operator eagerly.
    frames = _torch_c._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(hook.__code__, frames._FrameExecStrategy(skip, skip))
    return hook
