"""A folder in which any number of processes count their calls.

The counts live in files mapped into memory, so they outlast a process however it ends, with no
exit hook and no signal handler.
"""

import json
import mmap
import os
import struct
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from time import monotonic_ns
from typing import Any, NamedTuple

_PAGE_BYTES = 1 << 16
_WORD_BYTES = 8
# A file is these two times, then records: calls, the length of a JSON text, and that text.
_FIRST_NS, _LAST_NS, _HEADER_WORDS = 0, 1, 2
_RECORD = struct.Struct("=qq")


class Writer:
    """One process's files. Its caller holds a lock."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._slots: dict[str, tuple[memoryview, int]] = {}
        self._bytes = memoryview(b"")
        self._words = self._times = self._bytes
        self._used = 0

    def count(self, text: str, started_ns: int) -> None:
        """Raises an OSError where the folder is gone or full."""
        words, at = self._slots.get(text) or self._add(text)
        words[at] += 1
        self._times[_FIRST_NS] = self._times[_FIRST_NS] or started_ns
        self._times[_LAST_NS] = monotonic_ns()

    def _add(self, text: str) -> tuple[memoryview, int]:
        data = text.encode()
        data += b" " * (-len(data) % _WORD_BYTES)
        size = _RECORD.size + len(data)
        if self._used + size > len(self._bytes):
            self._open(max(_PAGE_BYTES, size + _HEADER_WORDS * _WORD_BYTES))
        at = self._used // _WORD_BYTES
        self._bytes[self._used + _RECORD.size : self._used + size] = data
        self._words[at + 1] = len(data)  # last, so that a reader never meets half a record
        self._used += size
        self._slots[text] = self._words, at
        return self._words, at

    def _open(self, size: int) -> None:
        descriptor, _ = tempfile.mkstemp(".calls", f"{os.getpid()}-", self._folder)
        with open(descriptor, "r+b") as file:  # noqa: PTH123
            file.write(bytes(size))  # a hole could not be filled on a full disk, and would fault
            file.flush()
            self._bytes = memoryview(mmap.mmap(descriptor, size))
        self._words, self._used = self._bytes.cast("q"), _HEADER_WORDS * _WORD_BYTES
        self._times = self._times or self._words


def _records(data: bytes) -> Iterator[tuple[str, int]]:
    at = _HEADER_WORDS * _WORD_BYTES
    while at + _RECORD.size <= len(data):
        calls, length = _RECORD.unpack_from(data, at)
        if not length:
            return
        at += _RECORD.size + length
        yield data[at - length : at].decode(), calls


class Counts(NamedTuple):
    calls: list[tuple[Any, int]]  # each JSON value that was counted
    time_us: int  # from the first call to the last, summed over processes


def read(folder: Path) -> Counts:
    calls: Counter[str] = Counter()
    span_ns = 0
    for path in folder.glob("*.calls"):
        data = path.read_bytes()
        if len(data) >= _RECORD.size:
            first_ns, last_ns = _RECORD.unpack_from(data)
            span_ns += max(0, last_ns - first_ns) if first_ns else 0
            for text, count in _records(data):
                calls[text] += count
    counted = [(json.loads(text), count) for text, count in sorted(calls.items()) if count]
    return Counts(counted, span_ns // 1000)
