"""A device whose candidates do what their names say. Workers unpickle it, so it loads no torch."""

import ctypes
import errno
import os
import subprocess
import time
from dataclasses import replace
from pathlib import Path

from cubek.core.blueprint import Blueprint
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import GIB, Hardware, Origin
from cubek.core.routine import Candidate
from cubek.core.tiling import Size, TilingScheme
from cubek.core.toolchain import Toolchain
from cubek.kernels.device import Device
from cubek.kernels.launch import Built

HARDWARE = Hardware(
    id="planted",
    name="planted",
    kind="cpu",
    arch="none",
    origin=Origin.PROBED,
    features=(),
    workers=1,
    memory_bytes=GIB,
    l2_bytes=2**16,
    memory_gb_per_s=1.0,
    vector_tflops=1.0,
)
TOOLCHAIN = Toolchain(source="1", compiler="planted 1", torch="1", timing="wall")

_ONE = Size(1, 1, 1)
_poisoned = False


def blueprint(name):
    """`x/a` is of strategy x, `a=b` compiles to the same as `b`, and `spills-300` does that."""
    atomic = name.startswith("atomic")
    return Blueprint(
        strategy=name.rpartition("/")[0] or "planted",
        tiling=TilingScheme(_ONE, _ONE, _ONE),
        split_k=2 if atomic else 1,
        atomic=atomic,
        knobs={"name": name},
    )


def name_of(planted):
    return planted.knobs.get("name", planted.strategy)


def hang_with_a_grandchild(pid_file):
    """Hang in C holding the GIL, where neither a Python thread nor a handler can end it."""
    grandchild = subprocess.Popen(["sleep", "600"])
    draft = Path(f"{pid_file}.draft")
    draft.write_text(f"{os.getpid()} {grandchild.pid}")
    draft.replace(pid_file)
    ctypes.PyDLL(None).sleep(600)


class _Routine:
    name = "planted"
    op = "matmul"

    def __init__(self, names):
        self._names = names

    def survey(self, hardware, problem):
        return (Candidate(blueprint(name), 1.0 + rank) for rank, name in enumerate(self._names))

    def force(self, hardware, problem, forced):
        known = name_of(forced) in self._names
        return Candidate(forced, 1.0) if known else Refusal(Cause.BLUEPRINT, "it is gone")


class PlantedDevice(Device):
    """Offers `names` in order, and keeps a journal in `folder` of what each process did."""

    name = "planted"

    def __init__(self, names=(), folder=None, *, toolchain=TOOLCHAIN, lock_name=None, **hardware):
        self.names, self.folder, self.lock_name = tuple(names), folder, lock_name
        self.hardware = replace(HARDWARE, **hardware)
        self._toolchain = toolchain

    def routines(self):
        return [_Routine(self.names)]

    def source_files(self):
        return []

    def compiler(self):
        return self._toolchain.compiler

    def toolchain(self):
        return self._toolchain

    def activate(self):
        import torch

        torch.set_num_threads(1)

    def inspect(self, problem, planted):
        raise NotImplementedError

    def _record(self, event, name):
        if self.folder:
            with (self.folder / "journal").open("a") as journal:
                journal.write(f"{event} {name} {os.getpid()}\n")

    def journal(self):
        """(event, name, process) in the order that they happened."""
        return [tuple(line.split()) for line in (self.folder / "journal").read_text().splitlines()]

    def build(self, problem, planted):
        match name := name_of(planted):
            case "aborts-compiler":
                os.abort()
            case "hangs-compiler":
                hang_with_a_grandchild(self.folder / name)
            case "does-not-compile":
                raise SyntaxError("expected a semicolon")
            case "does-not-fit":
                raise Refusal(Cause.SHARED_MEMORY, "it needs too much shared memory")
            case "finds-disk-full":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            case "finds-cache-read-only":
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            case "finds-a-file-for-a-cache":
                raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
            case "assembler-finds-disk-full":
                raise RuntimeError(f"ptxas fatal: {os.strerror(errno.ENOSPC)}")
            case "assembler-finds-quota-spent":
                raise RuntimeError(f"ld: final link failed: {os.strerror(errno.EDQUOT)}")
        self._record("built", name)
        return self.built(planted)

    def built(self, planted):
        name = name_of(planted)
        return Built(name.rpartition("=")[2], int(name.partition("spills-")[2] or 0))

    def prepare(self, problem, planted, geometry):
        import torch

        name = name_of(planted)
        again = self.folder and any(entry[:2] == ("prepared", name) for entry in self.journal())
        self._record("prepared", name)

        def launch(a, b, *, out=None):
            global _poisoned
            _poisoned |= name == "poisons-process"
            if _poisoned:
                raise RuntimeError("an illegal memory access was encountered")
            if name == "segfaults" or (name == "fails-in-race" and again):
                ctypes.string_at(0)
            if name == "hangs-running":
                hang_with_a_grandchild(self.folder / name)
            if name == "fast-and-wrong":
                return a.new_zeros(geometry.out_shape) if out is None else out.zero_()
            if name.startswith("slow"):
                time.sleep(0.002)
            return torch.matmul(a, b, out=out)

        return launch
