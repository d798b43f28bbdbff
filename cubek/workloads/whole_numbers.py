"""Whole numbers as people and spreadsheets write them."""

import re
import reprlib

from cubek.core.errors import InputError

_MAX_DIGITS = 18  # fits a database's 64-bit integer
# Groups are tried first, or 4,000 would be 4 with three decimals.
_GROUPED = re.compile(
    r"\+?(?P<digits>[1-9][0-9]{0,2}(?P<mark>[,.'\u2019_\s])[0-9]{3}(?:(?P=mark)[0-9]{3})*|[0-9]+)"
    r"(?:(?!(?P=mark))[.,]0*)?"
)
_SCIENTIFIC = re.compile(r"([1-9])(?:[.,]([0-9]+))?[eE]\+?([0-9]{1,2})")
_ONE_POINT = re.compile(r"\+?[1-9][0-9]{0,2}\.[0-9]{3}")
_ONE_COMMA = re.compile(r"\+?[1-9][0-9]{0,2},000")


def parse_whole_number(name: str, text: str, *, decimal_comma: bool = False) -> int:
    """The number in `4096`, `4,096`, `4 096` or `4096.0`. Refuses what has two readings.

    `decimal_comma` says that the file may come from a locale that writes 4 as `4,000`.
    """
    text = text.strip()
    digits = text if text.isascii() and text.isdigit() else _digits(name, text, decimal_comma)
    if len(digits) > _MAX_DIGITS:
        raise InputError(f"{name} is {reprlib.repr(text)}, which is too large; check the value")
    return int(digits)


def _digits(name: str, text: str, decimal_comma: bool) -> str:
    found = f"{name} is {reprlib.repr(text)}"
    if _ONE_POINT.fullmatch(text) or (decimal_comma and _ONE_COMMA.fullmatch(text)):
        raise InputError(
            f"{found}, where {text[-4]!r} could mark thousands or decimals; "
            f"write digits alone, as in {re.sub('[^0-9]', '', text)}"
        )
    if scientific := _SCIENTIFIC.fullmatch(text):
        first, rest, exponent = scientific[1], scientific[2] or "", int(scientific[3])
        if len(rest) < exponent:  # a spreadsheet shows 128256 as 1.28E+05
            raise InputError(f"{found}, which may have been rounded; write every digit")
        if not rest[exponent:].strip("0"):
            return first + rest[:exponent]
    if grouped := _GROUPED.fullmatch(text):
        return re.sub("[^0-9]", "", grouped["digits"])
    raise InputError(f"{found}; give a whole number with no sign, as in 4096")
