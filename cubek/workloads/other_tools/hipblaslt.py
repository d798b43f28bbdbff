"""The problem in a call of hipblaslt-bench or rocblas-bench, in each form that they write."""

import json
import re
import reprlib
from collections.abc import Mapping

from cubek.core.errors import InputError
from cubek.workloads.other_tools.blas import BlasCall, BlasOperand
from cubek.workloads.other_tools.records import number, parse_flags
from cubek.workloads.other_tools.yaml_records import yaml_records
from cubek.workloads.reading import Reading, UnsupportedError
from cubek.workloads.work import Work

_NAMES = {
    **{spelling: size for size in "mnk" for spelling in (f"size{size}", size.upper())},
    **{f"transpose{operand}": f"trans{operand}" for operand in "AB"},
    "r": "precision",
    "f": "function",
    "rocblas_function": "function",
    "batch": "batch_count",
}
_PRODUCT = re.compile("matmul|(?:rocblas_)?([sdhcz])?gemm(?:_strided)?(?:_batched)?(?:_ex)?")
_BLAS_LETTERS = {"h": "f16_r", "s": "f32_r", "d": "f64_r", "c": "f32_c", "z": "f64_c"}
_OFF = ("0", "false", "none", "no", "off")
_UNSUPPORTED = {
    "grouped_gemm": "a grouped product",
    "gradient": "a gradient epilogue",
    "use_e": "an auxiliary output",
    "amaxD": "an output's maximum",
    "scaleAlpha_vector": "a vector of alphas",
}
_ACTIVATIONS = {"none": "", "relu": "relu", "gelu": "gelu", "swish": "silu", "silu": "silu"}
_SCALINGS = {
    **dict.fromkeys(_OFF, "none"),
    **dict.fromkeys(("", "1", "s", "true", "scalar"), "tensor"),
    **dict.fromkeys(("2", "v", "vector"), "row"),
}


def parse_command(text: str, reading: Reading) -> list[Work]:
    """`text` starts at the program's name."""
    program, *arguments = text.split(maxsplit=1)
    flags = parse_flags("".join(arguments), _NAMES)
    if {"api_method", "lda"} <= flags.keys() and not flags.keys() & {"d_type", "precision"}:
        raise InputError("the command is cut off before its dtypes")
    if flags.keys() & {"yaml", "data"}:
        raise InputError("its problems are in another file; name that file")
    return _works(flags, reading, "f32_r" if program.startswith("rocblas") else "f16_r")


def parse_profile(text: str, reading: Reading) -> list[Work]:
    """`text` is `{ function: matmul, M: 64, ... }`."""
    if "}" not in text:
        raise InputError("the record is cut off before its }")
    records = yaml_records(text[: text.rindex("}") + 1])
    return [work for _, record in records for work in parse_record(json.dumps(record), reading)]


def parse_record(text: str, reading: Reading) -> list[Work]:
    """`text` is a YAML record's keys and values, as JSON."""
    return _works({_NAMES.get(key, key): value for key, value in json.loads(text).items()}, reading)


def parse_result(text: str, reading: Reading) -> list[Work]:
    """`text` is a header that the benchmark printed, and the row under it."""
    names, values = ([cell.strip() for cell in line.split(",")] for line in text.split("\n"))
    if len(values) < len(names):
        raise InputError("the row is shorter than the header above it")
    pairs = zip(names, values, strict=False)
    return _works({_NAMES.get(name, name): value for name, value in pairs if value}, reading)


def _is_on(flags: Mapping[str, str], name: str) -> bool:
    return flags.get(name, "0").lower() not in _OFF


def _works(flags: Mapping[str, str], reading: Reading, usual_dtype: str = "f16_r") -> list[Work]:
    function = flags.get("function", "matmul").lower()
    if not (product := _PRODUCT.fullmatch(function)):
        raise UnsupportedError(f"{reprlib.repr(function)} is not a matmul")
    for name, meaning in _UNSUPPORTED.items():
        if _is_on(flags, name):
            raise UnsupportedError(f"{meaning} ({name}) is not tuned")
    if missing := [size for size in "mnk" if size not in flags]:
        raise InputError(f"no value for {', '.join(missing)}")
    dtype = flags.get("precision") or product[1] or reading.defaults.get("dtype", usual_dtype)
    dtype = _BLAS_LETTERS.get(dtype, dtype)
    a, b = (
        BlasOperand(
            flags.get(f"{name}_type", dtype),
            flags.get(f"trans{name.upper()}", "N"),
            number(flags, f"ld{name}", 0),
            number(flags, f"stride_{name}", 0) if f"stride_{name}" in flags else None,
        )
        for name in "ab"
    )
    compute = flags.get("compute_type", "").removeprefix("c_")
    is_tf32 = compute in ("x", "xf32_r") or flags.get("math_mode") == "1"
    call = BlasCall(
        number(flags, "m", 0),
        number(flags, "n", 0),
        number(flags, "k", 0),
        a,
        b,
        out_dtype=flags.get("d_type", flags.get("c_type", flags.get("a_type", dtype))),
        batch=number(flags, "batch_count", 1),
        precision="tf32" if is_tf32 else reading.defaults.get("precision", "ieee"),
        epilogue=_epilogue(flags),
        scaling=_scaling(flags),
    )
    return [Work(call.problem(), number(flags, "call_count", 1))]


def _epilogue(flags: Mapping[str, str]) -> str:
    name = flags.get("activation_type", "none")
    if name.lower() not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {reprlib.repr(name)} is not tuned")
    steps = ("bias" * _is_on(flags, "bias_vector"), _ACTIVATIONS[name.lower()])
    return "_".join(filter(None, steps)) or "none"


def _scaling(flags: Mapping[str, str]) -> str:
    """One operand's scale is served as both's, with ones for the other."""
    kinds = {_SCALINGS.get(flags.get(name, "0").lower()) for name in ("scaleA", "scaleB")}
    if None in kinds:
        raise UnsupportedError("MX block scales, of 16 or 32 elements, are not tuned")
    return next(kind for kind in ("row", "tensor", "none") if kind in kinds)
