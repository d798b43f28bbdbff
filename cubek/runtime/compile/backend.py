"""`torch.compile(model, backend="cubek")`: Inductor, with our winners in its graphs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from cubek.kernels import inductor_private
from cubek.runtime.compile import freezing
from cubek.runtime.compile.rewrite import Decisions, rewrite
from cubek.runtime.dispatch import serving


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """`mode` and `options` are Inductor's. Inference on a CPU has "freezing" on unless they say."""
    settings = inductor_private.options_for(mode, options)
    # A CUDA graph's replay asks nothing, so it would not notice that a weight has changed.
    on_cpu = all(each.is_cpu for each in inputs if isinstance(each, Tensor))
    freezes = settings.get("freezing", on_cpu and serving.current.planner.host is None)
    weights = freezing.freeze(module, inputs) if freezes and not torch.is_grad_enabled() else []
    if weights:
        inputs = inductor_private.remaining_inputs()
    decisions = Decisions()

    def change(graph: GraphModule, is_channels_last: bool) -> Callable[[], None] | None:
        freezing.part_from(weights, graph)
        return rewrite(decisions, graph, is_channels_last)

    settings["freezing"] = bool(weights)
    compiled = inductor_private.compile_with(change, module, inputs, settings)
    inductor_private.guard(decisions.hold, "cubek's table has other winners, or a capture is on")
    read_anew = inductor_private.not_frozen()
    if frozen := [each for each in weights if id(each.tensor) not in read_anew]:
        inductor_private.guard(freezing.all_unchanged(frozen), "a frozen weight has changed")
    return compiled


vars(backend)["reset"] = inductor_private.reset


def takes_this_graph() -> bool:
    """Whether ours compiles the graph that Dynamo is tracing. It stands in for the default one.

    Our operators would hide their nodes from Inductor's freezing, layouts and fusion.
    """
    current = inductor_private.current_backend()
    if (options := inductor_private.inductor_options(current)) is not None:
        inductor_private.replace_backend(current := partial(backend, options=options))
    return backend in (getattr(current, "func", None), getattr(current, "compiler_fn", None))
