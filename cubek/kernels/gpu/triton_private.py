"""Every name of Triton's that is not public. Look here first when a new Triton breaks something."""

import ast
import atexit
import copy
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from importlib import import_module
from itertools import product
from pathlib import Path
from types import BuiltinFunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir, passes
from triton.backends.compiler import GPUTarget as GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import build, driver, interpreter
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
from cubek.kernels.gpu.hazards import GlobalMemory

# Interpreting and standing in both patch Triton's globals, which a compile must not see.
TRITON_GLOBALS = threading.RLock()
# Python 3.11's `ast.parse` fails if another thread enters it meanwhile. Triton calls it.
_PARSING = threading.Lock()
_PATCHING = threading.RLock()

# Triton's package for each back end, and the prefix of its classes.
_BACKENDS = {"cuda": ("nvidia", "Cuda"), "hip": ("amd", "HIP")}
_COMPILERS = ("compile_module_from_src", "compile_module_from_file")
_REMEMBERED_MAPS = 8192  # about half a kilobyte each
_FP8_TYPES = {"fp8e4nv": "float8_e4m3fn", "fp8e4b8": "float8_e4m3fnuz"}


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


# Interpreting.
_interpreted = lru_cache(1024)(InterpretedFunction)


def as_driver(stand_in: Any) -> AbstractContextManager[None]:
    return patched(driver, _active=stand_in)


def _widened(handle: Any) -> Any:
    """The interpreter keeps bf16 as its raw bits, and gets fp8's NaN wrong."""
    import torch

    if fp8 := _FP8_TYPES.get(handle.dtype.scalar.name):
        values = torch.tensor(handle.data).view(getattr(torch, fp8)).float()
        return interpreter.TensorHandle(values.numpy(), tl.float32)
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    bits = handle.data.astype(np.uint32) << 16
    return interpreter.TensorHandle(bits.view(np.float32), tl.float32)


def _packed_fma(instruction: str, handles: Any) -> Any:
    import torch

    half = torch.bfloat16 if ".bf16x2" in instruction else torch.float16
    a, b, c = (torch.tensor(each.data.flatten()).view(half).double() for each in handles)
    pairs = (a * b + c).to(half).view(torch.int32).numpy()
    return interpreter.TensorHandle(pairs.reshape(handles[0].data.shape), tl.int32)


@contextmanager
def _interpreting() -> Iterator[None]:
    """Make jitted functions interpreted, with the interpreter's known faults mended."""
    import torch

    builder = interpreter.InterpreterBuilder
    create_dot, cast_impl, binary_op = builder.create_dot, builder.cast_impl, builder.binary_op
    create_fp_to_fp = builder.create_fp_to_fp
    patch_lang, convert = interpreter._patch_lang, interpreter._implicit_cvt

    def dot(self: Any, lhs: Any, rhs: Any, *rest: Any) -> Any:
        return create_dot(self, _widened(lhs), _widened(rhs), *rest)

    def cast(self: Any, source: Any, to: Any) -> Any:
        if to.scalar != tl.bfloat16:
            return cast_impl(self, _widened(source), to)
        # Its own conversion truncates, where a card rounds to nearest.
        rounded = torch.tensor(_widened(source).data, dtype=torch.float32).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def fp_to_fp(self: Any, source: Any, to: Any, rounding: Any) -> Any:
        if (fp8 := _FP8_TYPES.get(to.scalar.name)) is None:
            return create_fp_to_fp(self, source, to, rounding)
        # Its own conversion rounds ties up, and loses the carry into the exponent.
        rounded = torch.tensor(_widened(source).data).to(getattr(torch, fp8))
        return interpreter.TensorHandle(rounded.view(torch.uint8).numpy(), to.scalar)

    def binary(self: Any, lhs: Any, rhs: Any, *rest: Any) -> Any:
        is_bf16 = lhs.dtype.scalar == tl.bfloat16
        result = binary_op(self, *(map(_widened, (lhs, rhs)) if is_bf16 else (lhs, rhs)), *rest)
        # A comparison keeps the type of its operands, which then spoils a mask made from it.
        if result.data.dtype == bool:
            return interpreter.TensorHandle(result.data, tl.int1)
        return cast(self, result, tl.bfloat16) if is_bf16 else result

    def bf16(self: Any, value: float) -> Any:
        return cast(self, self.get_fp32(value), tl.bfloat16)

    def argument(value: Any) -> Any:
        if type(value) is int and value >= 2**31:  # it would hold these in 32 unsigned bits
            handle = interpreter.TensorHandle(np.array([value], dtype=np.int64), tl.int64)
            return tl.tensor(handle, tl.int64)
        return convert(value)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _interpreted(self.fn)(*args, **kwargs)

    with TRITON_GLOBALS, ExitStack() as undo, np.errstate(all="ignore"):
        done: set[tuple[bool, bool]] = set()

        def patch_lang_once(function: Any) -> Any:
            # A nested call patches the language again, slowly, and never undoes it.
            visible = function.__globals__.values()
            modules = (any(v is tl for v in visible), any(v is tl.core for v in visible))
            if modules not in done:
                done.add(modules)
                scope = patch_lang(function)
                # Triton 3.6 takes int() of a one-element array, which numpy 2.4 refuses.
                scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
                undo.callback(scope.restore)
            return interpreter._LangPatchScope()

        options = replace(interpreter.interpreter_builder.options, **NO_DEAD_CHECKS)
        undo.enter_context(patched(interpreter.interpreter_builder, options=options))
        undo.enter_context(patched(JITFunction, __call__=call))
        # It lacks these, and its launches never overlap.
        undo.enter_context(patched(tl.extra.cuda, gdc_wait=tuple, gdc_launch_dependents=tuple))
        undo.enter_context(patched(builder, get_bf16=bf16))
        undo.enter_context(patched(builder, create_fp_to_fp=fp_to_fp))
        undo.enter_context(patched(builder, create_dot=dot, cast_impl=cast, binary_op=binary))
        undo.enter_context(
            patched(interpreter, _implicit_cvt=argument, _patch_lang=patch_lang_once)
        )
        yield


