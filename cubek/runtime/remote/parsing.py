"""Reading one table after another, beside threads that are serving calls.

`Table.from_json` would pause the collector for the whole process, and `json.loads` alone holds the
GIL from start to end.
"""

import hashlib
import json
from collections.abc import Callable
from typing import Any

from cubek.core.codec import Json
from cubek.core.result import Result
from cubek.lookup import document
from cubek.lookup.table import Table
from cubek.runtime.remote.background import uninterrupted


class Parser:
    """Versions differ in few entries, so it decodes those and shares the rest with the last."""

    def __init__(self) -> None:
        self._known: dict[bytes, Result] = {}

    def table(self, text: bytes, rest: Callable[[], None]) -> Table:
        """`rest` is called between small steps."""
        known, kept = self._known, {}
        new: list[tuple[bytes, Json]] = []

        def sift(value: Json) -> Any:
            rest()
            if "problem" not in value or "finalists" not in value:
                return value
            # An entry cites blueprints and toolchains by digest, so its text says all of it.
            key = hashlib.blake2b(repr(value).encode(), digest_size=16).digest()
            if key in known:
                kept[key] = known[key]
            else:
                new.append((key, value))
            return None

        data = json.loads(text, object_hook=sift)
        if not _is_sifted(data, len(kept) + len(new)):
            return Table(*document.parse(json.loads(text)))  # which says what is wrong with it
        entries = [entry for _, entry in new]
        cited = {each["blueprint"] for entry in entries for each in entry["finalists"]}
        blueprints = {name: each for name, each in data["blueprints"].items() if name in cited}
        with uninterrupted:
            devices, results = document.parse(data | {"entries": entries, "blueprints": blueprints})
            table = Table(devices, [*kept.values(), *results])
        kept.update(zip((key for key, _ in new), results, strict=True))
        self._known = kept
        return table


def _is_sifted(data: Any, count: int) -> bool:
    is_ours = isinstance(data, dict) and data.get("version") == document.VERSION
    return is_ours and data.get("entries") == [None] * count
