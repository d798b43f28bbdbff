"""What the names in a CSV header mean."""

import difflib
import re
import reprlib
from collections.abc import Collection, Iterable, Sequence

from cubek.core.errors import InputError
from cubek.core.problem import GemmProblem
from cubek.workloads.conv_fields import CONV_FIELDS, SHAPES
from cubek.workloads.csv_conv import AXES, NEEDED_SIZES, SIZE_COLUMNS
from cubek.workloads.defaults import DEFAULT_FIELDS
from cubek.workloads.foreign import aiter

MATMUL_SIZES = ("m", "n", "k")
SIZES = (*MATMUL_SIZES, *SIZE_COLUMNS)

# A header has all the columns of at least one of these, which says what its rows may be.
FORMS = {MATMUL_SIZES: "matmul", NEEDED_SIZES: "conv", SHAPES: "conv"}

_ANY_ROW = ("op", "calls", "label")
OP_FIELDS = {
    "matmul": (
        *(*_ANY_ROW, *MATMUL_SIZES, *DEFAULT_FIELDS["matmul"]),
        *("a_transposed", "b_transposed", "align_bytes"),
    ),
    "conv": (*_ANY_ROW, *CONV_FIELDS, *SIZE_COLUMNS),
}
_OTHER_NAMES = {
    "op": ("operation",),
    "batch": ("b", "batch_count"),
    "dtype": ("data_type",),
    "out_dtype": ("output_dtype",),
    "a_layout": ("layout_a",),
    "b_layout": ("layout_b",),
    "calls": ("count",),
    "label": ("name", "labels"),
    "padding": ("pad",),
    "layout": ("memory_format",),
    **{f"in_{axis}": (f"input_{axis}",) for axis in AXES},
    **{f"filter_{axis}": (f"kernel_{axis}",) for axis in AXES},
    **{f"pad_{axis}": (f"padding_{axis}",) for axis in AXES},
}
_FIELDS = {
    op: {
        name.replace("_", ""): field
        for field in fields
        for name in (field, *_OTHER_NAMES.get(field, ()))
    }
    for op, fields in OP_FIELDS.items()
}

# Names from other tools. Ignoring one would tune the wrong problem, and its meaning varies:
# BLAS's transA is column-major, and a batch_size often belongs in M.
_TRANSPOSE = "(is)?(t|trans|transpose|transposed|op|order|major)"
_LAYOUT = "(row or col, for a row-major output)"
_OUT_DTYPE = "(c|d|o|out|output|result)(d|data)?type|d?type(c|d|out)"
_BATCH = "bs|bsz|(n|num)?batch(es|ed|size|dim)?"
_AXIS = "([dhwxyz012]|depth|height|width)"
_SHARED_LOOKALIKES = {
    "(a|b|ab|w|in|input|weight|elem|element|torch)?(d|data)?types?|d?type(a|b|in)|dt": "dtype",
    "(allow|use)?tf32|prec|computetype": "precision",
    "(has|use)?bias|act|activation": "epilogue",
    "(n|num)calls|callcount|cnt|occurrences|repeats?": "calls",
}
_LOOKALIKES = {
    "matmul": {
        f"a{_TRANSPOSE}|{_TRANSPOSE}a": f"a_layout {_LAYOUT}",
        f"b{_TRANSPOSE}|{_TRANSPOSE}b": f"b_layout {_LAYOUT}",
        "(trans|transposed?|.?layouts?|layout.|ld[ab])": f"a_layout or b_layout {_LAYOUT}",
        _OUT_DTYPE: "out_dtype",
        _BATCH: "batch (the number of separate products)",
        "align(ment)?[ab]?": "align_bytes",
        "[ab]?scale[sd]?|scal(e|ing)(a|b|mode|type)|rowwise": "scaling (none, tensor or row)",
        "(use|is)?(fp8)?fast(fp8)?acc(um(ulat(e|ion))?)?": "precision (ieee, or fast)",
        **_SHARED_LOOKALIKES,
    },
    "conv": {
        f"{_BATCH}|n|mb|minibatch|images": "batch",
        f".*strides?{_AXIS}?|s[dhw]|[uv]|steps?": "stride, or stride_h and stride_w",
        "pad(ding)?mode": "note_padding_mode if it is zeros, the only kind that is served",
        f"(?!out).*pad(s|dings?)?({_AXIS}|top|bottom|left|right)?|p[dhw]": (
            "padding, or pad_h and pad_w"
        ),
        f".*dil(at(e|ed|ions?))?{_AXIS}?|d[dhw]": "dilation, or dilation_h and dilation_w",
        "(in|input)?(height|depth)|ih|[dh]": "in_h or in_d",
        "(filter|kernel|fil)(height|depth|size)|[kf][dh]": "filter_h or filter_d",
        "g|(n|num)?gro?u?ps?(count)?|(is)?depthwise": "groups",
        ".*layouts?|layout.|(data|mem)?format|channelslast|nhwc": "layout",
        "dir|direction|forw|fwd|bwd|backward|phase|mode|passes": "pass",
        "(is)?(transposed?|deconv)|out(put)?pad(ding)?.?": (
            "pass (a transposed convolution is the data_grad of another)"
        ),
        _OUT_DTYPE: "dtype",
        **_SHARED_LOOKALIKES,
    },
}
_TYPO_SIMILARITY = 0.85  # "match" is 0.8 of "batch"


def field_of(name: str, ops: Iterable[str] = tuple(GemmProblem.kinds())) -> str | None:
    """The field that a column gives, whatever its case, punctuation or note in brackets."""
    letters = _letters(name)
    return next((_FIELDS[op][letters] for op in ops if letters in _FIELDS[op]), None)


def ops_of(fields: Collection[str | None]) -> list[str]:
    """The operations that have all their sizes among `fields`."""
    return list(dict.fromkeys(op for form, op in FORMS.items() if set(form) <= set(fields)))


def find_fields(names: Sequence[str], ops: Sequence[str]) -> dict[str, int]:
    """Each field's position. Refuses a header in which a column would be wrongly ignored."""
    positions: dict[str, int] = {}
    foreign = aiter.COLUMNS if aiter.is_aiter(names) else ()
    for position, name in enumerate(names):
        field = _letters(name) if _letters(name) in foreign else field_of(name, ops)
        if field is None:
            if meant := next(filter(None, (_lookalike(name, op) for op in ops)), None):
                raise InputError(
                    f"column {reprlib.repr(name)} is not one that is read, but looks like one; "
                    f"rename it to {meant}, or start its name with note_ to have it ignored"
                )
        elif field in positions:
            raise InputError(
                f"columns {reprlib.repr(names[positions[field]])} and {reprlib.repr(name)} "
                f"both give {field}; remove one"
            )
        else:
            positions[field] = position
    return positions


def _letters(name: str) -> str:
    return re.sub(r"\([^()]*\)|\[[^\[\]]*\]|[\W_]", "", name.lower())


def _lookalike(name: str, op: str) -> str | None:
    letters, fields = _letters(name), _FIELDS[op]
    if letters.startswith("note"):
        return None
    for pattern, meant in _LOOKALIKES[op].items():
        if re.fullmatch(pattern, letters):
            return meant
    # A mistyped label changes no problem, and short names are near everything.
    known = [key for key, field in fields.items() if len(key) > 3 and field != "label"]
    swapped = [key for key in known if sorted(key) == sorted(letters)]
    close = swapped or difflib.get_close_matches(letters, known, 1, _TYPO_SIMILARITY)
    return fields[close[0]] if close else None
