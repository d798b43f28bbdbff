"""The options that describe a problem, declared once for every command that takes a shape."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from cubek.core.matmul import MatmulProblem, parse_shape

Fields = dict[str, Any]  # the problem's fields that the user set

_LAYOUT = "row (the default), or col as in nn.Linear."
_HELP = {
    "dtype": "fp32 (the default), fp16, bf16, fp8 (e4m3fn) or int8.",
    "a_layout": _LAYOUT,
    "b_layout": _LAYOUT,
    "batch": "Separate pairs of matrices; 1 by default.",
    "precision": "For fp32 on a GPU: ieee (the default) or tf32.",
    "epilogue": "none (the default), bias, relu, gelu, silu, or both as in bias_gelu.",
    "scaling": "For fp8 and int8: none (the default), tensor, or row (of A, and column of B).",
    "out_dtype": "For fp8 and int8: bf16 (the default), fp16, fp32; int32 for plain int8 sums.",
}


def _option(name: str) -> inspect.Parameter:
    kind: Any = int if name == "batch" else str
    annotation = Annotated[kind | None, typer.Option(help=_HELP[name])]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def problem_of(shape: str, fields: Fields) -> MatmulProblem:
    return MatmulProblem(*parse_shape(shape), **fields)


def takes_problem_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show the options in place of the keyword `fields`, and pass that those that were given."""

    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        fields = {name: value for name in _HELP if (value := arguments.pop(name)) is not None}
        problem_of("2x2x2", fields)  # so that a bad option is not blamed on a shape or a file
        command(fields=fields, **arguments)

    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        parameters += map(_option, _HELP) if parameter.name == "fields" else [parameter]
    with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_options