@contextmanager
def _watching(memory: GlobalMemory) -> Iterator[None]:
    """Hold each cube to the order that global memory asks of it."""

    def start(*_: Any) -> None:
        memory.awaited = memory.stored = False

    def store(*_: Any) -> None:
        memory.access()
        memory.stored = True

    def barrier() -> None:
        memory.stored = False

    def add(operation: Any, pointers: Any, value: Any, mask: Any, order: Any, scope: Any) -> None:
        memory.access()
        if order.name != "RELAXED":
            memory.release()

    def assembly(self: Any, text: str, constraints: str, values: Any, *_: Any) -> Any:
        """Ours order things and give a zero, but for one that multiplies pairs of halves."""
        memory.awaited |= "griddepcontrol.wait" in text
        result = _packed_fma(text, values) if text.startswith("fma") else self.get_int32(0)
        return SimpleNamespace(get_result=lambda index: result)

    def after(watch: Callable[..., None], method: Callable[..., Any]) -> Callable[..., Any]:
        def watched(self: Any, *arguments: Any, **options: Any) -> Any:
            watch(*arguments)
            return method(self, *arguments, **options)

        return watched

    builder = interpreter.InterpreterBuilder
    watches: dict[str, Any] = {
        "set_grid_idx": start,
        "create_masked_load": lambda *_: memory.access(),
        "create_masked_store": store,
        "create_atomic_rmw": add,
        "create_barrier": barrier,
    }
    methods = {name: after(watch, getattr(builder, name)) for name, watch in watches.items()}
    with patched(builder, create_inline_asm=assembly, **methods):
        yield


def interpret(
    kernel: Any, grid: Triple, arguments: Sequence[Any], memory: GlobalMemory, by_cube: Any = None
) -> None:
    """For a kernel that the interpreter cannot run, `by_cube()` gives what runs one cube."""
    with _interpreting(), _watching(memory):
        if by_cube is None:
            _interpreted(kernel.fn)[grid](*arguments)
            return
        interpreter._patch_lang(kernel.fn)
        run, values = by_cube(), [interpreter._implicit_cvt(value) for value in arguments]
        interpreter.interpreter_builder.set_grid_dim(*grid)
        for place in product(*map(range, grid)):
            interpreter.interpreter_builder.set_grid_idx(*place)
            run(*values)


# Users' kernels.
# What `triton.autotune` passes over, as a config that does not suit the card or the call.
UNSUITABLE = (OutOfResources, CompileTimeAssertionFailure, PTXASError)

_COMPILED_CALL = JITFunction.__call__


def is_jitted(value: object) -> bool:
    return isinstance(value, JITCallable | InterpretedFunction)


def forget_compiled(kernel: Any) -> None:
    """It keeps its first target, and all that it has compiled, under the device's number."""
    kernel.device_caches.clear()


def jitted_methods() -> AbstractContextManager[None]:
    """Triton makes `x.sum()` a method only where TRITON_INTERPRET was set as it was imported."""

    def bound(function: Any, tensor: Any, owner: Any = None) -> Any:
        interpreting = JITFunction.__call__ is not _COMPILED_CALL
        return partial(function, tensor) if interpreting and tensor is not None else function

    return patched(JITFunction, __get__=bound)
