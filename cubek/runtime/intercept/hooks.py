"""Hooks in torch's dispatcher, just above its CPU and GPU kernels: the one reader of its calls.

There they see the backward pass and compiled graphs' library calls, after autograd and autocast
have done their work. Those of `capture` and `exec` sit at BackendSelect, which these operators
leave free and every thread passes. A hook of `exec` is taken off once it has cost more than it has
saved. Those of `optimize` are reached through a relay, at a key that a thread passes only while it
includes it, so that the rest of the program pays nothing.
"""

import json
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic_ns
from typing import Any, Protocol

import torch
from torch import Tensor, get_num_threads
from torch.library import Library

from cubek.core import forks
from cubek.core.errors import InputError, Refusal
from cubek.core.operation import part, parts
from cubek.core.problem import Problem
from cubek.kernels import torch_private
from cubek.kernels.launch import BY_ADDRESS, Launch
from cubek.kernels.torch_private import (
    COMMON_KEY_NAME,
    DENSE_KEYS,
    INNER_KEY_NAME,
    SPARE_KEY_NAME,
    no_function_modes,
    saved_tensor_hooks,
)
from cubek.lookup.table import Table
from cubek.runtime.dispatch import calls, guards, serving
from cubek.runtime.dispatch.coverage import Sketch
from cubek.runtime.dispatch.guards import overlaps, signature
from cubek.runtime.dispatch.planner import Plan, Planner
from cubek.runtime.dispatch.tally import Tally, thread
from cubek.runtime.intercept import keepers, recorder

HOOK_US = 30.0  # what passing one costs a call in a model, whose other work has emptied the caches
_CREDIT_US = 256 * HOOK_US
_QUIET_CALLS = 32


class TorchCall(Protocol):
    """A call of one of torch's operators, as an operation has read it."""

    def problems(self, on_gpu: bool) -> list[Problem]:
        """Those that serving would ask for. Raises a Refusal or an InputError where none fits."""

    def plan(self, planner: Planner, out: Any) -> tuple[Launch | None, Sequence[Plan]]:
        """What takes the operator's own arguments; None where torch is to serve."""


class Calls(Protocol):
    """What an operation's `call` module has, besides its serving calls."""

    # By operator. Each takes its arguments, less `out`. Text says why no problem describes the
    # call, and None that torch will reject it.
    READERS: dict[str, Callable[..., TorchCall | str | None]]
    RULES: guards.Rules
    # For a graph: by torch's function, what Dynamo traces in its place, and the most arguments.
    ROUTES: dict[Any, tuple[Callable[..., Tensor | None], int]]
    # By the class of one of torch's layers: its call, made or traced with none of its Python.
    # None leaves that call to the layer.
    LAYERS: dict[Any, Callable[[Any, Tensor], Tensor | None]]
    KEEPERS: Iterable[keepers.Meeting]  # one for each kind of layer that may have a keeper

    def operators_for(self, problem: Any) -> Iterable[str]: ...

    def layer_sketches(self, layer: torch.nn.Module) -> list[Sketch]:
        """Of each pass, for one of torch's own layers of this operation."""


OPERATIONS: list[Calls] = parts("call")
READERS = {name: (read, each.RULES) for each in OPERATIONS for name, read in each.READERS.items()}
KEEPERS = [meeting for each in OPERATIONS for meeting in each.KEEPERS]


@dataclass(slots=True)
class _Account:
    """What one operator's hook has saved under `exec`, less what it has cost."""

    balance_us: float = _CREDIT_US
    # While it is in debt: the last thread to pass, and how many times in a row it has.
    thread: int = 0
    calls: int = 0


taken_off: dict[str, object] = {}  # by operator: its kernel, in which a thread may still be
_lock = threading.Lock()
_libraries: dict[tuple[str, str], Library] = {}  # by operator and key
_served: dict[str, _Account] = {}
_kept: list[keepers.Meeting] = []
_watching = _scoped = False


def layer_sketches(module: torch.nn.Module) -> list[Sketch]:
    try:
        return [found for each in OPERATIONS for found in each.layer_sketches(module)]
    except (AttributeError, TypeError):  # it was changed, so it is served as other products are
        return []


def watch(watching: bool) -> None:
    """Start or stop counting every operator's calls."""
    global _watching
    _watching = watching
    _update()


