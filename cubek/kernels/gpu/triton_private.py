"""Triton's private names for compiling and launching. Look here when a new Triton breaks."""

import ast
import atexit
import copy
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from importlib import import_module
from pathlib import Path
from types import BuiltinFunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakSet

from triton._C.libtriton import ir, passes
from triton.backends.compiler import GPUTarget as GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import build, driver
from triton.runtime.autotuner import Autotuner as Autotuner
from triton.runtime.autotuner import Heuristics as Heuristics
from triton.runtime.cache import triton_key as triton_key
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.interpreter import InterpretedFunction as InterpretedFunction
from triton.runtime.jit import JITCallable as JITCallable
from triton.runtime.jit import JITFunction as JITFunction

from cubek.core.codec import text_digest
from cubek.core.collector import collector_paused
from cubek.core.mapping import Triple

# Interpreting and standing in both patch Triton's globals, which a compile must not see.
TRITON_GLOBALS = threading.RLock()
# Python 3.11's `ast.parse` fails if another thread enters it meanwhile. Triton calls it.
_PARSING = threading.Lock()
_PATCHING = threading.RLock()

# Triton's package for each back end, and the prefix of its classes.
_BACKENDS = {"cuda": ("nvidia", "Cuda"), "hip": ("amd", "HIP")}
_COMPILERS = ("compile_module_from_src", "compile_module_from_file")
_REMEMBERED_MAPS = 8192  # about half a kilobyte each


@contextmanager
def patched(owner: Any, **replacements: Any) -> Iterator[None]:
    with ExitStack() as undo:
        for name, replacement in replacements.items():
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, replacement)
        yield


# Triton tests each sum of integers for overflow and, unless it is debugging, drops the answer.
NO_DEAD_CHECKS = {"sanitize_overflow": False}


# Compiling with no card.
def source(function: Any, *description: dict[Any, Any]) -> Any:
    """From its signature, its constants and what divides its arguments."""
    if function.is_gluon():
        gluon = import_module("triton.experimental.gluon._runtime")
        return gluon.GluonASTSource(function, *description)
    return ASTSource(function, *description)


_parse = lru_cache(1024)(ast.parse)


def _tree_of(function: Any) -> Any:
    """Triton parses a function again for each kernel and call, though it only reads the tree."""
    return _parse(function.src)


def parsed_in_turn(source: Any, pieces: Iterable[Any]) -> Any:
    """The passes that follow, which take most of the time, still run side by side.

    Triton's cache sees only the functions that a kernel names, so it is told of the `pieces`.
    """
    make_ir = source.make_ir

    def make_ir_alone(*arguments: Any) -> Any:
        with _PARSING, collector_paused(), patched(JITCallable, parse=_tree_of):
            return make_ir(*arguments)

    with _PARSING:  # the first call parses every function that each of them calls
        key = source.hash() + text_digest("".join(piece.cache_key for piece in pieces))
    source.make_ir, source.hash = make_ir_alone, lambda: key
    return source


def front_end_file(kernel: Any) -> Path | None:
    """Where Triton's cache has what its front end made of a compiled kernel."""
    files = map(Path, kernel.metadata_group.values())
    return next((file for file in files if file.suffix == ".source"), None)


def inlined_ir(source: Any, target: GPUTarget, given: dict[str, int], made: Path | None) -> str:
    """`made` is the front end's file for this source, which is far quicker to read than to make."""
    backend, context = make_backend(target), ir.context()
    options = backend.parse_options(given | NO_DEAD_CHECKS)
    ir.load_dialects(context)
    backend.load_dialects(context)
    if made and made.is_file():
        module = ir.parse_mlir_module(str(made), context)
    else:
        lowerings = backend.get_codegen_implementation(options), backend.get_module_map()
        module = source.make_ir(target, options, *lowerings, context)
    manager = ir.pass_manager(context)
    (passes.gluon if source.fn.is_gluon() else passes.common).add_inliner(manager)
    passes.common.add_symbol_dce(manager)
    manager.run(module, "inline")
    return str(module.str_nodebug())


def compiled_from(source: Any, files: tuple[Path, ...]) -> Any:
    """From its metadata and its binary. It has no listings."""
    return CompiledKernel(source, {file.name: file for file in files}, files[0].stem)


# The C modules through which Triton loads and launches kernels. It has no hook that avoids its
# cache on disk, so the function that a back end compiles one with is replaced for a while.
def build_module(name: str, file: Path, include_dirs: Sequence[str], flags: list[str]) -> str:
    return str(build._build(name, str(file), str(file.parent), [], [*include_dirs], [], flags))


class _Requested(Exception):
    """Stops Triton once it has said what it would compile."""


@contextmanager
def compiling_with(backend: str, replacement: Callable[..., ModuleType]) -> Iterator[Any]:
    """`replacement` is given Triton's own function, and then that function's arguments."""
    module = import_module(f"triton.backends.{_BACKENDS[backend][0]}.driver")
    with _PATCHING:
        found = {name: getattr(module, name) for name in _COMPILERS if hasattr(module, name)}
        with patched(module, **{name: partial(replacement, found[name]) for name in found}):
            yield module


