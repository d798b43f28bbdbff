"""Running kernels with no card.

`interpret` computes a launch with Triton's interpreter. `StandInDriver` lets a really compiled
kernel be loaded and launched, and hands the arithmetic to the interpreter.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.mapping import Triple
from cubek.kernels.device import Device
from cubek.kernels.dtypes import DTYPE_NAMES
from cubek.kernels.gpu import triton_interpreter, triton_private
from cubek.kernels.gpu.compiler import target
from cubek.kernels.gpu.hazards import GlobalMemory
from cubek.kernels.gpu.launches import leaves
from cubek.kernels.gpu.planning.instructions import GPU_TYPES
from cubek.kernels.gpu.triton_private import TRITON_GLOBALS

_INTEGER_BITS = {"i32": 31, "i64": 63}


def interpret(kernel: Any, grid: Triple, *arguments: Any) -> None:
    def plain(value: Any) -> Any:
        if hasattr(value, "layout") and hasattr(value, "block_shape"):  # Gluon's descriptor
            return TensorDescriptor(value.base, value.shape, value.strides, value.block_shape)
        return value

    memory = GlobalMemory(any(getattr(each, "dependent", False) for each in arguments))
    by_cube = None
    if kernel.is_gluon():
        from cubek.kernels.gpu.gluon.stand_in import cube_runner

        by_cube = partial(cube_runner, kernel)
    triton_interpreter.interpret(kernel, grid, list(map(plain, arguments)), memory, by_cube)


class StandInDriver:
    """Triton's driver for a card that is not there. It checks what a card would take on trust."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": hardware.shared_bytes},
            # No module handle, so that Triton has none to unload through a real driver later.
            load_binary=lambda *_: (None, 1, 0, 0, hardware.max_threads_per_cube),
        )

    def get_current_target(self) -> Any:
        return target(self._hardware)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        def launch(*call: Any) -> None:
            grid, arguments = call[:3], call[9:]  # between them: the stream, handles and hooks
            limits = zip(grid, self._hardware.max_grid, strict=True)
            if not all(type(side) is int and 1 <= side <= limit for side, limit in limits):
                raise RuntimeError(f"invalid grid {grid}")
            _check_promises(source, arguments)
            interpret(source.fn, grid, *arguments)

        return launch

    @contextmanager
    def active(self) -> Iterator[None]:
        with TRITON_GLOBALS, triton_private.as_driver(self):
            yield


class LenientDriver(StandInDriver):
    """Triton's JIT has made the specialization itself, so there are no promises to check."""

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return lambda *call: interpret(source.fn, call[:3], *call[9:])


def simulate(device: Device, kernel: Any, grid: Any, arguments: dict[str, Any]) -> Any:
    """Launch a JITFunction on the interpreter or the stand-in."""
    with TRITON_GLOBALS, triton_interpreter.jitted_methods():
        if device.card:
            with LenientDriver(device.hardware).active():
                return kernel.run(grid=grid, warmup=False, **arguments)
        bound = kernel.signature.bind(
            **{n: arguments[n] for n in kernel.arg_names if n in arguments}
        )
        bound.apply_defaults()
        sides: Any = tuple(grid(bound.arguments) if callable(grid) else grid)
        return interpret(kernel, sides, *bound.arguments.values())


def compile_ahead(hardware: Hardware, kernel: Any, grid: Any, arguments: dict[str, Any]) -> None:
    """A JITFunction's launch, into Triton's cache on disk. Raises a Refusal if it cannot fit."""
    with LenientDriver(hardware).active():
        triton_private.forget_compiled(kernel)
        shared = kernel.run(grid=grid, warmup=True, **arguments).metadata.shared
    if shared > hardware.shared_bytes:
        reason = f"it needs {shared:,} bytes of shared memory"
        raise Refusal(Cause.SHARED_MEMORY, f"{reason}; the card has {hardware.shared_bytes:,}")


def _check_promises(source: Any, arguments: tuple[Any, ...]) -> None:
    """Hold a launch to the types, constants and divisors that its kernel was compiled for."""
    kinds, values = leaves(tuple(source.signature.values())), leaves(arguments)
    if kinds.keys() != values.keys():
        raise RuntimeError("the arguments are not those of the signature")
    for path, kind in kinds.items():
        name, value = source.fn.arg_names[path[0]], values[path]
        if kind == "constexpr":
            kept = value == source.constants[path]
        elif kind.startswith("tensordesc"):
            layout = f",{value.layout!r}" if hasattr(value, "layout") else ""
            kept = kind == f"tensordesc<{_element_type(value.base)}{value.block_shape}{layout}>"
        elif value is None:
            kept = kind.startswith("*")
        else:
            number = value if kind in _INTEGER_BITS else value.data_ptr()
            divisor = dict(source.attrs.get(path, ())).get("tt.divisibility", 1)
            kept = number % divisor == 0 and (
                value < 2 ** _INTEGER_BITS[kind]
                if kind in _INTEGER_BITS
                else kind == f"*{_element_type(value)}"
            )
        if not kept:
            raise RuntimeError(f"argument {name} is not the {kind} that was compiled for")


def _element_type(tensor: torch.Tensor) -> str:
    if tensor.dtype == torch.int64:  # an index, which no product takes
        return "i64"
    return GPU_TYPES[DTYPE_NAMES[tensor.dtype]].triton_name
