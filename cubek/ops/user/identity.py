"""A user's kernel, its calls and its configs, as the values that a store holds."""

import hashlib
import inspect
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from cubek.core.blueprint import Blueprint
from cubek.ops.user import source
from cubek.ops.user.problem import CONFIG_STRATEGY, MAX_SIZE, KernelProblem


def name_of(function: Any) -> str:
    """The same whether its file is run or imported."""
    module = function.__module__
    if module in ("__main__", "__mp_main__"):
        spec = function.__globals__.get("__spec__")
        module = spec.name if spec else Path(function.__code__.co_filename).stem
    return f"{module}.{function.__name__}"


def _text(value: Any) -> str:
    named = getattr(value, "__name__", None)  # a function's repr holds its address
    return ascii(named or value)


def traits_of(name: str, value: Any, is_key: bool = False) -> tuple[str, ...]:
    """The dtype of each tensor in an argument, however deep. A key's other values count too."""
    if hasattr(value, "data_ptr"):
        return (f"{name}={str(value.dtype).removeprefix('torch.')}",)
    if hasattr(value, "block_shape"):  # a descriptor, whose block a config's hook may set
        return traits_of(f"{name}.base", value.base)
    if isinstance(value, tuple | list) and any(traits_of(name, item) for item in value):
        parts = (traits_of(f"{name}[{at}]", item, is_key) for at, item in enumerate(value))
        return tuple(chain.from_iterable(parts))
    return (f"{name}={_text(value)}",) if is_key else ()


def problem_of(name: str, keys: Sequence[str], arguments: Mapping[str, Any]) -> KernelProblem:
    """`arguments` are in the kernel's order."""
    sizes: dict[str, int] = {}
    traits: list[str] = []
    for key, value in arguments.items():
        if key in keys and type(value) is int and 1 <= value <= MAX_SIZE:
            sizes[key] = value
        else:
            traits += traits_of(key, value, key in keys)
    return KernelProblem(name, tuple(sizes), tuple(sizes.values()), tuple(traits))


def blueprint_of(config: Any) -> Blueprint:
    knobs = {
        name: value if type(value) in (int, bool) and abs(value) <= MAX_SIZE else _text(value)
        for name, value in config.all_kwargs().items()
    }
    if config.pre_hook:
        knobs["pre_hook"] = getattr(config.pre_hook, "__name__", type(config.pre_hook).__name__)
    return Blueprint(op=KernelProblem.op, strategy=CONFIG_STRATEGY, knobs=knobs)


def _source(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return str(getattr(function, "__name__", type(function).__name__))


def digest_of(kernel: Any, configs: Iterable[Any], functions: Iterable[Any], *rest: object) -> str:
    """It changes with the kernel, its configs, and the `functions` that set it up or check it."""
    texts = [
        source.text_of(kernel),
        *(blueprint_of(config).key for config in configs),
        *map(_source, dict.fromkeys(filter(None, functions))),
        repr(rest),
    ]
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:12]
