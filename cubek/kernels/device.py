"""One place where kernels run, behind the interface that every back end offers."""

import copy
import hashlib
import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, Protocol, Self, TypeVar

from cubek import core
from cubek.core.blueprint import Blueprint
from cubek.core.errors import Refusal
from cubek.core.hardware import Hardware
from cubek.core.operand import Geometry
from cubek.core.operation import OPS, part
from cubek.core.problem import GemmProblem
from cubek.core.routine import Routine, routines_of
from cubek.core.toolchain import Toolchain, version_of
from cubek.kernels import plugins
from cubek.kernels.launch import Built, Compiled, Launch
from cubek.lookup.bundle import Binaries, Build, Contents

# Change a name when its method changes what a time means: stored results then read as stale.
WALL_TIMING = "wall-cold-weights-1"
GRAPH_TIMING = "graph-cold-1"

NO_COMPILER = "none"

_SOURCE_SUFFIXES = (".c", ".h", ".py")
_MOST_THREADS = 8  # each compile may take a gigabyte

Case = tuple[GemmProblem, Blueprint]
Tell = Callable[[str], None]

Key = TypeVar("Key")
Made = TypeVar("Made")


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
    binaries: Binaries | None = None  # a bundle's, which it loads rather than compile
    _shares_source: bool = False  # with `binaries`
    recordings: tuple[Path, ...] = ()  # folders that hold captured calls of users' kernels
    specializes_on_sizes: bool = False  # a blueprint's code may differ within a family of problems

    @property
    def card(self) -> Card | None:
        """None where a launch returns only once it is done."""
        return None

    @property
    def _back_end(self) -> Literal["gpu", "cpu"]:
        return "gpu" if self.hardware.kind == "gpu" else "cpu"

    def routines(self) -> Sequence[Routine[Any, Any]]:
        return tuple(routines_of(self._back_end).values())

    def source_files(self) -> Iterable[Path]:
        """Every file of the back end. While none changes, no fingerprint need be worked out."""
        files = list((Path(__file__).parent / self._back_end).rglob("*"))
        for op in (op for op in OPS if part(op, self._back_end)):
            problem = part(op, "problem")
            folder = Path(problem.__file__).parent
            files += (*folder.glob(f"{self._back_end}*.*"), *(folder / self._back_end).rglob("*"))
            # Planning reads the problem, and the values of its own folder that it is made of.
            for module in set(map(inspect.getmodule, vars(problem).values())):
                if module and module.__package__ == problem.__package__:
                    files.append(Path(inspect.getfile(module)))
        return (file for file in files if file.suffix in _SOURCE_SUFFIXES)

    @abstractmethod
    def compiler(self) -> str | Refusal:
        """The compiler and its version, or why there is none."""

    def installed_compiler(self) -> str | None:
        """What `compiler` will say if it works, where that is known without the wait to load it."""
        return None

    def notes(self) -> list[str]:
        """What the user should know about a toolchain that works, but not fully."""
        return []

    def activate(self) -> None:
        """Set up a process that will do nothing but time this device."""
        if self.card:
            self.card.activate()

    @abstractmethod
    def build(self, problem: GemmProblem, blueprint: Blueprint) -> Built | None:
        """Compile into the disk cache, touching no device. Raises a Refusal if it cannot fit."""

    def build_key(self, problem: GemmProblem, blueprint: Blueprint) -> object:
        """A hashable value, equal for blueprints that one build serves."""
        return problem, blueprint

    @abstractmethod
    def inspect(self, problem: GemmProblem, blueprint: Blueprint) -> Compiled:
        """Compile, and say what came of it."""

    @abstractmethod
    def prepare(self, problem: GemmProblem, blueprint: Blueprint, geometry: Geometry) -> Launch:
        """Compile if need be, load, and bind to one call's sizes."""

    def code_key(self, problem: GemmProblem, blueprint: Blueprint, geometry: Geometry) -> Hashable:
        """Equal for calls that `prepare` serves with the same machine code."""
        return blueprint

    def fingerprint(self, problem: GemmProblem, blueprint: Blueprint) -> str:
        """A digest of the code that the blueprint reaches and of its launches, on dense operands.

        Comments, layout and code that it does not reach play no part. It takes no C compiler.
        """
        return ""

    def packaging_obstacle(self) -> str | None:
        """Why this machine cannot compile for the device, whatever is installed."""
        return None

    def package(self, cases: Iterable[Case], left_out: Tell) -> Contents:
        """The files with which `prepare` compiles nothing for these cases. It touches no device."""
        return {}

    def can_load(self, build: Build) -> bool:
        return True

    def with_binaries(self, binaries: Binaries | None) -> Self:
        if binaries is None or not self.can_load(binaries.build):
            return self
        stocked = copy.copy(self)
        stocked.binaries = binaries
        stocked._shares_source = binaries.build.source == self._source_digest()
        return stocked

    def _bundle_key(self, name: str, code_digest: Callable[[], str]) -> str:
        """A bundle lists a binary under both. Under another source its name may mean other code."""
        return name if self._shares_source else code_digest()

    def with_recordings(self, folders: Iterable[Path]) -> Self:
        stocked = copy.copy(self)
        stocked.recordings = tuple(folder.absolute() for folder in folders)
        return stocked

    def _source_digest(self) -> str:
        source = hashlib.sha256()
        # Planning is written in the core's terms, so an edit there may change a launch.
        for path in (*sorted(self.source_files()), *sorted(Path(core.__path__[0]).glob("*.py"))):
            source.update(path.read_bytes())
        for plugin in plugins.for_hardware(self.hardware):
            source.update(plugin.digest.encode())
        return source.hexdigest()[:12]

    def toolchain(self, built_with: str | None = None) -> Toolchain:
        """`built_with` is the compiler of ready binaries. None is then looked for here."""
        compiler = built_with or self.compiler()
        return Toolchain(
            source=self._source_digest(),
            compiler=NO_COMPILER if isinstance(compiler, Refusal) else compiler,
            torch=str(version_of("torch", "version.py")),
            timing=self.timing,
        )


def build_all(
    jobs: Mapping[Key, tuple[str, Callable[[], Made]]], left_out: Tell
) -> dict[Key, Made]:
    """What each named job made. One that fails costs only itself, unless the disk is at fault."""
    made = {}
    pool = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1))
    try:
        futures = {key: (name, pool.submit(job)) for key, (name, job) in jobs.items()}
        for key, (name, future) in futures.items():
            try:
                made[key] = future.result()
            except OSError:
                raise
            except Exception as error:  # compilers raise anything
                left_out(f"{name}: {error}")
    finally:
        pool.shutdown(cancel_futures=True)
    return made
