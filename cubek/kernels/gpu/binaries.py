"""Compiled kernels on their way into a bundle, and out of it with no compile and no cache.

So go the C modules through which Triton loads and launches them, which it would compile at first
use: 3.6 one for the driver and one for each signature, later releases one in all.
"""

import json
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from importlib import util
from pathlib import Path
from types import ModuleType
from typing import Any

from cubek.core.codec import text_digest
from cubek.core.hardware import Hardware
from cubek.kernels.device import Case, Tell, build_all
from cubek.kernels.gpu import triton_private
from cubek.kernels.gpu.compiler import compile_variant, refuse_traps, target, variant_digest
from cubek.kernels.gpu.launches import Variant, plan_launches
from cubek.kernels.gpu.planning.kernel import GpuKernel
from cubek.lookup.bundle import Binaries, Contents

_BINARY_SUFFIXES = {"cuda": ".cubin", "hip": ".hsaco"}


@dataclass(frozen=True)
class HostModule:
    name: str
    source: str
    include_dirs: tuple[str, ...]
    libraries: tuple[str, ...]

    @classmethod
    def requested(cls, arguments: dict[str, Any]) -> "HostModule":
        source = arguments.get("src") or Path(arguments["src_path"]).read_text()
        lists = (tuple(arguments.get(name) or ()) for name in ("include_dirs", "libraries"))
        return cls(arguments["name"], source, *lists)

    @property
    def key(self) -> str:
        """The suffix names the Python release and the processor."""
        return f"{self.name} {text_digest(self.source)} {sysconfig.get_config_var('EXT_SUFFIX')}"

    def build(self) -> bytes:
        """It links to an empty library of the driver's name, so no driver need be installed."""
        with tempfile.TemporaryDirectory() as folder:

            def compiled(name: str, source: str, flags: list[str]) -> str:
                (file := Path(folder, f"{name}.c")).write_text(source)
                try:
                    return triton_private.build_module(name, file, self.include_dirs, flags)
                except (subprocess.CalledProcessError, FileNotFoundError, PermissionError):
                    raise RuntimeError("it takes a working C compiler and Python.h") from None

            drivers = [compiled(name, "", [f"-Wl,-soname,{name}"]) for name in self.libraries]
            flags = ["-Wl,--no-as-needed", *drivers]
            return Path(compiled(self.name, self.source, flags)).read_bytes()

    def load(self, path: Path) -> ModuleType:
        spec = util.spec_from_file_location(self.name, path)
        assert spec and spec.loader
        module = util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def package(hardware: Hardware, cases: Iterable[Case], left_out: Tell) -> Contents:
    jobs = {}
    for problem, blueprint in cases:
        launches = plan_launches(hardware, problem, blueprint, problem.geometry)
        promised = {step.variant: kernel for kernel, step in launches.products}
        for step in launches.steps:
            if step.variant not in jobs:
                job = partial(_audited, hardware, step.variant, promised.get(step.variant))
                jobs[step.variant] = f"{blueprint} for {problem}", job
    kernels, backend = build_all(jobs, left_out), target(hardware).backend
    contents = {
        key: {
            _BINARY_SUFFIXES[backend]: kernel.kernel,
            ".json": json.dumps(kernel.metadata._asdict(), default=vars).encode(),
        }
        for variant, kernel in kernels.items()
        for key in (variant.name, variant_digest(hardware, variant))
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
        requested = map(HostModule.requested, triton_private.requested_modules(backend, kernels))
        modules = sorted(requested, key=lambda module: module.key)
    except Exception as error:  # AMD's need its runtime installed, and all of this is private
        left_out(f"Triton's launchers: {error}")
        return {}
    jobs = {module.key: (f"Triton's {module.name}", module.build) for module in modules}
    return {key: {".so": built} for key, built in build_all(jobs, left_out).items()}


def taken_from(binaries: Binaries, backend: str) -> AbstractContextManager[Any]:
    """Triton gets the bundle's modules, and compiles only those that it lacks."""

    def provide(compile_module: Callable[..., ModuleType], **arguments: Any) -> ModuleType:
        wanted = HostModule.requested(arguments)
        if bundled := binaries.find(wanted.key):
            try:
                return wanted.load(bundled[0])
            except ImportError as error:
                binaries.reject(wanted.key, error)
        return compile_module(**arguments)

    return triton_private.compiling_with(backend, provide)
