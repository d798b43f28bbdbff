"""Reading the engines' config files, and finding the one that an engine would take."""

import json
import re
import reprlib
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cubek.core.errors import InputError
from cubek.ops.engine.names import NAME, down_name
from cubek.ops.engine.space import Config

Entries = dict[int, Config]  # by token count
Listing = dict[str, Path]  # by file name

TOKENS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
# SGLang only. A knob with this prefix is of the entry in the `_down` file, as in "down.USE_TMA".
# A config with none runs as an entry does where there is no such file.
DOWN = "down."
VERSION_KEY = "triton_version"  # which vLLM allows beside the entries

# In a device's recordings: a folder for each of the user's, and one for the engine's defaults.
_USERS, _DEFAULTS = "engine-files", "engine-defaults"


def version_folder(compiler: str) -> str:
    """SGLang's for a toolchain's compiler, such as "triton 3.8.0"."""
    return re.sub("[ .]", "_", compiler)


def listing(folder: Path, compiler: str = "") -> Listing:
    """Of a name in several folders, SGLang takes that of this Triton, and else the newest."""

    def rank(each: Path) -> tuple[bool, list[int]]:
        return each.name == version_folder(compiler), [*map(int, re.findall("[0-9]+", each.name))]

    folders = [folder, *sorted(folder.glob("triton_*"), key=rank)] if compiler else [folder]
    return {file.name: file for each in folders for file in sorted(each.glob("*.json"))}


def read_document(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check it, or move it") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); correct it, or move it") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} holds no configs by token count; correct it, or move it")
    return document


def is_config(entry: object) -> bool:
    return (
        isinstance(entry, dict)
        and type(entry.get("BLOCK_SIZE_M")) is int
        and all(
            isinstance(x, str) or (isinstance(x, int) and 0 <= x < 2**31) for x in entry.values()
        )
    )


def read_entries(path: Path) -> Entries:
    entries = {}
    for key, entry in read_document(path).items():
        if key == VERSION_KEY:
            continue
        if not (re.fullmatch(r"\s*[0-9]{1,9}\s*", key) and is_config(entry)):
            raise InputError(
                f"{path}: {reprlib.repr(key)} is not a token count with whole numbers for "
                "BLOCK_SIZE_M and the other knobs; correct it, or move the file"
            )
        entries[int(key)] = entry
    return entries


def nearest(entries: Entries, tokens: int) -> Config:
    """As the engines pick it: a tie goes to the earlier key."""
    return entries[min(entries, key=lambda key: abs(key - tokens))]


def entries_in(files: Listing, name: str, engine: str) -> Entries:
    """With the knobs of any `_down` file. Empty where there is no such file."""
    up = read_entries(files[name]) if name in files else {}
    second = files.get(down_name(name))
    if not (up and engine == "sglang" and second and (down := read_entries(second))):
        return up

    def joined(first: Config, then: Config) -> Config:
        return first if first == then else {**first, **{DOWN + x: then[x] for x in then}}

    return {key: joined(nearest(up, key), nearest(down, key)) for key in up | down}


def halves(config: Config) -> tuple[Config, Config]:
    """The entries for the two matmuls."""
    up = {name: value for name, value in config.items() if not name.startswith(DOWN)}
    return up, {x.removeprefix(DOWN): config[x] for x in config if x not in up} or up


def text_of(entries: Entries, notes: Mapping[str, Any] | None = None) -> str:
    ordered = {str(key): dict(sorted(entries[key].items())) for key in sorted(entries)}
    return json.dumps({**(notes or {}), **ordered}, indent=4) + "\n"


def stage(recording: Path, users: Iterable[Listing], defaults: Mapping[str, Entries]) -> None:
    """Put them where a search finds them, as they are now, whatever is written in the meantime."""
    for index, files in enumerate(users):
        (folder := recording / _USERS / f"{index:03}").mkdir(parents=True)
        for name, file in files.items():
            if NAME.fullmatch(name) and file.is_file():
                shutil.copyfile(file, folder / name)
    (recording / _DEFAULTS).mkdir()
    for name, entries in defaults.items():
        (recording / _DEFAULTS / name).write_text(text_of(entries), encoding="utf-8")


def staged(recordings: Sequence[Path]) -> tuple[list[Listing], Listing]:
    """The user's files and the defaults, as `stage` left them."""
    users = [listing(each) for folder in recordings for each in sorted(folder.glob(f"{_USERS}/*"))]
    return users, {x: y for folder in recordings for x, y in listing(folder / _DEFAULTS).items()}
