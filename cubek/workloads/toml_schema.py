"""The keys of a TOML sweep file, and the problems that each kind of entry stands for."""

import itertools
import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationInfo, model_validator

from cubek.core.errors import InputError
from cubek.core.matmul import MatmulProblem, parse_shape
from cubek.workloads.whole_numbers import parse_whole_number
from cubek.workloads.work import Work, as_labels

VERSION = 1  # a stored format: every later release reads every earlier version


def whole_number(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise InputError(f"{name} is {reprlib.repr(value)}; give a whole number")
    return parse_whole_number(name, str(value))


def _number(value: object, info: ValidationInfo) -> int:
    return whole_number(str(info.field_name), value)


def _numbers(value: object, info: ValidationInfo) -> list[int]:
    if value == []:
        raise InputError(f"{info.field_name} is an empty list; give at least one size")
    return [_number(item, info) for item in _as_list(value)]


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


_Number = Annotated[int, BeforeValidator(_number)]
_Sizes = Annotated[list[int] | None, BeforeValidator(_numbers)]
_Entries = Annotated[list[Any], BeforeValidator(_as_list)]  # so [matmul] reads as [[matmul]]


class Defaults(BaseModel):
    """The keys that both the top of a file and an entry may set."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    dtype: str | None = None
    a_layout: str | None = None
    b_layout: str | None = None
    batch: _Sizes = None
    precision: str | None = None
    epilogue: str | None = None
    scaling: str | None = None
    out_dtype: str | None = None

    def given_defaults(self) -> dict[str, Any]:
        return self.model_dump(include=set(Defaults.model_fields), exclude_none=True)


class SweepFile(Defaults):
    version: _Number = VERSION
    description: str = ""
    matmul: _Entries = []

    @model_validator(mode="after")
    def _check_defaults(self) -> Self:
        # Here, so that a bad default is not blamed on the first entry that takes it.
        for batch in {min(self.batch), max(self.batch)} if self.batch else {1}:
            fields: dict[str, Any] = self.given_defaults() | {"batch": batch}
            MatmulProblem(1, 1, 1, **fields)
        return self


class MatmulEntry(Defaults):
    op: Literal["matmul"] = "matmul"
    shape: str | None = None
    m: _Sizes = None
    n: _Sizes = None
    k: _Sizes = None
    align_bytes: _Number | None = None
    calls: _Number = 1
    label: str = ""

    def problem_count(self, defaults: Mapping[str, Any]) -> int:
        return math.prod(map(len, self._axes(defaults)))

    def works(self, defaults: Mapping[str, Any]) -> Iterator[Work]:
        not_fields = {"op", "shape", "calls", "label"}
        fields = {**defaults, **self.model_dump(exclude=not_fields, exclude_none=True)}
        for sizes in itertools.product(*self._axes(defaults)):
            named: dict[str, Any] = dict(zip(("m", "n", "k", "batch"), sizes, strict=True))
            yield Work(MatmulProblem(**fields | named), self.calls, as_labels(self.label))

    def _axes(self, defaults: Mapping[str, Any]) -> list[list[int]]:
        """The values of m, n, k and batch."""
        batch = self.batch or _as_list(defaults.get("batch", 1))
        if self.shape is not None:
            if self.m or self.n or self.k:
                raise InputError("has both shape and m, n or k; keep one of the two forms")
            return [*([size] for size in parse_shape(self.shape)), batch]
        if not (self.m and self.n and self.k):
            missing = ", ".join(name for name in "mnk" if not getattr(self, name))
            raise InputError(f'lacks {missing}; give m, n and k, or shape = "MxNxK"')
        return [self.m, self.n, self.k, batch]


# By the key of `SweepFile` that lists them. Another operation adds a model, a key and a row here.
ENTRY_KINDS = {"matmul": MatmulEntry}
