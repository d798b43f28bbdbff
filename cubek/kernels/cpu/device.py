"""The host's processor as a device."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import psutil

from cubek.core.blueprint import Blueprint
from cubek.core.codec import text_digest
from cubek.core.errors import Refusal
from cubek.core.hardware import Hardware, Origin, cpu_id
from cubek.core.operand import Geometry
from cubek.core.problem import GemmProblem
from cubek.core.routine import routines_of
from cubek.kernels.cpu import native
from cubek.kernels.cpu.compiler import Compiler, Library, find_compiler
from cubek.kernels.cpu.routine import CpuRoutine
from cubek.kernels.device import Case, Device, Tell, build_all
from cubek.kernels.launch import Compiled, Launch
from cubek.lookup.bundle import Contents

# A server core of the 2020s. Estimates need only their proportions.
_CORE_TFLOPS = 0.1
_CORE_GB_PER_S = 10.0

_Loaded = TypeVar("_Loaded")


def probe() -> Hardware:
    """This CPU, with the threads that torch now uses."""
    import torch

    has = torch.cpu.get_capabilities()
    avx512 = all(map(has.get, ("avx512_f", "avx512_bw", "avx512_vl")))
    present = {
        "avx512": avx512,
        "avx512bf16": avx512 and has.get("avx512_bf16"),
        "avx512vnni": avx512 and has.get("avx512_vnni"),
        "avx2": has.get("avx2") and has.get("fma3") and has.get("f16c"),
        "neon": has.get("neon"),
    }
    features = tuple(name for name, flag in present.items() if flag)
    name, threads = str(has.get("cpu_name") or has["architecture"]), torch.get_num_threads()
    l2_bytes = int(has.get("l2_cache_size") or 512 * 1024)
    return Hardware(
        id=cpu_id(name, features, l2_bytes, threads),
        name=name,
        kind="cpu",
        arch=str(has["architecture"]),
        origin=Origin.PROBED,
        features=features,
        workers=threads,
        memory_bytes=psutil.virtual_memory().total,
        l1_bytes=int(has.get("l1d_cache_size") or 32 * 1024),
        l2_bytes=l2_bytes,
        memory_gb_per_s=_CORE_GB_PER_S * threads,
        vector_tflops=_CORE_TFLOPS * threads,
    )


def _compiler() -> Compiler:
    found = find_compiler()
    if isinstance(found, Refusal):
        raise Refusal(found.cause, found.reason)  # a new one: the cached one keeps no traceback
    return found


def _routine(blueprint: Blueprint) -> CpuRoutine[Any, Any]:
    routine: CpuRoutine[Any, Any] = routines_of("cpu")[blueprint.strategy]
    return routine


def library_of(problem: GemmProblem, blueprint: Blueprint) -> Library:
    return _routine(blueprint).library(problem, blueprint)


class CpuDevice(Device):
    name = "cpu"
    lock_name = "cpu"

    def __init__(self, hardware: Hardware | None = None) -> None:
        self.hardware = hardware or probe()

    def compiler(self) -> str | Refusal:
        found = find_compiler()
        return found if isinstance(found, Refusal) else str(found)

    def notes(self) -> list[str]:
        found = find_compiler()
        if isinstance(found, Refusal) or found.openmp:
            return []
        return [
            f"{found.command[0]} cannot build for torch's OpenMP, so our CPU kernels run on one "
            "thread; install gcc with libgomp to use them all"
        ]

    def activate(self) -> None:
        import torch

        torch.set_num_threads(self.hardware.workers)

    def build(self, problem: GemmProblem, blueprint: Blueprint) -> None:
        _compiler().library(library_of(problem, blueprint))

    def build_key(self, problem: GemmProblem, blueprint: Blueprint) -> object:
        return library_of(problem, blueprint)

    def inspect(self, problem: GemmProblem, blueprint: Blueprint) -> Compiled:
        library = library_of(problem, blueprint)
        return Compiled(_compiler().assembly(library), ".s", registers=library.tile.registers)

    def prepare(self, problem: GemmProblem, blueprint: Blueprint, geometry: Geometry) -> Launch:
        from cubek.kernels.cpu.filters import Filters
        from cubek.kernels.cpu.panels import Panels
        from cubek.kernels.layouts import reading

        routine = _routine(blueprint)
        launch = routine.bind(self._load, problem, blueprint, geometry, self.hardware.workers)
        if fields := routine.filters(problem, blueprint):
            return reading(Filters(*fields), launch)
        width = routine.panel(blueprint)
        return reading(Panels(problem.gemm.weight_format, width), launch) if width else launch

    def _load(
        self, library: Library, plan: bytes, problem: GemmProblem, geometry: Geometry
    ) -> Launch:
        from cubek.kernels.cpu import launcher

        if not native.is_loaded():
            self._open(native.LIBRARY, native.load)
        return self._open(library, lambda path: launcher.bind(path, plan, problem, geometry))

    def _open(self, library: Library, load: Callable[[Path], _Loaded]) -> _Loaded:
        if self.binaries:
            key = self._bundle_key(library.name, library.digest)
            try:
                if bundled := self.binaries.find(key):
                    return load(bundled[0])
            except OSError as error:
                self.binaries.reject(key, error)
        return load(_compiler().library(library))

    def code_key(self, problem: GemmProblem, blueprint: Blueprint, geometry: Geometry) -> str:
        return library_of(problem, blueprint).name

    def fingerprint(self, problem: GemmProblem, blueprint: Blueprint) -> str:
        plan = _routine(blueprint).plan(problem, blueprint, problem.geometry, self.hardware.workers)
        return text_digest(library_of(problem, blueprint).digest() + plan.hex())

    def packaging_obstacle(self) -> str | None:
        here, there = probe().arch, self.hardware.arch
        return None if here == there else f"it is {there}, and this machine builds for {here}"

    def package(self, cases: Iterable[Case], left_out: Tell) -> Contents:
        jobs = {native.LIBRARY: ("the launcher", partial(_compiler().library, native.LIBRARY))}
        for problem, blueprint in cases:
            library = library_of(problem, blueprint)
            jobs[library] = str(blueprint), partial(_compiler().library, library)
        return {
            key: {".so": path.read_bytes()}
            for library, path in build_all(jobs, left_out).items()
            for key in (library.name, library.digest())
        }
