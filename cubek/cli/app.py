"""What the commands share: their options, and how an error becomes an exit status."""

import atexit
import functools
import gc
import inspect
import io
import math
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter
from typing import Annotated, Any, TypeVar

import typer

from cubek.cli.display import say
from cubek.core.errors import CubekError, InputError, Refusal

T = TypeVar("T")

FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]
Db = Annotated[
    str | None,
    typer.Option(metavar="PATH_OR_URL", help="The store. Else $CUBEK_DB, else your data folder."),
]
DeviceName = Annotated[
    str, typer.Option("--device", help="auto, cpu, cuda:N, or any name in `cubek-tune devices`.")
]
Atomics = Annotated[
    bool, typer.Option("--allow-atomics", help="Admit split-K whose sums vary from run to run.")
]

_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_COUNT = r"[0-9]{1,6}(?:\.[0-9]+)?"
_PART = rf"({_COUNT}) *([a-z]*)"
# Only a lone number may go without a unit: the 30 of 1h30 could be minutes or seconds.
_DURATION = rf"{_COUNT}|(?:{_COUNT} *(?:h|min|m|s) *)+"


def _signed(function: Callable[..., T], parameters: Iterable[Parameter]) -> Callable[..., T]:
    """Typer makes a command's options from its signature."""
    keywords = [each.replace(kind=Parameter.KEYWORD_ONLY) for each in parameters]
    function.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    function.__annotations__ = {each.name: each.annotation for each in keywords}
    return function


def with_groups(**groups: Callable[..., Any]) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """A group is a function of options. They stand in for its keyword, which gets its result."""
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def decorate(command: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(command)
        def grouped(**given: Any) -> T:
            for name, group in groups.items():
                given[name] = group(**{member: given.pop(member) for member in members[name]})
            return command(**given)

        own = inspect.signature(command).parameters
        return _signed(grouped, (x for n in own for x in members.get(n, {n: own[n]}).values()))

    return decorate


def options_named(
    annotations: Mapping[str, Any], read: Callable[[dict[str, Any]], T]
) -> Callable[..., T]:
    """A group of options that are known only as data. `read` gets those that were given."""

    def group(**given: Any) -> T:
        return read({name[:-1]: value for name, value in given.items() if value is not None})

    parameters = (
        Parameter(f"{name}_", Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in annotations.items()
    )  # a name may be one of Python's keywords
    return _signed(group, parameters)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version  # slow to import

        print(f"cubek-tune {version('cubek-tune')}")
        raise typer.Exit


def _common_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def new_app(summary: str) -> typer.Typer:
    return typer.Typer(
        callback=_common_options,
        help=summary,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def parse_duration(option: str, text: str | None) -> float:
    """Seconds, from `90`, `90s`, `10m`, `1.5h` or `1h30m`; infinite for None."""
    if text is None:
        return math.inf
    written = text.strip().lower()
    parts = re.findall(_PART, written) if re.fullmatch(_DURATION, written) else []
    units = [_SECONDS[unit] for _, unit in parts]
    seconds = sum(float(count) * _SECONDS[unit] for count, unit in parts)
    if not seconds or units != sorted(set(units), reverse=True):
        raise InputError(
            f"{option} {text!r} is not a length of time; write it as 90s, 10m or 1h30m"
        )
    return seconds


def _skip_the_last_collection() -> None:
    """It takes half a second with torch loaded. Triton reports what it leaves as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def run(app: typer.Typer) -> None:
    """A user's mistake gets one message and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    gc.set_threshold(50_000, 20, 20)  # collections would take a third of torch's import
    atexit.register(_skip_the_last_collection)
    try:
        app()
    except (CubekError, OSError) as error:
        say(f"error: {error}")
        sys.exit(BAD_INPUT if isinstance(error, InputError | Refusal) else FAILED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
