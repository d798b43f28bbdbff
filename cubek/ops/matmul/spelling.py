"""How a matmul is written in sweep files and on the command line."""

import re
import reprlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from cubek.core.errors import InputError
from cubek.core.fields import FULL_ALIGN_BYTES, parse_choice
from cubek.core.types import TYPES, WEIGHT_TYPES, parse_dtype
from cubek.ops.matmul.problem import PACKED, TIMES_SIGN, WEIGHT_FORMATS, MatmulProblem, parse_shape
from cubek.workloads.ranges import ShapeRange, is_range, parse_size
from cubek.workloads.spelling import (
    BATCH,
    DTYPE,
    EPILOGUE,
    LIKE_BATCH,
    LIKE_OUT_DTYPE,
    LONG_PROMPT,
    LOOKALIKES,
    Field,
    Spelling,
    Values,
    as_list,
    parse_text,
)
from cubek.workloads.whole_numbers import parse_switch, parse_whole_number

SIZES = ("m", "n", "k")
MX_GROUP = 32

# The weight formats that take each of these.
_OF_FORMATS = {"group_size": tuple(WEIGHT_TYPES), "zero_points": ("int8", "int4")}

_LAYOUT_HELP = "row (the default), or col as in nn.Linear."
_TRANSPOSE = "(is)?(t|trans|transpose|transposed|op|order|major)"
_ROW_MAJOR = "(row or col, for a row-major output)"  # BLAS's transA is column-major


def _shape(name: str, value: object) -> Values:
    text = parse_text(name, value)
    sizes = TIMES_SIGN.split(text) if is_range(text) else parse_shape(text)
    if len(sizes) != len(SIZES):
        raise InputError(f"{reprlib.repr(text)} is not a shape; write MxNxK, as in 1..64x4096x1024")
    return {axis: parse_size(axis, size) for axis, size in zip(SIZES, sizes, strict=True)}


def _rows(name: str, value: object) -> Any:
    return "batch" if str(value).strip().lower() == "batch" else parse_size(name, value)


def parse_group_size(name: str, value: object) -> int:
    """Quantizers write -1 for all of K."""
    is_all = re.fullmatch("[-\N{MINUS SIGN}]1([.,]0)?", str(value).strip())
    return 0 if is_all else parse_whole_number(name, value)


def _weight_format(values: Values) -> str:
    return parse_choice("weight_format", values.get("weight_format") or "none", WEIGHT_FORMATS)


WEIGHT_FIELDS = (
    Field(
        "weight_format",
        option="none (the default); packed, for a frozen layer; int8, int4, fp8 or mxfp4.",
    ),
    Field(
        "group_size",
        parse_group_size,
        option="how much of K shares a quantized weight's scale; all by default, 32 in mxfp4.",
    ),
    Field(
        "zero_points",
        parse_switch,
        option="true if an int8 or int4 weight has them.",
        columns=("zero_point",),
    ),
)
WEIGHT_LOOKALIKES = {
    "(w|weights?)(d|data)?type": "dtype, or weight_format where the input has another",
    "(w|weights?)(bits|format|fmt|quant)|(n|num)?bits|q(type|scheme)"
    "|quant(i[sz]ation|i[sz]ed)?(type|method|scheme|format|mode|algo)?": "weight_format",
    "(q|quant|w|weight)group(size)?|groupk|gs": "group_size",
    "groupsize[mn]": "",  # knobs of Triton's kernels
    "(has|use)?(zp|q?zeros|zeropoints?)|(is)?a?sym(metric)?": "zero_points (true or false)",
}


def settle_weight(values: Values, given: Values, defaults: Values) -> Values:
    """`values`, less the defaults that its format cannot have."""
    name = _weight_format(values)
    for field in _OF_FORMATS.keys() - given.keys():
        if name not in _OF_FORMATS[field]:
            values.pop(field, None)
    if name == "mxfp4" and "group_size" not in given:
        is_own = _weight_format(defaults) in ("none", name)
        values["group_size"] = values.get("group_size", MX_GROUP) if is_own else MX_GROUP
    return values


def _could_be_a_layer(values: Values) -> bool:
    return (
        as_list(values.get("batch", 1)) == [1]
        and values.get("a_layout", "row").strip().lower() == "row"
        and values.get("align_bytes", FULL_ALIGN_BYTES) == FULL_ALIGN_BYTES
        and not TYPES[parse_dtype(values.get("dtype", "fp32"))].is_quantized
    )


