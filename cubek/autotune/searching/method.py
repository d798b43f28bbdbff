"""The ways to search."""

from enum import StrEnum

from cubek.core.errors import InputError


class Method(StrEnum):
    MODEL = "model"
    RANDOM = "random"
    EXHAUSTIVE = "exhaustive"


def parse_method(name: object) -> Method:
    try:
        return Method(str(name).strip().lower())
    except ValueError:
        raise InputError(f"unknown search {name!r}; use {' or '.join(Method)}") from None
