"""Other tools' names for dtypes."""

import reprlib

from cubek.core.errors import InputError
from cubek.core.types import INPUT_DTYPES, parse_dtype
from cubek.workloads.reading import UnsupportedError


def foreign_dtype(name: str, allowed: tuple[str, ...] = INPUT_DTYPES) -> str:
    """Our name for torch's `Half`, or for BLAS's `f16_r`."""
    plain = name.strip().lower().removeprefix("torch.").removesuffix("_r")
    try:
        return parse_dtype(plain, allowed)
    except InputError:
        role = "inputs" if "fp8" in allowed else "outputs"
        raise UnsupportedError(
            f"{role} of dtype {reprlib.repr(name)} are not tuned, only {', '.join(allowed)}"
        ) from None
