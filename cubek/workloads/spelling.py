"""How an operation's problems are written down: the `spelling` part of its folder.

It declares each field once. Sweep files, CSV columns, flags and `cubek-run` follow from that.
"""

import itertools
import math
import re
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Literal

from cubek.core.cached import cached_property
from cubek.core.errors import InputError
from cubek.core.operation import OPS, part
from cubek.core.problem import Problem
from cubek.workloads.ranges import ShapeRange, Span, parse_size, points
from cubek.workloads.whole_numbers import parse_whole_number
from cubek.workloads.work import Work, as_labels

Values = dict[str, Any]  # by the name of their field
Format = Literal["toml", "csv", "typed"]

LONG_PROMPT = 512  # tokens, from which a lookup lends to four times as many


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def parse_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} is {reprlib.repr(value)}; give text in quotes")
    return value


@dataclass(frozen=True)
class Field:
    name: str
    parse: Callable[[str, Any], Any] = parse_text  # from text or from any value of TOML's
    option: str = ""  # its help, if a flag or the top of a file may set it for many problems
    takes_list: bool = False  # in TOML, where every combination is then a problem
    only: Format | None = None
    columns: tuple[str, ...] = ()  # its other names in a CSV
    plural: str = ""  # its other name in TOML
    may_start_0x: bool = False  # as sizes may, which TOML would read as hexadecimal

    def read(self, value: object) -> Any:
        if not (self.takes_list and isinstance(value, list)):
            return self.parse(self.name, value)
        if not value:
            raise InputError(f"{self.name} is an empty list; give at least one")
        return [self.parse(self.name, item) for item in value]


# Every problem may have these two.
_OF_THE_WORK = (
    Field("calls", parse_whole_number, takes_list=True, columns=("count",)),
    Field("label", columns=("name", "labels")),
)
# Operations that have these give them their own help.
DTYPE = Field("dtype", columns=("data_type",))
BATCH = Field("batch", parse_size, takes_list=True, columns=("b", "batch_count"))
EPILOGUE = Field(
    "epilogue", option="none (the default), bias, relu, gelu, silu, or both as in bias_gelu."
)

# Other tools' names for what most operations have, as `Spelling.lookalikes` lists them.
LIKE_BATCH = "bs|bsz|(n|num)?batch(es|ed|size|dim)?"
LIKE_OUT_DTYPE = "(c|d|o|out|output|result)(d|data)?type|d?type(c|d|out)"
LOOKALIKES = {
    "(a|b|ab|w|in|input|weight|elem|element|torch)?(d|data)?types?|d?type(a|b|in)|dt": "dtype",
    "(allow|use)?tf32|prec|computetype": "precision",
    "(has|use)?bias|act|activation": "epilogue",
    "(n|num)calls|callcount|cnt|occurrences|repeats?": "calls",
}


