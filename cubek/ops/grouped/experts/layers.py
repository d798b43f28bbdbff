"""transformers' experts under `capture`, `exec` and `optimize`.

Their classes are many, and are made as models load. So their calls are met where all of them look
up their implementation, which is also inside any hook or wrapper of the module.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cubek.core.errors import InputError, Refusal
from cubek.core.imports import after_import, loaded
from cubek.kernels.dtypes import DTYPE_NAMES
from cubek.kernels.torch_private import CALL, no_autocast, own_parameters
from cubek.ops.grouped.experts import eager, fp8_stacks, implementation
from cubek.ops.grouped.experts.modules import Gate, gate_of, is_experts, weight_names
from cubek.ops.grouped.experts.problem import ExpertsProblem
from cubek.ops.grouped.problem import FORWARD, WEIGHT_GRAD, Ragged
from cubek.ops.matmul.packed import INPUTS
from cubek.registration import MODULES, MOE
from cubek.runtime.compile.operators import are_plain, is_exporting, is_ours, known
from cubek.runtime.dispatch import guards, serving
from cubek.runtime.dispatch.calls import cast_dtype
from cubek.runtime.dispatch.coverage import Sketch, may_win
from cubek.runtime.intercept import recorder
from cubek.runtime.intercept.keepers import Keeper, Meeting, keeper_at

_Forward = Callable[..., Tensor]


def sketches(
    dtype: str | None, epilogue: str | None, trains: bool, tokens: int, top_k: int, *sizes: int
) -> list[Sketch]:
    """Of the one launch, given its `epilogue`; and else of the grouped products."""
    experts, first, size, width = sizes
    if epilogue:
        extents = (tokens, size, width, experts, top_k)
        return [Sketch.of("experts", *extents, dtype=dtype, epilogue=epilogue)]
    shapes = [(first, size), (size, width)]
    return [
        Sketch.of("grouped", tokens * top_k, n, k, experts, dtype=dtype, pass_=each)
        for each in ((FORWARD, WEIGHT_GRAD) if trains else (FORWARD,))
        for n, k in (shapes + [shape[::-1] for shape in shapes] * trains)
    ]


def _sizes(module: Any) -> tuple[int, int, int, int]:
    """The experts, the first product's N and K, and the second's K."""
    first, down = (getattr(module, name).shape for name in weight_names(module))
    n, k = (2, 1) if module.is_transposed else (1, 2)
    return first[0], first[n], first[k], down[k]


def _holds_its_weights(module: Any) -> bool:
    """As plain stacks. One that is computed, as by a parametrization, must not be so twice."""
    held: list[Any] = [own_parameters(module).get(name) for name in weight_names(module)]
    return all((type(each) in guards.PLAIN_TYPES) and each.dim() == 3 for each in held)


def layer_sketches(module: Any) -> list[Sketch]:
    """Of the products that its own code hands to torch."""
    if not (is_experts(module) and _holds_its_weights(module)):
        return []
    found = sketches(None, None, True, 0, 0, *_sizes(module))
    if module.config._experts_implementation in (None, "eager"):
        found += [Sketch.of("matmul", *each.extents[:3], 0) for each in found]
    return found


def _are_inputs(x: Any) -> bool:
    return (
        type(x) is tuple
        and len(x) == 3
        and all(type(each) is Tensor and each.dim() == 2 for each in x)
        and x[0].dtype in INPUTS
    )


def _gate_for(module: Any, x: Any) -> Gate | None:
    """None unless one launch could stand for the call. Autocast must have nothing to cast."""
    return gate_of(module) if _are_inputs(x) and cast_dtype(x[0]) == x[0].dtype else None


def _trains(module: Any, x: Any) -> bool:
    return bool(guards.gradients_wanted(*x, *own_parameters(module).values()))


def _obstacle(*tensors: Any) -> str | None:
    with no_autocast():
        return guards.obstacle(*tensors)


class DenseLayer(Keeper):
    """Our kernels read its own tensors."""

    def is_stock(self, module: Any) -> bool:
        return _holds_its_weights(module)

    def problem(self, module: Any, x: Any) -> ExpertsProblem | None:
        if (gate := _gate_for(module, x)) and not _trains(module, x):
            layer = implementation.layer_of(module, gate, *x)
            with suppress(Refusal, InputError):
                if not (_obstacle(*layer.tensors) or eager.fault_of(layer)):
                    on_gpu = not x[0].is_cpu or serving.current.planner.host is not None
                    return eager.problem_of(layer, on_gpu)
        return None

    def serve(self, module: Any, x: Any) -> Tensor | None:
        if not (gate := _gate_for(module, x)):
            return None
        with no_autocast():
            return eager.offer(implementation.layer_of(module, gate, *x))


def _keeper_for(module: Any, freezes: bool) -> Keeper | None:
    """None for fp8 experts: their own kernel rounds the inputs too, and no sweep has raced it."""
    is_plain = is_experts(module) and _holds_its_weights(module)
    return DenseLayer(False) if is_plain and not fp8_stacks.is_quantized(module) else None


def _may_regroup(name: str | None, module: Any, x: Any) -> bool:
    """Whether our implementation computes this call as the one of that name does."""
    if not (_are_inputs(x) and _holds_its_weights(module)):
        return False
    # A class's own loop follows autocast, and with a gate of its own it may keep more precision.
    is_alike = name not in (None, "eager") or _gate_for(module, x) is not None
    return is_alike and x[0].dtype == module.down_proj.dtype


def _traced(name: str | None, own: _Forward, module: Any, x: Any) -> Tensor:
    """A graph gets our operators where they could win, and where a capture is to count them."""
    is_met = CALL in module.__dict__ or MEETING.is_everywhere
    if is_met and not is_exporting() and _may_regroup(name, module, x):
        trains, gate = _trains(module, x), gate_of(module)
        epilogue = None if trains or not gate else "bias_" * module.has_bias + gate.activation
        sizes = [known(size) for size in (*x[1].shape, *_sizes(module))]
        is_wanted = MEETING.captures or is_ours("experts", None, x[0], epilogue, trains, *sizes)
        if is_wanted and are_plain(*x, *own_parameters(module).values()):
            return implementation.forward(module, *x)
    return own(module, *x)


def _onward(name: str | None, own: _Forward, module: Any, x: Any) -> Tensor:
    """For a call that no one launch serves. The hooks have it if it makes grouped products.

    Other products, whose sizes follow each batch's routing, are made grouped ones where those
    are to be served.
    """
    if name == "grouped_mm" or not _may_regroup(name, module, x):
        return own(module, *x)
    trains = _trains(module, x)
    if (gate_of(module) and not trains) or (name == "auto" and (trains or x[0].is_cpu)):
        return own(module, *x)
    if _obstacle(*x, *own_parameters(module).values()) not in (None, guards.HARMLESS_MODE):
        return own(module, *x)
    planner, place = serving.current.planner, x[0].device.type
    products = sketches(DTYPE_NAMES[x[0].dtype], None, trains, *x[1].shape, *_sizes(module))
    is_wanted = recorder.writers or any(may_win(planner, each, place) for each in products)
    return (implementation.forward if is_wanted else own)(module, *x)


class _Lookup(Meeting):
    """In place of `ExpertsInterface.get_interface`."""

    def __init__(self) -> None:
        super().__init__(_keeper_for, lambda problem: isinstance(problem, Ragged))
        self._is_wanted = self._is_watching = False
        self._theirs: Any = None

    def arrange(self, has_doors: bool) -> None:
        self._is_wanted = self.is_everywhere or has_doors
        if self._is_wanted and not self._is_watching:
            self._is_watching = True
            after_import(MODULES, self._settle)
        self._settle()

    def _settle(self) -> None:
        if not (interface := loaded(MOE, "ExpertsInterface")):
            return
        if self._is_wanted and not self._theirs:
            self._theirs = interface.get_interface
            interface.get_interface = _in_place_of(self._theirs)
        elif self._theirs and not self._is_wanted:
            interface.get_interface, self._theirs = self._theirs, None


def _in_place_of(theirs: Callable[..., _Forward]) -> Callable[..., _Forward]:
    def get_interface(self: Any, experts_implementation: str | None, default: _Forward) -> Any:
        own = theirs(self, experts_implementation, default)
        # Any other is ours, or a kernel that the user chose and that no sweep has raced.
        is_plain = own is default or getattr(own, "__module__", None) == MOE
        return partial(_meet, experts_implementation, own) if is_plain else own

    return get_interface


def _meet(name: str | None, own: _Forward, module: Any, *x: Any, **named: Any) -> Any:
    if named:
        return own(module, *x, **named)
    if is_dynamo_compiling():
        return _traced(name, own, module, x)
    if keeper := keeper_at(module):
        return keeper.call(module, x, partial(_onward, name, own))
    if MEETING.is_everywhere:
        return MEETING.call_unoptimized(module, x, partial(_onward, name, own))
    return own(module, *x)


MEETING = _Lookup()
