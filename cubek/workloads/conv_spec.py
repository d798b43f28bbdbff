"""Reading a convolution from one line of keys and values."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any

from cubek.core.errors import InputError
from cubek.workloads.conv_fields import CONV_FIELDS, conv_works
from cubek.workloads.whole_numbers import parse_whole_number
from cubek.workloads.work import Work


def read_conv_spec(spec: str, defaults: Mapping[str, Any]) -> list[Work]:
    """The work in `input=8x64x56x56,weight=128x64x3x3,stride=2`."""
    fields: dict[str, Any] = {}
    outside_brackets = r"(?![^(\[]*[)\]])"
    for item in re.split(rf"[,;]{outside_brackets}|(?<=[\w)\]])\s+(?=[\w-]+\s*=)", spec):
        if not item.strip():
            continue
        key, equals, value = (part.strip() for part in item.partition("="))
        name = key.lower().replace("-", "_")
        if not (key and equals and value):
            raise InputError(
                f"{reprlib.repr(item.strip())} is not key=value; write a convolution as in "
                "input=8x64x56x56,weight=128x64x3x3,stride=2x1"
            )
        if name not in CONV_FIELDS:
            raise InputError(
                f"unknown key {reprlib.repr(key)}; the keys are {', '.join(CONV_FIELDS)}"
            )
        if name in fields:
            raise InputError(f"{name} is given twice; keep one")
        fields[name] = parse_whole_number(name, value) if name in ("groups", "batch") else value
    return list(conv_works(fields, defaults))
