"""The C modules through which Triton loads and launches kernels, built ahead of time.

Triton compiles them at first use: 3.6 one for the driver and one for each signature, later
releases one in all. It has no hook that avoids its cache on disk, so the function that a back end
calls to compile one is replaced for as long as we need it.
"""

import hashlib
import subprocess
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from cubek.lookup.bundle import Binaries

# Triton's package for each back end, and the prefix of its classes.
_BACKENDS = {"cuda": ("nvidia", "Cuda"), "hip": ("amd", "HIP")}
_COMPILERS = ("compile_module_from_src", "compile_module_from_file")
_PATCHING = threading.RLock()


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
        digest = hashlib.sha256(self.source.encode()).hexdigest()[:16]
        return f"{self.name} {digest} {sysconfig.get_config_var('EXT_SUFFIX')}"

    def build(self) -> bytes:
        """It links to an empty library of the driver's name, so no driver need be installed."""
        from triton.runtime.build import _build

        with tempfile.TemporaryDirectory() as folder:

            def compiled(name: str, source: str, flags: list[str]) -> str:
                (file := Path(folder, f"{name}.c")).write_text(source)
                try:
                    return str(_build(name, str(file), folder, [], [*self.include_dirs], [], flags))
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


class _Requested(Exception):
    """Stops Triton once it has said what it would compile."""


def _driver_module(backend: str) -> Any:
    return import_module(f"triton.backends.{_BACKENDS[backend][0]}.driver")


@contextmanager
def _compiling_with(backend: str, replacement: Callable[..., ModuleType]) -> Iterator[None]:
    """`replacement` is given Triton's own function, and then that function's arguments."""
    driver = _driver_module(backend)
    with _PATCHING, ExitStack() as undo:
        for name in _COMPILERS:
            if original := getattr(driver, name, None):
                undo.enter_context(patch.object(driver, name, partial(replacement, original)))
        yield


def needed_by(backend: str, kernels: Iterable[Any]) -> set[HostModule]:
    """What Triton would compile in order to launch these compiled kernels on a card."""
    driver, prefix, modules = _driver_module(backend), _BACKENDS[backend][1], set()

    def note(_: object, **arguments: Any) -> ModuleType:
        modules.add(HostModule.requested(arguments))
        raise _Requested

    # Not through its constructor, which would keep this half-made object as the only instance.
    steps = [object.__new__(getattr(driver, f"{prefix}Utils")).__init__]
    if hasattr(driver, "make_launcher"):
        launcher = getattr(driver, f"{prefix}Launcher")
        steps += [partial(launcher, kernel.src, kernel.metadata) for kernel in kernels]
    with _compiling_with(backend, note), patch.object(driver, "library_dirs", list, create=True):
        for step in steps:
            with suppress(_Requested):
                step()
    return modules


@contextmanager
def taken_from(binaries: Binaries, backend: str) -> Iterator[None]:
    """Triton gets the bundle's modules, and compiles only those that it lacks."""

    def provide(compile_module: Callable[..., ModuleType], **arguments: Any) -> ModuleType:
        wanted = HostModule.requested(arguments)
        if bundled := binaries.find(wanted.key):
            try:
                return wanted.load(bundled[0])
            except ImportError as error:
                binaries.reject(wanted.key, error)
        return compile_module(**arguments)

    with _compiling_with(backend, provide):
        yield
