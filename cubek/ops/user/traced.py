"""A user's kernel in a compiled graph, which keeps only a config that an eager call would run."""

from collections.abc import Callable
from typing import Any

import torch

from cubek.kernels.torch_private import constant_while_tracing
from cubek.runtime.compile.operators import known

UNKNOWN = object()  # a value that the graph leaves open

_SETTINGS = ("num_warps", "num_stages", "num_ctas")
_finders: list[Callable[[dict[str, Any]], Any]] = []  # Dynamo can pass on only a number for one


def _fact(value: Any) -> tuple[str, Any]:
    if isinstance(value, torch.Tensor):
        return "tensor", value.dtype
    if isinstance(value, bool | str) or value is None:
        return "value", value
    if isinstance(value, int | torch.SymInt):
        return ("value", known(value)) if known(value) else ("open", None)  # type: ignore[arg-type]
    return ("open" if isinstance(value, float | torch.SymFloat) else "other"), None


@constant_while_tracing
def _winner(finder: str, names: tuple[str, ...], facts: tuple[Any, ...]) -> Any:
    if any(kind == "other" for kind, _ in facts):  # it may hold tensors, whose dtypes count
        return None
    values = (
        torch.empty(0, dtype=value, device="meta")
        if kind == "tensor"
        else value
        if kind == "value"
        else UNKNOWN
        for kind, value in facts
    )
    config = _finders[int(finder)](dict(zip(names, values, strict=True)))
    return config and (
        tuple(config.kwargs.items()),
        tuple(getattr(config, each) for each in _SETTINGS),
    )


def pruner(users: Callable[..., Any] | None, find: Callable[[dict[str, Any]], Any]) -> Any:
    """An `early_config_prune` that leaves the winner from `find`, or else the first config."""
    finder = str(len(_finders))
    _finders.append(find)

    def prune(configs: list[Any], named_args: dict[str, Any], **kwargs: Any) -> list[Any]:
        if users is not None and len(configs) > 1:
            configs = list(users(configs, named_args, **kwargs))
        given = {name: value for name, value in {**named_args, **kwargs}.items() if name != "grid"}
        winner = _winner(finder, tuple(given), tuple([_fact(value) for value in given.values()]))
        for config in configs if winner else ():
            is_alike = all(config.kwargs.get(name) == value for name, value in winner[0])
            if is_alike and (config.num_warps, config.num_stages, config.num_ctas) == winner[1]:
                return [config]
        return configs[:1]

    return prune
