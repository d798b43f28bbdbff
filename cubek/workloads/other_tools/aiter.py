"""The columns that AITER's GEMM files have beside M, N and K."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from cubek.core.types import OUTPUT_DTYPES, TYPES, parse_dtype
from cubek.workloads.other_tools.blas import foreign_dtype
from cubek.workloads.reading import Reading, UnsupportedError
from cubek.workloads.whole_numbers import parse_switch

# Those that are read, by their letters.
COLUMNS = ("bias", "scaleab", "qdtypew", "kernelname", "gfx", "cunum")
# The MI300 series, whose fp8 is fnuz: by name, or in older files by its count of compute units.
_FNUZ_CARD = re.compile(r"(?i)gfx942\b|(80|228|304)\b")
_OWN_FILE_NAMES = re.compile(r"(?i)(?<![a-z])aiter|untuned_(batched_)?gemm")
_OWN_NAMES = {"cunum", "solidx", "scaleab", "qdtypew", "bpreshuffle"}
# Anyone may have such columns, but hardly in AITER's spelling.
_OWN_SPELLINGS = ({"kernelid"}, {"libtype"}, {"splitk", "us"}, {"bias", "outdtype"})
# What the name of a kernel or a file says, most telling first: an fp8 kernel writes bf16.
_KINDS = {
    "mixed": "a[46]w|a(8|16)w[46]|a16w8|fp4|f4gemm|mxscale|mxfp8",
    "block": "blockscale|a8w8_bs_",
    "fp8": "fp8",
    "int8": "i8|int8",
    "8-bit": "a8w8",
    "bf16": "bf16",
}


def is_aiter(names: Sequence[str]) -> bool:
    lowered = {name.lower() for name in names}
    letters = {re.sub(r"[\W_]", "", name) for name in lowered}
    return bool(letters & _OWN_NAMES) or any(sign <= lowered for sign in _OWN_SPELLINGS)


@dataclass(frozen=True)
class Operator:
    """One file is one operator's, whichever library won each of its rows."""

    kind: str | None
    is_fnuz: frozenset[bool]  # of its cards


def operator_of(
    names: Sequence[str],
    fields: Collection[str],
    rows: Sequence[Mapping[str, str]],
    reading: Reading,
) -> Operator | None:
    """None for anyone else's table. The untuned lists have only sizes, so their names tell."""
    file_name = PurePath(reading.name).name
    if not is_aiter(names):
        if set(fields) - {"m", "n", "k", "batch"} or not _OWN_FILE_NAMES.search(file_name):
            return None
        reading.note("it has only sizes, and is read as AITER's because of its name")
    named = _kind(file_name)
    kinds = set(map(_kind, {row.get("kernelname", "") for row in rows})) - {None}
    kinds = kinds - {"mixed"} or kinds  # among others, such rows are strays and are skipped
    if kinds <= {"8-bit", "fp8"} or named == "mixed":  # the file's name may say more
        kinds.add(named)
    cards = {row.get("gfx") or row.get("cunum", "") for row in rows}
    kind = next((kind for kind in _KINDS if kind in kinds), None)
    return Operator(kind, frozenset(bool(_FNUZ_CARD.match(card)) for card in cards))


def _kind(name: str) -> str | None:
    return next((kind for kind, sign in _KINDS.items() if re.search(sign, name.lower())), None)


def restate(fields: dict[str, Any], operator: Operator, reading: Reading) -> None:
    """Replace `COLUMNS` in a row's `fields` with ours, and add what AITER takes for granted."""
    defaults, note = reading.defaults, reading.note
    kernel, weight_dtype, *_ = (
        fields.pop(x, "") for x in ("kernelname", "qdtypew", "gfx", "cunum")
    )
    if "mixed" in (operator.kind, _kind(kernel)) and "dtype" not in defaults:
        raise UnsupportedError(
            "4-bit, 6-bit, MX and mixed inputs are not tuned; --dtype takes their shapes"
        )
    if stated := weight_dtype or fields.get("dtype"):
        fields["dtype"] = foreign_dtype(stated)
    else:
        fields["dtype"] = parse_dtype(defaults.get("dtype") or _dtype(operator, note))
    if "out_dtype" in fields:
        fields["out_dtype"] = foreign_dtype(fields["out_dtype"], OUTPUT_DTYPES)
    if "b_transposed" not in fields:
        fields.setdefault("b_layout", "col")  # every weight is NxK
    if (has_bias := _take_switch(fields, "bias")) is not None:
        fields.setdefault("epilogue", "bias" if has_bias else "none")
    is_scaled = _take_switch(fields, "scaleab")
    if TYPES[fields["dtype"]].is_quantized:
        usual = {True: "tensor", False: "none", None: "row"}[is_scaled]
        if operator.kind == "block" and (stated or TYPES[fields["dtype"]].is_float):
            usual = "block"
        fields.setdefault("scaling", defaults.get("scaling", usual))


def _take_switch(fields: dict[str, Any], name: str) -> bool | None:
    return parse_switch(name, fields.pop(name)) if name in fields else None


def _dtype(operator: Operator, note: Callable[[str], None]) -> str:
    if operator.kind in ("block", "fp8"):
        if len(operator.is_fnuz) > 1:
            note("its cards differ, so it is read as fp8; for an MI300, add --dtype fp8_fnuz")
        return "fp8_fnuz" if all(operator.is_fnuz) else "fp8"
    dtype = "int8" if operator.kind in ("int8", "8-bit") else "bf16"
    if operator.kind != dtype:
        note(f"no dtype is stated, so {dtype} is assumed; --dtype gives another")
    return dtype
