"""The columns that AITER's GEMM files have beside M, N and K."""

import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cubek.core.errors import InputError
from cubek.core.types import OUTPUT_DTYPES, TYPES, parse_dtype
from cubek.workloads.foreign.dtypes import foreign_dtype
from cubek.workloads.reading import UnsupportedError

Note = Callable[[str], None]  # tells the user what was assumed about the line being read

# Those that are read, by their letters.
COLUMNS = ("bias", "scaleab", "qdtypew", "kernelname", "gfx", "cunum")
# The MI300 series, whose fp8 is fnuz: by name, or in older files by its count of compute units.
_FNUZ_CARD = re.compile(r"(?i)gfx942\b|(80|228|304)\b")
_OWN_NAMES = {"cunum", "solidx", "scaleab", "qdtypew", "bpreshuffle"}
# Anyone may have such columns, but hardly in AITER's spelling.
_OWN_SPELLINGS = ({"kernelid"}, {"libtype"}, {"splitk", "us"}, {"bias", "outdtype"})
_SWITCH = {
    **dict.fromkeys(("true", "1", "1.0", "yes"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "none"), False),
}


def is_aiter(names: Sequence[str]) -> bool:
    lowered = {name.lower() for name in names}
    letters = {re.sub(r"[\W_]", "", name) for name in lowered}
    return bool(letters & _OWN_NAMES) or any(sign <= lowered for sign in _OWN_SPELLINGS)


def is_named_as_aiter(file_name: str) -> bool:
    return bool(re.search(r"(?i)aiter|untuned_(batched_)?gemm", file_name))


def restate(fields: dict[str, Any], defaults: Mapping[str, Any], note: Note) -> None:
    """Replace `COLUMNS` in a row's `fields` with ours, and add what AITER takes for granted."""
    kernel = fields.pop("kernelname", "").lower()
    weight_dtype = fields.pop("qdtypew", None)
    name, units = fields.pop("gfx", ""), fields.pop("cunum", "")
    fp8 = "fp8_fnuz" if _FNUZ_CARD.match(name or units) else "fp8"
    if stated := weight_dtype or fields.get("dtype"):
        fields["dtype"] = foreign_dtype(stated)
    else:
        fields["dtype"] = parse_dtype(defaults.get("dtype") or _dtype_of_kernel(kernel, fp8, note))
    if "out_dtype" in fields:
        fields["out_dtype"] = foreign_dtype(fields["out_dtype"], OUTPUT_DTYPES)
    if "b_transposed" not in fields:
        fields.setdefault("b_layout", "col")  # every weight is NxK
    if (has_bias := _take_switch(fields, "bias")) is not None:
        fields.setdefault("epilogue", "bias" if has_bias else "none")
    is_scaled = _take_switch(fields, "scaleab")
    if TYPES[fields["dtype"]].size_bytes == 1:
        usual = {True: "tensor", False: "none", None: "row"}[is_scaled]
        fields.setdefault("scaling", defaults.get("scaling", usual))
        if "blockscale" in kernel:
            note(f"block scales are not tuned, so scaling is read as {fields['scaling']}")


def _take_switch(fields: dict[str, Any], name: str) -> bool | None:
    if (text := fields.pop(name, None)) is None:
        return None
    if (switch := _SWITCH.get(text.lower().replace(",", "."))) is None:
        raise InputError(f"{name} is {reprlib.repr(text)}; use True or False")
    return switch


def _dtype_of_kernel(kernel: str, fp8: str, note: Note) -> str:
    if re.search("a[46]w|w[46]|fp4|f4gemm", kernel):
        raise UnsupportedError("4-bit and 6-bit products are not tuned; --dtype takes their shapes")
    if re.search("fp8|a8w8_blockscale", kernel):
        return fp8
    if "bf16" in kernel and not re.search("a8w8|i8", kernel):
        return "bf16"
    dtype = "int8" if re.search("a8w8|i8", kernel) else "bf16"
    note(f"no dtype is stated, so {dtype} is assumed; --dtype gives another")
    return dtype
