"""Loading a table from a file or a bundle, as data."""

import ast
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from cubek.core.collector import collector_paused
from cubek.core.errors import InputError
from cubek.lookup import bundle, document
from cubek.lookup.document import NewerTableError
from cubek.lookup.table import Table

_SQLITE_HEADER = b"SQLite format 3\0"
_UNPARSABLE = (ValueError, SyntaxError, TypeError, OverflowError, RecursionError)

_ASSIGNMENT = re.compile(rb"^table\s*=\s*[\w.]+\(", re.MULTILINE)
# Where Python's literals are not JSON: strings, constants, comments and trailing commas.
_NOT_JSON = re.compile(
    rb"""'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+"|True|False|None"""
    rb"|#.*|,(?=(?:\s|#.*+)*+[\]})])"
)


@lru_cache(4096)
def _as_json(token: bytes) -> bytes:
    return b"" if token[0] in b"#," else json.dumps(ast.literal_eval(token.decode())).encode()


def _module_data(source: bytes) -> Any:
    """The literal in an exported module, with none of it run. Its syntax tree would be too big."""
    if not (assignment := _ASSIGNMENT.search(source)):
        raise InputError("it assigns no `table`")
    converted, done = bytearray(), assignment.end()
    for token in _NOT_JSON.finditer(source, done):
        converted += source[done : token.start()] + _as_json(token[0])
        done = token.end()
    text = (converted + source[done:]).decode().lstrip()
    del converted
    data, end = json.JSONDecoder().raw_decode(text)
    if not text[end:].lstrip().startswith(")"):
        raise InputError("its `table` is not one literal")
    return data


def is_database(file: Path) -> bool:
    with suppress(OSError):
        if file.is_file():  # a pipe could be read only once
            with file.open("rb") as opened:
                return opened.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
    return False


@contextmanager
def _reading(file: Path, what: str, command: str) -> Iterator[None]:
    try:
        with collector_paused():
            yield
    except OSError as error:
        raise InputError(
            f"cannot read {file}: {error.strerror}; write {what} with `{command}`"
        ) from None
    except NewerTableError as error:
        raise InputError(f"{file}: {error}") from None
    except _UNPARSABLE as error:
        raise InputError(
            f"{file} is damaged, or is not {what} ({error}); write it again with `{command}`"
        ) from None


def _load_bundle(folder: Path) -> bundle.Bundle:
    command = "cubek-tune export --compiled"
    with _reading(file := folder / bundle.MANIFEST, "a bundle", command):
        manifest = bundle.Manifest.from_json(json.loads(file.read_bytes()))
    # Binaries are read later, when the working directory or a link may have changed.
    files = folder.resolve() / bundle.BINARIES
    binaries = {device: bundle.Binaries(files, build) for device, build in manifest.builds.items()}
    with _reading(file := folder / bundle.TABLE, "a table", command):
        return bundle.Bundle(*document.parse(json.loads(file.read_bytes())), binaries)


def load(path: str | os.PathLike[str]) -> Table:
    """The table that `cubek-tune export` wrote to a `.json` or `.py` file, or to a bundle."""
    file = Path(path)
    with _reading(file, "a table", "cubek-tune export"):
        is_folder, has_manifest = file.is_dir(), (file / bundle.MANIFEST).exists()
    if has_manifest:
        return _load_bundle(file)
    if is_folder:
        raise InputError(
            f"cannot read {file}: it is a folder with no {bundle.MANIFEST}; copy all of the "
            "bundle, or write a table with `cubek-tune export`"
        )
    suffix = file.suffix.lower()
    if suffix == ".csv":
        raise InputError(f"{file} is a report, not a table; export to .json and load that")
    if is_database(file):
        raise InputError(
            f"{file} is a store, not a table; pass it to `cubek.use` or --db, or export it first"
        )
    with _reading(file, "a table", "cubek-tune export"):
        text = file.read_bytes()
        data = _module_data(text) if suffix == ".py" else json.loads(text)
        if not (isinstance(data, dict) and data.get("format") == bundle.FORMAT):
            return Table.from_json(data)
    raise InputError(
        f"{file} is only a part of a bundle; name its folder, {file.absolute().parent}"
    )