class _Matmul(Spelling):
    op, noun = MatmulProblem.op, "a matmul"
    fields = (
        Field("shape", _shape, only="toml"),
        Field("m", _rows, takes_list=True),
        Field("n", parse_size, takes_list=True),
        Field("k", parse_size, takes_list=True),
        replace(DTYPE, option="fp32 (the default), fp16, bf16, fp8 (e4m3fn), fp8_fnuz or int8."),
        replace(BATCH, option="separate pairs of matrices; 1 by default."),
        Field(
            "precision",
            option="ieee (the default); on a GPU tf32 for fp32, or fast for fp8 (use_fast_accum).",
        ),
        EPILOGUE,
        Field("a_layout", option=_LAYOUT_HELP, columns=("layout_a",)),
        Field("b_layout", option=_LAYOUT_HELP, columns=("layout_b",)),
        Field("a_transposed", parse_switch, only="csv"),
        Field("b_transposed", parse_switch, only="csv"),
        Field(
            "scaling",
            option="for fp8 and int8, none (the default), tensor, or row (of A, and column of B); "
            "for fp8 also block (1x128 by 128x128).",
        ),
        *WEIGHT_FIELDS,
        Field("rival"),
        Field(
            "out_dtype",
            option="for fp8 and int8, bf16 (the default), fp16, fp32; int32 for plain int8 sums.",
            columns=("output_dtype",),
        ),
        Field("align_bytes", parse_whole_number),
    )
    example: ClassVar = dict.fromkeys(SIZES, 1) | {"weight_format": "int4"}
    ranged = (*SIZES, "batch")
    unstamped_keys = (
        "m n k dtype batch out_dtype a_layout b_layout align_bytes precision epilogue scaling"
    )

    metavar, syntax = "MxNxK", "A is MxK, B is KxN."
    range_syntax = "A size may be a range: 1..8192."
    run_help = "Multiply random matrices of this shape."

    forms, size_columns, other_names = (SIZES,), SIZES, "gemm|b?mm"
    lookalikes: ClassVar = {
        f"a{_TRANSPOSE}|{_TRANSPOSE}a": f"a_layout {_ROW_MAJOR}",
        f"b{_TRANSPOSE}|{_TRANSPOSE}b": f"b_layout {_ROW_MAJOR}",
        "(trans|transposed?|.?layouts?|layout.|ld[ab])": f"a_layout or b_layout {_ROW_MAJOR}",
        LIKE_OUT_DTYPE: "out_dtype",
        LIKE_BATCH: "batch (the number of separate products)",  # a batch_size often belongs in M
        "align(ment)?[ab]?": "align_bytes",
        "[ab]?scale[sd]?|scal(e|ing)(a|b|mode|type)|rowwise": "scaling (tensor, row or block)",
        "(is|use)?block(wise|scal(e[sd]?|ing))|weightblock(size|shape)": "scaling (block, for fp8)",
        **WEIGHT_LOOKALIKES,
        "(use|is)?(fp8)?fast(fp8)?acc(um(ulat(e|ion))?)?": "precision (ieee, or fast)",
        **LOOKALIKES,
    }

    def split(self, text: str) -> Values:
        return _shape("shape", text)

    def from_row(self, values: Values, columns: Collection[str], cut_off: Sequence[str]) -> Values:
        self.require_cells(values, SIZES)
        for operand in "ab":
            flag, name = f"{operand}_transposed", f"{operand}_layout"
            if flag in values:
                layout = "col" if values.pop(flag) else "row"
                if values.setdefault(name, layout).lower() != layout:
                    raise InputError(
                        f"{name} is {reprlib.repr(values[name])}, but {flag} means {layout}; "
                        "remove one of the two columns"
                    )
        return values

    def settle(self, given: Values, defaults: Values) -> Values:
        if "shape" in given and given.keys() & set(SIZES):
            raise InputError("has both shape and m, n or k; keep one of the two forms")
        values = defaults | given
        values |= values.pop("shape", {})
        if missing := ", ".join(name for name in SIZES if name not in values):
            raise InputError(f'lacks {missing}; give m, n and k, or shape = "MxNxK"')
        if values["m"] == "batch":  # a linear layer takes a batch as the rows of one product
            values["m"] = values.pop("batch", 1)
        if (dtype := values.get("dtype", "").strip().lower()) in WEIGHT_TYPES.keys() - TYPES.keys():
            raise InputError(f"{dtype} is a weight_format; give it as that, and the input's dtype")
        # A weight's defaults pass over the entries that cannot have them, such as attention's.
        if "weight_format" not in given and not _could_be_a_layer(values):
            values.pop("weight_format", None)
        if "rival" not in given and _weight_format(values) != PACKED:
            values.pop("rival", None)
        return settle_weight(values, given, defaults)

    def objection(self, option: str, value: object, problems: Sequence[MatmulProblem]) -> str:
        held = {problem.weight_format for problem in problems} - {""}
        if option == "weight_format" and not held and _weight_format({option: value}) != "none":
            return (
                "changes nothing here: it is for a layer's product, with no batch, a row-major A "
                "and a dtype of fp32, bf16 or fp16; remove it"
            )
        if option in _OF_FORMATS and value and held.isdisjoint(_OF_FORMATS[option]):
            formats = " or ".join(_OF_FORMATS[option])
            return f"is for a weight format of {formats}; give one of those, or remove it"
        return ""

    def problem(self, values: Values) -> MatmulProblem:
        return MatmulProblem(**values)

    def long_length(self, problem: MatmulProblem) -> int:
        return LONG_PROMPT if problem.batch == 1 and problem.a_layout == "row" else 0

    def range_text(self, shapes: ShapeRange) -> str:
        *sizes, batch = (dict(enumerate(shapes.largest.extents)) | dict(shapes.spans)).values()
        rest = str(shapes.largest).partition(" ")[2]
        rest = rest.replace(f"batch={shapes.largest.extents[-1]}", f"batch={batch}")
        return f"{'x'.join(map(str, sizes))} {rest}"


SPELLING = _Matmul()
