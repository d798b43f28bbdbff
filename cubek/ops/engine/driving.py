"""Running a config through an engine's own launcher, which may change it as it would in a server.

Only workers import this, since importing an engine is slow and changes the process.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor

from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Origin
from cubek.kernels import cuda
from cubek.kernels.device import Device
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.kernels.gpu.simulation import compile_ahead, simulate
from cubek.kernels.gpu.triton_private import UNSUITABLE, JITFunction, patched
from cubek.ops.engine.installed import MODULES
from cubek.ops.engine.operands import Operands, allocate
from cubek.ops.engine.problem import EngineProblem
from cubek.ops.engine.space import Config

Arguments = dict[str, Any]
Launcher = Callable[[Any, Any, Arguments], object]  # takes a kernel, its grid and its arguments
Watcher = Callable[[Launcher, Any, Any, Arguments], object]  # launches through the first

_OPTIONS = ("num_warps", "num_stages")


def _launching(launcher: Launcher) -> AbstractContextManager[None]:
    """Every `kernel[grid](...)` goes to `launcher`."""

    def launch(kernel: Any, grid: Any, *values: Any, **named: Any) -> object:
        return launcher(kernel, grid, dict(zip(kernel.arg_names, values, strict=False)) | named)

    return patched(JITFunction, __getitem__=lambda kernel, grid: partial(launch, kernel, grid))


def _on_card(kernel: Any, grid: Any, arguments: Arguments) -> object:
    return kernel.run(grid=grid, warmup=False, **arguments)


class Driver(ABC):
    """One problem's kernel, in the installed engine."""

    def __init__(self, device: Device, problem: EngineProblem) -> None:
        self.device, self.hardware, self.problem = device, device.hardware, problem
        self.capability = int(self.hardware.arch[3:]) if self.hardware.arch[:3] == "sm_" else 0
        if not cuda.count():  # or vLLM would put a dummy in Triton's place
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        self.modules: list[Any] = [*map(import_module, MODULES[problem.engine, problem.kernel])]

    @abstractmethod
    def default(self) -> Config:
        """The entry that runs as the engine does with no file."""

    @abstractmethod
    def _call(self, config: Config, operands: Operands) -> Tensor:
        """As if its file had only this entry."""

    def _poses(self) -> Iterator[AbstractContextManager[object]]:
        """What has the engine take the hardware to be there, and do without its extensions."""
        yield from ()

    @contextmanager
    def posing(self) -> Iterator[None]:
        with ExitStack() as stack:
            for pose in self._poses():
                stack.enter_context(pose)
            yield

    def compile(self, config: Config) -> None:
        """Into Triton's cache on disk. It opens no device."""
        with self.posing(), _launching(partial(compile_ahead, self.hardware)):
            self._call(config, allocate(self.problem, self.hardware, "meta"))

    def run(self, config: Config, operands: Operands, watcher: Watcher | None = None) -> Tensor:
        simulated = self.hardware.origin == Origin.SIMULATED
        launcher: Launcher = partial(simulate, self.device) if simulated else _on_card
        try:
            with (
                self.posing() if simulated else nullcontext(),
                _launching(partial(watcher, launcher) if watcher else launcher),
            ):
                return self._call(config, operands)
        except UNSUITABLE as error:
            raise Refusal(Cause.DECLINED, str(error)) from None

    def layer_options(self, operands: Operands) -> Arguments:
        """What both engines call a layer's quantization."""
        problem = self.problem
        if problem.quantization == "none":
            return {}
        return {
            f"use_{problem.quantization}": True,
            "per_channel_quant": problem.per_channel,
            "w1_scale": operands.weights[0].scales,
            "w2_scale": operands.weights[1].scales,
            "block_shape": [problem.block_n, problem.block_k] if problem.block_k else None,
        }


class DenseDriver(Driver):
    """The two engines' block-fp8 launchers differ only in name."""

    LAUNCHER: str

    def default(self) -> Config:
        """It is written inside the launcher, so a launch is watched."""
        seen: Arguments = {}
        with self.posing(), _launching(lambda kernel, grid, arguments: seen.update(arguments)):
            self._call({}, allocate(self.problem, self.hardware, "meta"))
        return {name: seen[name] for name in seen if "_SIZE_" in name or name in _OPTIONS}

    def _call(self, config: Config, operands: Operands) -> Tensor:
        problem, inputs, weight = self.problem, operands.inputs, operands.weights[0][0]
        entries = {problem.tokens: dict(config)} if config else None
        with patched(module := self.modules[0], get_w8a8_block_fp8_configs=lambda *_: entries):
            out: Tensor = getattr(module, self.LAUNCHER)(
                inputs.values,
                weight.values,
                inputs.scales,
                weight.scales,
                list(weight.block),
                TORCH_DTYPES[problem.dtype],
            )
        return out


def driver_for(device: Device, problem: EngineProblem) -> Driver:
    drivers = import_module(f"{__package__}.{problem.engine}_drivers").DRIVERS
    driver: Driver = drivers[problem.kernel](device, problem)
    return driver


class Defaults:
    """The object that a worker hosts for `recording.defaults`."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def of(self, problem: EngineProblem) -> Config:
        return driver_for(self._device, problem).default()
