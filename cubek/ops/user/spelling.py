"""A captured call of a user's kernel, in a sweep file. Reading it opens none of its files."""

import reprlib
from typing import Any

from cubek.core.errors import InputError
from cubek.ops.user.problem import KernelProblem
from cubek.workloads.spelling import Field, Spelling, Values


def _items(name: str, value: object) -> tuple[Any, ...]:
    if not isinstance(value, list):
        raise InputError(f"{name} is {reprlib.repr(value)}; give a list")
    return tuple(value)


class _Kernel(Spelling):
    op, noun = KernelProblem.op, "a captured kernel"
    fields = (Field("name"), Field("keys", _items), Field("sizes", _items), Field("traits", _items))
    unstamped_keys = "name keys sizes traits"

    def problem(self, values: Values) -> KernelProblem:
        return KernelProblem(values.pop("name", ""), **values)


SPELLING = _Kernel()
