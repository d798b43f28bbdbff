"""Folders that other users of the machine may be able to write to."""

import errno
import os
import stat
from pathlib import Path

import platformdirs

_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def _is_trusted(status: os.stat_result) -> bool:
    return status.st_uid in (os.geteuid(), 0)


def is_own(path: Path) -> bool:
    """Whether only this user and root can have written it."""
    status = path.stat()
    return _is_trusted(status) and not status.st_mode & _OTHERS_WRITE


def make_sticky(folder: Path) -> None:
    """So that those who share it cannot replace each other's files."""
    status = folder.stat()
    if status.st_mode & _OTHERS_WRITE and not status.st_mode & stat.S_ISVTX:
        if status.st_uid != os.geteuid():
            reason = "other users could replace your files in it; its owner can run `chmod +t`"
            raise PermissionError(errno.EPERM, reason, str(folder))
        folder.chmod(status.st_mode | stat.S_ISVTX)


def cache_folder() -> Path:
    """It holds code that is loaded, so in a shared one each user gets a private folder."""
    folder = Path(os.environ.get("CUBEK_CACHE") or platformdirs.user_cache_path("cubek"))
    folder = folder.expanduser().absolute()  # given a bare name, the loader would look elsewhere
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if is_own(folder):
        return folder
    if _is_trusted(folder.stat()):
        make_sticky(folder)
        (folder := folder / f"user-{os.geteuid()}").mkdir(0o700, exist_ok=True)
        if is_own(folder) and not folder.is_symlink():
            return folder
    reason = "another user could put code in it; set CUBEK_CACHE to a folder of your own"
    raise PermissionError(errno.EPERM, reason, str(folder))
