"""A table from the service or from its copy on disk. It imports no torch."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from cubek.lookup.document import Reader
from cubek.lookup.table import Table
from cubek.runtime.remote.client import Download, Service, Stamp, UnavailableError
from cubek.runtime.remote.copies import Copies

START_S = 3.0  # what a service that is down may add to a program's start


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
            return Edition(Table(*self._reader.read(download.text(), rest)), download.stamp)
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
