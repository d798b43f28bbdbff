"""The keys of a TOML sweep file, and the problems that each kind of entry stands for."""

import itertools
import math
import reprlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from cubek.core.errors import InputError
from cubek.ops.user.problem import KernelProblem
from cubek.workloads.conv_fields import conv_choices, conv_works
from cubek.workloads.defaults import as_list, defaults_for
from cubek.workloads.ranges import Span, parse_ranged_shape, parse_size, point_count
from cubek.workloads.whole_numbers import parse_whole_number
from cubek.workloads.work import Work, as_labels, matmul_works

VERSION = 1  # a stored format: every later release reads every earlier version


def whole_number(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise InputError(f"{name} is {reprlib.repr(value)}; give a whole number")
    return parse_whole_number(name, str(value))


def _number(value: object, info: ValidationInfo) -> int:
    return whole_number(str(info.field_name), value)


def _one_or_more(value: object, info: ValidationInfo) -> list[Any]:
    if value == []:
        raise InputError(f"{str(info.field_name).rstrip('_')} is an empty list; give at least one")
    return as_list(value)


def _numbers(value: object, info: ValidationInfo) -> list[int]:
    return [_number(item, info) for item in _one_or_more(value, info)]


def _sides(value: object, info: ValidationInfo) -> list[int | Span]:
    return [
        parse_size(str(info.field_name), item) if isinstance(item, str) else _number(item, info)
        for item in _one_or_more(value, info)
    ]


def _rows(value: object, info: ValidationInfo) -> list[int | Span] | str:
    return "batch" if str(value).strip().lower() == "batch" else _sides(value, info)


_Number = Annotated[int, BeforeValidator(_number)]
_Sizes = Annotated[list[int] | None, BeforeValidator(_numbers)]
_Sides = Annotated[list[int | Span] | None, BeforeValidator(_sides)]
_Rows = Annotated[list[int | Span] | str | None, BeforeValidator(_rows)]
_Words = Annotated[list[str] | None, BeforeValidator(_one_or_more)]
_Entries = Annotated[list[Any], BeforeValidator(as_list)]  # so [matmul] reads as [[matmul]]


class _Defaults(BaseModel):
    """Keys that both the top of a file and an entry may set."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    dtype: str | None = None
    batch: _Sizes = None
    precision: str | None = None
    epilogue: str | None = None

    def _given(self, *but: str) -> dict[str, Any]:
        return self.model_dump(exclude=set(but), exclude_none=True, by_alias=True)


class _MatmulDefaults(_Defaults):
    a_layout: str | None = None
    b_layout: str | None = None
    scaling: str | None = None
    out_dtype: str | None = None


class _ConvDefaults(_Defaults):
    layout: _Words = None
    pass_: _Words = Field(None, alias="pass")


class SweepFile(_MatmulDefaults, _ConvDefaults):
    version: _Number = VERSION
    description: str = ""
    captured_us: _Number = 0
    matmul: _Entries = []
    conv: _Entries = []
    kernel: _Entries = []

    def given_defaults(self) -> dict[str, Any]:
        return self._given("version", "description", "captured_us", *ENTRY_KINDS)


class Entry(_Defaults):
    calls: _Number = 1
    label: str = ""

    @abstractmethod
    def _choices(self, defaults: Mapping[str, Any]) -> list[list[Any]]:
        """The values of each key that takes a list."""

    @abstractmethod
    def works(self, defaults: Mapping[str, Any]) -> Iterator[Work]:
        """One for each combination of the choices."""

    def problem_count(self, defaults: Mapping[str, Any]) -> int:
        return math.prod(map(len, self._choices(defaults)))


class MatmulEntry(Entry, _MatmulDefaults):
    op: Literal["matmul"] = "matmul"
    shape: str | None = None
    m: _Rows = None
    n: _Sides = None
    k: _Sides = None
    align_bytes: _Number | None = None

    def works(self, defaults: Mapping[str, Any]) -> Iterator[Work]:
        fields = defaults_for(self.op, defaults) | self._given(
            "op", "shape", "calls", "label", *"mnk"
        )
        for sizes in itertools.product(*self._choices(defaults)):
            named: dict[str, Any] = dict(zip(("m", "n", "k", "batch"), sizes, strict=True))
            yield from matmul_works(fields | named, self.calls, as_labels(self.label))

    def problem_count(self, defaults: Mapping[str, Any]) -> int:
        return math.prod(sum(map(point_count, sizes)) for sizes in self._choices(defaults))

    def _choices(self, defaults: Mapping[str, Any]) -> list[list[Any]]:
        batch = self.batch or as_list(defaults.get("batch", 1))
        if self.shape is not None:
            if self.m or self.n or self.k:
                raise InputError("has both shape and m, n or k; keep one of the two forms")
            return [*([size] for size in parse_ranged_shape(self.shape)), batch]
        if not (self.m and self.n and self.k):
            missing = ", ".join(name for name in "mnk" if not getattr(self, name))
            raise InputError(f'lacks {missing}; give m, n and k, or shape = "MxNxK"')
        if isinstance(self.m, str):  # a linear layer takes a batch as the rows of one product
            return [batch, self.n, self.k, [1]]
        return [self.m, self.n, self.k, batch]


class ConvEntry(Entry, _ConvDefaults):
    op: Literal["conv"] = "conv"
    input: Any = None
    weight: Any = None
    stride: Any = None
    padding: Any = None
    extra_padding: Any = None
    dilation: Any = None
    groups: _Number | None = None
    weight_layout: str | None = None
    out_layout: str | None = None

    def works(self, defaults: Mapping[str, Any]) -> Iterator[Work]:
        return conv_works(self._fields(), defaults, self.calls, as_labels(self.label))

    def _choices(self, defaults: Mapping[str, Any]) -> list[list[Any]]:
        return conv_choices(self._fields(), defaults)

    def _fields(self) -> dict[str, Any]:
        return self._given("op", "calls", "label")


class KernelEntry(Entry):
    """A captured call of a user's kernel. Reading it opens none of the call's files."""

    op: Literal["kernel"] = "kernel"
    name: str = ""
    keys: list[str] = Field(default_factory=list)
    sizes: list[int] = Field(default_factory=list)
    traits: list[str] = Field(default_factory=list)

    def works(self, defaults: Mapping[str, Any]) -> Iterator[Work]:
        if stray := self.model_fields_set & _Defaults.model_fields.keys():
            raise InputError(f"{min(stray)} does not apply to a captured kernel; remove it")
        problem = KernelProblem(self.name, tuple(self.keys), tuple(self.sizes), tuple(self.traits))
        yield Work(problem, self.calls, as_labels(self.label))

    def _choices(self, defaults: Mapping[str, Any]) -> list[list[Any]]:
        return []


# By the key of `SweepFile` that lists them. Another operation adds a model, a key and a row here.
ENTRY_KINDS: dict[str, type[Entry]] = {
    "matmul": MatmulEntry,
    "conv": ConvEntry,
    "kernel": KernelEntry,
}
