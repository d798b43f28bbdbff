"""The flags of a command that a tool logged, or that a person wrote in a script."""

import re
import reprlib
from collections.abc import Mapping

from cubek.core.errors import InputError
from cubek.workloads.whole_numbers import parse_whole_number

_FLAG = re.compile(r"--?([^-\d.=][^=]*)(?:=(.*))?")
_END = re.compile(r"\s#|\s\d?[<>]|[|;&]")


def parse_flags(arguments: str, long_names: Mapping[str, str]) -> dict[str, str]:
    """Values by long name, without dashes. A flag that has no value has an empty one."""
    pairs: list[list[str]] = []
    for word in _END.split(arguments, maxsplit=1)[0].split():
        word = word.strip("\"'`,\\")
        if flag := _FLAG.fullmatch(word):
            pairs.append([long_names.get(flag[1], flag[1]), flag[2] or ""])
        elif pairs and not pairs[-1][1]:
            pairs[-1][1] = word
        elif word.startswith("$"):
            raise InputError(f"{reprlib.repr(word)} may hold more flags; write them out")
    flags: dict[str, str] = {}
    for name, value in pairs:
        if flags.setdefault(name, value) != value:
            raise InputError(
                f"{reprlib.repr(name)} has two values, as in a grouped product or mixed-up lines"
            )
    return flags


def number(flags: Mapping[str, str], name: str, default: int) -> int:
    return parse_whole_number(name, flags[name]) if name in flags else default
