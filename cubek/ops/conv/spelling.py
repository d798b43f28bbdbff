"""How a convolution is written in sweep files and on the command line."""

import re
import reprlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from cubek.core.errors import InputError
from cubek.core.fields import PRECISIONS, parse_choice, parse_extent
from cubek.ops.conv.fields import (
    CHANNELS_LAST,
    CONV_PRECISIONS,
    FORWARD,
    MAX_SIZE,
    MAX_STRIDE,
    PASSES,
)
from cubek.ops.conv.problem import ConvProblem
from cubek.ops.matmul.problem import PACKED, TIMES_SIGN
from cubek.workloads.ranges import ShapeRange, is_range, parse_size, points
from cubek.workloads.spelling import (
    BATCH,
    DTYPE,
    EPILOGUE,
    LIKE_BATCH,
    LIKE_OUT_DTYPE,
    LOOKALIKES,
    Field,
    Spelling,
    Values,
    as_list,
    parse_text,
)
from cubek.workloads.whole_numbers import parse_switch, parse_whole_number

ALL_PASSES = "all"

_OPEN_BATCH = "N"  # as the first size of an input, it stands for `batch`
_SHAPES = ("input", "weight")
_ANY_AXIS = "([dhwxyz012]|depth|height|width)"

# A CSV may have a column for each size, as DeepBench's lists do.
_AXES = ("d", "h", "w")  # in torch's order, whatever the columns' is
_CHANNELS = ("in_channels", "out_channels")
_NEEDED_COLUMNS = ("in_w", *_CHANNELS, "filter_w")
# By the prefix of its columns: the field that it goes to, and its other prefix.
_PER_AXIS = {
    "in": ("input", "input"),
    "filter": ("weight", "kernel"),
    "pad": ("padding", "padding"),
    "stride": ("stride", "stride"),
    "dilation": ("dilation", "dilation"),
}


def _sizes(example: str, name: str, value: object) -> tuple[Any, ...] | str:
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
        if name == "input" and not sizes and (is_range(part) or part.upper() == _OPEN_BATCH):
            sizes.append(parse_size("batch", part) if is_range(part) else _OPEN_BATCH)
        elif number := re.fullmatch(r"([+-]?[0-9]{1,18})(\.00?)?", part):
            sizes.append(int(number[1]))
        else:
            only = "; only the batch may be a range" * is_range(part)
            raise InputError(
                f"{name} is {reprlib.repr(value)}; give whole numbers, as in {example}{only}"
            )
    return tuple(sizes)


def _size_cell(name: str, text: str) -> int:
    least, most = not name.startswith("pad"), MAX_STRIDE if "stride" in name else MAX_SIZE
    return parse_extent(name, parse_whole_number(name, text), int(least), most)


def _pass(name: str, value: object) -> str:
    if parse_text(name, value).strip().lower() == ALL_PASSES:
        return ALL_PASSES
    try:
        return ConvProblem((1, 1, 1), (1, 1, 1), pass_=str(value)).pass_
    except InputError as error:
        raise InputError(f"{error}, or {ALL_PASSES}") from None


_SIZE_COLUMNS = (
    *(Field(name, _size_cell, only="csv") for name in _CHANNELS),
    *(
        Field(f"{prefix}_{axis}", _size_cell, only="csv", columns=(f"{other}_{axis}",))
        for prefix, (_, other) in _PER_AXIS.items()
        for axis in _AXES
    ),
)


