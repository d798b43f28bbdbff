"""What every reader shares: what it is given, its limits, and how it tells the user of faults."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from cubek.core.errors import InputError
from cubek.workloads.ranges import Span

# Far above real use, so that a slip fails fast.
MAX_CSV_MIB = 64
MAX_LOG_MIB = 256
MAX_TOML_MIB = 16  # TOML parses at a few MiB a second, and only as a whole
MAX_YAML_MIB = 4  # as a whole; a larger file is read as a log, with a record on each line
MAX_LINES = 2_000_000
MAX_CSV_LINE_CHARACTERS = 50_000
MAX_PROBLEMS = 100_000  # before equal problems are merged; in a log, a repeated line counts once

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_SHOWN_RUNS = 20  # of line numbers, in one remark
_SHOWN_REMARKS = 100


class UnsupportedError(InputError):
    """A sound line asks for something that is not tuned. It costs that line, never the file."""


@dataclass
class Reading:
    name: str = ""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    tokens: Sequence[int | Span] = ()  # with `tp`, how the model of a config is run
    tp: int = 1
    is_model: bool = False
    captured_us: int = 0  # the time of the program that the file was captured from
    skipped: dict[str, list[int]] = field(default_factory=dict)  # line numbers, by reason
    _notes: dict[str, None] = field(default_factory=dict)

    def skip(self, reason: str, lines: Iterable[int]) -> None:
        self.skipped.setdefault(reason, []).extend(lines)

    def note(self, text: str) -> None:
        """Something that was assumed about the file."""
        self._notes[text] = None

    def remarks(self) -> list[str]:
        remarks = [f"{_listed(lines)} skipped: {why}" for why, lines in self.skipped.items()]
        if rest := list(self.skipped.values())[_SHOWN_REMARKS:]:
            lines = list(itertools.chain.from_iterable(rest))
            remarks[_SHOWN_REMARKS:] = [f"{_listed(lines)} skipped, for other reasons"]
        if (count := len({line for lines in self.skipped.values() for line in lines})) > 2:
            remarks.append(f"{count:,} lines were skipped in all")
        return [*remarks, *self._notes]


def _listed(lines: list[int]) -> str:
    """As in `line 3, line 7, lines 9 to 12`."""
    numbered = enumerate(sorted(set(lines)))
    runs = [
        [line for _, line in run]
        for _, run in itertools.groupby(numbered, lambda pair: pair[1] - pair[0])
    ]
    shown = ", ".join(
        f"lines {run[0]} to {run[-1]}" if run[2:] else ", ".join(f"line {line}" for line in run)
        for run in runs[:_SHOWN_RUNS]
    )
    more = sum(map(len, runs[_SHOWN_RUNS:]))
    return f"{shown} and {more:,} more" if more else shown


def check_problem_count(count: int) -> None:
    if count > MAX_PROBLEMS:
        raise InputError(
            f"more than {MAX_PROBLEMS:,} problems, the limit for one file; "
            "list fewer, or split the file"
        )


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` in front of the message of any InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")
