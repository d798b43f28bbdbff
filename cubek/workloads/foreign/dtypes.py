"""Other tools' names for dtypes."""

import re
import reprlib
from collections.abc import Callable

from cubek.core.errors import InputError
from cubek.core.fields import INPUT_DTYPES, parse_dtype
from cubek.workloads.reading import UnsupportedError

Note = Callable[[str], None]  # tells the user what was assumed about the line being read


def foreign_dtype(name: str, note: Note, allowed: tuple[str, ...] = INPUT_DTYPES) -> str:
    """Our name for torch's `Half`, or for BLAS's `f16_r`."""
    plain = name.strip().lower().removeprefix("torch.").removesuffix("_r")
    if "fp8" in allowed and re.fullmatch("float8_e4m3fnuz|f8_fnuz", plain):
        note("e4m3fnuz is read as fp8, which is e4m3fn; torch serves calls on e4m3fnuz tensors")
        return "fp8"
    try:
        return parse_dtype(plain, allowed)
    except InputError:
        role = "inputs" if "fp8" in allowed else "outputs"
        raise UnsupportedError(
            f"{role} of dtype {reprlib.repr(name)} are not tuned, only {', '.join(allowed)}"
        ) from None
