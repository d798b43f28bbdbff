"""Which configs of an engine's kernel are tried first."""

from dataclasses import dataclass
from pathlib import Path

from cubek.core.blueprint import Blueprint
from cubek.core.errors import Refusal
from cubek.core.routine import Candidate, Offer
from cubek.kernels.device import Device
from cubek.ops.engine.problem import EngineProblem
from cubek.ops.engine.space import blueprint_of, configs


@dataclass(frozen=True)
class Ranking:
    """The `offer` and `appraise` of an engine's own code.

    `shipped` is the `configs` folder that the installed engine has for this kernel. The entries
    that it and the user's files have for this problem are offered to run in every race. The
    engine's default is not among them: it races as the vendor does.
    """

    device: Device
    problem: EngineProblem
    shipped: Path | None

    def offer(self) -> Offer:
        found = configs(self.problem, self.device.hardware)
        return Offer(tuple(Candidate(blueprint_of(each), 1.0) for each in found), ())

    def appraise(self, blueprint: Blueprint) -> Candidate | Refusal:
        """Any well-formed entry passes. Whether the engine launches it rightly is for the check."""
        return Candidate(blueprint, 1.0)
