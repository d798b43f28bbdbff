"""The name "cubek", which transformers and `torch.compile` learn whichever is imported first."""

from typing import Any

from cubek.core.imports import after_import, loaded

MOE, FP8 = "transformers.integrations.moe", "transformers.integrations.finegrained_fp8"
# Any of them may be half run as cubek is imported, and then a later one ends after it.
MODULES = (MOE, FP8, "transformers.modeling_utils")
BACKENDS = "torch._dynamo.backends.registry"


def register_with_dynamo() -> None:
    """As the entry point in pyproject.toml does, for a copy that was never installed."""
    after_import((BACKENDS,), _add_backend)


def _add_backend() -> None:
    if (backends := loaded(BACKENDS, "_BACKENDS")) is not None:
        from importlib.metadata import EntryPoint

        home = "cubek.runtime.compile.backend:backend"
        backends.setdefault("cubek", EntryPoint("cubek", home, "torch_dynamo_backends"))


def register_with_transformers() -> None:
    after_import(MODULES, _register)


def _register() -> None:
    for interface in (loaded(MOE, "ExpertsInterface"), loaded(FP8, "FP8ExpertsInterface")):
        if interface:
            interface.register("cubek", experts_forward)


def experts_forward(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    from cubek.ops.grouped.experts.implementation import forward

    return forward(module, hidden_states, top_k_index, top_k_weights)
