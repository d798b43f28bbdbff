"""A call of an engine's kernel, in a sweep file."""

from cubek.core.errors import InputError
from cubek.ops.engine.problem import EngineProblem
from cubek.workloads.spelling import Field, Spelling, Values
from cubek.workloads.whole_numbers import parse_switch, parse_whole_number

_REQUIRED = ("engine", "kernel", "tokens", "n", "k")
_COUNTS = ("n", "k", "experts", "top_k", "block_n", "block_k")


class _Engine(Spelling):
    op, noun = EngineProblem.op, "an engine's kernel"
    fields = (
        *map(Field, ("engine", "kernel", "dtype", "quantization")),
        *(Field(name, parse_whole_number) for name in _COUNTS),
        Field("per_channel", parse_switch),
        Field("tokens", parse_whole_number, takes_list=True),
    )

    def problem(self, values: Values) -> EngineProblem:
        if missing := [name for name in _REQUIRED if name not in values]:
            raise InputError(f"no value for {', '.join(missing)}; give {', '.join(_REQUIRED)}")
        return EngineProblem(**values)


SPELLING = _Engine()
