"""Writing a file so that a reader sees the old one or the new one, never a part."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cubek.core.errors import InputError


def check_writable(path: Path) -> None:
    """Refuse now what `replacing` could not write once the work is done."""
    try:
        folder = path.resolve().parent
        usable = folder.is_dir() and os.access(folder, os.W_OK)
        usable = usable and (path.is_file() or not path.exists())
    except (OSError, RuntimeError):  # the second is a loop of links
        usable = False
    if not usable:
        raise InputError(f"cannot write {path}; name a file in a folder that you may write to")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which takes the place of `path` only if all goes well."""
    target = path.resolve()  # through a link, as a plain write would go
    if target.exists() and not target.is_file():
        raise OSError(0, "it is not a regular file")
    draft = target.with_name(f".{secrets.token_hex(6)}{target.suffix}")
    try:
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
