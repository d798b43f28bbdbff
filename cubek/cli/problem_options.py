"""The options that describe a problem, declared once for every command that takes a shape."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from cubek.core.errors import InputError
from cubek.core.problem import GemmProblem
from cubek.workloads.conv_spec import read_conv_spec
from cubek.workloads.defaults import (
    DEFAULT_FIELDS,
    check_defaults,
    check_defaults_apply,
    defaults_for,
)
from cubek.workloads.location import located
from cubek.workloads.ranges import AXES, parse_ranged_shape
from cubek.workloads.work import Work, matmul_works

Fields = dict[str, Any]  # the problem's fields that the user set
Command = Callable[..., None]

# How a problem of each operation is typed.
METAVARS = {"matmul": "MxNxK", "conv": "SPEC"}
SYNTAX = {
    "matmul": "A is MxK, B is KxN.",
    "conv": "As in input=8x64x56x56,weight=128x64x3x3,stride=2,padding=1, in torch's axis order; "
    "also dilation=, groups=, layout=, pass=.",
}

_LAYOUT = "row (the default), or col as in nn.Linear."
_HELP = {
    "dtype": "fp32 (the default), fp16 or bf16; for a matmul also fp8 (e4m3fn), fp8_fnuz or int8.",
    "a_layout": _LAYOUT,
    "b_layout": _LAYOUT,
    "batch": "Separate pairs of matrices, or the N of an input such as Nx3x224x224; 1 by default.",
    "layout": "For a convolution: contiguous (the default) or channels_last.",
    "pass": "For a convolution: forward (the default), data_grad or weight_grad; in a sweep, all.",
    "precision": "ieee (the default); on a GPU tf32 for fp32, or fast for fp8 (use_fast_accum).",
    "epilogue": "none (the default), bias, relu, gelu, silu, or both as in bias_gelu.",
    "scaling": "For fp8 and int8: none (the default), tensor, or row (of A, and column of B).",
    "out_dtype": "For fp8 and int8: bf16 (the default), fp16, fp32; int32 for plain int8 sums.",
}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _option(name: str, ops: Sequence[str]) -> inspect.Parameter:
    """Another operation's option is hidden but accepted, so that its refusal can say why."""
    kind: Any = int if name == "batch" else str
    hidden = not any(name in DEFAULT_FIELDS[op] for op in ops)
    annotation = Annotated[kind | None, typer.Option(_flag(name), help=_HELP[name], hidden=hidden)]
    return inspect.Parameter(
        f"{name}_", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def typed_works(op: str, text: str, fields: Fields) -> list[Work]:
    if op == "matmul":
        sizes = dict(zip(AXES, parse_ranged_shape(text), strict=True))
        return matmul_works(defaults_for(op, fields) | sizes)
    with located(repr(text)):
        return read_conv_spec(text, fields)


def check_options_apply(fields: Fields, works: Sequence[Work]) -> None:
    check_defaults_apply(fields, [work.problem for work in works], _flag)


def problem_of(op: str, text: str, fields: Fields) -> GemmProblem:
    """For a command that takes exactly one."""
    works = typed_works(op, text, fields)
    check_options_apply(fields, works)
    if works[0].ranges:
        raise InputError("this command takes one shape; a range is for `cubek-tune sweep`")
    if len(works) > 1:
        raise InputError("this command takes one pass; use forward, data_grad or weight_grad")
    problem = works[0].problem
    assert isinstance(problem, GemmProblem)
    return problem


def takes_problem_options(
    ops: Sequence[str] = tuple(GemmProblem.kinds()),
) -> Callable[[Command], Command]:
    """Show the options in place of the keyword `fields`, and pass that those that were given."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_options(**arguments: Any) -> None:
            values = {name: arguments.pop(f"{name}_") for name in _HELP}
            fields = {name: value for name, value in values.items() if value is not None}
            check_defaults(fields)
            command(fields=fields, **arguments)

        options = [_option(name, ops) for name in _HELP]
        parameters: list[inspect.Parameter] = []
        for parameter in inspect.signature(command).parameters.values():
            parameters += options if parameter.name == "fields" else [parameter]
        with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_options.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_options

    return decorate
