"""Memory for packed weights, on huge pages where the system has them.

A weight is read once and then pushed out, and so are the page tables that lead to it. With small
pages, walking those again adds about a microsecond to every call, and 3% to a long one.
"""

import ctypes
import mmap
import weakref
from contextlib import suppress

import torch
from torch import Tensor

from cubek.core.tiling import round_up

_PAGE_BYTES = 2**21
_SHARED_BYTES = 16 * _PAGE_BYTES  # by weights of under a page

# A mapping, and the part of it that is still free. A thread takes one out to use it, with no lock.
_Room = tuple[mmap.mmap, range]
_rooms: list[_Room] = []


def trim_heap() -> None:
    """glibc keeps what is freed, and cannot put an aligned block in a gap of just its size."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _advise(pages: mmap.mmap, advice: str, start: int, size: int) -> None:
    with suppress(AttributeError, OSError):  # only Linux has huge pages, and not every build of it
        pages.madvise(getattr(mmap, advice), start, size)


def _mapped(size: int) -> _Room:
    pages = mmap.mmap(-1, size + _PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(pages)) % _PAGE_BYTES
    _advise(pages, "MADV_HUGEPAGE", start, size // _PAGE_BYTES * _PAGE_BYTES)
    trim_heap()  # of the weights that have moved out of it
    return pages, range(start, start + size)


def _shared_room(size: int) -> _Room:
    with suppress(IndexError):
        if len((room := _rooms.pop())[1]) >= size:
            return room
    return _mapped(_SHARED_BYTES)


def _give_back(pages: mmap.mmap, start: int, size: int) -> None:
    _advise(pages, "MADV_NOHUGEPAGE", start, size)  # or the system would fill the gap again
    _advise(pages, "MADV_DONTNEED", start, size)


def empty(count: int, dtype: torch.dtype) -> Tensor:
    size = round_up(count * dtype.itemsize, mmap.PAGESIZE)
    pages, free = _shared_room(size) if size < _PAGE_BYTES else _mapped(size)
    place = memoryview(pages)[free.start : free.start + size]
    if size < _PAGE_BYTES:
        _rooms.append((pages, free[size:]))
        weakref.finalize(place, _give_back, pages, free.start, size).atexit = False
    return torch.frombuffer(place, dtype=dtype, count=count)  # whose storage holds `place`
