"""The fields that an option, or the top of a file, may set for many problems at once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cubek.core.errors import InputError
from cubek.core.fields import PRECISIONS, parse_choice
from cubek.core.problem import Problem
from cubek.ops.conv.problem import CONV_PRECISIONS, ConvProblem
from cubek.ops.matmul.problem import MatmulProblem

ALL_PASSES = "all"

_SHARED = ("dtype", "batch", "precision", "epilogue")
DEFAULT_FIELDS = {
    "matmul": (*_SHARED, "a_layout", "b_layout", "scaling", "out_dtype"),
    "conv": (*_SHARED, "layout", "pass"),
}
_KNOWN = tuple(dict.fromkeys(name for names in DEFAULT_FIELDS.values() for name in names))
_NOUNS = {"matmul": "a matmul", "conv": "a convolution"}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def means_all_passes(name: str) -> bool:
    return name.strip().lower() == ALL_PASSES


def defaults_for(op: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in defaults.items() if _applies(op, name, value)}


def _applies(op: str, name: str, value: object) -> bool:
    if (op, name) == ("conv", "precision"):
        return parse_choice(name, value, PRECISIONS) in CONV_PRECISIONS
    return name in DEFAULT_FIELDS[op]


def check_defaults(defaults: Mapping[str, Any]) -> None:
    """Refuse a bad value early, or it would be blamed on the first problem that takes it."""
    if unknown := defaults.keys() - set(_KNOWN):
        raise InputError(f"{min(unknown)!r} takes no default; use {', '.join(_KNOWN)}")
    for batch in set(as_list(defaults.get("batch", 1))):
        MatmulProblem(1, 1, 1, **defaults_for("matmul", defaults) | {"batch": batch})
    for layout in set(as_list(defaults.get("layout", []))):
        ConvProblem((1, 1, 1), (1, 1, 1), layout=layout)
    for name in set(as_list(defaults.get("pass", []))):
        try:
            if not means_all_passes(name):
                ConvProblem((1, 1, 1), (1, 1, 1), pass_=name)
        except InputError as error:
            raise InputError(f"{error}, or {ALL_PASSES}") from None


def check_defaults_apply(
    defaults: Mapping[str, Any], problems: Sequence[Problem], spelt: Callable[[str], str] = str
) -> None:
    """Refuse a default that none of `problems` could take. `spelt` gives the user's name for it."""
    ops = {problem.op for problem in problems}
    if len(ops := ops & DEFAULT_FIELDS.keys()) != 1:
        return
    (op,) = ops
    for name, value in defaults.items():
        if not _applies(op, name, value):
            what = f"{spelt(name)} {value}" if name in DEFAULT_FIELDS[op] else spelt(name)
            raise InputError(
                f"{what} does not apply to {_NOUNS[op]}, and there is no other kind of "
                f"problem here; remove it. {_NOUNS[op].capitalize()} takes "
                f"{', '.join(map(spelt, DEFAULT_FIELDS[op]))}"
            )
    batches = {problem.input[0] for problem in problems if isinstance(problem, ConvProblem)}
    if batches and "batch" in defaults and batches.isdisjoint(as_list(defaults["batch"])):
        raise InputError(
            f"{spelt('batch')} changes nothing, as each convolution states its own batch; remove "
            "it, or leave theirs open: N in an input such as Nx64x56x56, or no batch column"
        )
