"""The ways in which quantization configs name layers."""

import fnmatch
import re
import reprlib
from collections.abc import Iterable
from typing import Any

from cubek.core.errors import InputError

LINEAR = "Linear"  # among a layer's names, as configs also name layers by class
_MAX_PATTERNS = 2000  # each is tried on every layer; plain names cost nothing
_MATCH_SECONDS = 1


def without_wrappers(name: str) -> str:
    """Releases differ in where a multimodal model keeps its language model."""
    return re.sub(r"^((model|language_model|thinker)\.)+", "", name)


class Patterns:
    """Names, globs and regular expressions. With `parents`, a module stands for all in it."""

    def __init__(self, entries: object, *, parents: bool = True) -> None:
        import regex  # transformers brings it, and unlike `re` it can give up on a match

        self._parents = parents
        self._names: set[str] = set()
        self._compiled: list[tuple[str, Any]] = []
        for entry in map(str, entries if isinstance(entries, list) else filter(None, [entries])):
            if re.fullmatch(r"[\w.]+", entry):
                self._names.add(without_wrappers(entry.strip(".")))
                continue
            if len(self._compiled) > _MAX_PATTERNS or re.search(r"\{[\d,]{4}|(\}.*){4}", entry):
                raise InputError("too many or too large patterns of layers; list their names")
            glob = fnmatch.translate(entry).removesuffix(r"\Z").removesuffix(r"\z")
            forms = [rf"(.*\.)?{glob}(\.|$)", rf"(?:{entry})(\.|$)"]
            for form in [entry[3:]] if entry.startswith("re:") else forms:
                try:
                    self._compiled.append((entry, regex.compile(form)))
                except (regex.error, RecursionError):
                    if entry.startswith("re:"):
                        raise InputError(f"{reprlib.repr(entry)} is no valid pattern") from None

    def match(self, names: Iterable[str]) -> bool:
        for name in names:
            parts = name.split(".")
            ends = range(1, len(parts) + 1) if self._parents else [len(parts)]
            if any(".".join(parts[at:end]) in self._names for end in ends for at in range(end)):
                return True
            for entry, pattern in self._compiled if name != LINEAR else ():
                try:
                    if pattern.match(name, timeout=_MATCH_SECONDS):
                        return True
                except TimeoutError:
                    raise InputError(f"{reprlib.repr(entry)} takes too long to match") from None
        return False
