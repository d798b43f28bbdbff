"""The options that describe problems, made from each operation's spelling."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from cubek.cli import app
from cubek.core.errors import InputError
from cubek.core.problem import GemmProblem
from cubek.workloads.reading import located
from cubek.workloads.spelling import (
    Grid,
    Spelling,
    Values,
    check_options_apply,
    option_fields,
    read_options,
    typed_spellings,
)
from cubek.workloads.work import Work

Typed = list[tuple[str, str]]  # each problem's operation and text


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def typed_flags() -> str:
    return " or ".join(f"{flag(op)} {each.metavar}" for op, each in typed_spellings().items())


def field_options(*shown: Spelling) -> Callable[..., Values]:
    """Another operation's option is hidden but accepted, so that its refusal can say why."""
    shown = shown or tuple(typed_spellings().values())

    def option(name: str) -> Any:
        helps = {op.noun: op.options[name].option for op in shown if name in op.options}
        words = [f"For {noun}: {text}" for noun, text in helps.items()]
        if len(helps) == len(shown) and len(set(helps.values())) == 1:
            words = [helps[shown[0].noun]]
        declared = typer.Option(flag(name), help=" ".join(words), hidden=not helps)
        return Annotated[str | None, declared]

    return app.options_named({name: option(name) for name in option_fields()}, read_options)


def typed_problems(*, many: bool) -> Callable[..., Typed]:
    def option(each: Spelling) -> Any:
        words = f"{each.syntax} {each.range_syntax} Repeatable." if many else each.syntax
        declared = typer.Option(flag(each.op), metavar=each.metavar, help=words)
        return Annotated[list[str] | None, declared]

    return app.options_named(
        {op: option(each) for op, each in typed_spellings().items()},
        lambda given: [(op, text) for op, texts in given.items() for text in texts],
    )


def _read(op: str, text: str, options: Values) -> tuple[Grid, list[Work]]:
    spelling = typed_spellings()[op]
    written = spelling.split(text)
    with located(repr(text)):
        grid = spelling.grid(spelling.read(written, "typed"), options)
        return grid, list(grid)


def typed_works(op: str, text: str, options: Values) -> list[Work]:
    return _read(op, text, options)[1]


def problem_of(op: str, text: str, options: Values) -> GemmProblem:
    """For a command that takes exactly one."""
    grid, works = _read(op, text, options)
    check_options_apply(options, works, flag)
    if works[0].ranges:
        raise InputError("this command takes one shape; a range is for `cubek-tune sweep`")
    if len(works) > 1:
        name, values = next(each for each in grid.choices.items() if len(each[1]) > 1)
        raise InputError(f"this command takes one {name}; use {' or '.join(values)}")
    assert works[0].problem.product
    return works[0].problem.product
