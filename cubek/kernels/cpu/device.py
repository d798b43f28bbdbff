"""The host's processor as a device."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from cubek.core.blueprint import Blueprint
from cubek.core.codec import text_digest
from cubek.core.errors import Refusal
from cubek.core.hardware import Hardware, Origin, cpu_id
from cubek.core.operand import Geometry
from cubek.core.problem import GemmProblem
from cubek.core.routine import Routine
from cubek.kernels.cpu import plans
from cubek.kernels.cpu.compiler import Compiler, find_compiler, library_digest
from cubek.kernels.cpu.isa import Tile
from cubek.kernels.cpu.routine import CPU_ROUTINES
from cubek.kernels.device import Device
from cubek.kernels.launch import Compiled, Launch
from cubek.kernels.packaging import Case, Tell, build_all
from cubek.lookup.bundle import Contents

# A server core of the 2020s. Estimates need only their proportions.
_CORE_TFLOPS = 0.1
_CORE_GB_PER_S = 10.0

_SOURCE_SUFFIXES = (".c", ".h", ".py")


def probe() -> Hardware:
    """This CPU, with the threads that torch now uses."""
    import torch

    has = torch.cpu.get_capabilities()
    present = {
        "avx512": has.get("avx512_f"),
        "avx2": has.get("avx2") and has.get("fma3"),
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


def _library_key(tile: Tile, fused: bool) -> str:
    defines = (f"{name}={value:d}" for name, value in sorted(tile.defines.items()))
    return " ".join([tile.template, tile.isa.name, *defines, f"FUSED={fused:d}"])


class CpuDevice(Device):
    name = "cpu"
    lock_name = "cpu"

    def __init__(self, hardware: Hardware | None = None) -> None:
        self.hardware = hardware or probe()

    def routines(self) -> Sequence[Routine[Any, Any]]:
        return CPU_ROUTINES

    def source_files(self) -> Iterable[Path]:
        return (path for path in Path(__file__).parent.iterdir() if path.suffix in _SOURCE_SUFFIXES)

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
        _compiler().library(plans.tile_of(blueprint), problem.is_fused)

    def build_key(self, problem: GemmProblem, blueprint: Blueprint) -> object:
        return plans.tile_of(blueprint), problem.is_fused

    def inspect(self, problem: GemmProblem, blueprint: Blueprint) -> Compiled:
        tile = plans.tile_of(blueprint)
        assembly = _compiler().assembly(tile, problem.is_fused)
        return Compiled(assembly, ".s", registers=tile.registers)

    def prepare(self, problem: GemmProblem, blueprint: Blueprint, geometry: Geometry) -> Launch:
        from cubek.kernels.cpu import launcher

        plan = plans.describe(problem, blueprint, geometry, self.hardware.workers)
        tile, fused = plans.tile_of(blueprint), problem.is_fused
        if self.binaries:
            key = self._bundle_key(_library_key(tile, fused), partial(library_digest, tile, fused))
            try:
                if bundled := self.binaries.find(key):
                    return launcher.bind(bundled[0], plan, problem, geometry)
            except OSError as error:
                self.binaries.reject(key, error)
        return launcher.bind(_compiler().library(tile, fused), plan, problem, geometry)

    def code_key(self, problem: GemmProblem, blueprint: Blueprint, geometry: Geometry) -> str:
        return _library_key(plans.tile_of(blueprint), problem.is_fused)

    def fingerprint(self, problem: GemmProblem, blueprint: Blueprint) -> str:
        plan = plans.describe(problem, blueprint, problem.geometry, self.hardware.workers)
        return text_digest(library_digest(plans.tile_of(blueprint), problem.is_fused) + plan.hex())

    def packaging_obstacle(self) -> str | None:
        here, there = probe().arch, self.hardware.arch
        return None if here == there else f"it is {there}, and this machine builds for {here}"

    def package(self, cases: Iterable[Case], left_out: Tell) -> Contents:
        jobs = {}
        for problem, blueprint in cases:
            build = plans.tile_of(blueprint), problem.is_fused
            jobs[build] = str(blueprint), partial(_compiler().library, *build)
        return {
            key: {".so": path.read_bytes()}
            for build, path in build_all(jobs, left_out).items()
            for key in (_library_key(*build), library_digest(*build))
        }
