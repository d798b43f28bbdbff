"""Keeping captured calls private, and telling this user's own from anyone else's.

Owning a file proves nothing, since a clone or an unpacked archive is the user's too. So each call
is signed with a key that never leaves the user's data folder.
"""

import hashlib
import hmac
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs

from cubek.core.errors import InputError
from cubek.core.problem import Problem
from cubek.ops.user.manifest import ARGUMENTS, CODE, MANIFEST, contents_name, folder_name
from cubek.ops.user.problem import KernelProblem

_SEAL = "seal"
_KEY_BYTES = 32


def _key_file() -> Path:
    return platformdirs.user_data_path("cubek") / "capture.key"


def _key() -> bytes:
    with _key_file().open("rb") as file:
        status, key = os.fstat(file.fileno()), file.read()
    if status.st_uid != os.geteuid() or status.st_mode & 0o077 or len(key) != _KEY_BYTES:
        raise PermissionError("a key that is damaged or open to others proves nothing")
    return key


def _make_key() -> None:
    (file := _key_file()).parent.mkdir(0o700, parents=True, exist_ok=True)
    try:
        _key()
        return
    except PermissionError:
        file.unlink()
    except FileNotFoundError:
        pass
    with tempfile.NamedTemporaryFile(dir=file.parent, buffering=0) as draft:
        draft.write(secrets.token_bytes(_KEY_BYTES))
        with suppress(FileExistsError):  # a link, unlike a rename, leaves the first key in place
            os.link(draft.name, file)


def _signature(call: Path) -> bytes:
    signed = hmac.new(_key(), digestmod="sha256")
    for path in sorted(call.iterdir()):
        if path.name != _SEAL and not path.name.startswith("."):  # file managers leave those
            if not path.is_file():
                raise OSError(f"{path} is not a file")
            with path.open("rb") as file:
                signed.update(os.fsencode(path.name) + b"\0")
                signed.update(hashlib.file_digest(file, "sha256").digest())
    return signed.hexdigest().encode()


def _seal(call: Path) -> None:
    with suppress(OSError):  # as with a read-only home; a sweep then asks for its flag
        _make_key()
        signature = _signature(call)
        (call / _SEAL).touch(0o600)
        (call / _SEAL).write_bytes(signature)


def _is_own(call: Path) -> bool:
    with suppress(OSError):
        seal = call / _SEAL
        return seal.is_file() and hmac.compare_digest(seal.read_bytes(), _signature(call))
    return False


def require_own(places: Sequence[Path], problems: Iterable[Problem]) -> None:
    """Every place counts, since a cluster's node is sent the files of all of them together."""
    names = [folder_name(each) for each in problems if isinstance(each, KernelProblem)]
    for call in (place / name for place in places for name in names):
        if os.path.lexists(call) and not _is_own(call):
            raise InputError(
                f"{call.parent} holds code that a sweep would run, and {_key_file()} does not show "
                "it to be your own capture, unchanged; capture the program yourself, or pass "
                "--trust-code if you trust where it came from"
            )


def _is_replaceable(call: Path) -> bool:
    """A capture that had no key left no seal, and is known by its files alone."""
    if call.is_symlink() or not call.is_dir():
        return False
    names = {path.name for path in call.iterdir()}
    fixed = {MANIFEST, CODE, ARGUMENTS}
    contents = map(contents_name, range(len(names) - len(fixed)))
    return names == {*fixed, *contents} or _is_own(call)


def check_replaceable(saved: Sequence[Path], folder: Path) -> None:
    if saved and os.path.lexists(folder) and not folder.is_dir():
        raise InputError(f"{folder} is not a folder; move it, or name another sweep file")
    for target in (folder / each.name for each in saved):
        with suppress(OSError):
            if not os.path.lexists(target) or _is_replaceable(target):
                continue
        raise InputError(f"{target} is not your own capture; move it, or name another sweep file")


def _copy_privately(source: Path, target: Path) -> None:
    if source.is_dir():
        target.mkdir(0o700)
        for each in source.iterdir():
            _copy_privately(each, target / each.name)
    else:
        target.touch(0o600)
        shutil.copyfile(source, target)


def publish(saved: Iterable[Path], folder: Path) -> None:
    """Copy calls into `folder`, sealed, in place of any of the same name. The rest of it stays."""
    try:
        folder.mkdir(0o700, exist_ok=True)
        if all((each / MANIFEST).exists() for each in folder.iterdir()):
            folder.chmod(0o700)
        for each in saved:
            with tempfile.TemporaryDirectory(dir=folder) as drafts:
                _copy_privately(each, draft := Path(drafts, "new"))
                _seal(draft)
                with suppress(FileNotFoundError):
                    (folder / each.name).rename(Path(drafts, "old"))
                draft.rename(folder / each.name)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror or error}") from None