class Spelling(ABC):
    """The part is a module with one of these as `SPELLING`."""

    op: ClassVar[str]
    noun: ClassVar[str]
    fields: ClassVar[tuple[Field, ...]]  # of those that take lists, the last varies fastest
    example: ClassVar[Values] = {}  # on which each option's value is tried
    ranged: ClassVar[tuple[str, ...]] = ()  # the fields that are the first of its `extents`
    varies_from: ClassVar[int] = 5  # a capture writes this many lengths of one layer as a range
    unstamped_keys: ClassVar[str] = ""  # as files from before the stamp have them, in order

    # On the command line. With no `metavar`, it has no flag and no command in `cubek-run`.
    metavar: ClassVar[str] = ""
    syntax: ClassVar[str] = ""
    range_syntax: ClassVar[str] = ""
    run_help: ClassVar[str] = ""

    # In a CSV. A header has all the columns of a form, which says what its rows may be.
    forms: ClassVar[tuple[tuple[str, ...], ...]] = ()
    size_columns: ClassVar[tuple[str, ...]] = ()  # that a row does not leave blank
    other_names: ClassVar[str] = ""  # in the `op` column, as a pattern
    # Columns that are refused, as patterns of their letters, each with what to rename it to.
    # Ignoring one would tune the wrong problem, and other tools do not agree on its meaning.
    # One with nothing to rename it to is harmless, however near it is to a column's name.
    lookalikes: ClassVar[Mapping[str, str]] = LOOKALIKES

    @abstractmethod
    def problem(self, values: Values) -> Problem:
        """From one combination of the values that `settle` gave."""

    def settle(self, given: Values, defaults: Values) -> Values:
        """An entry's values, over the defaults that this operation takes."""
        return defaults | given

    def split(self, text: str) -> Values:
        """The values in a problem as it is typed: `key=value`, between commas or spaces."""
        values, known = {}, self.fields_in("typed")
        outside_brackets = r"(?![^(\[]*[)\]])"
        items = re.split(rf"[,;]{outside_brackets}|(?<=[\w)\]])\s+(?=[\w-]+\s*=)", text)
        for item in filter(None, map(str.strip, items)):
            key, equals, value = map(str.strip, item.partition("="))
            name = key.lower().replace("-", "_")
            if not (key and equals and value):
                raise InputError(f"{reprlib.repr(item)} is not key=value. {self.syntax}")
            if name not in known:
                keys = ", ".join(known)
                raise InputError(f"unknown key {reprlib.repr(key)}; the keys are {keys}")
            if name in values:
                raise InputError(f"{name} is given twice; keep one")
            values[name] = value
        return values

    def from_row(self, values: Values, columns: Collection[str], cut_off: Sequence[str]) -> Values:
        """Restates what only a CSV has. The row ended before the columns that are `cut_off`."""
        return values

    @staticmethod
    def require_cells(values: Values, columns: Sequence[str]) -> tuple[Any, ...]:
        if missing := ", ".join(name for name in columns if name not in values):
            raise InputError(
                f"no value for {missing}; give every size, separated as in the header, "
                "or start the line with # to skip it"
            )
        return tuple(values[name] for name in columns)

    def takes(self, option: str, value: object) -> bool:
        return option in self.options

    def objection(self, option: str, value: object, problems: Sequence[Any]) -> str:
        """Why an option that it takes changes none of these problems, if it does not."""
        return ""

    def leaves_precision_open(self, problem: Any, values: Values) -> bool:
        """Whether torch, left to its defaults, would run it in TF32 on a card."""
        return False

    def range_text(self, shapes: ShapeRange) -> str:
        """The largest problem's text, which opens with its length, with the range in its place."""
        return re.sub("^[0-9]+", str(dict(shapes.spans)[0]), str(shapes.largest))

    def range_fields(self, shapes: ShapeRange) -> Values:
        """As a sweep file has them."""
        spans = {self.ranged[axis]: str(span) for axis, span in shapes.spans}
        return shapes.largest.to_json() | spans

    def long_length(self, problem: Any) -> int:
        """Up to which a capture's sweep follows its layer. 0 where it is no layer's call."""
        return 0

    @cached_property
    def options(self) -> dict[str, Field]:
        return {each.name: each for each in self.fields if each.option}

    @cache  # noqa: B019  (a spelling lasts as long as its module)
    def fields_in(self, format: Format) -> dict[str, Field]:
        fields = (*self.fields, *_OF_THE_WORK * (format != "typed"))
        return {each.name: each for each in fields if each.only in (None, format)}

    def read(self, written: Values, format: Format) -> Values:
        fields = self.fields_in(format)
        return {name: fields[name].read(value) for name, value in written.items()}

    def grid(self, given: Values, defaults: Mapping[str, Any]) -> "Grid":
        taken = {name: value for name, value in defaults.items() if self.takes(name, value)}
        values = self.settle(given, taken)
        calls, labels = values.pop("calls", 1), as_labels(values.pop("label", ""))
        choices = {f.name: as_list(values[f.name]) for f in self.fields if f.name in values}
        return Grid(self, choices, calls, labels)


