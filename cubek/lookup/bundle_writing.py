"""Writing a bundle in place of an older one, without touching anything else."""

import json
import os
import secrets
import shutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from cubek.core.codec import encode
from cubek.core.errors import CubekError, InputError
from cubek.core.files import INTERNAL, check_output, replacing
from cubek.lookup import bundle
from cubek.lookup.bundle import BINARIES, MANIFEST, TABLE, Build, Manifest, file_name
from cubek.lookup.table import Table
from cubek.lookup.writing import BUNDLE_MANIFEST, JSON_TABLE, export

Contents = dict[str, dict[str, bytes]]  # by key, then by file suffix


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
    manifest, place = Manifest(bundle.FORMAT, bundle.VERSION, builds), path.resolve()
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
            export(table, new_table)
            new_manifest.write_text(json.dumps(encode(manifest), indent=2) + "\n", encoding="utf-8")
        undo.pop_all()
    for name in older - files.keys():
        with suppress(OSError):  # the new bundle is complete, and a leftover harms nothing
            (binaries / name).unlink()
