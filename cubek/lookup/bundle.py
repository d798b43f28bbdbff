"""A bundle: a folder that holds a table and the machine code that serves it.

Reading one runs nothing. A back end loads a binary when a call needs it, and only if it is whole.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cubek.core.codec import decode
from cubek.core.errors import InputError
from cubek.core.hardware import Hardware
from cubek.core.result import Result
from cubek.lookup.document import check_format
from cubek.lookup.table import Table

FORMAT = "cubek-bundle"
VERSION = 1

MANIFEST = "bundle.json"
TABLE = "table.json"
BINARIES = "binaries"

_FILE_NAME = re.compile(r"[0-9a-f]{64}\.[a-z]{1,8}")


def file_name(content: bytes, suffix: str) -> str:
    """A binary is named by its hash, so a new bundle never overwrites what an old one loads."""
    return hashlib.sha256(content).hexdigest() + suffix


@dataclass(frozen=True)
class Build:
    """What was compiled for one device, and from what."""

    source: str
    compiler: str
    files: dict[str, tuple[str, ...]]  # under keys that the device's back end makes

    def __post_init__(self) -> None:
        for key, names in self.files.items():
            if not (names and all(map(_FILE_NAME.fullmatch, names))):
                raise InputError(f"{key!r} does not list files that are named by their hashes")


@dataclass(frozen=True)
class Manifest:
    format: str
    version: int
    builds: dict[str, Build]  # by device id

    @classmethod
    def from_json(cls, data: Any) -> "Manifest":
        check_format(data, FORMAT, VERSION, "bundle")
        return decode(cls, data)

    @property
    def file_names(self) -> set[str]:
        listed = (names for build in self.builds.values() for names in build.files.values())
        return {name for names in listed for name in names}


class Binaries:
    """One device's files in a bundle on disk."""

    def __init__(self, folder: Path, build: Build) -> None:
        self.build = build
        self.fault: str | None = None  # about the latest file that could not be used
        self._folder = folder
        self._found: dict[str, tuple[Path, ...]] = {}

    def find(self, key: str) -> tuple[Path, ...]:
        """The files under `key`; none if it is absent, or if any of them is not as written."""
        if key not in self._found and key in self.build.files:
            paths = tuple(self._folder / name for name in self.build.files[key])
            self._found[key] = paths if all(map(self._is_whole, paths)) else ()
        return self._found.get(key, ())

    def damage(self) -> str | None:
        """What is wrong with the first file that is not as written."""
        return None if all(map(self.find, self.build.files)) else self.fault

    def reject(self, key: str, error: Exception) -> None:
        """For whole files that this machine cannot load, as with an older C library."""
        self._found[key] = ()
        self.fault = f"a binary in {self._folder} does not load here ({error})"

    def _is_whole(self, path: Path) -> bool:
        try:
            if file_name(path.read_bytes(), path.suffix) == path.name:
                return True
            self.fault = f"{path} is damaged"
        except OSError as error:
            self.fault = f"cannot read {path}: {error.strerror}"
        return False


class Bundle(Table):
    """A table that knows where its binaries are."""

    def __init__(
        self,
        devices: Iterable[Hardware],
        entries: Iterable[Result],
        binaries: Mapping[str, Binaries],
    ) -> None:
        super().__init__(devices, entries)
        self.binaries = binaries


def binaries_of(table: Table, device: str) -> Binaries | None:
    return table.binaries.get(device) if isinstance(table, Bundle) else None
