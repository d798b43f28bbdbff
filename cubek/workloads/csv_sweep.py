"""Reading a CSV sweep file: one problem a row, columns by name."""

import itertools
import re
import reprlib
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from cubek.core.errors import InputError
from cubek.ops.matmul.problem import MatmulProblem
from cubek.workloads.conv_fields import conv_works
from cubek.workloads.csv_columns import MATMUL_SIZES, OP_FIELDS, SIZES, ops_of
from cubek.workloads.csv_conv import NEEDED_SIZES, SIZE_COLUMNS, fold_size_columns
from cubek.workloads.csv_table import Header, data_rows, fields_of_row, find_header, split_lines
from cubek.workloads.defaults import defaults_for
from cubek.workloads.foreign import aiter
from cubek.workloads.foreign.blas import check_servable
from cubek.workloads.limits import MAX_PROBLEMS, check_problem_count
from cubek.workloads.location import located
from cubek.workloads.ranges import parse_size
from cubek.workloads.reading import Reading, UnsupportedError
from cubek.workloads.whole_numbers import parse_whole_number
from cubek.workloads.work import Work, as_labels, matmul_works

_NUMBERS = (*SIZES, "batch", "groups", "align_bytes", "calls")
_LAYOUT_IF_TRANSPOSED = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "t", "y"), "col"),
    **dict.fromkeys(("0", "0.0", "false", "no", "f", "n"), "row"),
}


def read_csv_sweep(text: str, reading: Reading) -> list[Work]:
    if not text.strip():
        return []
    lines = split_lines(text)
    header = find_header(lines)
    rows = list(itertools.islice(data_rows(lines, header), MAX_PROBLEMS + 1))
    check_problem_count(len(rows))
    table = []
    for number, cells in rows:
        with located(f"line {number}"):
            _check_not_totals(cells)
            table.append(fields_of_row(cells, header))
    operator, defaults = _aiter_operator(table, header, reading), reading.defaults
    works: list[Work] = []
    for (number, cells), fields in zip(rows, table, strict=True):
        with located(f"line {number}"):
            try:
                if operator:
                    aiter.restate(fields, operator, defaults, reading.note)
                else:
                    _check_not_cut_off(cells, fields, header)
                found = _works(fields, header, defaults)
                if operator and isinstance(found[0].problem, MatmulProblem):
                    check_servable(found[0].problem)
                works += found
            except UnsupportedError as error:
                reading.skip(str(error), [number])
            check_problem_count(len(works))
    return works


def _aiter_operator(
    table: list[dict[str, str]], header: Header, reading: Reading
) -> aiter.Operator | None:
    """AITER's untuned lists have only sizes, so only their names tell them from anyone's."""
    name = PurePath(reading.name).name
    if not aiter.is_aiter(header.names):
        if header.positions.keys() - {*MATMUL_SIZES, "batch"} or not aiter.is_named_as_aiter(name):
            return None
        reading.note("it has only sizes, and is read as AITER's because of its name")
    return aiter.operator_of(table, name)


def _check_not_totals(cells: list[str]) -> None:
    first = next(filter(None, cells))
    if first.lower().rstrip(":") in ("total", "totals", "subtotal", "grand total"):
        raise InputError(
            f"{first!r} marks a row of sums; remove it, or relabel it if it is a problem"
        )


def _check_not_cut_off(cells: list[str], fields: dict[str, str], header: Header) -> None:
    """A convolution's row that lost its end would read as one with no padding or stride."""
    places = header.positions
    lost = [name for name in places if name in SIZE_COLUMNS and places[name] >= len(cells)]
    if lost and fields.keys() >= set(NEEDED_SIZES):
        raise InputError(
            f"the row ends before {', '.join(lost)}; give a cell for every size column"
        )


def _works(fields: dict[str, Any], header: Header, defaults: Mapping[str, Any]) -> list[Work]:
    op = _take_op(fields, header)
    decimal_comma = header.delimiter != ","
    for name in _NUMBERS:
        if name in fields:
            parse = parse_size if op == "matmul" and name in MATMUL_SIZES else parse_whole_number
            fields[name] = parse(name, fields[name], decimal_comma=decimal_comma)
    calls, labels = fields.pop("calls", 1), as_labels(fields.pop("label", ""))
    if op == "conv":
        if "input" not in header.positions or fields.keys() & set(SIZE_COLUMNS):
            fold_size_columns(fields)
        return list(conv_works(fields, defaults, calls, labels))
    return matmul_works(_matmul_fields(fields, defaults), calls, labels)


def _take_op(fields: dict[str, Any], header: Header) -> str:
    """The row's operation: the one it names, or the one whose sizes it has."""
    named = fields.pop("op", None)
    op: str = (named or (ops_of(fields) or header.ops)[0]).lower()
    op = "conv" if re.fullmatch("conv(olution|[123]d)", op) else op
    op = "matmul" if op in ("gemm", "mm", "bmm") else op
    if op not in OP_FIELDS:
        raise UnsupportedError(f"op is {reprlib.repr(named)}; only matmul and conv are read")
    if op not in header.ops:
        raise InputError(
            f"op is {reprlib.repr(named)}; under this header use {' or '.join(header.ops)}, "
            "or remove the row"
        )
    if stray := [name for name in fields if name not in OP_FIELDS[op]]:
        raise InputError(
            f"{stray[0]} does not apply to a {op}; leave it blank, or give the row's op and sizes"
        )
    return op


def _matmul_fields(fields: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    if missing := [size for size in MATMUL_SIZES if size not in fields]:
        raise InputError(
            f"no value for {', '.join(missing)}; give m, n and k, separated as in the header, "
            "or start the line with # to skip it"
        )
    for operand in "ab":
        _fold_transposed(fields, operand)
    return defaults_for("matmul", defaults) | fields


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
