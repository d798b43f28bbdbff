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


def write_sweep_file(path: Path, works: Iterable[Work]) -> None:
    check_sweep_path(path)
    text = "\n\n".join([f"version = {VERSION}", *map(_entry, works)])
    try:
        with replacing(path) as draft:
            draft.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
