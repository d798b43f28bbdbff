"""Writing files. None that we did not write is replaced, and a reader never sees a part of one."""

import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from cubek.core.errors import CubekError, InputError

HEAD_BYTES = 4096


@dataclass(frozen=True)
class Kind:
    """A kind of output, and how an earlier one is told from anyone else's file."""

    noun: str
    is_ours: Callable[[BinaryIO], object]


# For a file in one of cubek's own folders, under a name that no user chose.
INTERNAL = Kind("cubek's own file", lambda file: True)
_BLANK = Kind("empty", lambda file: not (file.read(HEAD_BYTES).strip() or file.read(1)))


def begins(pattern: bytes) -> Callable[[BinaryIO], object]:
    """Only the beginning counts, so a file of ours that was cut short can be written again."""
    return lambda file: re.match(pattern, file.read(HEAD_BYTES), re.DOTALL)


def holds(path: Path, kind: Kind) -> bool:
    try:
        if not path.is_file():  # opening a pipe would wait for its writer
            return False
        with path.open("rb") as file:
            return bool(kind.is_ours(file))
    except (OSError, ValueError, RecursionError):
        return False


def check_ours(path: Path, kind: Kind) -> None:
    """Refuse unless `path` is free, empty, or an earlier output of this kind."""
    if kind is INTERNAL or not path.exists():
        return
    if not path.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file; choose another name")
    if not (holds(path, _BLANK) or holds(path, kind)):
        raise InputError(
            f"{path} is in the way: it is not {kind.noun}; "
            "move or delete it, or choose another name"
        )


def check_output(path: Path, kind: Kind) -> None:
    """Refuse now what `replacing` would refuse, or could not write, once the work is done."""
    try:
        check_ours(path, kind)
        folder = path.resolve().parent
        usable = folder.is_dir() and os.access(folder, os.W_OK)
    except (OSError, RuntimeError):  # the second is a loop of links
        usable = False
    if not usable:
        raise InputError(f"cannot write {path}; name a file in a folder that you may write to")


@contextmanager
def replacing(path: Path, kind: Kind) -> Iterator[Path]:
    """Yield a draft to write, which takes the place of `path` only if all goes well."""
    check_ours(path, kind)
    target = path.resolve()  # through a link, as a plain write would go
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


def write_output(path: Path, kind: Kind, text: str) -> None:
    check_output(path, kind)
    try:
        with replacing(path, kind) as draft:
            draft.write_text(text, encoding="utf-8")
    except OSError as error:
        raise CubekError(
            f"cannot write {path}: {error.strerror}; it is unchanged. Make room or choose "
            "another place, and try again"
        ) from None
