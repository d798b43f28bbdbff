"""What the reader of one file is given, and what it has to tell the user besides the work."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cubek.core.errors import InputError
from cubek.workloads.ranges import Span

_SHOWN_RUNS = 20  # of line numbers, in one remark
_SHOWN_REMARKS = 100


class UnsupportedError(InputError):
    """A sound line asks for something that is not tuned. It costs that line, never the file."""


@dataclass(frozen=True)
class Deployment:
    """How the model of a Hugging Face config is run. None is a value that was not given."""

    tokens: Sequence[int | Span] | None = None
    tp: int | None = None


@dataclass
class Reading:
    defaults: Mapping[str, Any] = field(default_factory=dict)
    deployment: Deployment = Deployment()
    name: str = ""
    is_model: bool = False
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
