"""How a layer of experts is written in sweep files and on the command line."""

from functools import partial
from typing import ClassVar

from cubek.ops.grouped.experts.problem import ExpertsProblem
from cubek.ops.grouped.spelling import SHARED_FIELDS, RaggedSpelling
from cubek.workloads.ranges import parse_size
from cubek.workloads.spelling import LONG_PROMPT, Field
from cubek.workloads.whole_numbers import parse_switch, parse_whole_number

_size = partial(Field, parse=parse_whole_number, takes_list=True)


class _Experts(RaggedSpelling):
    op, noun, kind = ExpertsProblem.op, "a layer of experts", ExpertsProblem
    fields = (
        Field("tokens", parse_size, takes_list=True, columns=("num_tokens",)),
        _size("hidden", columns=("hidden_size",)),
        _size("intermediate", columns=("intermediate_size", "moe_intermediate_size")),
        _size("experts", columns=("num_experts",)),
        _size("top_k", columns=("num_experts_per_tok",)),
        Field("epilogue"),
        Field("interleaved", parse_switch),
        *SHARED_FIELDS,
    )
    size_columns = ("tokens", "hidden", "intermediate", "experts", "top_k")
    example: ClassVar = dict.fromkeys(size_columns, 1) | {"weight_format": "int4"}
    forms, ranged, other_names = (size_columns,), ("tokens",), "moe"
    varies_from = 2

    metavar = "SPEC"
    syntax = "Write it as in tokens=64,hidden=2048,intermediate=768,experts=128,top_k=8."
    range_syntax = "Tokens may be a range: 1..8192."
    run_help = "Run a random layer of experts."

    def long_length(self, problem: object) -> int:
        return LONG_PROMPT


SPELLING = _Experts()
