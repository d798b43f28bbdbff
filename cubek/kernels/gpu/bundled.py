"""Compiled kernels on their way into a bundle, and out of it with no compile and no cache."""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from triton.compiler import CompiledKernel

from cubek.core.codec import digest
from cubek.core.hardware import Hardware
from cubek.kernels.gpu import host_modules
from cubek.kernels.gpu.compiler import compile_variant, refuse_traps, source_of, target
from cubek.kernels.gpu.front_end import variant_digest
from cubek.kernels.gpu.planning.kernel import GpuKernel
from cubek.kernels.gpu.signature import plan_launches
from cubek.kernels.gpu.steps import Variant
from cubek.kernels.packaging import Case, Tell, build_all
from cubek.lookup.bundle import Contents

_BINARY_SUFFIXES = {"cuda": ".cubin", "hip": ".hsaco"}


def variant_key(variant: Variant) -> str:
    return f"{variant.kernel} {digest(variant)}"


def unpack(variant: Variant, files: tuple[Path, ...]) -> Any:
    """Triton's CompiledKernel, from its metadata and its binary. It has no listings."""
    return CompiledKernel(source_of(variant), {file.name: file for file in files}, files[0].stem)


def package(hardware: Hardware, cases: Iterable[Case], left_out: Tell) -> Contents:
    jobs = {}
    for problem, blueprint in cases:
        launches = plan_launches(hardware, problem, blueprint, problem.geometry)
        for step in launches.steps:
            if step.variant not in jobs:
                promised = launches.kernel if step is launches.multiply else None
                job = partial(_audited, hardware, step.variant, promised)
                jobs[step.variant] = f"{blueprint} for {problem}", job
    kernels, backend = build_all(jobs, left_out), target(hardware).backend
    contents = {
        key: {
            _BINARY_SUFFIXES[backend]: kernel.kernel,
            ".json": json.dumps(kernel.metadata._asdict(), default=vars).encode(),
        }
        for variant, kernel in kernels.items()
        for key in (variant_key(variant), variant_digest(hardware, variant))
    }
    return contents | _launchers(backend, kernels.values(), left_out)


def _audited(hardware: Hardware, variant: Variant, promised: GpuKernel | None) -> Any:
    """A server has no listing to audit, so only what passes here goes into the bundle."""
    compiled = compile_variant(hardware, variant)
    if promised:
        refuse_traps(promised, compiled)
    return compiled


def _launchers(backend: str, kernels: Iterable[Any], left_out: Tell) -> Contents:
    try:
        modules = sorted(host_modules.needed_by(backend, kernels), key=lambda module: module.key)
    except Exception as error:  # AMD's need its runtime installed, and all of this is private
        left_out(f"Triton's launchers: {error}")
        return {}
    jobs = {module.key: (f"Triton's {module.name}", module.build) for module in modules}
    return {key: {".so": built} for key, built in build_all(jobs, left_out).items()}
