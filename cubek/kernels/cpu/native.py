"""The functions of `native.c`, which is built and bundled as a kernel is."""

import ctypes
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cubek.kernels.cpu.compiler import HEADERS, Isa, Library

# Python's symbols are found as it loads, which Apple's linker must be told.
_FLAGS = ("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()


@dataclass(frozen=True)
class _NoTile:
    isa: Isa = Isa("scalar", 1, 0, _FLAGS)
    registers: int = 0

    @property
    def defines(self) -> dict[str, int]:
        return {}


LIBRARY = Library(HEADERS / "native.c", _NoTile())
_NAMES = ("launch", "signature", "take")  # as `methods` lists them
_INTERNALS = struct.Struct("PnnPPQQ")  # of torch_private.h
_KEYS_WITHIN_BYTES = 224  # of a `TensorImpl`, whose size differs between releases

_make: Callable[[int, object], Callable[..., Any]] | None = None


def is_loaded() -> bool:
    return _make is not None


def load(path: Path) -> None:
    global _make
    kind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_int, ctypes.py_object)
    _make = partial(kind(("make_function", ctypes.PyDLL(str(path)))), _internals())


def function(name: str, *held: object) -> Callable[..., Any]:
    assert _make
    return _make(_NAMES.index(name), held)


def _word_at(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _internals() -> bytes:
    """Where two kinds of tensor are found to keep their keys. It is all 0 unless they agree."""
    import torch

    from cubek.kernels.torch_private import EXTENSION_FILE, implementation_of, unobserved, untraced

    handle_offset, places, plain_keys = object.__basicsize__, set(), []
    for is_inference in (False, True):
        with unobserved(), untraced(), torch.inference_mode(is_inference):
            tensor = torch.empty(1, device="cpu")
        address, keys = implementation_of(tensor)
        is_first = _word_at(id(tensor) + handle_offset) == address
        offsets = range(0, _KEYS_WITHIN_BYTES * is_first, 8)
        places.add(next((at for at in offsets if _word_at(address + at) == keys), None))
        plain_keys.append(keys)
    if len(places) > 1 or None in places:
        return bytes(_INTERNALS.size)
    library = ctypes.CDLL(EXTENSION_FILE)._handle
    plain_types = id(torch.Tensor), id(torch.nn.Parameter)
    return _INTERNALS.pack(library, handle_offset, *places, *plain_types, *plain_keys)
