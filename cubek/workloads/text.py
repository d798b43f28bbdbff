"""Marks that a line may carry in a file of any format."""

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")
