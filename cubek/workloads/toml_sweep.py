"""Reading a TOML sweep file, with errors that name the entry and the key."""

import re
import reprlib
import tomllib
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from cubek.core.errors import InputError
from cubek.workloads.defaults import check_defaults, check_defaults_apply
from cubek.workloads.limits import check_problem_count
from cubek.workloads.location import located
from cubek.workloads.toml_bounds import check_bounds
from cubek.workloads.toml_schema import ENTRY_KINDS, VERSION, SweepFile, whole_number
from cubek.workloads.work import Work

_Model = TypeVar("_Model", bound=BaseModel)


def read_toml_sweep(text: str, defaults: Mapping[str, Any]) -> list[Work]:
    check_bounds(text)
    document = _with_plain_keys(_parse(text))
    _check_version(document)  # first, since a newer file may have keys unknown here
    sweep = _validate(SweepFile, document)
    check_defaults(own_defaults := sweep.given_defaults())
    defaults = {**defaults, **own_defaults}

    entries, count = {}, 0
    for kind in (key for key in document if key in ENTRY_KINDS):
        for number, table in enumerate(getattr(sweep, kind), start=1):
            place = f"[[{kind}]] entry {number}"
            with located(place):
                entry = entries[place] = _validate(ENTRY_KINDS[kind], _with_plain_keys(table))
                count += entry.problem_count(defaults)
                check_problem_count(count)

    works: list[Work] = []
    for place, entry in entries.items():
        with located(place):
            works += entry.works(defaults)
    check_defaults_apply(own_defaults, [work.problem for work in works])
    return works


def _check_no_hex_padding(text: str) -> None:
    """TOML reads `padding = 0x3` as the number 3, which would pad both axes."""
    for number, line in enumerate(text.split("\n"), start=1):
        if found := re.search(r"""(?i)padding["']?\s*=\s*(0x[0-9]+)""", line.partition("#")[0]):
            raise InputError(
                f'line {number}: {found[1]} is hexadecimal in TOML; write "{found[1]}"'
            )


def _parse(text: str) -> dict[str, Any]:
    _check_no_hex_padding(text)
    try:
        # Floats stay as typed: 4.000 may mean 4000, which the float 4.0 would hide.
        return tomllib.loads(text, parse_float=str)
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"not valid TOML: {error}; write one key a line, as in m = 4096, "
            'dtype = "bf16" or stride = "2x1"'
        ) from None


def _with_plain_keys(table: object) -> dict[str, Any]:
    """`table` with `M` as `m` and `B-Layout` as `b_layout`."""
    if not isinstance(table, dict):
        raise InputError(f'{reprlib.repr(table)} is not a table; give keys, as in shape = "MxNxK"')
    plain: dict[str, Any] = {}
    for key, value in table.items():
        name = re.sub("[- ]", "_", key.strip().lower())
        name = "pass" if name == "passes" else name
        if name in plain:
            raise InputError(f"key {reprlib.repr(name)} is given in two spellings; keep one")
        plain[name] = value
    return plain


def _check_version(document: Mapping[str, Any]) -> None:
    version = whole_number("version", document.get("version", VERSION))
    if version > VERSION:
        raise InputError(
            f"version {version} is newer than this release reads ({VERSION}); upgrade cubek-tune"
        )
    if version < 1:
        raise InputError(f"there is no version {version}; write version = {VERSION}")


def _validate(model: type[_Model], table: dict[str, Any]) -> _Model:
    try:
        return model.model_validate(table)
    except ValidationError as error:
        fault = error.errors()[0]
    if fault["type"] == "value_error":
        raise InputError(str(fault["ctx"]["error"]))
    key = fault["loc"][0]
    if fault["type"] == "extra_forbidden":
        known = ", ".join(sorted(field.alias or name for name, field in model.model_fields.items()))
        raise InputError(f"unknown key {reprlib.repr(key)}; the keys here are {known}")
    wanted = fault["msg"].replace("Input should be", "give").replace("a valid string", "text")
    raise InputError(f"{key} is {reprlib.repr(fault['input'])}; {wanted} in quotes")
