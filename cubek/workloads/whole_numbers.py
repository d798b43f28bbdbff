"""Whole numbers, and yes or no, as people and spreadsheets write them."""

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
_SWITCH = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "t", "y"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "f", "n", "none"), False),
}


def parse_switch(name: str, value: object) -> bool:
    if (switch := _SWITCH.get(str(value).strip().lower().replace(",", "."))) is None:
        raise InputError(f"{name} is {reprlib.repr(value)}; use 0 or 1, or false or true")
    return switch


def parse_whole_number(name: str, value: object) -> int:
    """The number in `4096`, `4,096`, `4 096` or `4096.0`. Refuses what has two readings."""
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise InputError(f"{name} is {reprlib.repr(value)}; give a whole number")
    text = str(value).strip()
    digits = text if text.isascii() and text.isdigit() else _digits(name, text)
    if len(digits) > _MAX_DIGITS:
        raise InputError(f"{name} is {reprlib.repr(text)}, which is too large; check the value")
    return int(digits)


def check_one_reading(name: str, text: str, ending: str = r"\.[0-9]{3}") -> None:
    if re.fullmatch(rf"\+?[1-9][0-9]{{0,2}}{ending}", text):
        raise InputError(
            f"{name} is {reprlib.repr(text)}, where {text[-4]!r} could mark thousands or "
            f"decimals; write digits alone, as in {re.sub('[^0-9]', '', text)}"
        )


def _digits(name: str, text: str) -> str:
    found = f"{name} is {reprlib.repr(text)}"
    check_one_reading(name, text)
    if scientific := _SCIENTIFIC.fullmatch(text):
        first, rest, exponent = scientific[1], scientific[2] or "", int(scientific[3])
        if len(rest) < exponent:  # a spreadsheet shows 128256 as 1.28E+05
            raise InputError(f"{found}, which may have been rounded; write every digit")
        if not rest[exponent:].strip("0"):
            return first + rest[:exponent]
    if grouped := _GROUPED.fullmatch(text):
        return re.sub("[^0-9]", "", grouped["digits"])
    raise InputError(f"{found}; give a whole number with no sign, as in 4096")
