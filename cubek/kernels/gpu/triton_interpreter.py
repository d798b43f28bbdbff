"""Triton's interpreter, with its faults mended. Nearly every name that this uses is private."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from cubek.core.mapping import Triple
from cubek.kernels.gpu.hazards import GlobalMemory
from cubek.kernels.gpu.triton_private import NO_DEAD_CHECKS, TRITON_GLOBALS, patched

_FP8_TYPES = {"fp8e4nv": "float8_e4m3fn", "fp8e4b8": "float8_e4m3fnuz"}
_COMPILED_CALL = JITFunction.__call__
_interpreted = lru_cache(1024)(InterpretedFunction)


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


def jitted_methods() -> AbstractContextManager[None]:
    """Triton makes `x.sum()` a method only where TRITON_INTERPRET was set as it was imported."""

    def bound(function: Any, tensor: Any, owner: Any = None) -> Any:
        interpreting = JITFunction.__call__ is not _COMPILED_CALL
        return partial(function, tensor) if interpreting and tensor is not None else function

    return patched(JITFunction, __get__=bound)
