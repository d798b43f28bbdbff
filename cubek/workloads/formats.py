"""Telling a file's format from what it holds, and reading it within that format's limits."""

import re
from pathlib import Path

from cubek.core.errors import InputError
from cubek.workloads.csv_sweep import read_csv_sweep
from cubek.workloads.csv_table import has_header
from cubek.workloads.foreign.logs import first_call, read_log
from cubek.workloads.foreign.tunableop import is_tunableop, read_tunableop
from cubek.workloads.limits import MAX_CSV_MIB, MAX_LINES, MAX_LOG_MIB, MAX_TOML_MIB
from cubek.workloads.models.deriving import read_model
from cubek.workloads.reading import Reading
from cubek.workloads.toml_sweep import read_toml_sweep
from cubek.workloads.work import Work

_MIB = 2**20
_HEAD_BYTES = 2**16
_SAVE_AS_TEXT = 'save it as UTF-8 (in a spreadsheet, as "CSV UTF-8")'
_PACKED = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): 'a workbook or an archive; save the sheet as "CSV UTF-8"',
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ"): "compressed; unpack it first",
    (b"SQLite format 3",): "a store; `cubek-tune export shapes.csv` lists its problems",
}
_TOML_ENTRY = re.compile(r"(?mi)^[ \t]*\[\[ *[a-z]+ *\]\][ \t]*(#.*)?\r?$")
_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])')


def read_file(path: Path, reading: Reading) -> list[Work]:
    with path.open("rb") as file:
        data = file.read(MAX_CSV_MIB * _MIB + 1)
        for marks, what in _PACKED.items():
            if data.startswith(marks):
                raise InputError(f"not a kind of sweep file, but {what}")
        head = data[:_HEAD_BYTES].decode("utf-8-sig", "replace").replace("\r", "\n")
        is_tuned = is_tunableop(head)
        if not is_tuned and _TOML_ENTRY.search(head):
            return read_toml_sweep(_text(data, MAX_TOML_MIB), reading.defaults)
        if not is_tuned and _is_log(data):
            return read_log(
                _log_text(data + file.read(MAX_LOG_MIB * _MIB + 1 - len(data))), reading
            )
    if is_tuned:
        return read_tunableop(_text(data, MAX_CSV_MIB), reading)
    # A file too damaged to tell gets the message of the format that its name promises.
    suffix = "" if has_header(head) else path.suffix.lower()
    if _JSON.match(head) or suffix == ".json":
        return read_model(_text(data, MAX_TOML_MIB), path.parent, reading)
    if suffix == ".toml":
        return read_toml_sweep(_text(data, MAX_TOML_MIB), reading.defaults)
    return read_csv_sweep(_text(data, MAX_CSV_MIB), reading)


def _is_log(data: bytes) -> bool:
    """A table may quote commands too, but its header comes first."""
    head = _log_text(data[:_HEAD_BYTES])
    if line := first_call(head):
        return not has_header("\n".join(head.split("\n")[: line - 1]))
    return not has_header(head) and first_call(_log_text(data)) is not None


def _check_size(data: bytes, max_mib: int, remedy: str) -> None:
    if len(data) > max_mib * _MIB:
        raise InputError(f"larger than {max_mib} MiB, the limit for this format; {remedy}")
    if max(data.count(b"\n"), data.count(b"\r")) > MAX_LINES:
        raise InputError(f"more than {MAX_LINES:,} lines, the limit for one file; {remedy}")


def _log_text(data: bytes) -> str:
    """A log also holds a program's own output: any bytes, and progress bars that end no line."""
    _check_size(data, MAX_LOG_MIB, "split the file, or shorten a log with `sort | uniq -c`")
    text = data.decode("utf-8-sig", "replace")
    return text if "\n" in text else text.replace("\r", "\n")


def _text(data: bytes, max_mib: int) -> str:
    """The file's text, with every line ending as a line feed."""
    _check_size(data, max_mib, "split the file")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line}: not UTF-8 text; {_SAVE_AS_TEXT}") from None
    if "\0" in text:
        raise InputError(f"not UTF-8 text, as it holds zero bytes; {_SAVE_AS_TEXT}")
    return text.replace("\r\n", "\n").replace("\r", "\n")