def serve(table: Table) -> None:
    """On every thread. Operators and layers that the table cannot win are left alone."""
    global _served, _kept
    has_gpu = serving.current.planner.host is not None or torch.backends.cuda.is_built()
    here = (each for each in table.entries if has_gpu or table.devices[each.device].kind == "cpu")
    won = [each for each in here if each.problem.product and each.served()]
    _kept = [meeting for meeting in KEEPERS if any(meeting.could_serve(e.problem) for e in won)]
    # A CUDA graph replays with no hook.
    paying = (
        e.problem for e in won if e.saved_us > HOOK_US or table.devices[e.device].kind == "gpu"
    )
    operators = (name for each in paying for name in part(each.op, "call").operators_for(each))
    _served = {name: _Account() for name in set(operators)}
    taken_off.clear()
    _update()


def serve_in_scopes() -> None:
    """From now on, wherever a thread includes the spare key."""
    global _scoped
    if not _scoped:
        _scoped = True
        _update()


@forks.uninterrupted()
def _update() -> None:
    with _lock:
        wanted = {(name, COMMON_KEY_NAME) for name in (READERS if _watching else _served)}
        wanted |= {(name, SPARE_KEY_NAME) for name in (*READERS, "") if _scoped}
        wanted |= {(name, INNER_KEY_NAME) for name in READERS if _scoped}
        calls.watch = _marked if wanted else calls.unwatched
        serving.current.forget()
        for meeting in KEEPERS:
            meeting.update(_watching, meeting in _kept, _scoped)
        for unwanted in _libraries.keys() - wanted:
            torch_private.unregister(_libraries.pop(unwanted))
        for name, key in wanted - _libraries.keys():
            packet, _, overload = name.partition(".")
            library = _libraries[name, key] = Library("aten" if name else "_", "IMPL")
            if not name:
                torch_private.let_all_pass_the_spare_key(library)
            elif found := getattr(
                getattr(torch.ops.aten, packet, None), overload or "default", None
            ):
                onward = found.redispatch
                kernel = _relay(onward) if key == SPARE_KEY_NAME else _hook(name, onward, key)
                # Or Dynamo would compile it, where a compiled function runs an operator eagerly.
                library.impl(name, torch_private.never_compiled(kernel), key, with_keyset=True)


def _take_off(name: str, account: _Account) -> None:
    """Torch changes its table with no lock, so this waits until one thread alone is calling."""
    own = threading.get_ident()
    account.thread, account.calls = own, account.calls + 1 if account.thread == own else 1
    if account.calls >= _QUIET_CALLS:
        with forks.uninterrupted(), _lock:
            if name in _served and not _watching:
                del _served[name]
                taken_off[name] = torch.library.get_kernel(f"aten::{name}", COMMON_KEY_NAME)
                torch_private.unregister(_libraries.pop((name, COMMON_KEY_NAME)))


@dataclass(slots=True)
class _Known:
    """What is settled for the calls with one key."""

    launch: Launch | None = None
    tally: Tally | None = None
    saved_us: float = 0.0
    texts: tuple[str, ...] | None = None  # for a capture, once such a call has succeeded


@forks.uninterrupted()
def _plan(planner: Planner, call: TorchCall | str | None, arguments: Any, out: Any) -> _Known:
    launch = None
    plans: Sequence[Plan] = ()
    tensors = (each for each in arguments if isinstance(each, Tensor))
    if call and not isinstance(call, str) and all(t.data_ptr() or not t.numel() for t in tensors):
        with suppress(InputError), torch.no_grad():  # the program should see torch's own error
            launch, plans = call.plan(planner, out)
    outcomes = [plan.outcome for plan in plans]
    is_reported = planner.reports and any(each.missed for each in outcomes)
    tally = planner.ledger.tally(*outcomes) if outcomes else planner.ledger.left_to_torch()
    # Its gain is for whoever replays the graph, or hears of the miss.
    is_kept = is_reported or (launch and guards.is_capturing(arguments[0].is_cuda))
    return _Known(launch, tally, math.inf if is_kept else sum(plan.saved_us for plan in plans))


def _texts(call: TorchCall | str | None, on_gpu: bool) -> tuple[str, ...]:
    try:
        if not isinstance(call, str):
            return tuple(map(recorder.text_of, call.problems(on_gpu))) if call else ()
    except (Refusal, InputError) as error:
        call = str(error)
    return (json.dumps(call),)


