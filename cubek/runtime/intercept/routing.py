"""An optimized module as Dynamo traces it. Its graph gets our operators where they could win."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cubek.runtime.compile.operators import are_plain
from cubek.runtime.dispatch.guards import HarmlessMode
from cubek.runtime.intercept import hooks

_ROUTES = {function: route for each in hooks.OPERATIONS for function, route in each.ROUTES.items()}


class Routing(HarmlessMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling() and func in _ROUTES and not kwargs:
            route, most = _ROUTES[func]
            tensors = [each for each in args if isinstance(each, Tensor)]
            if len(tensors) > 1 and len(args) <= most and are_plain(*tensors):
                out = route(*args)
                if out is not None:
                    return out
        return func(*args, **(kwargs or {}))
