"""Finding the header and the rows in a CSV file as people save or type it."""

import csv
import itertools
import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass

from cubek.core.errors import InputError
from cubek.workloads.csv_columns import FORMS, SIZES, field_of, find_fields, ops_of
from cubek.workloads.limits import MAX_CSV_LINE_CHARACTERS
from cubek.workloads.location import located
from cubek.workloads.text import is_comment

_HEADER_LINES = 1000  # how far down the header may be
_SPREADSHEET_ERROR = r"#N/A|#NV|#[A-Z/0]+[!?]|#{3,}(?! )"
_BOM = "\N{ZERO WIDTH NO-BREAK SPACE}"


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]
    ops: list[str]  # those whose sizes have columns
    positions: dict[str, int]  # of each field that has a column


def split_lines(text: str) -> list[str]:
    lines = text.split("\n")
    for number, line in enumerate(lines, start=1):
        if len(line) > MAX_CSV_LINE_CHARACTERS:
            raise InputError(
                f"line {number}: longer than {MAX_CSV_LINE_CHARACTERS:,} characters; "
                "write one problem a line, or in place of an unknown log use `cubek-tune capture`"
            )
    return lines


def has_header(text: str) -> bool:
    """Whether a line near the top, and not a comment, has a cell for each size of an operation."""
    lines = (line for line in text.split("\n")[:_HEADER_LINES] if not is_comment(line))
    return any(ops_of(set(map(field_of, re.split("[,;\t|]", line)))) for line in lines)


def find_header(lines: list[str]) -> Header:
    """The first line that names an operation's sizes. What stands above it is a title."""
    top = lines[:_HEADER_LINES]
    # A comment or a title may mention m, n and k, so the plainest kind of header goes first.
    for commented, delimiters in itertools.product((False, True), (",;\t|", " ")):
        for (index, line), delimiter in itertools.product(enumerate(top), delimiters):
            if is_comment(line) != commented:
                continue
            names = _header_names(line, delimiter)
            if ops := ops_of(set(map(field_of, names))):
                _check_title(top[:index], ops)
                with located(f"line {index + 1}"):
                    return Header(index + 1, delimiter, names, ops, find_fields(names, ops))
    raise InputError(
        f"{_missing_columns(top)}; give a header such as m,n,k for matmuls, and input,weight or "
        "in_w,in_h,in_channels,batch,out_channels,filter_w,filter_h for convolutions; or run the "
        "program under `cubek-tune capture`"
    )


def data_rows(lines: list[str], header: Header) -> Iterator[tuple[int, list[str]]]:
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


def fields_of_row(cells: list[str], header: Header) -> dict[str, str]:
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
    ends_in_size = field_of(header.names[last]) in SIZES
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


def _header_names(line: str, delimiter: str) -> list[str]:
    line = re.sub(r"(?<=\w)\s+#\s.*", "", line).strip(" ")
    line = line.removeprefix("# ")  # as numpy.savetxt writes a header
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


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
    if any(_looks_like_row(line) for cell in cells for line in cell.split("\n")[1:]):
        raise InputError("a quote opened here takes in the rows below; close it on this line")
    return [cell.strip() for cell in cells] or [""]


def _looks_like_row(line: str) -> bool:
    cells = re.split("[,;\t|]" if re.search("[,;\t|]", line) else " ", line)
    cells = [cell.strip(' "').lower() for cell in cells]
    numbers = sum(bool(re.fullmatch(r"[0-9]+(\.0*)?", cell)) for cell in cells)
    shapes = sum(bool(re.fullmatch("([0-9]+|n)(x[0-9]+){2,4}", cell)) for cell in cells)
    return numbers >= 3 or shapes >= 2


def _check_title(lines: list[str], ops: list[str]) -> None:
    for number, line in enumerate(lines, start=1):
        if is_comment(line):
            continue
        setting = re.match(r'\s*"?(\w+)"?\s*[,;\t:=]\s*"?\w', line)
        is_setting = setting and field_of(setting[1], ops) not in (None, "label", "calls")
        if is_setting or _looks_like_row(line):
            raise InputError(
                f"line {number}: {reprlib.repr(line)} looks like data, but is above the header; "
                "move it into the table, or start the line with #"
            )


def _check_comment(line: str, header: Header) -> None:
    """Refuse a row that only happens to start with `#`, rather than drop it as a comment."""
    if failure := re.match(rf"\s*({_SPREADSHEET_ERROR}) *{re.escape(header.delimiter)} *\d", line):
        raise InputError(f"the first cell is a spreadsheet's error, {failure[1]}; fill it in")
    first_field = field_of(header.names[0], header.ops)
    if first_field in (None, "label") and re.match(r"\s*#[^\s#]", line) and _looks_like_row(line):
        raise InputError(
            "this could be a comment or a row; put a space after # for a comment, "
            "or quote the first cell for a row"
        )


def _missing_columns(lines: list[str]) -> str:
    for number, line in enumerate(lines, start=1):
        fields = set(map(field_of, re.split("[,;\t|]", line)))
        for form in FORMS:
            missing = [size for size in form if size not in fields]
            if missing and len(form) - len(missing) >= 2:
                return f"line {number}: no {' or '.join(missing)} column"
    return "an unknown kind of log or table, with no m, n, k columns, nor a convolution's"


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
