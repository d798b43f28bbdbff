"""An installed engine's kernel, which stands where our routines do for other problems."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cubek.autotune.workers.worker import START_TIMEOUT_S, Worker, WorkerError
from cubek.core.blueprint import Blueprint
from cubek.core.errors import CubekError, InputError, Refusal
from cubek.core.hardware import Hardware
from cubek.core.routine import Candidate, Offer
from cubek.kernels.device import Device
from cubek.kernels.gpu.device import InterpreterDevice
from cubek.ops.engine.installed import installed
from cubek.ops.engine.prior import Ranking
from cubek.ops.engine.problem import EngineProblem
from cubek.ops.engine.space import Config

if TYPE_CHECKING:
    from cubek.ops.engine.driving import Driver

_DRIVING = "cubek.ops.engine.driving"


@dataclass(frozen=True)
class EngineCode:
    problem: EngineProblem
    source: str
    ranking: Ranking

    def offer(self) -> Offer:
        return self.ranking.offer()

    def appraise(self, blueprint: Blueprint) -> Candidate | Refusal:
        return self.ranking.appraise(blueprint)

    def _compiler(self, device: Device) -> "Driver | None":
        from cubek.ops.engine.driving import driver_for  # it imports Triton

        compiles = not isinstance(device, InterpreterDevice)
        return driver_for(device, self.problem) if compiles else None

    def warm(self, device: Device) -> None:
        self._compiler(device)

    def build(self, device: Device, blueprint: Blueprint) -> None:
        if driver := self._compiler(device):
            driver.compile(blueprint.knobs)


def fp8_of(hardware: Hardware) -> str:
    """The kind that the engines give their weights there. Empty where it has none."""
    return next((name for name in ("fp8", "fp8_fnuz") if name in hardware.features), "")


def on_device(device: Device, problem: EngineProblem) -> EngineCode:
    if device.hardware.kind != "gpu":
        raise InputError(
            f"{problem} is a Triton kernel; tune it on a GPU, or with --device interpreter"
        )
    if problem.quantization == "fp8_w8a16":
        raise InputError(f"{problem}: fp8 weights with 16-bit inputs cannot be tuned; leave it out")
    if problem.quantization == "fp8_w8a8" and not fp8_of(device.hardware):
        raise InputError(
            f"{problem}: {device.hardware.name} has no fp8; tune it on a card that has"
        )
    found, kernel = installed(problem.engine), problem.kernel
    return EngineCode(
        problem, found.source(kernel), Ranking(device, problem, found.shipped(kernel))
    )


def defaults(device: Device, problems: Iterable[EngineProblem]) -> dict[EngineProblem, Config]:
    """The entry that runs as the engine does with no file. It is what races as the vendor.

    Another process imports the engine to find out, which takes many seconds, so ask once for all.
    """
    worker = Worker(_DRIVING, "Defaults", device)
    try:
        return {each: worker.call("of", each, timeout_s=START_TIMEOUT_S) for each in problems}
    except WorkerError as error:
        raise CubekError(f"the engine did not give its default configs: {error}") from None
    finally:
        worker.close()
