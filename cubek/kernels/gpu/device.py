"""The four kinds of GPU device: a card, a catalogue entry, the interpreter and the stand-in."""

import json
import time
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cubek.core.blueprint import Blueprint
from cubek.core.codec import text_digest
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.mapping import Triple
from cubek.core.operand import Geometry
from cubek.core.problem import GemmProblem
from cubek.kernels.device import GRAPH_TIMING, WALL_TIMING, Card, Case, Device, Tell
from cubek.kernels.gpu.catalogue import describe_gpu, simulated_h100
from cubek.kernels.gpu.launches import Plan, Variant, plan_launches
from cubek.kernels.gpu.planning import triton_release
from cubek.kernels.launch import BY_ADDRESS, Built, Compiled, Launch
from cubek.lookup.bundle import Build, Contents

if TYPE_CHECKING:
    from torch import Tensor


@cache
def _compiled(hardware: Hardware, variant: Variant, owner: str) -> Any:
    """A loaded kernel belongs to one card's context, so each `owner` has its own."""
    from cubek.kernels.gpu.compiler import compile_variant

    return compile_variant(hardware, variant)


@cache
def _unpacked(files: tuple[Path, ...], variant: Variant, owner: str) -> Any:
    from cubek.kernels.gpu import compiler, triton_private

    return triton_private.compiled_from(compiler.source_of(variant), files)


class GpuDevice(Device):
    """Plans and compiles. On its own it is a catalogue entry, and cannot launch."""

    timing = GRAPH_TIMING
    specializes_on_sizes = True

    def __init__(self, name: str, hardware: Hardware) -> None:
        self.name = name
        self.hardware = hardware
        self._audited: set[Variant] = set()

    def compiler(self) -> str | Refusal:
        try:
            import triton
        except ImportError:
            return Refusal(Cause.TOOLCHAIN, "Triton is not installed; pip install triton")
        return f"triton {triton.__version__}"

    def installed_compiler(self) -> str | None:
        return (version := triton_release.version()) and f"triton {version}"

    def _dense(self, problem: GemmProblem, blueprint: Blueprint) -> Plan:
        return plan_launches(self.hardware, problem, blueprint, problem.geometry)

    def _bundled(self, variant: Variant) -> tuple[Path, ...]:
        if not self.binaries:
            return ()
        from cubek.kernels.gpu.compiler import variant_digest

        by_code = partial(variant_digest, self.hardware, variant)
        return self.binaries.find(self._bundle_key(variant.name, by_code))

    def _kernel(self, variant: Variant) -> Any:
        if files := self._bundled(variant):
            return _unpacked(files, variant, self.name)
        return _compiled(self.hardware, variant, self.name)

    def _runner(self, variant: Variant, grid: Triple) -> Callable[..., Any]:
        """Asking for one starts Triton's driver, and has it load the kernel."""
        from cubek.kernels.gpu.binaries import taken_from

        kernel = self._kernel(variant)
        backend = kernel.metadata.target.backend
        with taken_from(self.binaries, backend) if self.binaries else nullcontext():
            runner: Callable[..., Any] = kernel[grid]
        return runner

    def _compile(self, launches: Plan) -> list[Any]:
        from cubek.kernels.gpu.compiler import refuse_traps

        compiled = [self._kernel(step.variant) for step in launches.steps]
        for kernel, step in launches.products:
            if step.variant not in self._audited:
                if not self._bundled(step.variant):
                    refuse_traps(kernel, self._kernel(step.variant))
                self._audited.add(step.variant)
        return compiled

    def _described(self, launches: Plan) -> Compiled:
        """Of several products: every listing, and the most that any takes."""
        from cubek.kernels.gpu.compiler import describe

        parts = [describe(self._kernel(step.variant)) for _, step in launches.products]
        return Compiled(
            "\n".join(each.listing for each in parts),
            parts[0].listing_suffix,
            max(each.shared_bytes for each in parts),
            max(each.registers or 0 for each in parts),
            max(each.spill_bytes or 0 for each in parts),
            any(each.serialized for each in parts),
        )

    def code_key(self, problem: GemmProblem, blueprint: Blueprint, geometry: Geometry) -> Hashable:
        launches = plan_launches(self.hardware, problem, blueprint, geometry)
        return tuple(step.variant for step in launches.steps)

    def fingerprint(self, problem: GemmProblem, blueprint: Blueprint) -> str:
        from cubek.kernels.gpu.compiler import variant_digest

        steps = self._dense(problem, blueprint).steps
        launches = [(variant_digest(self.hardware, s.variant), s.grid, s.integers) for s in steps]
        return text_digest(json.dumps(launches, default=repr))  # with no names of tuples' fields

    def can_load(self, build: Build) -> bool:
        return build.compiler == self.compiler()

    def package(self, cases: Iterable[Case], left_out: Tell) -> Contents:
        from cubek.kernels.gpu.binaries import package

        return package(self.hardware, cases, left_out)

    def build_key(self, problem: GemmProblem, blueprint: Blueprint) -> object:
        return tuple(self._dense(problem, blueprint).steps)

    def build(self, problem: GemmProblem, blueprint: Blueprint) -> Built:
        from cubek.kernels.gpu.compiler import code_digest

        launches = self._dense(problem, blueprint)
        compiled = self._compile(launches)
        pairs = zip(compiled, launches.steps, strict=True)
        identity = repr([(code_digest(kernel), step.grid, step.integers) for kernel, step in pairs])
        described = self._described(launches)
        return Built(identity, described.spill_bytes or 0, serialized=described.serialized)

    def inspect(self, problem: GemmProblem, blueprint: Blueprint) -> Compiled:
        self._compile(launches := self._dense(problem, blueprint))
        return self._described(launches)

    def audit(self, launches: Plan) -> None:
        """Raise a Refusal if the compiler has not made what was asked for."""
        self._compile(launches)

    def load(self, variant: Variant, grid: Triple) -> Callable[..., Any]:
        raise Refusal(
            Cause.FEATURE, f"{self.name} is a catalogue entry, not a card that is present"
        )

    def prepare(self, problem: GemmProblem, blueprint: Blueprint, geometry: Geometry) -> Launch:
        launches = plan_launches(self.hardware, problem, blueprint, geometry)
        self.audit(launches)
        launch: Launch = launches.bind(self.load, launches, problem, geometry, self.torch_device)
        return launch


