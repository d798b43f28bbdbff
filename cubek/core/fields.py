"""The fields that every kind of problem has: their values, and how users may spell them."""

import operator
import reprlib
from typing import Any

from cubek.core.errors import InputError
from cubek.core.types import TYPES

PRECISIONS = ("ieee", "tf32", "fast")
EPILOGUES = ("none", "bias", "relu", "gelu", "silu", "bias_relu", "bias_gelu", "bias_silu")
MAX_EXTENT = 2**31 - 1024  # kernels count rows in 32 bits, and a block may overhang the edge
WIDEST_VECTOR = 16  # elements
FULL_ALIGN_BYTES = 16  # the widest load of one GPU thread, and what TMA needs


def parse_extent(name: str, value: Any, least: int = 1, most: int = MAX_EXTENT) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputError(f"{name} is {reprlib.repr(value)}; give a whole number")
    if not least <= value <= most:
        size = "too small" if value < least else "too large"
        raise InputError(f"{name} = {value} is {size}; give a size from {least} to {most:,}")
    return operator.index(value)


def parse_choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    spelling = str(value).strip().lower()
    if spelling not in choices:
        raise InputError(f"unknown {name} {reprlib.repr(value)}; use {' or '.join(choices)}")
    return spelling


def parse_precision(value: object, dtype: str, choices: tuple[str, ...] = PRECISIONS) -> str:
    """One that cannot matter to `dtype` reads as "ieee"."""
    precision = parse_choice("precision", value, choices)
    return precision if precision == TYPES[dtype].looser_precision else "ieee"


def epilogue_name(has_bias: bool, activation: str = "none") -> str:
    if not has_bias:
        return activation
    return "bias" if activation == "none" else f"bias_{activation}"


def about_half(size: int) -> int:
    """It leaves what `size` does over a vector, which keeps alignment and ragged edges."""
    if size < 2 * WIDEST_VECTOR:
        return -(-size // 2)
    return size // (2 * WIDEST_VECTOR) * WIDEST_VECTOR + size % WIDEST_VECTOR