def _relay(onward: Callable[..., Any]) -> Callable[..., Any]:
    """Sends a call through autograd to its hook. No key below autograd is free to include."""
    below = torch_private.keys_below(SPARE_KEY_NAME)
    routes: dict[int, tuple[Any, Any]] = {}

    def relay(keys: Any, *arguments: Any, **options: Any) -> Any:
        if (route := routes.get(raw := keys.raw_repr())) is None:
            route = routes[raw] = keys & below, torch_private.by_the_inner_key(keys & below)
        # A checkpoint runs its part again from outside the model, where only that part's own doors
        # open. Both runs must round alike.
        saving = saved_tensor_hooks(True)
        is_repeatable = not saving or saving[0] is thread.saving
        if not is_repeatable:
            thread.saved_us -= HOOK_US
        return onward(route[is_repeatable], *arguments, **options)

    return relay


def _hook(name: str, by_torch: Callable[..., Any], key_name: str) -> Callable[..., Any]:
    (read, rules), below = READERS[name], torch_private.keys_below(key_name)
    is_scoped = key_name != COMMON_KEY_NAME
    lowered: dict[int, tuple[Any, bool]] = {}  # each operation on a key set takes a microsecond

    def reading(arguments: Any, options: dict[str, Any]) -> TorchCall | str | None:
        return read(*arguments, **{each: options[each] for each in options.keys() - {"out"}})

    def handle(keys: Any, serves: bool, arguments: Any, options: dict[str, Any]) -> Any:
        state, first, started_ns = serving.current, arguments[0], monotonic_ns()
        on_gpu = not first.is_cpu or state.planner.host is not None
        settings = rules.on_gpu if on_gpu else rules.on_cpu
        threads = (serves or settings) and get_num_threads()  # asking sets a new thread's count
        key = (
            name, serves, signature(arguments), threads, settings and settings(first),
            (options and (*options, *signature(options.values()))) or None,
        )  # fmt: skip
        out = options.get("out")
        if (known := state.launches.get(key)) is None:
            known = (
                _plan(state.planner, reading(arguments, options), arguments, out)
                if serves
                else _Known()
            )
            state.remember(key, known)
        if known.launch and (out is None or not overlaps(out, arguments)):
            result, tally = known.launch(*arguments, **options), known.tally
        else:
            result = by_torch(keys, *arguments, **options)
            tally = state.planner.ledger.left_to_torch() if known.launch else known.tally
        if tally:
            tally.calls += 1
        if saved_us := known.saved_us:
            # Without the hook, a later run of this very call would round another way.
            if saved_tensor_hooks(True) or torch_private.is_deterministic():
                saved_us = math.inf
            thread.saved_us += saved_us
            if not is_scoped and (account := _served.get(name)):
                account.balance_us += saved_us
        if recorder.writers:
            if known.texts is None:
                known.texts = _texts(reading(arguments, options), on_gpu)
            for text in known.texts:
                recorder.count(text, started_ns)
        return result

    def hook(keys: Any, *arguments: Any, **options: Any) -> Any:
        if (lower := lowered.get(raw := keys.raw_repr())) is None:
            lower = lowered[raw] = keys & below, (keys & below).raw_repr() in DENSE_KEYS
        keys, is_dense = lower
        serves = (is_scoped or name in _served) and not thread.planned
        if is_scoped:
            thread.saved_us -= HOOK_US
        elif account := _served.get(name):
            account.balance_us -= HOOK_US
            if account.balance_us < 0:
                _take_off(name, account)
        if thread.counted or not (serves or recorder.writers) or not is_dense:
            return by_torch(keys, *arguments, **options)
        thread.counted = True
        try:
            with no_function_modes():
                return handle(keys, serves, arguments, options)
        finally:
            thread.counted = False

    return hook


def _marked(launch: Launch, plans: Sequence[Plan]) -> Launch:
    """Keeps the program's own calls of `cubek.matmul` and the like apart from torch's.

    Our kernels pass no hook, and torch runs a fused call as several. With no problem to count,
    whatever the launch runs is counted in its place.
    """
    is_hooked = _served or torch_private.includes_key(torch_private.SPARE_KEY)
    if not (_watching or (is_hooked and launch not in BY_ADDRESS)):
        return launch
    # Gradients that torch's autograd is to compute are seen when it does.
    problems = [each.problem for each in plans if each.problem and not each.is_deferred]
    texts = [recorder.text_of(each) for each in problems if _watching]

    def marked(*arguments: Any, **out: Any) -> Any:
        before, started_ns = (thread.planned, thread.counted), monotonic_ns()
        thread.planned, thread.counted = True, before[1] or bool(texts)
        try:
            result = launch(*arguments, **out)
        finally:
            thread.planned, thread.counted = before
        for text in () if before[1] else texts:
            recorder.count(text, started_ns)
        return result

    return marked
