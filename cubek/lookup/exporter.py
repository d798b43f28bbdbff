"""Exporting a table: JSON to load, a module to import, or CSV to read."""

import csv
import io
import re
from dataclasses import fields
from pathlib import Path
from typing import Any, BinaryIO, cast

from cubek.core.codec import Json
from cubek.core.errors import InputError
from cubek.core.files import HEAD_BYTES, Kind, check_output, holds, write_output
from cubek.core.problem import Problem
from cubek.core.result import Result
from cubek.lookup import bundle, document
from cubek.lookup.bundle import BUNDLE_MANIFEST
from cubek.lookup.document import JSON_TABLE, one_item_a_line
from cubek.lookup.table import Table

# A spreadsheet would run a cell that starts so. In some locales it also starts one after a ";".
_FORMULA_START = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[ \"]*[=+\-@])|^(?=[\t\r])")

_MODULE = '''"""Tuned blueprints, written by `cubek-tune export`."""

from cubek import Table

table = Table.from_json({})
'''
_MODULE_HEAD = re.compile(
    rb'\s*"""Tuned blueprints, written by `cubek-tune export`\."""\s+'
    rb"from cubek import Table\s+table = Table\.from_json\("
)
_CSV_COLUMNS = {
    "op",
    *(f.name.rstrip("_") for kind in Problem.kinds().values() for f in fields(cast(Any, kind))),
}


def _as_json(table: Table) -> str:
    return document.as_text(table.to_json())


def _as_module(table: Table) -> str:
    return _MODULE.format(one_item_a_line(table.to_json(), ascii))


def summarize(result: Result) -> Json:
    """A result's headline figures, with our best kernel and the vendor apart."""
    winner, own = result.winner(), result.own()
    return {
        "device": result.device,
        "strategy": winner.blueprint.strategy,
        "time_us": winner.timing.time_us,
        "spread_us": winner.timing.spread_us,
        "own_strategy": own and own.blueprint.strategy,
        "own_us": own and own.timing.time_us,
        "vendor_us": result.vendor.time_us,
        "own_host_us": own and own.timing.host_us,
        "vendor_host_us": result.vendor.host_us,
        "captured_strategy": result.winner(captured=True).blueprint.strategy,
        "tflops": float(f"{result.problem.operations / winner.timing.time_us / 1e6:.4g}") or None,
        "trials": result.trials,
        "no_vendor": result.no_vendor,
        "contended": result.contended,
    }


def _cell(value: object) -> object:
    if isinstance(value, list):
        value = (" " if value and isinstance(value[0], str) else "x").join(map(str, value))
    return _FORMULA_START.sub("'", value) if isinstance(value, str) else value


def _as_csv(table: Table) -> str:
    problems = [entry.problem.to_json() for entry in table.entries]
    # Every row has the columns of every operation in the table, blank where they are another's.
    blank = {name: None for problem in problems for name in problem}
    rows = [
        blank | problem | summarize(entry) | {"blueprint": entry.winner().blueprint.summary}
        for problem, entry in zip(problems, table.entries, strict=True)
    ]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([*rows[:1], *(map(_cell, row.values()) for row in rows)])
    return text.getvalue()


def _is_module(file: BinaryIO) -> bool:
    """A formatter may have been over it, but nobody has added a statement."""
    if not (head := _MODULE_HEAD.match(file.read(HEAD_BYTES))):
        return False
    file.seek(head.end())
    return all(re.match(rb"\s|[{})]+\s*$", line) for line in file)


def _is_csv(file: BinaryIO) -> bool:
    """A user's sweep file has the problem's columns too, but not all of a result's."""
    header = file.readline(HEAD_BYTES).decode().strip()
    problem, _, result = header.partition(",device,strategy,time_us,spread_us,own_strategy,")
    is_ours = result.endswith(",contended,blueprint") and {*problem.split(",")} <= _CSV_COLUMNS
    # A row that the user has added has no result.
    rows = csv.DictReader((line.decode() for line in file), header.split(","))
    return is_ours and all(row["device"] and row["strategy"] for row in rows)


_FORMATS = {
    ".json": (JSON_TABLE, _as_json),
    ".py": (Kind("an exported table", _is_module), _as_module),
    ".csv": (Kind("an exported report", _is_csv), _as_csv),
}


def check_export(path: Path) -> None:
    if holds(path / bundle.MANIFEST, BUNDLE_MANIFEST):
        raise InputError(f"{path} is a bundle; add --compiled, or choose another name")
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"cannot tell a format from {path.name!r}; end it in .json, .py or .csv")
    check_output(path, _FORMATS[path.suffix.lower()][0])
    # A bundle's table must not part from its binaries.
    file = path.resolve()
    if file.name == bundle.TABLE and holds(file.with_name(bundle.MANIFEST), BUNDLE_MANIFEST):
        raise InputError(
            f"{path} is part of a bundle; write the table elsewhere, then run `cubek-tune "
            f"export --compiled {file.parent} --from` that table"
        )


def export(table: Table, path: Path) -> None:
    """Write `table` in the format that the suffix names. On failure the old file is untouched."""
    check_export(path)
    kind, as_text = _FORMATS[path.suffix.lower()]
    write_output(path, kind, as_text(table))
