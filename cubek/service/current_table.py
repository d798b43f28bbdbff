"""The version that is served now, in memory; and any version as a download."""

import asyncio
import json
import threading
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

from sqlalchemy import select, update

from cubek.core.codec import Json
from cubek.core.collector import collector_paused
from cubek.core.result import Result
from cubek.db.schema import TaskRow
from cubek.lookup import document
from cubek.lookup.table import Table
from cubek.runtime.remote.client import GZIP, Stamp
from cubek.service import versions
from cubek.service.records import Records, TaskState

_KEPT_DOWNLOADS = 4


def _stamp(row: Any) -> Stamp:
    # A weak tag, as it names the table whether or not that is compressed.
    return Stamp(row.version, f'W/"{row.version}-{row.tag}"')


class Served(NamedTuple):
    stamp: Stamp
    table: Table


class CurrentTable:
    def __init__(self, records: Records) -> None:
        self._records = records
        self._fingerprint: object = None
        self._entries: dict[int, Result] = {}
        self._updating = threading.Lock()
        self._downloads: dict[int, Future[bytes]] = {}
        self._packer = ThreadPoolExecutor(1, thread_name_prefix="cubek-pack")
        self.stamp = lru_cache(1024)(self._read_stamp)
        self.served = Served(Stamp(0, ""), Table())
        self.update(thorough=True)

    def update(self, *, thorough: bool = False) -> None:
        """Publish new results. Only then are their tasks done, so a done job is in the table."""
        with self._updating:
            with self._records.reading() as connection:
                tuned = select(TaskRow.id).filter_by(state=TaskState.TUNED)
                task_ids = list(connection.scalars(tuned))
                fingerprint = versions.fingerprint(connection)
            if thorough or task_ids or fingerprint != self._fingerprint:
                versions.publish(self._records, thorough)
                self._fingerprint = fingerprint
            with self._records.reading() as connection:
                row = versions.to_serve(connection)
            if (stamp := _stamp(row)) != self.served.stamp:
                self.served = Served(stamp, self._load(row.version))
            for chunk in versions.chunks(task_ids):
                with self._records.writing() as connection:
                    done = update(TaskRow).where(TaskRow.id.in_(chunk))
                    connection.execute(done.values(state=TaskState.DONE))

    def _contents(self, version: int) -> tuple[Json, list[int]]:
        with self._records.reading() as connection:
            return versions.heading(connection, version), versions.entry_ids(connection, version)

    def _load(self, version: int) -> Table:
        head, ids = self._contents(version)
        new = [each for each in ids if each not in self._entries]
        with collector_paused():
            chunks = versions.entry_texts(self._records, new)
            entries = [json.loads(text) for texts in chunks for text in texts]
            devices, results = document.parse(head | {"entries": entries})
            known = self._entries | dict(zip(new, results, strict=True))
            self._entries = {each: known[each] for each in ids}
            return Table(devices, self._entries.values())

    def _read_stamp(self, version: int) -> Stamp:
        with self._records.reading() as connection:
            return _stamp(versions.describe(connection, version))

    async def download(self, version: int) -> bytes:
        """In gzip. A fleet asks all at once, so it is packed once and waiting takes no thread."""
        packing = self._downloads.pop(version, None)
        if packing is None or (packing.done() and packing.exception()):
            packing = self._packer.submit(self._pack, version)
        self._downloads[version] = packing
        if len(self._downloads) > _KEPT_DOWNLOADS:
            del self._downloads[next(iter(self._downloads))]
        return await asyncio.shield(asyncio.wrap_future(packing))

    def _pack(self, version: int) -> bytes:
        head, ids = self._contents(version)
        packer = zlib.compressobj(wbits=GZIP)
        parts = [packer.compress(f'{json.dumps(head)[:-1]}, "entries": [\n'.encode())]
        for index, texts in enumerate(versions.entry_texts(self._records, ids)):
            parts.append(packer.compress((",\n" * bool(index) + ",\n".join(texts)).encode()))
        return b"".join([*parts, packer.compress(b"\n]}\n"), packer.flush()])
