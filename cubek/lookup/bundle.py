"""A bundle: a folder that holds a table and the machine code that serves it.

Reading one runs nothing. A back end loads a binary when a call needs it, and only if it is whole.
"""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cubek.core.codec import decode, encode
from cubek.core.errors import CubekError, InputError
from cubek.core.files import INTERNAL, check_output, replacing
from cubek.core.hardware import Hardware
from cubek.core.result import Result
from cubek.lookup.document import JSON_TABLE, as_text, check_format, json_kind
from cubek.lookup.table import Table

FORMAT = "cubek-bundle"
VERSION = 1

MANIFEST = "bundle.json"
TABLE = "table.json"
BINARIES = "binaries"
BUNDLE_MANIFEST = json_kind("a bundle's manifest", FORMAT)

_FILE_NAME = re.compile(r"[0-9a-f]{64}\.[a-z]{1,8}")

Contents = dict[str, dict[str, bytes]]  # by key, then by file suffix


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


@dataclass(frozen=True)
class Package:
    """A `Build` whose files are still in memory."""

    source: str
    compiler: str
    contents: Contents


def check_place(path: Path) -> None:
    """Raises unless a bundle can be written at `path` at no cost to anyone else's files."""
    if not os.path.isdir(path):  # noqa: PTH112  (`is_dir` raises on a name that is too long)
        if path.suffix.lower() in (".py", ".csv"):
            raise InputError(f"a bundle is a folder, not a {path.suffix} file; give another name")
        check_output(path, JSON_TABLE)
        return
    check_output(path / MANIFEST, BUNDLE_MANIFEST)
    check_output(path / TABLE, JSON_TABLE)
    if (binaries := path / BINARIES).exists() and not binaries.is_dir():
        raise InputError(f"{binaries} is in the way of a folder; move it, or choose another name")


def write_bundle(table: Table, packages: Mapping[str, Package], path: Path) -> None:
    """On failure, what was at `path` is untouched."""
    check_place(path)
    files: dict[str, bytes] = {}

    def named(suffix: str, content: bytes) -> str:
        files[name := file_name(content, suffix)] = content
        return name

    builds = {
        device: Build(
            package.source,
            package.compiler,
            {key: tuple(map(named, each, each.values())) for key, each in package.contents.items()},
        )
        for device, package in packages.items()
    }
    manifest, place = Manifest(FORMAT, VERSION, builds), path.resolve()
    try:
        (_update if place.is_dir() else _create)(place, table, manifest, files)
    except (OSError, CubekError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise CubekError(
            f"cannot write {path}: {getattr(cause, 'strerror', cause)}; it is unchanged. Make room "
            "or choose another place, and export again"
        ) from None


def _create(place: Path, table: Table, manifest: Manifest, files: dict[str, bytes]) -> None:
    """A plain table may be at `place`, and a folder cannot be renamed over a file."""
    draft, aside = (place.with_name(f".{secrets.token_hex(6)}") for _ in range(2))
    draft.mkdir()
    with ExitStack() as undo:
        undo.callback(shutil.rmtree, draft, ignore_errors=True)
        _update(draft, table, manifest, files)
        if place.exists():
            place.rename(aside)
            undo.callback(aside.rename, place)
        draft.rename(place)
        undo.pop_all()
    aside.unlink(missing_ok=True)


def _update(folder: Path, table: Table, manifest: Manifest, files: dict[str, bytes]) -> None:
    """New binaries join the old, the manifest and the table switch, and then the old ones go."""
    binaries, older = folder / BINARIES, set()
    with suppress(OSError, ValueError, RecursionError):  # no list, so nothing is known to be ours
        older = Manifest.from_json(json.loads((folder / MANIFEST).read_bytes())).file_names
    with ExitStack() as undo:
        if not binaries.exists():
            binaries.mkdir()
            undo.callback(binaries.rmdir)
        for name, content in files.items():
            if not (binaries / name).exists():
                undo.callback((binaries / name).unlink, missing_ok=True)
            with replacing(binaries / name, INTERNAL) as draft:  # named by its hash
                draft.write_bytes(content)
        with (
            replacing(folder / TABLE, JSON_TABLE) as new_table,
            replacing(folder / MANIFEST, BUNDLE_MANIFEST) as new_manifest,
        ):
            new_table.write_text(as_text(table.to_json()), encoding="utf-8")
            new_manifest.write_text(json.dumps(encode(manifest), indent=2) + "\n", encoding="utf-8")
        undo.pop_all()
    for name in older - files.keys():
        with suppress(OSError):  # the new bundle is complete, and a leftover harms nothing
            (binaries / name).unlink()
