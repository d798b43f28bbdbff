"""How a grouped product is written in sweep files and on the command line."""

import reprlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import ClassVar

from cubek.core.errors import InputError
from cubek.ops.grouped.problem import PASSES, GroupedProblem, Ragged
from cubek.ops.matmul.spelling import WEIGHT_FIELDS, WEIGHT_LOOKALIKES, settle_weight
from cubek.workloads.ranges import parse_size
from cubek.workloads.spelling import DTYPE, LOOKALIKES, Field, Spelling, Values
from cubek.workloads.whole_numbers import parse_whole_number


def _skew(name: str, value: object) -> float:
    try:
        return float(str(value).replace(",", "."))
    except ValueError:
        raise InputError(f"{name} is {reprlib.repr(value)}; give a number, as in 0.5") from None


SHARED_FIELDS = (
    replace(DTYPE, option="fp32 (the default), fp16 or bf16."),
    Field("precision", option="ieee (the default); on a GPU tf32 for fp32."),
    Field("b_layout", columns=("layout_b",)),
    Field("skew", _skew, takes_list=True, option="0 for even routing; 0.5 by default."),
    *WEIGHT_FIELDS,
)


class RaggedSpelling(Spelling):
    kind: ClassVar[type[Ragged]]
    lookalikes: ClassVar = {**WEIGHT_LOOKALIKES, **LOOKALIKES}

    def from_row(self, values: Values, columns: Collection[str], cut_off: Sequence[str]) -> Values:
        self.require_cells(values, self.size_columns)
        return values

    def settle(self, given: Values, defaults: Values) -> Values:
        values = defaults | given
        if missing := ", ".join(name for name in self.size_columns if name not in values):
            raise InputError(f"lacks {missing}; give {', '.join(self.size_columns)}")
        return settle_weight(values, given, defaults)

    def problem(self, values: Values) -> Ragged:
        return self.kind(**values)


class _Grouped(RaggedSpelling):
    op, noun, kind = GroupedProblem.op, "a grouped product", GroupedProblem
    fields = (
        Field("rows", parse_size, takes_list=True),
        *(Field(name, parse_whole_number, takes_list=True) for name in ("n", "k", "groups")),
        *SHARED_FIELDS,
        Field("pass", takes_list=True, plural="passes"),
    )
    size_columns = ("rows", "n", "k", "groups")
    example: ClassVar = dict.fromkeys(size_columns, 1) | {"weight_format": "int4"}
    forms, ranged, other_names = (size_columns,), ("rows",), "grouped_?(ge|mat)?mm?(ul)?"
    varies_from = 2

    metavar, syntax = "SPEC", "Write it as in rows=512,n=768,k=2048,groups=128."
    range_syntax = "Rows may be a range: 1..8192."
    run_help = "Multiply random groups of rows, each by its own matrix."

    def settle(self, given: Values, defaults: Values) -> Values:
        if given.get("pass", PASSES[0]) not in (PASSES[0], [PASSES[0]]):
            defaults = {name: value for name, value in defaults.items() if name != "weight_format"}
        return super().settle(given, defaults)

    def problem(self, values: Values) -> Ragged:
        return super().problem({"pass_": values.pop("pass", PASSES[0])} | values)


SPELLING = _Grouped()
