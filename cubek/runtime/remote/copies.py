"""A service's last tables, on disk. Any process may write them, and none relies on them."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cubek.core.files import INTERNAL, replacing
from cubek.core.folders import cache_folder
from cubek.runtime.remote.client import Download, Stamp

_MOST_VERSIONS = 4  # of one service
_MOST_FILES = 32  # of all services, with the drafts that killed processes left
_SEAL_BYTES = hashlib.sha256().digest_size


class Copies:
    def __init__(self, url: str) -> None:
        self._name = hashlib.sha256(url.encode()).hexdigest()[:16]

    @property
    def _folder(self) -> Path:
        return cache_folder() / "tables"

    @property
    def _pointer(self) -> Path:
        """After a rollback the service's current version is not the highest."""
        return self._folder / f"{self._name}.current"

    def _file(self, version: int) -> Path:
        return self._folder / f"{self._name}-{version}.table"

    def _current(self) -> int:
        try:
            return int(self._pointer.read_bytes())
        except (OSError, ValueError):
            return 0

    def read(self, version: int | None) -> Download | None:
        """That version, or the one that the service last gave as current."""
        with suppress(OSError, ValueError, TypeError):
            sealed = self._file(version or self._current()).read_bytes()
            seal, content = sealed[:_SEAL_BYTES], sealed[_SEAL_BYTES:]
            if hashlib.sha256(content).digest() == seal:
                head, _, packed = content.partition(b"\n")
                return Download(Stamp(*json.loads(head)), packed)
        return None

    def write(self, download: Download) -> None:
        content = json.dumps(download.stamp).encode() + b"\n" + download.packed
        with suppress(OSError):
            self._folder.mkdir(0o700, exist_ok=True)
            with replacing(self._file(download.stamp.version), INTERNAL) as draft:
                draft.write_bytes(hashlib.sha256(content).digest() + content)
            _keep_newest(self._folder.glob(f"{self._name}-*"), _MOST_VERSIONS)
            _keep_newest(self._folder.iterdir(), _MOST_FILES)

    def keep(self, version: int, *, is_current: bool) -> None:
        """Mark a version as in use, so that others are dropped first."""
        with suppress(OSError):
            os.utime(self._file(version))
            if is_current and self._current() == version:
                os.utime(self._pointer)
            elif is_current:
                with replacing(self._pointer, INTERNAL) as draft:
                    draft.write_text(str(version))


def _keep_newest(files: Iterable[Path], count: int) -> None:
    dated = []
    for file in files:
        with suppress(OSError):  # another process is at the same work
            dated.append((file.stat().st_mtime_ns, file))
    for _, file in sorted(dated)[:-count]:
        with suppress(OSError):
            file.unlink()
