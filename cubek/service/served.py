"""The version that is served now, in memory; and any version as a download.

The routes that are `async` run on the event loop, and need no database for what is served.
"""

import asyncio
import json
import threading
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from sqlalchemy import func, select, update

from cubek.core.blueprint import Blueprint
from cubek.core.collector import collector_paused
from cubek.core.hardware import DEVICE_KINDS, Hardware
from cubek.core.result import Result
from cubek.db.schema import ResultRow, TaskRow, VersionRow
from cubek.lookup import document
from cubek.lookup.table import Table
from cubek.runtime.sources.service.client import GZIP, Stamp
from cubek.service.messages import Count, History, Hold, Lookup, Version, VersionNumber
from cubek.service.records import Records, TaskState
from cubek.service.roster import Roster, unknown_device
from cubek.service.versions import Versions

_KEPT_DOWNLOADS = 4
_PIECE_BYTES = 2**16
_JSON = "application/json"
# It changes when anyone stores a result: a worker, a sweep or a merge.
_DATES = select(func.count(), func.max(ResultRow.measured_at), func.sum(ResultRow.measured_at))


@lru_cache(maxsize=4096)
def _blueprint_text(blueprint: Blueprint) -> str:
    return json.dumps(blueprint.to_json(), separators=(",", ":"))


def _pieces(packed: bytes, compressed: bool) -> Iterator[bytes]:
    """A piece at a time, so that a slow client holds no copy of its own."""
    unpacker = zlib.decompressobj(wbits=GZIP)
    for start in range(0, len(packed), _PIECE_BYTES):
        piece = packed[start : start + _PIECE_BYTES]
        yield piece if compressed else unpacker.decompress(piece)


def _names_one_of(name: str, devices: Iterable[Hardware]) -> bool:
    """By its id, or by its kind as in "cuda:0"."""
    kind, _, index = name.partition(":")
    wanted = DEVICE_KINDS.get(kind) if index.isdecimal() or kind == name else None
    return any(name == device.id or wanted == device.kind for device in devices)


class Served(NamedTuple):
    stamp: Stamp
    table: Table


class ServedTable:
    def __init__(self, records: Records, roster: Roster) -> None:
        self._records, self._roster, self._versions = records, roster, Versions(records)
        self._dates: object = None
        self._entries: dict[int, Result] = {}
        self._updating, self.has_news = threading.Lock(), threading.Event()
        # A fleet asks all at once, so a version is packed once and waiting takes no thread.
        packer = ThreadPoolExecutor(1, thread_name_prefix="cubek-pack")
        self._packing = lru_cache(_KEPT_DOWNLOADS)(lambda stamp: packer.submit(self._pack, stamp))
        self.served = Served(Stamp(0, ""), Table())
        self.update(thorough=True)

    def update(self, *, thorough: bool = False) -> None:
        """Publish new results. Only then are their tasks done, so a done job is in the table."""
        with self._updating:
            tuned = self._records.rows(select(TaskRow.id).filter_by(state=TaskState.TUNED))
            dates = self._records.rows(_DATES)
            if thorough or tuned or dates != self._dates:
                self._versions.publish(thorough)
                self._dates = dates
            if (stamp := self._versions.stamp()) != self.served.stamp:
                self.served = Served(stamp, self._load(stamp.version))
            if tuned:
                done = update(TaskRow).where(TaskRow.id.in_(task.id for task in tuned))
                self._records.write(done.values(state=TaskState.DONE))

    def _load(self, version: int) -> Table:
        ids = self._versions.entry_ids(version)
        new = [each for each in ids if each not in self._entries]
        with collector_paused():
            entries = [json.loads(t) for texts in self._versions.entry_texts(new) for t in texts]
            devices, results = document.parse(
                self._versions.heading(version) | {"entries": entries}
            )
            known = self._entries | dict(zip(new, results, strict=True))
            self._entries = {each: known[each] for each in ids}
            return Table(devices, self._entries.values())

    def _pack(self, stamp: Stamp) -> bytes:
        head, ids = self._versions.heading(stamp.version), self._versions.entry_ids(stamp.version)
        packer = zlib.compressobj(wbits=GZIP)
        parts = [packer.compress(f'{json.dumps(head)[:-1]}, "entries": [\n'.encode())]
        for index, texts in enumerate(self._versions.entry_texts(ids)):
            parts.append(packer.compress((",\n" * bool(index) + ",\n".join(texts)).encode()))
        return b"".join([*parts, packer.compress(b"\n]}\n"), packer.flush()])

    async def lookup(self, body: Lookup) -> Response:
        """The blueprint for a problem, from the version that is served."""
        stamp, table = self.served
        if body.device is not None and not _names_one_of(body.device, table.devices.values()):
            known = await run_in_threadpool(self._roster.devices)  # it may have no entry yet
            if not _names_one_of(body.device, known):
                raise unknown_device(body.device, known)
        hit = table.lookup(
            body.problem, body.device, captured=body.captured, deterministic=body.deterministic
        )
        found = f'"blueprint":{_blueprint_text(hit.blueprint)},"match":"{hit.match}"'
        return Response(f'{{{found},"version":{stamp.version}}}', media_type=_JSON)

    async def download(self, request: Request, version: VersionNumber | None = None) -> Response:
        """The table, as `cubek.load` reads it. `Cubek-Table-Version` gives its version."""
        stamp = self.served.stamp
        if version not in (None, stamp.version):
            stamp = await run_in_threadpool(self._versions.stamp, version)
        headers = {"ETag": stamp.etag, "Cubek-Table-Version": str(stamp.version)}
        headers |= {"Cache-Control": "no-cache", "Vary": "Accept-Encoding"}
        if stamp.etag.removeprefix("W/") in request.headers.get("If-None-Match", ""):
            return Response(status_code=304, headers=headers)
        try:
            packed = await asyncio.shield(asyncio.wrap_future(self._packing(stamp)))
        except Exception:
            self._packing.cache_clear()  # the database may come back
            raise
        if compressed := "gzip" in request.headers.get("Accept-Encoding", ""):
            headers |= {"Content-Encoding": "gzip", "Content-Length": str(len(packed))}
        return StreamingResponse(_pieces(packed, compressed), 200, headers, _JSON)

    def recent(self, limit: Count = 100) -> History:
        """The table's versions, the newest first."""
        query = select(VersionRow).order_by(VersionRow.version.desc()).limit(limit)
        return History(
            served=self.served.stamp.version, versions=self._records.read(Version, query)
        )

    def hold(self, body: Hold) -> History:
        """Roll back: serve this version until told otherwise. Tuning goes on meanwhile."""
        self.update(thorough=True)  # going back must not bring back a kernel found wrong since
        version = self._versions.stamp(body.version).version if body.version else 0
        self._records.write(update(VersionRow).values(held=VersionRow.version == version))
        self.update()
        return self.recent()