class CardDevice(GpuDevice):
    def __init__(self, index: int) -> None:
        from cubek.kernels import cuda

        super().__init__(f"cuda:{index}", describe_gpu(*cuda.probe(index)))
        self.index = index
        self.torch_device = self.name
        self.lock_name = f"gpu-{cuda.uuid(index)}"
        self.driver = cuda.driver_version()

    @property
    def card(self) -> Card:
        from cubek.kernels.cuda import CudaCard

        return CudaCard(self.index)

    def load(self, variant: Variant, grid: Triple) -> Callable[..., Any]:
        from cubek.kernels.gpu.launcher import LoadedKernel

        runner = self._runner(variant, grid)
        return LoadedKernel(self._kernel(variant), grid, runner)

    def prepare(self, problem: GemmProblem, blueprint: Blueprint, geometry: Geometry) -> Launch:
        from cubek.kernels.cuda import current_index, on_device

        index = self.index
        with on_device(index):
            launch_here = super().prepare(problem, blueprint, geometry)

        # Triton launches on the current device, wherever the tensors are.
        def launch(*operands: Any, out: "Tensor | None" = None) -> "Tensor":
            if current_index() == index:
                return launch_here(*operands, out=out)
            with on_device(index):
                return launch_here(*operands, out=out)

        vars(launch).update(vars(launch_here))  # such as the layout that it reads
        BY_ADDRESS.add(launch)
        return launch


class InterpreterDevice(GpuDevice):
    """Computes with Triton's interpreter, on CPU tensors, and compiles nothing."""

    timing = WALL_TIMING

    def __init__(self) -> None:
        super().__init__("interpreter", simulated_h100("interpreter"))

    def build(self, problem: GemmProblem, blueprint: Blueprint) -> Built:
        return Built()

    def package(self, cases: Iterable[Case], left_out: Tell) -> Contents:
        return {}

    def audit(self, launches: Plan) -> None:
        pass

    def load(self, variant: Variant, grid: Triple) -> Callable[..., Any]:
        from cubek.kernels.gpu.simulation import interpret

        return partial(interpret, variant.kernel.load(), grid)


class StandInCard:
    """Replays by calling again, against the wall clock."""

    def activate(self) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def capture(self, work: Callable[[], object]) -> Callable[[], float]:
        def replay_us() -> float:
            start = time.perf_counter()
            work()
            return (time.perf_counter() - start) * 1e6

        return replay_us

    def others_active(self) -> bool:
        return False


class StandInDevice(GpuDevice):
    """Takes a card's whole path, from the real compile to Triton's launcher, on CPU tensors."""

    def __init__(self) -> None:
        super().__init__("stand-in", simulated_h100("stand-in"))

    @property
    def card(self) -> Card:
        return StandInCard()

    def audit(self, launches: Plan) -> None:
        from cubek.kernels.gpu.triton_private import TRITON_GLOBALS

        with TRITON_GLOBALS:
            super().audit(launches)

    def load(self, variant: Variant, grid: Triple) -> Callable[..., Any]:
        from cubek.kernels.gpu.launcher import LoadedKernel
        from cubek.kernels.gpu.simulation import StandInDriver

        driver = StandInDriver(self.hardware)

        def run(*arguments: object) -> None:
            with driver.active():
                runner(*arguments)

        with driver.active():
            runner = self._runner(variant, grid)
            return LoadedKernel(self._kernel(variant), grid, run)
