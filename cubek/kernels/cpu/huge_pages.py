"""Memory for packed weights, on huge pages where the system has them.

A weight is read once and then pushed out, and so are the page tables that lead to it. With small
pages, walking those again adds about a microsecond to every call, and 3% to a long one.
"""

import ctypes
import mmap
import threading
from contextlib import suppress

import torch
from torch import Tensor

from cubek.core.tiling import round_up

_PAGE_BYTES = 2**21
_SHARED_BYTES = 16 * _PAGE_BYTES  # by weights of under a page. It is freed with the last of them
_LINE_BYTES = 64


class _Room(threading.local):
    left = memoryview(b"")


_room = _Room()


def trim_heap() -> None:
    """glibc keeps what is freed, and cannot put an aligned block in a gap of just its size."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _mapped(size: int) -> memoryview:
    pages = mmap.mmap(-1, size + _PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(pages)) % _PAGE_BYTES
    with suppress(AttributeError, OSError):  # only Linux has them, and not every build of it
        pages.madvise(mmap.MADV_HUGEPAGE, start, size // _PAGE_BYTES * _PAGE_BYTES)
    trim_heap()  # of the weights that have moved out of it
    return memoryview(pages)[start : start + size]


def empty(count: int, dtype: torch.dtype) -> Tensor:
    size = round_up(count * dtype.itemsize, _LINE_BYTES)
    if size >= _PAGE_BYTES:
        return torch.frombuffer(_mapped(size), dtype=dtype, count=count)
    if size > len(_room.left):
        _room.left = _mapped(_SHARED_BYTES)
    place, _room.left = _room.left[:size], _room.left[size:]
    return torch.frombuffer(place, dtype=dtype, count=count)