class _Conv(Spelling):
    op, noun = ConvProblem.op, "a convolution"
    fields = (
        Field("input", partial(_sizes, "8x64x56x56")),
        Field("weight", partial(_sizes, "128x64x3x3")),
        Field("stride", partial(_sizes, "2 or 2x1")),
        Field(
            "padding",
            partial(_sizes, "1 or 0x3, or same or valid"),
            columns=("pad",),
            may_start_0x=True,
        ),
        Field("dilation", partial(_sizes, "2 or 2x1")),
        Field("extra_padding", partial(_sizes, "1 or 0x1"), may_start_0x=True),
        Field("groups", parse_whole_number),
        replace(DTYPE, option="fp32 (the default), fp16 or bf16."),
        replace(BATCH, option="the N of an input such as Nx3x224x224; 1 by default."),
        Field("precision", option="ieee (the default); on a GPU tf32 for fp32."),
        EPILOGUE,
        Field(
            "layout",
            option="contiguous (the default) or channels_last.",
            takes_list=True,
            columns=("memory_format",),
        ),
        Field("weight_layout"),
        Field("out_layout"),
        Field(
            "pass",
            _pass,
            option="forward (the default), data_grad or weight_grad; in a sweep, all.",
            takes_list=True,
            plural="passes",
        ),
        Field("weight_format"),
        Field("residual", parse_switch),
        *_SIZE_COLUMNS,
    )
    example: ClassVar = {"input": (_OPEN_BATCH, 1, 1), "weight": (1, 1, 1)}
    ranged = (ConvProblem.LENGTH,)
    unstamped_keys = (
        "input weight dtype stride padding dilation groups extra_padding "
        "layout weight_layout out_layout pass precision epilogue"
    )

    metavar = "SPEC"
    syntax = (
        "Write it as input=8x64x56x56,weight=128x64x3x3,stride=2x1,padding=1, in torch's axis "
        "order; also dilation=, groups=, layout=, pass=."
    )
    range_syntax = "The batch may be a range: input=1..64x64x56x56."
    run_help = "Run one pass of this convolution on random tensors."

    forms, other_names = (_NEEDED_COLUMNS, _SHAPES), "conv(olution|[123]d)"
    size_columns = tuple(column.name for column in _SIZE_COLUMNS)
    lookalikes: ClassVar = {
        f"{LIKE_BATCH}|n|mb|minibatch|images": "batch",
        f".*strides?{_ANY_AXIS}?|s[dhw]|[uv]|steps?": "stride, or stride_h and stride_w",
        "pad(ding)?mode": "note_padding_mode if it is zeros, the only kind that is served",
        f"(?!out).*pad(s|dings?)?({_ANY_AXIS}|top|bottom|left|right)?|p[dhw]": (
            "padding, or pad_h and pad_w"
        ),
        f".*dil(at(e|ed|ions?))?{_ANY_AXIS}?|d[dhw]": "dilation, or dilation_h and dilation_w",
        "(in|input)?(height|depth)|ih|[dh]": "in_h or in_d",
        "(filter|kernel|fil)(height|depth|size)|[kf][dh]": "filter_h or filter_d",
        "g|(n|num)?gro?u?ps?(count)?|(is)?depthwise": "groups",
        ".*layouts?|layout.|(data|mem)?format|channelslast|nhwc": "layout",
        "dir|direction|forw|fwd|bwd|backward|phase|mode|passes": "pass",
        "(is)?(transposed?|deconv)|out(put)?pad(ding)?.?": (
            "pass (a transposed convolution is the data_grad of another)"
        ),
        LIKE_OUT_DTYPE: "dtype",
        **LOOKALIKES,
    }

    def from_row(self, values: Values, columns: Collection[str], cut_off: Sequence[str]) -> Values:
        """A column for each size is restated in torch's shapes."""
        sizes = {name: values.pop(name) for name in self.size_columns if name in values}
        if "input" in columns and not sizes:
            return values
        # A row that lost its end would read as one with no padding or stride.
        lost = ", ".join(name for name in cut_off if name in self.size_columns)
        if lost and sizes.keys() >= set(_NEEDED_COLUMNS):
            raise InputError(f"the row ends before {lost}; give a cell for every size column")
        first = min((_AXES.index(name[-1]) for name in sizes if name not in _CHANNELS), default=-1)
        for prefix, (field, _) in _PER_AXIS.items():
            names = [f"{prefix}_{axis}" for axis in _AXES[first:]]
            given = [name for name in names if name in sizes]
            if not (given or field in _SHAPES):
                continue
            if field in values:
                other = (given or [*sizes, *names])[0]
                raise InputError(f"has both {field} and {other}; keep one of the two forms")
            values[field] = self.require_cells(sizes, names)
        inputs, outputs = self.require_cells(sizes, _CHANNELS)
        groups = parse_extent("groups", values.get("groups", 1))
        for name in _CHANNELS:
            if sizes[name] % groups:
                raise InputError(f"groups = {groups} does not divide {name} = {sizes[name]}")
        values["input"] = (_OPEN_BATCH, inputs, *values["input"])
        values["weight"] = (outputs, inputs // groups, *values["weight"])
        return values

    def takes(self, option: str, value: object) -> bool:
        if option == "precision":
            return parse_choice(option, value, PRECISIONS) in CONV_PRECISIONS
        return super().takes(option, value)

    def objection(self, option: str, value: object, problems: Sequence[ConvProblem]) -> str:
        asked = {size for each in as_list(value) for size in points(each)}
        if option != "batch" or any(problem.input[0] in asked for problem in problems):
            return ""
        return (
            "changes nothing, as each convolution states its own batch; remove it, or leave "
            "theirs open: N in an input such as Nx64x56x56, or no batch column"
        )

    def settle(self, given: Values, defaults: Values) -> Values:
        if missing := ", ".join(name for name in _SHAPES if name not in given):
            raise InputError(
                f"no value for {missing}; give input and weight in torch's axis order, "
                "as in 8x64x56x56 and 128x64x3x3"
            )
        values = {"batch": 1, "pass": FORWARD} | defaults | given
        if "weight_format" not in given:  # a default is for the products beside it
            values.pop("weight_format", None)
        elif given["weight_format"].strip().lower() == PACKED and "layout" not in given:
            values["layout"] = CHANNELS_LAST
        if (own := list(given["input"][:1])) != [_OPEN_BATCH]:
            if as_list(given.get("batch", own)) != own:
                raise InputError(
                    "input and batch give different batches; remove batch, or start input with "
                    f"{_OPEN_BATCH}, as in {_OPEN_BATCH}x64x56x56"
                )
            values["batch"] = own or 1
        named = (PASSES if name == ALL_PASSES else [name] for name in as_list(values["pass"]))
        return values | {"pass": [each for names in named for each in names]}

    def problem(self, values: Values) -> ConvProblem:
        batch = parse_extent("batch", values.pop("batch"), most=MAX_SIZE)
        return ConvProblem((batch, *values.pop("input")[1:]), pass_=values.pop("pass"), **values)

    def range_fields(self, shapes: ShapeRange) -> Values:
        fields = super().range_fields(shapes)
        return fields | {"input": "x".join(map(str, (fields.pop("batch"), *fields["input"][1:])))}

    def long_length(self, problem: ConvProblem) -> int:
        return 2  # images, so that a small batch is followed one step

    def leaves_precision_open(self, problem: ConvProblem, values: Values) -> bool:
        return problem.in_type.looser_precision == "tf32" and "precision" not in values


SPELLING = _Conv()
