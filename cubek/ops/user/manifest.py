"""A captured call's files. Only the manifest is data; the others are read by workers alone."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from cubek.core.codec import decode, digest
from cubek.core.errors import InputError
from cubek.core.routine import Candidate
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


def find_call(places: Iterable[Path], problem: KernelProblem) -> tuple[Path, Manifest]:
    """Its folder and manifest, from the last of `places` that has it."""
    places = list(places)
    for place in reversed(places):
        if (file := place / folder_name(problem) / MANIFEST).is_file():
            try:
                manifest = _read(file, file.stat().st_mtime_ns)
                if manifest.problem != problem or not manifest.configs:
                    raise InputError(f"it does not describe {problem}")
            except (OSError, ValueError, RecursionError) as error:
                raise InputError(f"cannot read {file}: {error}; {_CAPTURE_AGAIN}") from None
            return file.parent, manifest
    where = " or ".join(map(str, places)) or "a folder beside its sweep file"
    raise InputError(
        f"{problem}: its captured call is not in {where}; copy that folder with the sweep "
        f"file, or {_CAPTURE_AGAIN}"
    )
