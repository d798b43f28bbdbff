"""Convolutions from their fields, as a SPEC, a TOML entry or a CSV row gives them."""

import itertools
import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from cubek.core.errors import InputError
from cubek.ops.conv.problem import CONTIGUOUS, FORWARD, PASSES, ConvProblem
from cubek.ops.matmul.problem import TIMES_SIGN
from cubek.workloads.defaults import as_list, defaults_for, means_all_passes
from cubek.workloads.work import Work

OPEN_BATCH = "N"  # as the first size of an input, it stands for `batch`
SHAPES = ("input", "weight")

# The fields that hold several sizes, and how to write each.
_EXAMPLES = {
    "input": "8x64x56x56",
    "weight": "128x64x3x3",
    "stride": "2 or 2x1",
    "padding": "1 or 0x3, or same or valid",
    "dilation": "2 or 2x1",
    "extra_padding": "1 or 0x1",
}
CONV_FIELDS = (
    *_EXAMPLES,
    *("groups", "batch", "dtype", "layout", "weight_layout", "out_layout"),
    *("pass", "precision", "epilogue"),
)


def _sizes(name: str, value: object) -> list[Any] | str:
    """The sizes in `2x1`, `(2, 1)`, `2` or a list. Not in `1,0`, which may be a decimal."""
    text = str(value).strip().lower()
    if name == "padding" and text in ("same", "valid"):
        return text
    if isinstance(value, list):
        parts = [str(part).lower() for part in value]
    elif bracketed := re.fullmatch(r"[(\[](.*?),?[)\]]", text):
        parts = bracketed[1].split(",")
    else:
        parts = TIMES_SIGN.split(text)
    sizes: list[Any] = []
    for part in map(str.strip, parts):
        if name == "input" and not sizes and part.upper() == OPEN_BATCH:
            sizes.append(OPEN_BATCH)
        elif number := re.fullmatch(r"([+-]?[0-9]{1,18})(\.00?)?", part):
            sizes.append(int(number[1]))
        else:
            raise InputError(
                f"{name} is {reprlib.repr(value)}; give whole numbers, as in {_EXAMPLES[name]}"
            )
    return sizes


def conv_choices(fields: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[list[Any]]:
    """The inputs, layouts and passes. Every combination of them is a problem."""
    if missing := [name for name in SHAPES if name not in fields]:
        raise InputError(
            f"no value for {', '.join(missing)}; give input and weight in torch's axis order, "
            f"as in {_EXAMPLES['input']} and {_EXAMPLES['weight']}"
        )
    given = {**defaults, **fields}
    shape = list(_sizes("input", fields["input"]))
    inputs = [shape]
    if shape[:1] == [OPEN_BATCH]:
        inputs = [[batch, *shape[1:]] for batch in as_list(given.get("batch", 1))]
    elif "batch" in fields and as_list(fields["batch"]) != shape[:1]:
        raise InputError(
            f"input and batch give different batches; remove batch, or start input with "
            f"{OPEN_BATCH}, as in {OPEN_BATCH}x64x56x56"
        )
    passes = as_list(given.get("pass", FORWARD))
    return [
        inputs,
        as_list(given.get("layout", CONTIGUOUS)),
        [each for name in passes for each in (PASSES if means_all_passes(name) else [name])],
    ]


def conv_works(
    fields: Mapping[str, Any],
    defaults: Mapping[str, Any],
    calls: int = 1,
    labels: tuple[str, ...] = (),
) -> Iterator[Work]:
    choices = conv_choices(fields, defaults)
    fixed = defaults_for("conv", defaults) | dict(fields)
    for name in ("input", "batch", "layout", "pass"):
        fixed.pop(name, None)
    fixed |= {name: _sizes(name, fixed[name]) for name in _EXAMPLES if name in fixed}
    for shape, layout, pass_ in itertools.product(*choices):
        problem = ConvProblem(shape, layout=layout, pass_=pass_, **fixed)
        is_open = problem.dtype == "fp32" and "precision" not in fixed
        yield Work(problem, calls, labels, open_precision=is_open)
