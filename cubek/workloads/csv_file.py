"""Reading a CSV sweep file as people save or type it: one problem a row, columns by name."""

import csv
import itertools
import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from cubek.core.errors import InputError
from cubek.workloads.csv_header import (
    Header,
    csv_spellings,
    field_of,
    find_header,
    looks_like_row,
    ops_of,
)
from cubek.workloads.other_tools import aiter
from cubek.workloads.other_tools.blas import check_servable
from cubek.workloads.ranges import DOTS
from cubek.workloads.reading import (
    MAX_CSV_LINE_CHARACTERS,
    MAX_PROBLEMS,
    Reading,
    UnsupportedError,
    check_problem_count,
    is_comment,
    located,
)
from cubek.workloads.spelling import Spelling
from cubek.workloads.whole_numbers import check_one_reading
from cubek.workloads.work import Work

_SPREADSHEET_ERROR = r"#N/A|#NV|#[A-Z/0]+[!?]|#{3,}(?! )"
_BOM = "\N{ZERO WIDTH NO-BREAK SPACE}"


def read_csv_sweep(text: str, reading: Reading) -> list[Work]:
    if not text.strip():
        return []
    lines = _split_lines(text)
    header = find_header(lines)
    rows = list(itertools.islice(_data_rows(lines, header), MAX_PROBLEMS + 1))
    check_problem_count(len(rows))
    table = []
    for number, cells in rows:
        with located(f"line {number}"):
            _check_not_totals(cells)
            table.append(_fields_of_row(cells, header))
    operator = aiter.operator_of(header.names, header.positions, table, reading)
    works: list[Work] = []
    for (number, cells), fields in zip(rows, table, strict=True):
        with located(f"line {number}"):
            try:
                if operator:
                    aiter.restate(fields, operator, reading)
                found = _works(fields, header, len(cells), reading.defaults)
                if operator:
                    check_servable(found[0].problem)
                works += found
            except UnsupportedError as error:
                reading.skip(str(error), [number])
            check_problem_count(len(works))
    return works


def _works(
    fields: dict[str, str], header: Header, cells: int, defaults: Mapping[str, Any]
) -> list[Work]:
    spelling = _take_op(fields, header)
    for name, text in fields.items():
        # Where commas separate no cells, the file's locale may write 4 as 4,000.
        if header.delimiter != "," and "," in text and name != "label":
            for end in DOTS.split(text):
                check_one_reading(name, end.strip(), ",000")
    cut_off = [name for name, position in header.positions.items() if position >= cells]
    values = spelling.from_row(spelling.read(fields, "csv"), header.positions, cut_off)
    return list(spelling.grid(values, defaults))


def _take_op(fields: dict[str, str], header: Header) -> Spelling:
    """The row's operation: the one it names, or the one whose sizes it has."""
    if named := fields.pop("op", None):
        known, found = csv_spellings(), f"op is {reprlib.repr(named)}"
        ops = [x for x in known if re.fullmatch(f"{x.op}|{x.other_names}", named.lower())]
        if not ops:
            raise UnsupportedError(f"{found}; only {' and '.join(x.op for x in known)} are read")
        if ops[0] not in header.ops:
            usable = " or ".join(x.op for x in header.ops)
            raise InputError(f"{found}; under this header use {usable}, or remove the row")
    else:
        ops = ops_of(fields, header.ops) or header.ops
    if stray := [name for name in fields if name not in ops[0].fields_in("csv")]:
        raise InputError(
            f"{stray[0]} does not apply to {ops[0].noun}; "
            "leave it blank, or give the row's op and sizes"
        )
    return ops[0]


def _split_lines(text: str) -> list[str]:
    lines = text.split("\n")
    for number, line in enumerate(lines, start=1):
        if len(line) > MAX_CSV_LINE_CHARACTERS:
            raise InputError(
                f"line {number}: longer than {MAX_CSV_LINE_CHARACTERS:,} characters; "
                "write one problem a line, or in place of an unknown log use `cubek-tune capture`"
            )
    return lines


