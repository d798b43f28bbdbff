"""From a suite's name or a file's path to the work in it. Its content tells a file's format."""

import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from cubek.core.errors import CubekWarning, InputError
from cubek.workloads.csv_file import read_csv_sweep
from cubek.workloads.csv_header import has_header
from cubek.workloads.models.problems import read_model
from cubek.workloads.other_tools.logs import first_call, read_log
from cubek.workloads.other_tools.tunableop import is_tunableop, read_tunableop
from cubek.workloads.reading import (
    MAX_CSV_MIB,
    MAX_LINES,
    MAX_LOG_MIB,
    MAX_TOML_MIB,
    Reading,
    located,
)
from cubek.workloads.spelling import read_options, typed_spellings
from cubek.workloads.toml_file import read_toml_sweep
from cubek.workloads.work import Work, merge

_MODEL_CONFIG = "config.json"
_MIB = 2**20
_HEAD = 2**16  # characters
_PACKED = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): 'a workbook or an archive; save the sheet as "CSV UTF-8"',
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ"): "compressed; unpack it first",
    (b"SQLite format 3",): "a store; `cubek-tune export shapes.csv` lists its problems",
}
_TOML_ENTRY = re.compile(r"(?mi)^[ \t]*\[\[ *[a-z]+ *\]\][ \t]*(#.*)?$")
_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])')


def suite_files() -> dict[str, Path]:
    """Each suite's TOML file by its name, in order of name."""
    package = Path(__file__).resolve().parent
    in_wheel, in_checkout = package / "suites", package.parents[1] / "configs"
    folder = in_wheel if in_wheel.is_dir() else in_checkout
    return dict(sorted((path.stem, path) for path in folder.glob("*.toml")))


def read_source(name_or_path: str, defaults: Mapping[str, object] | None = None) -> list[Work]:
    """The merged work of a suite or a file. Raises InputError for any bad input.

    `defaults` fill the fields that the file leaves out; a default of None counts as not given.
    Lines that were skipped are named in a warning.
    """
    given = {name: value for name, value in (defaults or {}).items() if value is not None}
    works = read_into(reading := Reading(name_or_path, read_options(given)))
    if reading.skipped:
        warnings.warn(f"{name_or_path}: {'; '.join(reading.remarks())}", CubekWarning, stacklevel=2)
    return works


def read_into(reading: Reading) -> list[Work]:
    """As `read_source`, for a caller that shows the remarks that are left in `reading`."""
    with located(reading.name or "''"):
        try:
            works = _read_file(_path_of(reading.name), reading)
        except OSError as error:
            raise InputError(f"cannot be read ({error.strerror}); check the path") from None
        if not works and reading.skipped:
            raise InputError("\n  ".join(["no line of it can be tuned:", *reading.remarks()]))
        if not works:
            entries = " or ".join(f"[[{op}]]" for op in typed_spellings())
            raise InputError(f"no problems in it; add a {entries} entry, or a row under the header")
        return merge(works)


def _path_of(name: str) -> Path:
    path = suite_files().get(name.lower(), Path(name))
    if name and (path / _MODEL_CONFIG).is_file():
        return path / _MODEL_CONFIG
    if path.is_dir() or not path.exists():
        cause = f"a folder with no {_MODEL_CONFIG}" if path.is_dir() else "no such suite or file"
        remedy = f"the suites are {', '.join(suite_files())}"
        for op, spelling in typed_spellings().items():
            with suppress(InputError):
                if spelling.split(name):
                    remedy = f"for a shape, write --{op} {name}"
        raise InputError(f"{cause}; {remedy}")
    return path


def _read_file(path: Path, reading: Reading) -> list[Work]:
    # A log also holds a program's own output, which may be any bytes.
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        start = file.buffer.peek()  # type: ignore[attr-defined]
        for marks, what in _PACKED.items():
            if start.startswith(marks):
                raise InputError(f"not a kind of sweep file, but {what}")
        text = file.read(MAX_LOG_MIB * _MIB + 1)
    head = text[:_HEAD]
    if is_tunableop(head):
        return read_tunableop(_checked(text, MAX_CSV_MIB), reading)
    if _TOML_ENTRY.search(head):
        return read_toml_sweep(_checked(text, MAX_TOML_MIB), reading)
    if _is_log(text):
        return read_log(text, reading)
    # A file too damaged to tell gets the message of the format that its name promises.
    suffix = "" if has_header(head) else path.suffix.lower()
    if _JSON.match(head) or suffix == ".json":
        return read_model(_checked(text, MAX_TOML_MIB), path.parent, reading)
    if suffix == ".toml":
        return read_toml_sweep(_checked(text, MAX_TOML_MIB), reading)
    return read_csv_sweep(_checked(text, MAX_CSV_MIB), reading)


def _is_log(text: str) -> bool:
    """A table may quote commands too, but its header comes first."""
    head = text[:_HEAD]
    line = first_call(head)
    if has_header("\n".join(head.split("\n")[: line - 1]) if line else head):
        return False
    _check_size(text, MAX_LOG_MIB, "split the file, or shorten a log with `sort | uniq -c`")
    return bool(line or first_call(text))


def _check_size(text: str, max_mib: int, remedy: str) -> None:
    if len(text) > max_mib * _MIB:
        raise InputError(f"larger than {max_mib} MiB, the limit for this format; {remedy}")
    if text.count("\n") > MAX_LINES:
        raise InputError(f"more than {MAX_LINES:,} lines, the limit for one file; {remedy}")


def _checked(text: str, max_mib: int) -> str:
    _check_size(text, max_mib, "split the file")
    if damage := re.search("[\0\N{REPLACEMENT CHARACTER}]", text):
        line = text.count("\n", 0, damage.start()) + 1
        raise InputError(
            f'line {line}: not UTF-8 text; save it as UTF-8 (in a spreadsheet, as "CSV UTF-8")'
        )
    return text
