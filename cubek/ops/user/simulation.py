"""Launching a user's kernel through Triton's JIT with no card, in a program or a worker."""

from collections.abc import Callable
from functools import partial
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError

from cubek.kernels.device import Device
from cubek.kernels.gpu import simulation
from cubek.kernels.gpu.triton_private import TRITON_GLOBALS, JITFunction, patched

# What `triton.autotune` passes over, as a config that does not suit the card or the call.
UNSUITABLE = (OutOfResources, CompileTimeAssertionFailure, PTXASError)

_COMPILED_CALL = JITFunction.__call__


class LenientDriver(simulation.StandInDriver):
    """Triton's JIT has made the specialization itself, so there are no promises to check."""

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return lambda *call: simulation.interpret(source.fn, call[:3], *call[9:])


def simulate(device: Device, kernel: Any, grid: Any, arguments: dict[str, Any]) -> Any:
    """Launch a JITFunction on the interpreter or the stand-in."""
    # Triton makes `x.sum()` a method only where TRITON_INTERPRET was set as it was imported.
    with TRITON_GLOBALS, patched(JITFunction, __get__=_as_method):
        return _simulate(device, kernel, grid, arguments)


def _as_method(function: Any, tensor: Any, owner: Any = None) -> Any:
    interpreting = JITFunction.__call__ is not _COMPILED_CALL
    return partial(function, tensor) if interpreting and tensor is not None else function


def _simulate(device: Device, kernel: Any, grid: Any, arguments: dict[str, Any]) -> Any:
    if device.card:
        with LenientDriver(device.hardware).active():
            return kernel.run(grid=grid, warmup=False, **arguments)
    bound = kernel.signature.bind(**{n: arguments[n] for n in kernel.arg_names if n in arguments})
    bound.apply_defaults()
    sides: Any = tuple(grid(bound.arguments) if callable(grid) else grid)
    return simulation.interpret(kernel, sides, *bound.arguments.values())