def _data_rows(lines: list[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number and cells, without blank rows, comments or a repeated header."""
    numbered = enumerate(lines[header.line :], start=header.line + 1)
    for number, line in numbered:
        if not line.strip(" \t,;|\x1a"):  # DOS tools end a file with Ctrl-Z
            continue
        try:
            if is_comment(line):
                _check_comment(line, header)
                continue
            # A quoted cell may go on over the following lines.
            cells = _split_row(itertools.chain([line], (more for _, more in numbered)), header)
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None
        is_quoted_comment = is_comment(cells[0]) and not any(cells[1:])
        if any(cells) and cells != header.names and not is_quoted_comment:
            yield number, cells


def _fields_of_row(cells: list[str], header: Header) -> dict[str, str]:
    """The cells that are not blank, by field. Refuses a row that does not fit the header."""
    named = [position for position, name in enumerate(header.names) if name]
    last = named[-1]
    cells = _without_comment(cells, last, is_label=header.positions.get("label") == last)
    split_number = header.delimiter == "," and _split_number(cells)
    hint = (
        f"write {split_number} without its comma if it is one number, or " if split_number else ""
    )
    for position, cell in enumerate(cells):
        # Unnamed columns on the left are an index or a margin.
        if cell and position > named[0] and not any(header.names[position : position + 1]):
            raise InputError(
                f"cell {position + 1}, {reprlib.repr(cell)}, has no column in the header; "
                f"{hint}name the column, or quote a cell that holds {header.delimiter!r}"
            )
    # A split number can also push a blank optional cell off the end of the row.
    ends_in_size = any(
        header.positions.get(x) == last for op in header.ops for x in op.size_columns
    )
    overflows = len(cells) > len(header.names) and split_number and not ends_in_size
    if overflows or (header.delimiter == " " and len(cells) != len(header.names)):
        raise InputError(
            f"{len(cells)} cells under {len(header.names)} columns; {hint}give one cell a column"
        )
    if header.delimiter == ",":
        _check_no_leading_zero(cells, header)
    return {
        field: cells[position]
        for field, position in header.positions.items()
        if position < len(cells) and cells[position]
    }


def _split_row(lines: Iterator[str], header: Header) -> list[str]:
    # Strict, or an unclosed quote would swallow rows; but strict forbids padding after a quote.
    padding = rf'" +(?={re.escape(header.delimiter)})'
    trimmed = (re.sub(padding, '"', line.strip(" " + _BOM)) + "\n" for line in lines)
    reader = csv.reader(trimmed, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error as error:
        raise InputError(
            f'cannot be split into cells ({error}); close each quote, and write "" for one inside'
        ) from None
    if any(looks_like_row(line) for cell in cells for line in cell.split("\n")[1:]):
        raise InputError("a quote opened here takes in the rows below; close it on this line")
    return [cell.strip() for cell in cells] or [""]


def _check_not_totals(cells: list[str]) -> None:
    first = next(filter(None, cells))
    if first.lower().rstrip(":") in ("total", "totals", "subtotal", "grand total"):
        raise InputError(
            f"{first!r} marks a row of sums; remove it, or relabel it if it is a problem"
        )


def _check_comment(line: str, header: Header) -> None:
    """Refuse a row that only happens to start with `#`, rather than drop it as a comment."""
    if failure := re.match(rf"\s*({_SPREADSHEET_ERROR}) *{re.escape(header.delimiter)} *\d", line):
        raise InputError(f"the first cell is a spreadsheet's error, {failure[1]}; fill it in")
    first_field = field_of(header.names[0], header.ops)
    if first_field in (None, "label") and re.match(r"\s*#[^\s#]", line) and looks_like_row(line):
        raise InputError(
            "this could be a comment or a row; put a space after # for a comment, "
            "or quote the first cell for a row"
        )


def _without_comment(cells: list[str], last: int, *, is_label: bool) -> list[str]:
    """`cells` up to a `#` that follows the last column's value. A label keeps its `#`."""
    for position in range(last + is_label, len(cells)):
        if comment := re.search(r"\s#" if position == last else r"^#", cells[position]):
            value = cells[position][: comment.start()].strip()
            return cells[:position] + ([value] if value else [])
    return cells


def _split_number(cells: list[str]) -> str:
    """Two cells that may be one number with a thousands comma, or else nothing."""
    pairs = [
        pair
        for pair in map(",".join, itertools.pairwise(cells))
        if re.fullmatch("[1-9][0-9]{0,2},[0-9]{3}", pair)
    ]
    return min(pairs, key=lambda pair: (",0" not in pair, len(pair)), default="")


def _check_no_leading_zero(cells: list[str], header: Header) -> None:
    """An unquoted 4,096 fits a row that leaves its last cell out; the 096 gives it away."""
    for field, position in header.positions.items():
        pair = ",".join(cells[position : position + 2])
        has_next = position + 1 < len(cells)  # or the pair is one quoted cell
        if field != "label" and has_next and re.fullmatch("[1-9][0-9]{0,2},0[0-9]{2}", pair):
            raise InputError(
                f"{pair} could be one number or two; write it without the comma or the leading zero"
            )
