"""An installed engine's kernel, which stands where our routines do for other problems."""

from collections.abc import Iterable
from dataclasses import dataclass

from cubek.autotune.workers.worker import START_TIMEOUT_S, Worker, WorkerError
from cubek.core.blueprint import Blueprint
from cubek.core.errors import CubekError, InputError, Refusal
from cubek.core.routine import Candidate, Offer
from cubek.kernels.device import Device
from cubek.ops.engine.installed import installed
from cubek.ops.engine.prior import Ranking
from cubek.ops.engine.problem import EngineProblem
from cubek.ops.engine.space import Config

# SGLang only. A knob with this prefix is of the entry in the `_down` file, as in "down.USE_TMA".
# A blueprint with none runs as an entry does where there is no such file.
DOWN = "down."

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

    def build(self, device: Device, blueprint: Blueprint) -> None:
        raise NotImplementedError


def on_device(device: Device, problem: EngineProblem) -> EngineCode:
    if device.hardware.kind != "gpu":
        raise InputError(
            f"{problem} is a Triton kernel; tune it on a GPU, or with --device interpreter"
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
