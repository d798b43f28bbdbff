"""Tuned kernels for PyTorch. These names, and no others, are the public Python API.

They load on first use, so that importing `cubek` and reading a table import no framework.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from cubek import registration

if TYPE_CHECKING:
    from cubek.core.blueprint import Blueprint
    from cubek.core.errors import CubekError, CubekWarning, InputError, Refusal
    from cubek.lookup.loader import load
    from cubek.lookup.table import Hit, Table
    from cubek.ops.conv.call import (
        conv1d,
        conv2d,
        conv3d,
        conv_transpose1d,
        conv_transpose2d,
        conv_transpose3d,
    )
    from cubek.ops.conv.problem import ConvProblem
    from cubek.ops.grouped.call import grouped_matmul
    from cubek.ops.grouped.experts.call import experts
    from cubek.ops.grouped.experts.problem import ExpertsProblem
    from cubek.ops.grouped.problem import GroupedProblem
    from cubek.ops.matmul.call import linear, matmul, scaled_matmul
    from cubek.ops.matmul.problem import MatmulProblem
    from cubek.ops.matmul.weights import QuantizedWeight
    from cubek.ops.user.decorator import tunable
    from cubek.runtime.dispatch.serving import refresh, use
    from cubek.runtime.intercept.captures import Capture, capture
    from cubek.runtime.intercept.optimize import optimize, restore
    from cubek.runtime.stats import Explanation, LayerStats, Stats, explain, stats
    from cubek.tuning.model import tune
    from cubek.tuning.verdict import Tuned

__all__ = [
    "Blueprint",
    "Capture",
    "ConvProblem",
    "CubekError",
    "CubekWarning",
    "ExpertsProblem",
    "Explanation",
    "GroupedProblem",
    "Hit",
    "InputError",
    "LayerStats",
    "MatmulProblem",
    "QuantizedWeight",
    "Refusal",
    "Stats",
    "Table",
    "Tuned",
    "capture",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "experts",
    "explain",
    "grouped_matmul",
    "linear",
    "load",
    "matmul",
    "optimize",
    "refresh",
    "restore",
    "scaled_matmul",
    "stats",
    "tunable",
    "tune",
    "use",
]

_HOMES = {
    "Blueprint": "core.blueprint",
    "Capture": "runtime.intercept.captures",
    "ConvProblem": "ops.conv.problem",
    "CubekError": "core.errors",
    "CubekWarning": "core.errors",
    "ExpertsProblem": "ops.grouped.experts.problem",
    "Explanation": "runtime.stats",
    "GroupedProblem": "ops.grouped.problem",
    "Hit": "lookup.table",
    "InputError": "core.errors",
    "LayerStats": "runtime.stats",
    "MatmulProblem": "ops.matmul.problem",
    "QuantizedWeight": "ops.matmul.weights",
    "Refusal": "core.errors",
    "Stats": "runtime.stats",
    "Table": "lookup.table",
    "Tuned": "tuning.verdict",
    "capture": "runtime.intercept.captures",
    "conv1d": "ops.conv.call",
    "conv2d": "ops.conv.call",
    "conv3d": "ops.conv.call",
    "conv_transpose1d": "ops.conv.call",
    "conv_transpose2d": "ops.conv.call",
    "conv_transpose3d": "ops.conv.call",
    "experts": "ops.grouped.experts.call",
    "explain": "runtime.stats",
    "grouped_matmul": "ops.grouped.call",
    "linear": "ops.matmul.call",
    "load": "lookup.loader",
    "matmul": "ops.matmul.call",
    "optimize": "runtime.intercept.optimize",
    "refresh": "runtime.dispatch.serving",
    "restore": "runtime.intercept.optimize",
    "scaled_matmul": "ops.matmul.call",
    "stats": "runtime.stats",
    "tunable": "ops.user.decorator",
    "tune": "tuning.model",
    "use": "runtime.dispatch.serving",
}
_TORCH_HOMES = (".call", ".decorator", ".weights")
_loading: list[str] = []

registration.register_with_transformers()
registration.register_with_dynamo()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cubek' has no attribute {name!r}")
    home = f"cubek.{_HOMES[name]}"
    needs_torch = home.startswith(("cubek.runtime.", "cubek.tuning.")) or home.endswith(
        _TORCH_HOMES
    )
    module = _load_runtime(home) if needs_torch else import_module(home)
    value = globals()[name] = getattr(module, name)
    return value


def _load_runtime(home: str) -> ModuleType:
    """It takes seconds, in which another thread may fork."""
    from cubek.core import errors, forks, operation

    if forks.is_torn and _loading:
        raise errors.CubekError("this process was forked while cubek was loading; use spawn")
    with forks.uninterrupted():
        _loading.append(home)
        try:
            if home.endswith(".call"):
                operation.parts("call")  # so that all of `torch.ops.cubek` is there
            return import_module(home)
        finally:
            _loading.remove(home)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
