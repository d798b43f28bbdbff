"""Tuned kernels for PyTorch. These names, and no others, are the public Python API.

They load on first use, so that importing `cubek` and reading a table import no framework.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cubek.core.blueprint import Blueprint
    from cubek.core.conv import ConvProblem
    from cubek.core.errors import CubekError, CubekWarning, InputError, Refusal
    from cubek.core.matmul import MatmulProblem
    from cubek.lookup.reading import load
    from cubek.lookup.table import Hit, Table
    from cubek.runtime.api import conv1d, conv2d, conv3d, linear, matmul, scaled_matmul
    from cubek.runtime.capturing.captures import Capture, capture
    from cubek.runtime.insight import Explanation, Stats, explain, stats
    from cubek.runtime.optimizing import optimize, restore
    from cubek.runtime.own_kernels.decorator import tunable
    from cubek.runtime.serving import refresh, use

__all__ = [
    "Blueprint",
    "Capture",
    "ConvProblem",
    "CubekError",
    "CubekWarning",
    "Explanation",
    "Hit",
    "InputError",
    "MatmulProblem",
    "Refusal",
    "Stats",
    "Table",
    "capture",
    "conv1d",
    "conv2d",
    "conv3d",
    "explain",
    "linear",
    "load",
    "matmul",
    "optimize",
    "refresh",
    "restore",
    "scaled_matmul",
    "stats",
    "tunable",
    "use",
]

_HOMES = {
    "Blueprint": "core.blueprint",
    "Capture": "runtime.capturing.captures",
    "ConvProblem": "core.conv",
    "CubekError": "core.errors",
    "CubekWarning": "core.errors",
    "Explanation": "runtime.insight",
    "Hit": "lookup.table",
    "InputError": "core.errors",
    "MatmulProblem": "core.matmul",
    "Refusal": "core.errors",
    "Stats": "runtime.insight",
    "Table": "lookup.table",
    "capture": "runtime.capturing.captures",
    "conv1d": "runtime.api",
    "conv2d": "runtime.api",
    "conv3d": "runtime.api",
    "explain": "runtime.insight",
    "linear": "runtime.api",
    "load": "lookup.reading",
    "matmul": "runtime.api",
    "optimize": "runtime.optimizing",
    "refresh": "runtime.serving",
    "restore": "runtime.optimizing",
    "scaled_matmul": "runtime.api",
    "stats": "runtime.insight",
    "tunable": "runtime.own_kernels.decorator",
    "use": "runtime.serving",
}
_loading: list[str] = []


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cubek' has no attribute {name!r}")
    home = f"cubek.{_HOMES[name]}"
    module = _load_runtime(home) if home.startswith("cubek.runtime.") else import_module(home)
    value = globals()[name] = getattr(module, name)
    return value


def _load_runtime(home: str) -> ModuleType:
    """It takes seconds, in which another thread may fork."""
    from cubek.core import errors, forks

    if forks.is_torn and _loading:
        raise errors.CubekError("this process was forked while cubek was loading; use spawn")
    with forks.uninterrupted():
        _loading.append(home)
        try:
            return import_module(home)
        finally:
            _loading.remove(home)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