def requested_modules(backend: str, kernels: Iterable[Any]) -> list[dict[str, Any]]:
    """The arguments with which Triton would compile what launches these kernels on a card."""
    prefix, requests = _BACKENDS[backend][1], []

    def note(_: object, **arguments: Any) -> ModuleType:
        requests.append(arguments)
        raise _Requested

    with compiling_with(backend, note) as module, patched(module, library_dirs=list):
        # Not through its constructor, which would keep this half-made object as the only instance.
        steps = [object.__new__(getattr(module, f"{prefix}Utils")).__init__]
        if hasattr(module, "make_launcher"):
            launcher = getattr(module, f"{prefix}Launcher")
            steps += [partial(launcher, kernel.src, kernel.metadata) for kernel in kernels]
        for step in steps:
            with suppress(_Requested):
                step()
    return requests


# Launching. What Triton's Python finally passes to its C launcher differs between releases, so
# it is watched once. A launcher that we cannot read in this way is called as it is.
_loaded: WeakSet[Any] = WeakSet()


@atexit.register
def _leave_loaded() -> None:
    """Our caches outlive Triton's modules, without which unloading a kernel prints an error."""
    for kernel in list(_loaded):
        kernel.module = None


class Entry(NamedTuple):
    """A function that takes the grid, a stream, `middle`, and then the kernel's arguments."""

    function: Callable[..., Any]
    middle: tuple[Any, ...]
    packs: bool = False  # the arguments go as one tuple
    expanders: tuple[Callable[[Any], list[Any]], ...] = ()  # each descriptor, as it takes it


def entry_of(kernel: Any, grid: Triple) -> Entry:
    """For a kernel that is loaded."""
    _loaded.add(kernel)
    handles = (kernel.function, kernel.packed_metadata, None, None, None)
    return _c_entry(kernel, grid, handles) or Entry(kernel.run, handles)


def _c_entry(kernel: Any, grid: Triple, handles: tuple[Any, ...]) -> Entry | None:
    metadata, launcher = kernel.metadata, kernel.run
    # For these, Triton's Python has work to do at each launch.
    needs = ("global_scratch_size", "profile_scratch_size", "instrumentation_mode")
    if any(getattr(metadata, name, None) for name in needs):
        return None
    seen: list[Any] = []
    stream, argument = object(), object()
    expanders: tuple[Callable[[Any], list[Any]], ...] = ()
    try:
        function = launcher.launch
        if inspect.isfunction(function):  # it expands descriptors, and calls the C function
            function = inspect.getclosurevars(function).nonlocals["launcher"]
            expanders = _expanders(launcher, metadata)
        spy = copy.copy(launcher)
        spy.launch = lambda *passed: seen.extend(passed)
        spy(*grid, stream, *handles, argument)
    except (AttributeError, LookupError, TypeError):
        return None
    packs = seen[-1:] == [(argument,)]
    readable = seen[:4] == [*grid, stream] and (packs or seen[-1] is argument)
    if not (readable and isinstance(function, BuiltinFunctionType)):
        return None
    return Entry(function, tuple(seen[4:-1]), packs, expanders)


def _expanders(launcher: Any, metadata: Any) -> tuple[Callable[[Any], list[Any]], ...]:
    # Without a tensor map, a descriptor expands to its tensor, which must not be remembered.
    if metadata.target.backend != "cuda" or not metadata.tensordesc_meta:
        raise LookupError("no tensor maps")
    expand = sys.modules[type(launcher).__module__].make_tensordesc_arg
    unused = {2: (), 3: (None,)}[len(inspect.signature(expand).parameters)]

    def expander(*rest: Any) -> Callable[[Any], list[Any]]:
        return lambda descriptor: expand(descriptor, *rest)

    return tuple(expander(each, *unused) for each in metadata.tensordesc_meta)


def is_in_libcuda(kernel: Any) -> bool:
    return kernel.metadata.target.backend == "cuda" and kernel.module is not None


class TensorMaps:
    """One operand's. Each depends only on an address, and a launch copies it."""

    def __init__(self, describe: Callable[[Any], Any], expand: Callable[[Any], list[Any]]) -> None:
        self._describe, self._expand = describe, expand
        self._fields: dict[str, Any] = {}

    def arguments(self, tensor: Any) -> tuple[Any, ...]:
        if not self._fields:  # Triton checks the sizes once, and the driver each address
            self._fields = {k: v for k, v in vars(self._describe(tensor)).items() if k != "base"}
        return _remembered_map(self, tensor.data_ptr())

    def encode(self, address: int) -> tuple[Any, ...]:
        base = SimpleNamespace(data_ptr=address.__int__)
        return tuple(self._expand(SimpleNamespace(base=base, **self._fields)))


_remembered_map = lru_cache(_REMEMBERED_MAPS)(TensorMaps.encode)


def as_driver(stand_in: Any) -> AbstractContextManager[None]:
    return patched(driver, _active=stand_in)


# Users' kernels.
# What `triton.autotune` passes over, as a config that does not suit the card or the call.
UNSUITABLE = (OutOfResources, CompileTimeAssertionFailure, PTXASError)


def is_jitted(value: object) -> bool:
    return isinstance(value, JITCallable | InterpretedFunction)


def forget_compiled(kernel: Any) -> None:
    """It keeps its first target, and all that it has compiled, under the device's number."""
    kernel.device_caches.clear()
