"""Launching a user's kernel through Triton's JIT with no card, in a program or a worker."""

from collections.abc import Callable
from typing import Any

from cubek.kernels.device import Device
from cubek.kernels.gpu import simulation
from cubek.kernels.gpu.triton_private import TRITON_GLOBALS, jitted_methods


class LenientDriver(simulation.StandInDriver):
    """Triton's JIT has made the specialization itself, so there are no promises to check."""

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return lambda *call: simulation.interpret(source.fn, call[:3], *call[9:])


def simulate(device: Device, kernel: Any, grid: Any, arguments: dict[str, Any]) -> Any:
    """Launch a JITFunction on the interpreter or the stand-in."""
    with TRITON_GLOBALS, jitted_methods():
        if device.card:
            with LenientDriver(device.hardware).active():
                return kernel.run(grid=grid, warmup=False, **arguments)
        bound = kernel.signature.bind(
            **{n: arguments[n] for n in kernel.arg_names if n in arguments}
        )
        bound.apply_defaults()
        sides: Any = tuple(grid(bound.arguments) if callable(grid) else grid)
        return simulation.interpret(kernel, sides, *bound.arguments.values())
