"""Exporting a table: JSON to load, a module to import, or CSV to read."""

import csv
import io
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cubek.core.codec import Json
from cubek.core.errors import CubekError, InputError
from cubek.core.files import replacing
from cubek.core.result import Result
from cubek.lookup.table import Table
from cubek.ops.conv.problem import shown

# A spreadsheet would run a cell that starts so. In some locales it also starts one after a ";".
_FORMULA_START = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[ \"]*[=+\-@])|^(?=[\t\r])")

_MODULE = '''"""Tuned blueprints, written by `cubek-tune export`."""

from cubek import Table

table = Table.from_json({})
'''
_EXPORTED = re.compile(rb"written by `cubek-tune export`|^table = Table\.from_json\(\s*\{", re.M)


def _one_item_a_line(data: Json, literal: Callable[[object], str]) -> str:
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


def _as_json(table: Table) -> str:
    return _one_item_a_line(table.to_json(), json.dumps) + "\n"


def _as_module(table: Table) -> str:
    return _MODULE.format(_one_item_a_line(table.to_json(), ascii))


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
        value = " ".join(value) if value and isinstance(value[0], str) else shown(value)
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


_WRITERS = {".json": _as_json, ".py": _as_module, ".csv": _as_csv}


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"cannot tell a format from {path.name!r}; end it in .json, .py or .csv")


def check_not_a_program(path: Path) -> None:
    """`export serve.py` is easily meant as a table for that program, not in place of it."""
    with suppress(OSError):  # writing it has the message
        if path.suffix.lower() == ".py" and path.is_file():
            source = path.read_bytes()
            if source.strip() and not _EXPORTED.search(source):
                raise InputError(f"{path} is not an exported table; choose another name")


def export(table: Table, path: Path) -> None:
    """Write `table` in the format that the suffix names. On failure the old file is untouched."""
    check_suffix(path)
    check_not_a_program(path)
    try:
        if not path.parent.is_dir() or path.is_dir():
            raise InputError(f"cannot write {path}; name a file in a folder that exists")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another place") from None
    text = _WRITERS[path.suffix.lower()](table)
    try:
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8")
    except OSError as error:
        raise CubekError(
            f"cannot write {path}: {error.strerror}; it is unchanged. Make room or choose "
            "another place, and export again"
        ) from None
