"""The table's JSON form. Blueprints and toolchains stand once, under names that entries cite."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import Any, BinaryIO, TypeVar

from cubek.core.blueprint import Blueprint
from cubek.core.codec import SPARSE, Json, decode, digest, encode
from cubek.core.errors import InputError
from cubek.core.files import HEAD_BYTES, Kind
from cubek.core.hardware import Hardware
from cubek.core.problem import Problem
from cubek.core.result import Finalist, Finding, Result, Timing
from cubek.core.toolchain import Toolchain
from cubek.lookup.borrowing import Loss

FORMAT = "cubek-table"
VERSION = 1
CITED = ("toolchains", "blueprints")  # the sections whose values entries name

T = TypeVar("T")


class NewerTableError(InputError):
    pass


# These two live only while a table is read or written, and frozen ones take far longer to make.
@dataclass(slots=True)
class _Finalist:
    blueprint: str
    timing: Timing
    fingerprint: str = ""


@dataclass(slots=True)
class _Entry:
    device: str
    problem: Problem
    winner: str  # for people reading a diff; a lookup works it out from the evidence
    vendor: Timing
    finalists: tuple[_Finalist, ...]
    toolchain: str
    trials: int
    driver: str
    no_vendor: bool
    allow_atomics: bool
    contended: bool
    unpruned_us: float | None = None
    renewals: int = 0
    contended_trials: int = field(default=0, metadata=SPARSE)
    findings: tuple[Finding, ...] = field(default=(), metadata=SPARSE)
    undone: bool = field(default=False, metadata=SPARSE)


@dataclass(frozen=True)
class _Document:
    format: str
    version: int
    devices: tuple[Hardware, ...]
    toolchains: dict[str, Toolchain]
    blueprints: dict[str, Blueprint]
    entries: tuple[_Entry, ...]
    loss: dict[str, Loss] = field(default_factory=dict)  # derived, as `winner` is


_COPIED = [each.name for each in fields(Result) if each.name not in ("finalists", "toolchain")]


def build(devices: Iterable[Hardware], results: Iterable[Result], loss: dict[str, Loss]) -> Json:
    blueprints: dict[Blueprint, str] = {}
    toolchains: dict[Toolchain, str] = {}

    def name(value: T, names: dict[T, str]) -> str:
        if value not in names:
            names[value] = digest(value)
        return names[value]

    entries = tuple(
        _Entry(
            winner=str(result.winner().blueprint),
            finalists=tuple(
                _Finalist(name(each.blueprint, blueprints), each.timing, each.fingerprint)
                for each in result.finalists
            ),
            toolchain=name(result.toolchain, toolchains),
            **{key: getattr(result, key) for key in _COPIED},
        )
        for result in results
    )
    document = _Document(
        FORMAT,
        VERSION,
        tuple(devices),
        {name: toolchain for toolchain, name in toolchains.items()},
        {name: blueprint for blueprint, name in blueprints.items()},
        entries,
        loss,
    )
    return dict(encode(document))


def heading(devices: list[Json]) -> Json:
    """A table with no entries, and with nothing for them to cite."""
    return {"format": FORMAT, "version": VERSION, "devices": devices} | {each: {} for each in CITED}


def check_format(data: Any, name: str, newest: int, noun: str) -> None:
    if not isinstance(data, dict) or data.get("format") != name:
        raise InputError(f'it does not say "format": "{name}"')
    version = data.get("version")
    if type(version) is int and version > newest:
        raise NewerTableError(
            f"the {noun} has format version {version}, and this release reads up to {newest}; "
            "upgrade cubek-tune"
        )
    if version != newest:
        raise InputError(f"its version is {version!r}")


def parse(data: Any) -> tuple[tuple[Hardware, ...], list[Result]]:
    check_format(data, FORMAT, VERSION, "table")
    document = decode(_Document, data)

    def cited(name: str, values: dict[str, T]) -> T:
        if name not in values:
            raise InputError(f"an entry cites {name!r}, which the table does not define")
        return values[name]

    return document.devices, [
        Result(
            finalists=tuple(
                Finalist(cited(each.blueprint, document.blueprints), each.timing, each.fingerprint)
                for each in entry.finalists
            ),
            toolchain=cited(entry.toolchain, document.toolchains),
            **{key: getattr(entry, key) for key in _COPIED},
        )
        for entry in document.entries
    ]


class Reader:
    """It reads a table's versions, decoding only the entries that the last one did not have."""

    def __init__(self) -> None:
        self._known: dict[bytes, Result] = {}

    def read(
        self, text: bytes, rest: Callable[[], None]
    ) -> tuple[tuple[Hardware, ...], list[Result]]:
        """`rest` is called between small steps, where `json.loads` alone would hold the GIL."""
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
        check_format(data, FORMAT, VERSION, "table")
        if data.get("entries") != [None] * (len(kept) + len(new)):
            return parse(json.loads(text))  # which says what is wrong with it
        entries = [entry for _, entry in new]
        cited = {each["blueprint"] for entry in entries for each in entry["finalists"]}
        blueprints = {name: each for name, each in data["blueprints"].items() if name in cited}
        devices, results = parse(data | {"entries": entries, "blueprints": blueprints})
        self._known = kept | dict(zip((key for key, _ in new), results, strict=True))
        return devices, [*kept.values(), *results]


def one_item_a_line(data: Json, literal: Callable[[object], str]) -> str:
    """So that a diff of two tables shows the entries that changed, and only those."""
    sections = []
    for key, value in data.items():
        if isinstance(value, dict):
            items = (f"\n    {literal(name)}: {literal(item)}" for name, item in value.items())
            text = "{" + ",".join(items) + "\n  }"
        elif isinstance(value, list):
            text = "[" + ",".join(f"\n    {literal(item)}" for item in value) + "\n  ]"
        else:
            text = literal(value)
        sections.append(f"  {literal(key)}: {text}")
    return "{\n" + ",\n".join(sections) + "\n}"


def json_kind(noun: str, format_name: str) -> Kind:
    def is_ours(file: BinaryIO) -> object:
        key = re.match(rb'\s*\{\s*"(\w+)":\s*("[^"]*")?', file.read(HEAD_BYTES))
        if key and key[1] in (b"blueprints", b"builds"):  # a formatter has sorted the keys
            file.seek(0)
            return json.load(file).get("format") == format_name
        return key and key.groups() == (b"format", f'"{format_name}"'.encode())

    return Kind(noun, is_ours)


def as_text(data: Json) -> str:
    return one_item_a_line(data, json.dumps) + "\n"


JSON_TABLE = json_kind("an exported table", FORMAT)
