"""The operations, and the one way from shared code to what is particular to each."""

from functools import cache
from importlib import import_module
from typing import Any, Literal

# By the `op` tag of problems and blueprints. Tables list their entries in this order.
_FOLDERS = {
    "matmul": "matmul",
    "conv": "conv",
    "grouped": "grouped",
    "experts": "grouped.experts",
    "kernel": "user",
    "engine": "engine",
}
OPS = tuple(_FOLDERS)

Part = Literal[
    "problem", "spelling", "check", "vendor", "call", "lowering", "gpu", "cpu", "recording"
]


@cache
def part(op: str, name: Part) -> Any:
    """A module of the operation's folder, loaded at first use, or None where it has none.

    The code that asks for a part states what it needs of it as a Protocol.
    """
    module = f"cubek.ops.{_FOLDERS[op]}.{name}"
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        return None


def parts(name: Part) -> list[Any]:
    """That part of every operation that has it."""
    return [found for op in OPS if (found := part(op, name))]
