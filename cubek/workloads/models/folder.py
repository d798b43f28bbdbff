"""A model's folder: its JSON files, and the headers of its safetensors. No weight is read."""

import json
import math
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cubek.core.errors import InputError

USE_CAPTURE = "record its shapes with `cubek-tune capture`"
FLOATS = {"F16": "fp16", "BF16": "bf16", "F32": "fp32"}
_MAX_HEADER_BYTES = 10**8  # the format's own limit

# transformers makes lists of these lengths before any guard of ours could stop it.
_MOST = {
    r"(?<!per_)layers?|depths?|blocks|iters|loops": 1024,
    r"(num|n)_\w*(experts|heads?|labels|groups)": 2**17,
}
# These may name a kernel on the Hub, which transformers would fetch and run.
_IMPLEMENTATION = re.compile(r"(attn|experts)_implementation")


def parse_json(text: str | bytes) -> dict[str, Any]:
    try:
        values = json.loads(text, object_hook=_checked)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and error.lineno == 2:
            raise InputError(f"an unknown kind of log, in JSON lines; {USE_CAPTURE}") from None
        raise InputError(f"line {error.lineno}: not valid JSON ({error.msg})") from None
    except InputError:
        raise
    except (ValueError, RecursionError):
        raise InputError("a value is too long, too deeply nested or not text; remove it") from None
    return values if isinstance(values, dict) else {}


def _checked(values: dict[str, Any]) -> Any:
    if values.get("__float__") in ("Infinity", "-Infinity", "NaN"):  # as transformers saves them
        return float(values["__float__"])
    for key, value in values.items():
        counts = value if isinstance(value, list) else [value]
        largest = max((count for count in counts if isinstance(count, int)), default=0)
        for ending, most in _MOST.items():
            if largest > most and re.search(f"(^|_)({ending})$", key[-100:]):
                raise InputError(
                    f"{reprlib.repr(key)} is too large: the most is {most:,}; check the value"
                )
    return {key: value for key, value in values.items() if not _IMPLEMENTATION.search(key)}


def section(values: dict[str, Any], *names: str) -> dict[str, Any]:
    """The first of `names` that holds a table with something in it."""
    return next((v for name in names if isinstance(v := values.get(name), dict) and v), {})


def text_configs(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """`config`, then those of the language model inside it."""
    while config:
        yield config
        config = section(config, "thinker_config", "text_config", "llm_config", "language_config")


class Stored(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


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
        name: Stored(str(entry["dtype"]), tuple(map(int, entry["shape"][:8])))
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
