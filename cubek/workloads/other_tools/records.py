"""The records that a tool wrote, one a call, and the flags in them."""

import re
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from cubek.core.errors import InputError
from cubek.workloads.reading import Reading, check_problem_count
from cubek.workloads.whole_numbers import parse_whole_number
from cubek.workloads.work import Work, merge

Parser = Callable[[str, Reading], list[Work]]

_FLAG = re.compile(r"--?([^-\d.=][^=]*)(?:=(.*))?")
_END = re.compile(r"\s#|\s\d?[<>]|[|;&]")


class Record(NamedTuple):
    line: int
    parse: Parser
    text: str
    calls: int = 1  # 0 for one that names a problem without running it


def read_records(records: Iterable[Record], reading: Reading) -> list[Work]:
    """Equal records are parsed once. A bad one is skipped, as logs get cut off and interleaved."""
    lines: dict[tuple[Parser, str], list[int]] = {}
    repeats: Counter[tuple[Parser, str]] = Counter()
    for record in records:
        key = record.parse, record.text
        lines.setdefault(key, []).append(record.line)
        repeats[key] += record.calls
        check_problem_count(len(lines))

    works: list[Work] = []
    calls: Counter[object] = Counter()
    for (parse, text), numbers in lines.items():
        try:
            found = parse(text, reading)
        except InputError as error:
            reading.skip(str(error), numbers)
            continue
        for work in found:
            calls[work.problem] += work.calls * repeats[parse, text]
        works += found
        check_problem_count(len(works))
    return [replace(work, calls=calls[work.problem] or 1) for work in merge(works)]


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
