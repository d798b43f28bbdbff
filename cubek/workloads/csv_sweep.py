"""Reading a CSV sweep file: one problem a row, columns by name."""

import itertools
import reprlib
from collections.abc import Mapping
from typing import Any

from cubek.core.errors import InputError
from cubek.core.matmul import MatmulProblem
from cubek.workloads.csv_columns import SIZES
from cubek.workloads.csv_table import data_rows, fields_of_row, find_header, split_lines
from cubek.workloads.limits import MAX_PROBLEMS, check_problem_count
from cubek.workloads.location import located
from cubek.workloads.whole_numbers import parse_whole_number
from cubek.workloads.work import Work, as_labels

_NUMBERS = (*SIZES, "batch", "align_bytes", "calls")
_LAYOUT_IF_TRANSPOSED = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "t", "y"), "col"),
    **dict.fromkeys(("0", "0.0", "false", "no", "f", "n"), "row"),
}


def read_csv_sweep(text: str, defaults: Mapping[str, Any]) -> list[Work]:
    if not text.strip():
        return []
    lines = split_lines(text)
    header = find_header(lines)
    rows = list(itertools.islice(data_rows(lines, header), MAX_PROBLEMS + 1))
    check_problem_count(len(rows))
    works = []
    for number, cells in rows:
        with located(f"line {number}"):
            _check_not_totals(cells)
            fields = fields_of_row(cells, header)
            works.append(_work(fields, defaults, decimal_comma=header.delimiter != ","))
    return works


def _check_not_totals(cells: list[str]) -> None:
    first = next(filter(None, cells))
    if first.lower().rstrip(":") in ("total", "totals", "subtotal", "grand total"):
        raise InputError(
            f"{first!r} marks a row of sums; remove it, or relabel it if it is a problem"
        )


def _work(fields: dict[str, Any], defaults: Mapping[str, Any], *, decimal_comma: bool) -> Work:
    op = fields.pop("op", "matmul")
    if op.lower() != "matmul":
        raise InputError(f"op is {reprlib.repr(op)}, and only matmul is read; remove the row")
    if missing := [size for size in SIZES if size not in fields]:
        raise InputError(
            f"no value for {', '.join(missing)}; give m, n and k, separated as in the header, "
            "or start the line with # to skip it"
        )
    for name in _NUMBERS:
        if name in fields:
            fields[name] = parse_whole_number(name, fields[name], decimal_comma=decimal_comma)
    for operand in "ab":
        _fold_transposed(fields, operand)
    calls, label = fields.pop("calls", 1), fields.pop("label", "")
    return Work(MatmulProblem(**{**defaults, **fields}), calls, as_labels(label))


def _fold_transposed(fields: dict[str, Any], operand: str) -> None:
    """Restate `a_transposed` as `a_layout`, and likewise for B."""
    flag_name, layout_name = f"{operand}_transposed", f"{operand}_layout"
    if (flag := fields.pop(flag_name, None)) is None:
        return
    layout = _LAYOUT_IF_TRANSPOSED.get(flag.lower().replace(",", "."))
    if layout is None:
        raise InputError(f"{flag_name} is {reprlib.repr(flag)}; use 0 or 1, or false or true")
    if fields.setdefault(layout_name, layout).lower() != layout:
        raise InputError(
            f"{layout_name} is {reprlib.repr(fields[layout_name])}, but {flag_name} = {flag} "
            f"means {layout}; remove one of the two columns"
        )
