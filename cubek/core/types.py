"""Element types, as values. Problems and files name them; code asks the value."""

import reprlib
from dataclasses import dataclass

from cubek.core.errors import InputError


@dataclass(frozen=True)
class DType:
    name: str
    bits: int
    torch_name: str
    spellings: tuple[str, ...]
    fraction_bits: int | None = None  # None for an integer
    summed_in: str = "fp32"
    # What a caller may allow in place of "ieee". "fast" is torch's use_fast_accum: the sums stay
    # in the tensor cores' short accumulator for the whole of K.
    looser_precision: str = ""

    @property
    def size_bytes(self) -> int:
        """In a tensor, where a 4-bit code has a byte to itself until it is packed."""
        return max(self.bits // 8, 1)

    @property
    def is_float(self) -> bool:
        return self.fraction_bits is not None

    @property
    def roundoff(self) -> float:
        """The most that rounding to it changes a value, as a share of the value."""
        return 0.0 if self.fraction_bits is None else 2.0 ** -(self.fraction_bits + 1)

    @property
    def is_quantized(self) -> bool:
        """Whether its values may have scales, and its products another type."""
        return self.bits <= 8

    @property
    def has_short_sums(self) -> bool:
        """Whether tensor cores add its products in fewer bits than `summed_in` has."""
        return self.looser_precision == "fast"


TYPES = {
    each.name: each
    for each in (
        DType("fp16", 16, "float16", ("f16", "half"), 10),
        DType("bf16", 16, "bfloat16", (), 7),
        DType("fp32", 32, "float32", ("f32", "float"), 23, looser_precision="tf32"),
        DType("fp8", 8, "float8_e4m3fn", ("f8", "e4m3", "fp8_e4m3"), 3, "fp32", "fast"),
        # The MI300X's kind.
        DType(
            "fp8_fnuz",
            8,
            "float8_e4m3fnuz",
            ("f8_fnuz", "e4m3fnuz", "fp8_e4m3fnuz"),
            3,
            "fp32",
            "fast",
        ),
        DType("int8", 8, "int8", ("i8",), summed_in="int32"),
        DType("int32", 32, "int32", ("i32",), summed_in="int32"),
    )
}
INPUT_DTYPES = tuple(name for name in TYPES if name != "int32")
OUTPUT_DTYPES = tuple(name for name, each in TYPES.items() if not each.is_quantized)
# What a quantized weight's values may be.
WEIGHT_TYPES = {
    "int8": TYPES["int8"],
    "int4": DType("int4", 4, "uint8", ()),
    "fp8": TYPES["fp8"],
    "mxfp4": DType("mxfp4", 4, "uint8", (), 1),
}
INT4_ZERO_POINT = 8  # unless the weight has its own
E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # of an MXFP4 code, whose highest bit is its sign

_BY_SPELLING = {
    spelling: name
    for name, each in TYPES.items()
    for spelling in (name, each.torch_name, *each.spellings)
}


def parse_dtype(spelling: object, allowed: tuple[str, ...] = INPUT_DTYPES) -> str:
    """Our name for a dtype, from any usual spelling or a torch dtype."""
    name = _BY_SPELLING.get(str(spelling).strip().lower().removeprefix("torch."), "")
    if name not in allowed:
        choices = f"{', '.join(allowed[:-1])} or {allowed[-1]}"
        raise InputError(f"unknown dtype {reprlib.repr(spelling)}; use {choices}")
    return name
