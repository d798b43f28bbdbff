"""Remembering the inputs for which a layer is torch's, so that their next calls go straight there.

Between two products the caches are cold, and a shortcut then takes tens of microseconds. Where a
kernel of ours serves, that replaces as much of torch's own. Where torch serves, it is all loss.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, get_num_threads, is_grad_enabled

from cubek.kernels.torch_private import any_autocast, has_function_mode, never_compiled
from cubek.runtime.dispatch.tally import Tally, thread

_MOST_INPUTS = 256  # for one layer

# A layer's, under one table. A wrong match costs only a gain, since torch can serve any call.
Passes = dict[object, Tally]


@never_compiled
def kind_of(x: Tensor) -> object:
    if has_function_mode() or is_grad_enabled() or any_autocast():
        return None
    try:
        return x.nbytes, x.stride(), x.dtype, x.is_cpu, get_num_threads()
    except RuntimeError:  # it is not strided
        return None


def noting(launch: Callable[..., Tensor], tally: Tally) -> Callable[..., Tensor]:
    """For a launch of torch's."""

    def by_torch(*operands: Any) -> Tensor:
        thread.passed = tally
        return launch(*operands)

    return by_torch


@never_compiled
def remember(passes: Passes, x: Tensor) -> None:
    """After a layer's call that has left its tally in `thread.passed`."""
    tally, thread.passed = thread.passed, None
    if tally and (kind := kind_of(x)):
        if len(passes) >= _MOST_INPUTS:
            passes.clear()
        passes[kind] = tally
