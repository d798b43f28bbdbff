"""Tuned kernels for PyTorch. These names, and no others, are the public Python API.

They load on first use, so that importing `cubek` and reading a table import no framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cubek.core.blueprint import Blueprint
    from cubek.core.conv import ConvProblem
    from cubek.core.errors import CubekError, CubekWarning, InputError, Refusal
    from cubek.core.matmul import MatmulProblem
    from cubek.lookup.reading import load
    from cubek.lookup.table import Hit, Table
    from cubek.runtime.api import conv1d, conv2d, conv3d, linear, matmul, scaled_matmul, use

__all__ = [
    "Blueprint",
    "ConvProblem",
    "CubekError",
    "CubekWarning",
    "Hit",
    "InputError",
    "MatmulProblem",
    "Refusal",
    "Table",
    "conv1d",
    "conv2d",
    "conv3d",
    "linear",
    "load",
    "matmul",
    "scaled_matmul",
    "use",
]

_HOMES = {
    "Blueprint": "core.blueprint",
    "ConvProblem": "core.conv",
    "CubekError": "core.errors",
    "CubekWarning": "core.errors",
    "Hit": "lookup.table",
    "InputError": "core.errors",
    "MatmulProblem": "core.matmul",
    "Refusal": "core.errors",
    "Table": "lookup.table",
    "conv1d": "runtime.api",
    "conv2d": "runtime.api",
    "conv3d": "runtime.api",
    "linear": "runtime.api",
    "load": "lookup.reading",
    "matmul": "runtime.api",
    "scaled_matmul": "runtime.api",
    "use": "runtime.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cubek' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"cubek.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
