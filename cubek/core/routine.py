"""A whole kernel around one microkernel, and the candidates that it offers the tuner."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Generic, Literal, TypeVar

from cubek.core.blueprint import Blueprint
from cubek.core.collector import collector_paused
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.microkernel import Microkernel
from cubek.core.operation import parts
from cubek.core.problem import GemmProblem

Op = TypeVar("Op", bound=GemmProblem)
Kernel = TypeVar("Kernel", bound=Microkernel[Any, Any])
Value = TypeVar("Value")

_NEEDS_ATOMICS = Refusal(Cause.CALL, "needs atomics, which are opt-in")


@dataclass(frozen=True)
class Candidate:
    blueprint: Blueprint
    estimate_us: float
    opens: bool = False  # a search tries it before it trusts its model


@dataclass(frozen=True)
class Offer:
    """What some routines can do with a problem: candidates by estimate, and why one has none."""

    candidates: tuple[Candidate, ...]
    refusals: tuple[tuple[str, Refusal], ...]
    # What the user runs today, beside the vendor. Each is checked and raced, whatever the budget.
    incumbents: tuple[Blueprint, ...] = ()


class Routine(ABC, Generic[Op, Kernel]):
    """One strategy. It places its microkernel's cubes, and so turns it into blueprints."""

    op: ClassVar[str]
    name: str
    microkernel: type[Kernel]

    @property
    def algorithm(self) -> str:
        """Its name, less any choice that a forced blueprint makes for itself."""
        return self.name

    def item(self, problem: Op) -> Any:
        """The problem as the microkernel is handed it."""
        return problem

    @abstractmethod
    def device_refusal(self, hardware: Hardware, problem: Op) -> Refusal | None:
        """What the device lacks for this strategy, whatever the settings."""

    @abstractmethod
    def place(self, hardware: Hardware, problem: Op, kernel: Kernel) -> Iterable[Candidate]:
        """The ways worth trying to cover `problem` with `kernel`."""

    @abstractmethod
    def _adopt(self, hardware: Hardware, problem: Op, blueprint: Blueprint) -> Candidate:
        """Work its requirements out afresh, or raise the refusal of one of its fields."""

    def refusal(self, hardware: Hardware, problem: Op) -> Refusal | None:
        return (
            problem.impossibility()
            or self.device_refusal(hardware, problem)
            or self.microkernel.admits(self.item(problem))
        )

    def force(self, hardware: Hardware, problem: Op, blueprint: Blueprint) -> Candidate | Refusal:
        """A blueprint from outside, trusted in nothing, as this routine would run it."""
        if blueprint.op != self.op:
            return Refusal(Cause.BLUEPRINT, f"its op must be {self.op}")
        if lacking := self.refusal(hardware, problem):
            return lacking
        try:
            adopted = self._adopt(hardware, problem, blueprint)
        except Refusal as refusal:
            return Refusal(*refusal.args)  # with no traceback, as it may be kept
        return adopted.blueprint.refusal(problem, hardware) or adopted

    def survey(self, hardware: Hardware, problem: Op) -> Iterator[Candidate | Refusal]:
        """Every candidate that the microkernel's settings lead to, or why one leads to none."""
        if refusal := self.refusal(hardware, problem):
            yield refusal
            return
        for settings in self.microkernel.settings(hardware):
            yield from self.survey_at(hardware, problem, settings)

    def shortlist(self, hardware: Hardware, problem: Op) -> Iterator[Candidate | Refusal]:
        """A survey that stands among those of other routines. It may skip unlikely settings."""
        return self.survey(hardware, problem)

    def survey_at(
        self, hardware: Hardware, problem: Op, settings: Any
    ) -> Iterator[Candidate | Refusal]:
        kernels = list(self.microkernel.candidates(hardware, self.item(problem), settings))
        if not kernels:
            yield Refusal(Cause.DECLINED, self.microkernel.decline(settings))
        for kernel in kernels:
            for candidate in self.place(hardware, problem, kernel):
                yield candidate.blueprint.refusal(problem, hardware) or candidate


@cache
def routines_of(device_kind: Literal["gpu", "cpu"]) -> dict[str, Any]:
    """By name: the `ROUTINES` of that part of every operation."""
    return {name: each for found in parts(device_kind) for name, each in found.ROUTINES.items()}


def all_routines() -> dict[str, Routine[Any, Any]]:
    return routines_of("gpu") | routines_of("cpu")


def refuse(reason: str) -> Refusal:
    return Refusal(Cause.BLUEPRINT, reason)


def accepted(outcome: Value | Refusal) -> Value:
    if isinstance(outcome, Refusal):
        raise outcome
    return outcome


@collector_paused()
def gather(
    routines: Iterable[Routine[Any, Any]],
    hardware: Hardware,
    problem: GemmProblem,
    *,
    atomics: bool = False,
) -> Offer:
    """The candidates of `routines`. Equal estimates keep the microkernels' own order."""
    candidates: dict[Blueprint, Candidate] = {}
    refusals: list[tuple[str, Refusal]] = []
    routines = list(routines)
    for routine in routines:
        before, reasons = len(candidates), []
        survey = routine.shortlist if len(routines) > 1 else routine.survey
        for outcome in survey(hardware, problem):
            if isinstance(outcome, Refusal):
                reasons.append(outcome)
            elif atomics or not outcome.blueprint.atomic:
                candidates.setdefault(outcome.blueprint, outcome)
            else:
                reasons.append(_NEEDS_ATOMICS)
        if len(candidates) == before:
            reasons.append(Refusal(Cause.DECLINED, routine.microkernel.DECLINE))
            refusals.append((routine.name, reasons[0]))
    ranked = sorted(candidates.values(), key=lambda candidate: candidate.estimate_us)
    return Offer(tuple(ranked), tuple(refusals))
