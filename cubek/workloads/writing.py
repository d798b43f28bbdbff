"""Writing a TOML sweep file that reads back as the same work, whatever options come with it."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from cubek.core.codec import text_digest
from cubek.core.errors import InputError
from cubek.core.files import Kind, check_output, replacing
from cubek.workloads.toml_schema import VERSION
from cubek.workloads.work import Work

_STAMP = "# Written by cubek-tune ({}), which will not replace it once it is edited.\n"
# Files from before the stamp spell out every field in this order, as nobody does by hand.
_UNSTAMPED_KEYS = {
    "matmul": "m n k dtype batch out_dtype a_layout b_layout "
    "align_bytes precision epilogue scaling",
    "conv": "input weight dtype stride padding dilation groups extra_padding "
    "layout weight_layout out_layout pass precision epilogue",
    "kernel": "name keys sizes traits",
}


def _is_unedited(file: BinaryIO) -> bool:
    text = file.read().decode()
    first, _, rest = text.partition("\n")
    if f"{first}\n" == _STAMP.format(text_digest(rest)):
        return True
    entries = "|".join(
        rf"\n\[\[{op}\]\]\n"
        + "".join(rf'{key} = (?:"[^"]*"|\[.*\]|\d+)\n' for key in (*keys.split(), "calls"))
        for op, keys in _UNSTAMPED_KEYS.items()
    )
    whole = rf"version = 1\n(?:captured_us = \d+\n)?(?:{entries})*+"
    return bool(re.fullmatch(whole, text))


_SWEEP_FILE = Kind("a sweep file as cubek wrote it", _is_unedited)


def check_sweep_path(path: Path) -> None:
    if path.suffix.lower() != ".toml":
        raise InputError(f"{path} would hold TOML; end its name in .toml")
    check_output(path, _SWEEP_FILE)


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
    text = "\n\n".join([head, *map(_entry, works)]) + "\n"
    try:
        with replacing(path, _SWEEP_FILE) as draft:
            draft.write_text(_STAMP.format(text_digest(text)) + text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
