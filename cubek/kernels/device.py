"""One place where kernels run, behind the interface that every back end offers."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

from cubek.core.blueprint import Blueprint
from cubek.core.errors import Refusal
from cubek.core.hardware import Hardware
from cubek.core.problem import Problem
from cubek.core.routine import Routine
from cubek.core.toolchain import Toolchain
from cubek.kernels.launch import Built, Compiled, Geometry, Launch

# Change a name when its method changes what a time means: stored results then read as stale.
WALL_TIMING = "wall-warm-1"
GRAPH_TIMING = "graph-cold-1"


class Card(Protocol):
    """The asynchronous side of a GPU: what timing needs of it."""

    def activate(self) -> None:
        """Make this the process's current device."""

    def synchronize(self) -> None: ...

    def capture(self, work: Callable[[], object]) -> Callable[[], float]:
        """Record `work` as a graph. Each call of the result replays it and gives device us."""

    def others_active(self) -> bool:
        """Whether another process is running kernels on it."""


class Device(ABC):
    """A picklable handle. Making one, and planning with it, opens no GPU context."""

    name: str  # as `--device` takes it
    hardware: Hardware
    torch_device: str = "cpu"
    lock_name: str | None = None  # shared by all handles to one physical device
    driver: str = ""
    timing: str = WALL_TIMING

    @property
    def card(self) -> Card | None:
        """None where a launch returns only once it is done."""
        return None

    @abstractmethod
    def routines(self) -> Sequence[Routine[Any, Any]]: ...

    @abstractmethod
    def source_files(self) -> Iterable[Path]:
        """The files whose text decides what machine code a blueprint becomes."""

    @abstractmethod
    def compiler(self) -> str | Refusal:
        """The compiler and its version, or why there is none."""

    def notes(self) -> list[str]:
        """What the user should know about a toolchain that works, but not fully."""
        return []

    def activate(self) -> None:
        """Set up a process that will do nothing but time this device."""
        if self.card:
            self.card.activate()

    @abstractmethod
    def build(self, problem: Problem, blueprint: Blueprint) -> Built | None:
        """Compile into the disk cache, touching no device. Raises a Refusal if it cannot fit."""

    def build_key(self, problem: Problem, blueprint: Blueprint) -> object:
        """A hashable value, equal for blueprints that one build serves."""
        return problem, blueprint

    @abstractmethod
    def inspect(self, problem: Problem, blueprint: Blueprint) -> Compiled:
        """Compile, and say what came of it."""

    @abstractmethod
    def prepare(self, problem: Problem, blueprint: Blueprint, geometry: Geometry) -> Launch:
        """Compile if need be, load, and bind to one call's sizes."""

    def toolchain(self) -> Toolchain:
        import torch

        source = hashlib.sha256()
        for path in sorted(self.source_files()):
            source.update(path.read_bytes())
        compiler = self.compiler()
        return Toolchain(
            source=source.hexdigest()[:12],
            compiler="none" if isinstance(compiler, Refusal) else compiler,
            torch=str(torch.__version__),
            timing=self.timing,
        )
