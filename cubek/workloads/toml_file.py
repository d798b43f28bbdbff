"""Reading and writing a TOML sweep file, with errors that name the entry and the key."""

import itertools
import json
import re
import reprlib
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from cubek.core.codec import text_digest
from cubek.core.errors import InputError
from cubek.core.files import Kind, check_output, replacing
from cubek.workloads.reading import MAX_PROBLEMS, Reading, check_problem_count, located
from cubek.workloads.spelling import (
    Field,
    Grid,
    Spelling,
    Values,
    as_list,
    check_options_apply,
    option_fields,
    read_options,
    spellings,
)
from cubek.workloads.whole_numbers import parse_whole_number
from cubek.workloads.work import Work

VERSION = 1  # a stored format: every later release reads every earlier version

_ABOUT = (
    Field("version", parse_whole_number),
    Field("description"),
    Field("captured_us", parse_whole_number),
)
_STAMP = "# Written by cubek-tune ({}), which will not replace it once it is edited.\n"

_MAX_DEPTH = 8  # a sweep file needs 3
_MAX_KEYS = 1000  # distinct ones; the parser keeps a kilobyte for each, and a sweep file has 40
_MAX_ITEMS = 25 * MAX_PROBLEMS  # of all arrays; no entry has as many

# Each kind of string may be left open, so that none is scanned twice.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}'
    r"|'''.*?(?:'{3,5}|\Z)"
    r'|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'[^'\n]*+'?|#[^\n]*+",
    re.DOTALL,
)
# The parser's memory is quadratic in the parts of a key, and a hundred times a number's length.
_LONG = re.compile(r"(?:\.[ \t]*+[\w-]++[ \t]*+){3}|(?<![\w-])[\w-]{500}")
_KEY = re.compile(r"(?m)^[ \t]*+\[.*|(?:^|(?<=[{,]))[^=\n{,]*+=")
_TOO_DEEP = "a key or a value is too long or too deeply nested; remove it"


def read_toml_sweep(text: str, reading: Reading) -> list[Work]:
    ops = spellings()
    fields = [*_ABOUT, *option_fields().values(), *map(Field, ops)]
    document = _with_plain_keys(_parse(text), fields)
    _check_version(document)  # first, since a newer file may have keys unknown here
    _check_keys(document, [field.name for field in fields])
    about = {x.name: x.read(document.pop(x.name)) for x in _ABOUT if x.name in document}
    reading.captured_us = about.get("captured_us", 0)
    own_defaults = read_options({key: value for key, value in document.items() if key not in ops})

    grids, count = {}, 0
    for op in (key for key in document if key in ops):
        # One table, in single brackets, reads as a list of one.
        for number, table in enumerate(as_list(document[op]), start=1):
            with located(place := f"[[{op}]] entry {number}"):
                grids[place] = _entry(ops[op], table, {**reading.defaults, **own_defaults})
                check_problem_count(count := count + grids[place].count)
    works: list[Work] = []
    for place, grid in grids.items():
        with located(place):
            works += grid
    check_options_apply(own_defaults, works)
    return works


def _entry(spelling: Spelling, table: object, defaults: Values) -> Grid:
    fields = spelling.fields_in("toml")
    written = _with_plain_keys(table, fields.values())
    _check_keys(written, [*fields, "op"])
    if (op := written.pop("op", spelling.op)) != spelling.op:
        raise InputError(f"op is {reprlib.repr(op)}; give {spelling.op!r}")
    return spelling.grid(spelling.read(written, "toml"), defaults)


def _parse(text: str) -> Values:
    _check_bounds(text)
    fields = (field for each in spellings().values() for field in each.fields)
    names = "|".join(field.name for field in fields if field.may_start_0x)
    # TOML reads 0x3 as the number 3, which would stand for both axes.
    bare = re.compile(rf"""(?i)({names})["']?\s*=\s*(0x[0-9]+)""")
    for number, line in enumerate(text.split("\n"), start=1):
        if found := bare.search(line.partition("#")[0]):
            raise InputError(
                f'line {number}: {found[2]} is hexadecimal in TOML; write "{found[2]}"'
            )
    try:
        # Floats stay as typed: 4.000 may mean 4000, which the float 4.0 would hide.
        return tomllib.loads(text, parse_float=str)
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"not valid TOML: {error}; write one key a line, as in m = 4096, "
            'dtype = "bf16" or stride = "2x1"'
        ) from None