@dataclass(frozen=True)
class Grid:
    """The problems of one entry: every combination of its choices, counted before any is made."""

    spelling: Spelling
    choices: dict[str, list[Any]]
    calls: int | list[int]  # a list has one for each first point of a range
    labels: tuple[str, ...]

    @property
    def count(self) -> int:
        return math.prod(sum(len(points(x)) for x in each) for each in self.choices.values())

    def __iter__(self) -> Iterator[Work]:
        spelling = self.spelling
        for combination in itertools.product(*self.choices.values()):
            values = dict(zip(self.choices, combination, strict=True))
            spans = {name: span for name, span in values.items() if isinstance(span, Span)}
            largest = spelling.problem(values | {name: span.high for name, span in spans.items()})
            is_open = spelling.leaves_precision_open(largest, values)
            if not (spans and largest.product):
                yield Work(largest, self._calls(1)[0], self.labels, is_open)
                continue
            by_axis = tuple((spelling.ranged.index(name), span) for name, span in spans.items())
            shapes = ShapeRange(largest.product, by_axis)
            problems = shapes.first_problems()
            for problem, calls in zip(problems, self._calls(len(problems)), strict=True):
                yield Work(problem, calls, self.labels, is_open, (shapes,))

    def _calls(self, count: int) -> list[int]:
        calls = self.calls if isinstance(self.calls, list) else [self.calls] * count
        if len(calls) != count:
            each = f", or one for each of the {count} points of its range" * (count > 1)
            raise InputError(f"calls is {reprlib.repr(calls)}; give one whole number{each}")
        return calls


def spellings() -> dict[str, Spelling]:
    return {op: part(op, "spelling").SPELLING for op in OPS}


def typed_spellings() -> dict[str, Spelling]:
    return {op: each for op, each in spellings().items() if each.metavar}


def option_fields() -> dict[str, Field]:
    """Operations that share an option read it alike."""
    return {name: field for each in spellings().values() for name, field in each.options.items()}


def read_options(written: Mapping[str, Any]) -> Values:
    """Refuses a bad value early, or it would be blamed on the first problem that takes it."""
    fields = option_fields()
    if unknown := written.keys() - fields.keys():
        raise InputError(f"{min(unknown)!r} takes no default; use {', '.join(fields)}")
    options = {name: fields[name].read(value) for name, value in written.items()}
    for name, values in options.items():
        for value in dict.fromkeys(as_list(values)):
            _try_option(name, value)
    return options


def _try_option(name: str, value: object) -> None:
    faults = []
    for spelling in (each for each in spellings().values() if name in each.options):
        try:
            next(iter(spelling.grid(spelling.example | {name: value}, {})))
            return
        except InputError as fault:
            faults.append(fault)
    raise faults[0]


def check_options_apply(
    options: Mapping[str, Any], works: Sequence[Work], spelt: Callable[[str], str] = str
) -> None:
    """Refuses an option that none of `works` could take. `spelt` gives the user's name for it."""

    def objection(spelling: Spelling, name: str, value: object) -> str:
        if spelling.takes(name, value):
            own = [work.problem for work in works if work.problem.op == spelling.op]
            return spelling.objection(name, value, own)
        return (
            f"{f'{value} ' * (name in spelling.options)}does not apply to {spelling.noun}, nor "
            f"to any other problem here; remove it. {spelling.noun.capitalize()} takes "
            f"{', '.join(map(spelt, spelling.options))}"
        )

    ops = {work.problem.op for work in works}
    present = [each for op, each in spellings().items() if op in ops and each.options]
    for name, value in options.items():
        if present and all(reasons := [objection(each, name, value) for each in present]):
            raise InputError(f"{spelt(name)} {reasons[0]}")
