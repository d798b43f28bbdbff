"""A captured call's configs, which stand where our routines do for other problems."""

from dataclasses import dataclass

from cubek.core.blueprint import Blueprint
from cubek.core.errors import Cause, InputError, Refusal
from cubek.core.routine import Candidate, Offer
from cubek.kernels.device import Device
from cubek.ops.user.manifest import Manifest, find_call
from cubek.ops.user.problem import KernelProblem


@dataclass(frozen=True)
class Recording:
    manifest: Manifest

    @property
    def source(self) -> str:
        return self.manifest.source

    def warm(self, device: Device) -> None:
        """What a capture imports is known only as it is unpickled."""

    def build(self, device: Device, blueprint: Blueprint) -> None:
        from cubek.ops.user.replay import Replay  # it imports Triton

        if device.card:  # the interpreter compiles nothing
            Replay(device, self.manifest.problem).compile(blueprint)

    def offer(self) -> Offer:
        """Every config but the default, which races as the vendor does."""
        if rivals := self.manifest.configs[1:]:
            return Offer(rivals, ())
        alone = Refusal(Cause.DECLINED, f"{self.manifest.problem} has only one config")
        return Offer((), ((self.manifest.configs[0].blueprint.strategy, alone),))

    def appraise(self, blueprint: Blueprint) -> Candidate | Refusal:
        listed = (each for each in self.manifest.configs if each.blueprint == blueprint)
        return next(listed, Refusal(Cause.BLUEPRINT, "it is not among this call's configs"))


def on_device(device: Device, problem: KernelProblem) -> Recording:
    if device.hardware.kind != "gpu":
        raise InputError(
            f"{problem} is a Triton kernel; sweep it on a GPU, or with --device interpreter"
        )
    return Recording(find_call(device.recordings, problem)[1])