def _check_bounds(text: str) -> None:
    """Refuses what would cost the parser time or memory out of proportion to its size."""
    check_problem_count(len(re.findall(r"(?m)^[ \t]*\[\[", text)))
    # A string may be a key, so each becomes a word of its own.
    bare = _STRING_OR_COMMENT.sub(lambda s: "" if s[0][0] == "#" else f"s{hash(s[0])}", text)
    if _LONG.search(bare):
        raise InputError(_TOO_DEEP)
    if bare.count(",") > _MAX_ITEMS or bare.count("[") > _MAX_ITEMS // 2:
        raise InputError("too many values for one file; list fewer, or split the file")
    steps = (1 if mark in "[{" else -1 for mark in re.sub(r"[^][{}]+", "", bare))
    if any(depth > _MAX_DEPTH for depth in itertools.accumulate(steps)):
        raise InputError(_TOO_DEEP)
    keys, tables = set(), bare.count("{")
    for key in _KEY.finditer(bare):
        keys.add(key[0].strip())
        tables += "." in key[0]
        if len(keys) > _MAX_KEYS:
            raise InputError(f"over {_MAX_KEYS:,} different keys, so not a sweep file")
    check_problem_count(tables)


def _with_plain_keys(table: object, fields: Iterable[Field]) -> Values:
    """`table` with its keys in lower case, and underscores for their dashes and spaces."""
    if not isinstance(table, dict):
        raise InputError(f"{reprlib.repr(table)} is not a table; give keys, each with its value")
    singular = {field.plural: field.name for field in fields if field.plural}
    plain = {}
    for key, value in table.items():
        name = re.sub("[- ]", "_", key.strip().lower())
        if (name := singular.get(name, name)) in plain:
            raise InputError(f"key {reprlib.repr(name)} is given in two spellings; keep one")
        plain[name] = value
    return plain


def _check_keys(table: Values, known: list[str]) -> None:
    for key in table:
        if key not in known:
            keys = ", ".join(sorted(known))
            raise InputError(f"unknown key {reprlib.repr(key)}; the keys here are {keys}")


def _check_version(document: Mapping[str, Any]) -> None:
    version = parse_whole_number("version", document.get("version", VERSION))
    if version > VERSION:
        raise InputError(
            f"version {version} is newer than this release reads ({VERSION}); upgrade cubek-tune"
        )
    if version < 1:
        raise InputError(f"there is no version {version}; write version = {VERSION}")


def _is_unedited(file: BinaryIO) -> bool:
    text = file.read().decode()
    first, _, rest = text.partition("\n")
    if f"{first}\n" == _STAMP.format(text_digest(rest)):
        return True
    # Files from before the stamp spell out every field in one order, as nobody does by hand.
    unstamped = {op: each.unstamped_keys for op, each in spellings().items()}
    entries = "|".join(
        rf"\n\[\[{op}\]\]\n"
        + "".join(rf'{key} = (?:"[^"]*"|\[.*\]|\d+)\n' for key in (*keys.split(), "calls"))
        for op, keys in unstamped.items()
        if keys
    )
    whole = rf"version = 1\n(?:captured_us = \d+\n)?(?:{entries})*+"
    return bool(re.fullmatch(whole, text))


_SWEEP_FILE = Kind("a sweep file as cubek wrote it", _is_unedited)


def check_sweep_path(path: Path) -> None:
    if path.suffix.lower() != ".toml":
        raise InputError(f"{path} would hold TOML; end its name in .toml")
    check_output(path, _SWEEP_FILE)


def _entries(works: Iterable[Work]) -> Iterator[Values]:
    for _, alike in itertools.groupby(enumerate(works), lambda each: each[1].ranges or each[0]):
        first, *others = (work for _, work in alike)
        fields = first.problem.to_json() | {"calls": first.calls}
        if first.ranges:
            calls = [work.calls for work in (first, *others)]
            fields = spellings()[first.problem.op].range_fields(*first.ranges) | {"calls": calls}
        yield fields | ({"label": ", ".join(first.labels)} if first.labels else {})


def _written(fields: Values) -> str:
    op = fields.pop("op")
    # JSON's numbers, lists and text are TOML's too. Labels hold no control characters.
    lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in fields.items())
    return "\n".join([f"[[{op}]]", *lines])


def attachments_of(path: Path) -> Path:
    """The folder beside a sweep file that holds its captured calls' files."""
    return path.with_suffix(".attachments")


def write_sweep_file(path: Path, works: Iterable[Work], *, captured_us: int = 0) -> None:
    """The first problems of a range come together and in order, and share an entry."""
    check_sweep_path(path)
    head = f"version = {VERSION}" + f"\ncaptured_us = {captured_us}" * (captured_us > 0)
    text = "\n\n".join([head, *map(_written, _entries(works))]) + "\n"
    try:
        with replacing(path, _SWEEP_FILE) as draft:
            draft.write_text(_STAMP.format(text_digest(text)) + text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
