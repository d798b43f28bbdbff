"""From a suite's name or a file's path to the work in it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cubek.core.errors import InputError
from cubek.workloads.csv_sweep import read_csv_sweep
from cubek.workloads.defaults import check_defaults
from cubek.workloads.limits import MAX_CSV_MIB, MAX_LINES, MAX_TOML_MIB
from cubek.workloads.location import located
from cubek.workloads.suite_files import suite_files
from cubek.workloads.toml_sweep import read_toml_sweep
from cubek.workloads.work import Work, merge

__all__ = ["Work", "merge", "read_source", "suite_names"]


@dataclass(frozen=True)
class _Format:
    read: Callable[[str, Mapping[str, Any]], list[Work]]  # from a file's text and the defaults
    max_mib: int


_FORMATS = {
    ".toml": _Format(read_toml_sweep, MAX_TOML_MIB),
    **dict.fromkeys((".csv", ".tsv", ".txt"), _Format(read_csv_sweep, MAX_CSV_MIB)),
}
_SAVE_AS_TEXT = 'save it as UTF-8 (in a spreadsheet, as "CSV UTF-8")'


def suite_names() -> list[str]:
    return list(suite_files())


def read_source(name_or_path: str, defaults: Mapping[str, object] | None = None) -> list[Work]:
    """The merged work of a suite or a sweep file. Raises InputError for any bad input.

    `defaults` fill the fields that the file leaves out; a default of None counts as not given.
    """
    given = {name: value for name, value in (defaults or {}).items() if value is not None}
    check_defaults(given)
    path = suite_files().get(name_or_path.lower(), Path(name_or_path))
    with located(name_or_path or "''"):
        try:
            file_format = _format_of(path)
            text = _read_text(path, file_format.max_mib)
        except OSError as error:
            raise InputError(f"cannot be read ({error.strerror}); check the path") from None
        works = file_format.read(text, given)
        if not works:
            raise InputError(
                "no problems in it; add a [[matmul]] or [[conv]] entry, or a row under the header"
            )
        return merge(works)


def _format_of(path: Path) -> _Format:
    if path.is_dir() or not path.exists():
        cause = "a folder, not a suite or a file" if path.is_dir() else "no such suite or file"
        raise InputError(f"{cause}; the suites are {', '.join(suite_names())}")
    if path.suffix.lower() not in _FORMATS:
        raise InputError(
            "not a kind of sweep file; save it as TOML or CSV, "
            f"under a name that ends in one of {', '.join(_FORMATS)}"
        )
    return _FORMATS[path.suffix.lower()]


def _read_text(path: Path, max_mib: int) -> str:
    """The file's text, with every line ending as a line feed."""
    max_bytes = max_mib * 2**20
    with path.open("rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise InputError(f"larger than {max_mib} MiB, the limit for this format; split the file")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line}: not UTF-8 text; {_SAVE_AS_TEXT}") from None
    if "\0" in text:
        raise InputError(f"not UTF-8 text, as it holds zero bytes; {_SAVE_AS_TEXT}")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > MAX_LINES:
        raise InputError(f"more than {MAX_LINES:,} lines, the limit for one file; split the file")
    return text
