"""A captured call's files. Only the manifest is data; the others are read by workers alone."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

from cubek.core.blueprint import Blueprint
from cubek.core.codec import decode, digest
from cubek.core.errors import Cause, InputError, Refusal
from cubek.core.routine import Candidate, Offer
from cubek.kernels.device import Device
from cubek.ops.user.problem import KernelProblem

VERSION = 1
MANIFEST = "call.json"
CODE = "code.pickle"
ARGUMENTS = "arguments.pickle"

_CAPTURE_AGAIN = "capture the program again with `cubek-tune capture`"


@dataclass(frozen=True)
class View:
    """One tensor among the arguments. Those that share a storage overlap as they did."""

    name: str
    storage: int
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Storage:
    size_bytes: int
    misalignment: int  # of its address, in bytes


@dataclass(frozen=True)
class Address:
    """An element of a table of addresses. Each copy of the call points it at its own tensors."""

    storage: int
    element: int
    target: int  # a storage
    offset_bytes: int


@dataclass(frozen=True, kw_only=True)
class Manifest:
    version: int = VERSION
    problem: KernelProblem
    source: str  # a digest of the kernel, its configs and its reference
    python: str  # pickled functions run only on the version that wrote them
    configs: tuple[Candidate, ...]  # the default first, then by estimate
    views: tuple[View, ...]
    storages: tuple[Storage, ...]
    has_contents: bool  # otherwise `make_inputs` fills the tensors
    addresses: tuple[Address, ...] = ()

    @property
    def size_bytes(self) -> int:
        return sum(storage.size_bytes for storage in self.storages)


def folder_name(problem: KernelProblem) -> str:
    return f"kernel-{digest(problem)}"


def contents_name(storage: int) -> str:
    return f"storage-{storage}.bin"


@lru_cache(maxsize=256)
def _read(file: Path, changed_ns: int) -> Manifest:
    data = json.loads(file.read_bytes())
    if isinstance(data, dict) and data.get("version") != VERSION:
        raise InputError(f"this release reads version {VERSION}")
    return decode(Manifest, data)


@dataclass(frozen=True)
class Recording:
    folder: Path
    manifest: Manifest

    @classmethod
    def find(cls, places: Iterable[Path], problem: KernelProblem) -> Self:
        """From the last of `places` that has it."""
        places = list(places)
        for place in reversed(places):
            if (file := place / folder_name(problem) / MANIFEST).is_file():
                try:
                    manifest = _read(file, file.stat().st_mtime_ns)
                    if manifest.problem != problem or not manifest.configs:
                        raise InputError(f"it does not describe {problem}")
                except (OSError, ValueError, RecursionError) as error:
                    raise InputError(f"cannot read {file}: {error}; {_CAPTURE_AGAIN}") from None
                return cls(file.parent, manifest)
        where = " or ".join(map(str, places)) or "a folder beside its sweep file"
        raise InputError(
            f"{problem}: its captured call is not in {where}; copy that folder with the sweep "
            f"file, or {_CAPTURE_AGAIN}"
        )

    @property
    def source(self) -> str:
        return self.manifest.source

    def build(self, device: Device, blueprint: Blueprint) -> None:
        from cubek.ops.user.replay import Replay  # it imports Triton

        if device.card:  # the interpreter compiles nothing
            Replay(device, self.manifest.problem).compile(blueprint)

    def offer(self) -> Offer:
        """Every config but the default, which races as the vendor does."""
        if rivals := self.manifest.configs[1:]:
            return Offer(rivals, ())
        alone = Refusal(Cause.DECLINED, f"{self.manifest.problem} has only one config")
        return Offer((), ((self.manifest.configs[0].blueprint.strategy, alone),))

    def appraise(self, blueprint: Blueprint) -> Candidate | Refusal:
        listed = (each for each in self.manifest.configs if each.blueprint == blueprint)
        return next(listed, Refusal(Cause.BLUEPRINT, "it is not among this call's configs"))


def on_device(device: Device, problem: KernelProblem) -> Recording:
    if device.hardware.kind != "gpu":
        raise InputError(
            f"{problem} is a Triton kernel; sweep it on a GPU, or with --device interpreter"
        )
    return Recording.find(device.recordings, problem)
