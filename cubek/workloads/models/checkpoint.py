"""What the headers of a model's safetensors files say. No weight is read."""

import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from cubek.core.errors import InputError
from cubek.workloads.models.config import parse_json

FLOATS = {"F16": "fp16", "BF16": "bf16", "F32": "fp32"}
_MAX_HEADER_BYTES = 10**8  # the format's own limit


class Stored(NamedTuple):
    dtype: str
    elements: int


def stored_tensors(folder: Path, note: Callable[[str], None]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    unread = []
    for path in sorted(folder.glob("*.safetensors")):
        if path.is_file() and not path.name.startswith(("adapter", ".")):
            try:
                tensors |= _header(path)
            except (InputError, OSError, KeyError, TypeError, ValueError):
                unread.append(path.name)
    if unread:
        note(f"{len(unread)} safetensors files, such as {unread[0]}, have no header to read")
    return tensors


def _header(path: Path) -> dict[str, Stored]:
    with path.open("rb") as file:
        if (size := int.from_bytes(file.read(8), "little")) > _MAX_HEADER_BYTES:
            raise InputError("no header")  # as with a pointer of Git LFS
        header = parse_json(file.read(size))
    return {
        name: Stored(str(entry["dtype"]), math.prod(map(int, entry["shape"][:8])))
        for name, entry in header.items()
        if name != "__metadata__"
    }


def stored_dtype(tensors: dict[str, Stored]) -> str | None:
    """The float type that holds most weights. Scales are often wider than the model."""
    elements: Counter[str] = Counter()
    for name, tensor in tensors.items():
        if tensor.dtype in FLOATS and "scale" not in name:
            elements[FLOATS[tensor.dtype]] += tensor.elements
    return max(elements, key=elements.__getitem__, default=None)
