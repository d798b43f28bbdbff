"""Writing a TOML sweep file that reads back as the same work, whatever options come with it."""

import json
from collections.abc import Iterable
from pathlib import Path

from cubek.core.errors import InputError
from cubek.core.files import replacing
from cubek.workloads.toml_schema import VERSION
from cubek.workloads.work import Work


def check_sweep_path(path: Path) -> None:
    if path.suffix.lower() != ".toml":
        raise InputError(f"{path} would hold TOML; end its name in .toml")


def _entry(work: Work) -> str:
    fields = work.problem.to_json() | {"calls": work.calls}
    if work.labels:
        fields["label"] = ", ".join(work.labels)
    op = fields.pop("op")
    # JSON's numbers, lists and text are TOML's too. Labels hold no control characters.
    lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in fields.items())
    return "\n".join([f"[[{op}]]", *lines])


def attachments_of(path: Path) -> Path:
    """The folder beside a sweep file that holds its captured calls' files."""
    return path.with_suffix(".attachments")


def write_sweep_file(path: Path, works: Iterable[Work], *, captured_us: int = 0) -> None:
    check_sweep_path(path)
    head = f"version = {VERSION}" + f"\ncaptured_us = {captured_us}" * (captured_us > 0)
    text = "\n\n".join([head, *map(_entry, works)])
    try:
        with replacing(path) as draft:
            draft.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
