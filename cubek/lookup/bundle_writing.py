"""Writing a bundle in place of an older one, without touching anything else."""

import json
import re
import secrets
import shutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from cubek.core.codec import encode
from cubek.core.errors import CubekError, InputError
from cubek.core.files import replacing
from cubek.lookup import bundle, document
from cubek.lookup.bundle import BINARIES, MANIFEST, TABLE, Build, Manifest, file_name
from cubek.lookup.table import Table
from cubek.lookup.writing import export

Contents = dict[str, dict[str, bytes]]  # by key, then by file suffix


@dataclass(frozen=True)
class Package:
    """A `Build` whose files are still in memory."""

    source: str
    compiler: str
    contents: Contents


def _begins_as(file: Path, format_name: str) -> bool:
    """Only the beginning counts, so that a file of ours that was cut short can be replaced."""
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        return bool(re.match(rb'\s*\{\s*"format":\s*"%b"' % format_name.encode(), opened.read(200)))


def is_bundle(path: Path) -> bool:
    return _begins_as(path / MANIFEST, bundle.FORMAT)


def check_outside_bundles(file: Path) -> None:
    """A bundle's table must not part from its binaries."""
    with suppress(OSError):
        if file.name == TABLE and is_bundle(file.parent):
            raise InputError(
                f"{file} is part of a bundle; write the table elsewhere, then run `cubek-tune "
                f"export --compiled {file.parent} --from` that table"
            )


def check_place(path: Path) -> None:
    """Raises unless a bundle can be written at `path` at no cost to anyone else's files."""
    try:
        if path.is_dir():
            taken = [path / name for name in (MANIFEST, TABLE) if (path / name).exists()]
            # One that lost its manifest on the way is still ours to write again.
            remains = taken == [path / TABLE] and (path / BINARIES).is_dir()
            ours = is_bundle(path) or (remains and _begins_as(path / TABLE, document.FORMAT))
            foreign = taken[0] if taken and not ours else None
            if (path / BINARIES).exists() and not (path / BINARIES).is_dir():
                foreign = path / BINARIES
        elif path.suffix.lower() in (".py", ".csv"):
            raise InputError(f"a bundle is a folder, not a {path.suffix} file; give another name")
        elif not path.resolve().parent.is_dir():
            raise InputError(f"cannot write {path}; name a place in a folder that exists")
        else:
            foreign = path if path.exists() and not _begins_as(path, document.FORMAT) else None
    except (OSError, RuntimeError) as error:  # the second is a loop of links
        raise InputError(f"cannot write {path}: {error}; choose another place") from None
    if foreign:
        raise InputError(
            f"{foreign} is in the way and is no part of a bundle; move it, or choose another place"
        )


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
            with replacing(binaries / name) as draft:
                draft.write_bytes(content)
        with replacing(folder / TABLE) as new_table, replacing(folder / MANIFEST) as new_manifest:
            export(table, new_table)
            new_manifest.write_text(json.dumps(encode(manifest), indent=2) + "\n", encoding="utf-8")
        undo.pop_all()
    for name in older - files.keys():
        with suppress(OSError):  # the new bundle is complete, and a leftover harms nothing
            (binaries / name).unlink()
