"""Finding a CSV file's header as people save or type it, and what the names in it mean."""

import csv
import difflib
import itertools
import re
import reprlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from cubek.core.errors import InputError
from cubek.workloads.other_tools import aiter
from cubek.workloads.reading import is_comment, located
from cubek.workloads.spelling import Spelling, spellings

_HEADER_LINES = 1000  # how far down the header may be
_DELIMITER = re.compile("[,;\t|]")
_TYPO_SIMILARITY = 0.85  # "match" is 0.8 of "batch"


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]
    ops: list[Spelling]  # of the operations whose sizes have columns
    positions: dict[str, int]  # of each field that has a column


def csv_spellings() -> list[Spelling]:
    return [each for each in spellings().values() if each.forms]


@cache
def _fields(*ops: Spelling) -> dict[str, str]:
    """By the letters of each name that a column may have. With no `ops`, those of all."""
    fields = (field for op in ops or csv_spellings() for field in op.fields_in("csv").values())
    named = {_letters(name): each.name for each in fields for name in (each.name, *each.columns)}
    return {"op": "op", "operation": "op"} | named


def _letters(name: str) -> str:
    return re.sub(r"\([^()]*\)|\[[^\[\]]*\]|[\W_]", "", name.lower())


def field_of(name: str, ops: Iterable[Spelling] = ()) -> str | None:
    """The field that a column gives, whatever its case, punctuation or note in brackets."""
    return _fields(*ops).get(_letters(name))


def ops_of(fields: Collection[str | None], among: Iterable[Spelling]) -> list[Spelling]:
    """The operations that have all their sizes in `fields`."""
    return [op for op in among if any(all(size in fields for size in form) for form in op.forms)]


def _ops_named(names: Iterable[str]) -> list[Spelling]:
    return ops_of(set(map(field_of, names)), csv_spellings())


def has_header(text: str) -> bool:
    """Whether a line near the top, and not a comment, has a cell for each size of an operation."""
    lines = (line for line in text.split("\n")[:_HEADER_LINES] if not is_comment(line))
    return any(_ops_named(_DELIMITER.split(line)) for line in lines)


def find_header(lines: list[str]) -> Header:
    """The first line that names an operation's sizes. What stands above it is a title."""
    top = lines[:_HEADER_LINES]
    # A comment or a title may mention m, n and k, so the plainest kind of header goes first.
    for commented, delimiters in itertools.product((False, True), (",;\t|", " ")):
        for (index, line), delimiter in itertools.product(enumerate(top), delimiters):
            if is_comment(line) != commented:
                continue
            names = _header_names(line, delimiter)
            if ops := _ops_named(names):
                _check_title(top[:index], ops)
                with located(f"line {index + 1}"):
                    return Header(index + 1, delimiter, names, ops, _positions(names, ops))
    headers = ", and ".join(
        f"{' or '.join(map(','.join, op.forms))} for {op.noun}" for op in csv_spellings()
    )
    raise InputError(
        f"{_missing_columns(top)}; give a header with {headers}; or run the program under "
        "`cubek-tune capture`"
    )


def _header_names(line: str, delimiter: str) -> list[str]:
    line = re.sub(r"(?<=\w)\s+#\s.*", "", line).strip(" ")
    line = line.removeprefix("# ")  # as numpy.savetxt writes a header
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _positions(names: Sequence[str], ops: Sequence[Spelling]) -> dict[str, int]:
    """Each field's position. Refuses a header in which a column would be wrongly ignored."""
    positions: dict[str, int] = {}
    foreign = aiter.COLUMNS if aiter.is_aiter(names) else ()
    # An export also has the fields of operations that no CSV can describe, whose rows are skipped.
    others = ({each.name for each in op.fields} for op in spellings().values() if not op.forms)
    exported = {name for fields in others if fields <= set(names) for name in fields}
    for position, name in enumerate(names):
        field = _letters(name) if _letters(name) in foreign else field_of(name, ops)
        if field is None:
            meant = next(filter(None, (_lookalike(name, op) for op in ops)), None)
            if meant and name not in exported:
                raise InputError(
                    f"column {reprlib.repr(name)} is not one that is read, but looks like one; "
                    f"rename it to {meant}, or start its name with note_ to have it ignored"
                )
        elif field in positions:
            raise InputError(
                f"columns {reprlib.repr(names[positions[field]])} and {reprlib.repr(name)} "
                f"both give {field}; remove one"
            )
        else:
            positions[field] = position
    return positions


def _lookalike(name: str, op: Spelling) -> str | None:
    letters, fields = _letters(name), _fields(op)
    if letters.startswith("note"):
        return None
    for pattern, meant in op.lookalikes.items():
        if re.fullmatch(pattern, letters):
            return meant
    # A mistyped label changes no problem, and short names are near everything.
    known = [key for key, field in fields.items() if len(key) > 3 and field != "label"]
    swapped = [key for key in known if sorted(key) == sorted(letters)]
    close = swapped or difflib.get_close_matches(letters, known, 1, _TYPO_SIMILARITY)
    return fields[close[0]] if close else None


def looks_like_row(line: str) -> bool:
    cells = _DELIMITER.split(line) if _DELIMITER.search(line) else line.split(" ")
    cells = [cell.strip(' "').lower() for cell in cells]
    numbers = sum(bool(re.fullmatch(r"([0-9]+\.\.)?[0-9]+(\.0*)?", cell)) for cell in cells)
    shapes = sum(bool(re.fullmatch("([0-9][0-9.]*|n)(x[0-9]+){2,4}", cell)) for cell in cells)
    return numbers >= 3 or shapes >= 2


def _check_title(lines: list[str], ops: list[Spelling]) -> None:
    for number, line in enumerate(lines, start=1):
        if is_comment(line):
            continue
        setting = re.match(r'\s*"?(\w+)"?\s*[,;\t:=]\s*"?\w', line)
        is_setting = setting and field_of(setting[1], ops) not in (None, "label", "calls")
        if is_setting or looks_like_row(line):
            raise InputError(
                f"line {number}: {reprlib.repr(line)} looks like data, but is above the header; "
                "move it into the table, or start the line with #"
            )


def _missing_columns(lines: list[str]) -> str:
    forms = [form for op in csv_spellings() for form in op.forms]
    for number, line in enumerate(lines, start=1):
        fields = set(map(field_of, _DELIMITER.split(line)))
        for form in forms:
            missing = [size for size in form if size not in fields]
            if missing and len(form) - len(missing) >= 2:
                return f"line {number}: no {' or '.join(missing)} column"
    return f"an unknown kind of log or table, with no {', '.join(forms[0])} columns nor the like"
