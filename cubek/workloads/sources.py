"""From a suite's name or a file's path to the work in it."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path

from cubek.core.errors import CubekWarning, InputError
from cubek.workloads.defaults import check_defaults
from cubek.workloads.formats import read_file
from cubek.workloads.location import located
from cubek.workloads.reading import Reading
from cubek.workloads.suite_files import suite_files
from cubek.workloads.work import Work, merge

__all__ = ["Work", "merge", "read_into", "read_source", "suite_names"]

_MODEL_CONFIG = "config.json"


def suite_names() -> list[str]:
    return list(suite_files())


def read_source(name_or_path: str, defaults: Mapping[str, object] | None = None) -> list[Work]:
    """The merged work of a suite or a file. Raises InputError for any bad input.

    `defaults` fill the fields that the file leaves out; a default of None counts as not given.
    Lines that were skipped are named in a warning.
    """
    given = {name: value for name, value in (defaults or {}).items() if value is not None}
    works = read_into(reading := Reading(given, name=name_or_path))
    if reading.skipped:
        warnings.warn(f"{name_or_path}: {'; '.join(reading.remarks())}", CubekWarning, stacklevel=2)
    return works


def read_into(reading: Reading) -> list[Work]:
    """As `read_source`, for a caller that shows the remarks that are left in `reading`."""
    check_defaults(reading.defaults)
    with located(reading.name or "''"):
        try:
            works = read_file(_path_of(reading.name), reading)
        except OSError as error:
            raise InputError(f"cannot be read ({error.strerror}); check the path") from None
        if not works and reading.skipped:
            raise InputError("\n  ".join(["no line of it can be tuned:", *reading.remarks()]))
        if not works:
            raise InputError(
                "no problems in it; add a [[matmul]] or [[conv]] entry, or a row under the header"
            )
        return merge(works)


def _path_of(name: str) -> Path:
    path = suite_files().get(name.lower(), Path(name))
    if name and (path / _MODEL_CONFIG).is_file():
        return path / _MODEL_CONFIG
    if path.is_dir() or not path.exists():
        cause = f"a folder with no {_MODEL_CONFIG}" if path.is_dir() else "no such suite or file"
        if re.fullmatch(r"[\d.]+(x[\d.]+){2}", name, re.IGNORECASE):
            raise InputError(f"{cause}; for a shape, write --matmul {name}")
        raise InputError(f"{cause}; the suites are {', '.join(suite_names())}")
    return path
