"""A table from the service, or from its copy on disk. It imports no torch."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cubek.core.files import INTERNAL, replacing
from cubek.core.folders import cache_folder
from cubek.lookup.document import Reader
from cubek.lookup.table import Table
from cubek.runtime.sources.service.client import Download, Service, Stamp, UnavailableError, unpack

START_S = 3.0  # what a service that is down may add to a program's start
_MOST_VERSIONS = 4  # of one service
_MOST_FILES = 32  # of all services, with the drafts that killed processes left
_SEAL_BYTES = hashlib.sha256().digest_size


class Copies:
    """A service's last tables. Any process may write them, and none relies on them."""

    def __init__(self, url: str) -> None:
        self._name = hashlib.sha256(url.encode()).hexdigest()[:16]

    def _file(self, version: int | None) -> Path:
        """With no version, the file that names the current one, which may not be the highest."""
        ending = f"-{version}.table" if version else ".current"
        return cache_folder() / "tables" / f"{self._name}{ending}"

    def read(self, version: int | None) -> Download | None:
        """That version, or the one that the service last gave as current."""
        with suppress(OSError, ValueError, TypeError):
            sealed = self._file(version or int(self._file(None).read_bytes())).read_bytes()
            seal, content = sealed[:_SEAL_BYTES], sealed[_SEAL_BYTES:]
            if hashlib.sha256(content).digest() == seal:
                head, _, packed = content.partition(b"\n")
                return Download(Stamp(*json.loads(head)), packed)
        return None

    def write(self, download: Download) -> None:
        content = json.dumps(download.stamp).encode() + b"\n" + download.packed
        with suppress(OSError):  # also where another process is dropping the same files
            (file := self._file(download.stamp.version)).parent.mkdir(0o700, exist_ok=True)
            with replacing(file, INTERNAL) as draft:
                draft.write_bytes(hashlib.sha256(content).digest() + content)
            for pattern, most in ((f"{self._name}-*", _MOST_VERSIONS), ("*", _MOST_FILES)):
                for old in sorted(file.parent.glob(pattern), key=os.path.getmtime)[:-most]:
                    old.unlink(missing_ok=True)

    def keep(self, version: int, *, is_current: bool) -> None:
        """Mark a version as in use, so that others are dropped first."""
        with suppress(OSError):
            os.utime(self._file(version))
            if is_current:
                with replacing(self._file(None), INTERNAL) as draft:
                    draft.write_text(str(version))


class Edition(NamedTuple):
    table: Table
    stamp: Stamp | None = None  # None for the empty table that stands in until there is one
    fault: str = ""  # why the service was not its source

    @property
    def warning(self) -> str:
        if self.stamp is None:
            return f"{self.fault}, and there is no copy on disk, so torch serves"
        return f"{self.fault}, so version {self.stamp.version} serves from the copy on disk"


class Fetcher:
    def __init__(self, url: str) -> None:
        self.service = Service(url)
        self.copies = Copies(self.service.url)
        self._reader = Reader()  # `Table.from_json` would pause every thread's collector

    def read(self, download: Download, rest: Callable[[], None] = lambda: None) -> Edition:
        try:
            return Edition(Table(*self._reader.read(unpack(download.packed), rest)), download.stamp)
        except Exception as error:  # damage can show as any error of zlib, JSON or a lookup
            raise UnavailableError(
                f"version {download.stamp.version} from {self.service.url} cannot be read ({error})"
            ) from None

    def fetch(self, version: int | None, limit_s: float) -> Edition:
        """The service's table, else the copy, else an empty one. Only a rejection is raised."""
        service, copy = self.service, self.copies.read(version)
        held = copy.stamp if copy else None
        try:
            download = service.within(limit_s, lambda: service.table(version, held, limit_s))
            newest = download or copy
            assert newest
            edition = self.read(newest)
        except UnavailableError as error:
            with suppress(UnavailableError):
                if copy:
                    return self.read(copy)._replace(fault=str(error))
            return Edition(Table(), None, str(error))
        if download:
            self.copies.write(download)
        self.copies.keep(newest.stamp.version, is_current=version is None)
        return edition
