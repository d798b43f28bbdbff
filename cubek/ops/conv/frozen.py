"""A convolution layer under `freeze`: its channels-last calls read a packed copy of its weight."""

import inspect
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn

from cubek.core.errors import InputError, Refusal
from cubek.kernels.layouts import Layout, Weight, key_of, layout_of
from cubek.kernels.torch_private import class_code, own_parameters, runs_its_class
from cubek.ops.conv.fields import CHANNELS_LAST, FORWARD
from cubek.ops.conv.plans import RULES
from cubek.ops.conv.problem import ConvProblem
from cubek.ops.conv.reading import ConvCall, describe, packed_problem
from cubek.ops.conv.vendor import CONVOLUTIONS, lies_as
from cubek.ops.matmul.frozen import ABSENT
from cubek.ops.matmul.weights import anchor_on
from cubek.runtime.dispatch import guards, serving, staleness
from cubek.runtime.dispatch.calls import Planned, find
from cubek.runtime.dispatch.planner import Planner
from cubek.runtime.intercept import hollow
from cubek.runtime.intercept.keepers import Keeper, Meeting

# Torch gives no channels-last result for one spatial axis.
_KINDS = {2: nn.Conv2d, 3: nn.Conv3d}
_STOCK_CODE = {
    rank: class_code(kind)
    for rank, kind in _KINDS.items()
    if all(inspect.getfile(each.__code__) == inspect.getfile(kind) for each in class_code(kind))
}


class FrozenConv(Keeper):
    """The layer keeps its own weight, which is sealed for as long as the copies are right."""

    def __init__(self, rank: int) -> None:
        super().__init__(freezes=True)
        self._rank, self._function = rank, f"conv{rank}d"
        self._copies: tuple[Any, Any, dict[str, Tensor]] = (None, None, {})

    def is_stock(self, layer: Any) -> bool:
        return (
            layer.padding_mode == "zeros"
            and getattr(nn.functional, self._function) is CONVOLUTIONS[self._rank]
            and class_code(type(layer)) == _STOCK_CODE.get(self._rank)
            and runs_its_class(layer)
        )

    def _problems(self, layer: Any, x: Tensor) -> tuple[ConvProblem, ConvProblem] | None:
        """The call's with a packed weight, and with the layer's own."""
        held = own_parameters(layer)
        w, bias = held.get("weight"), held.get("bias", ABSENT)
        if type(w) is not nn.Parameter or w.layout != torch.strided or guards.obstacle(x, x, bias):
            return None
        if guards.gradients_wanted(x, w, bias) or serving.current.planner.host:
            return None
        call = ConvCall(self._rank, layer.stride, layer.padding, layer.dilation, layer.groups)
        if x.is_cpu and x.numel() and all(type(each) is tuple for each in call[1:4]):
            with suppress(InputError, Refusal):
                problem = packed_problem(x, w, bias, call)
                plain, layout = describe(x, w, call, bias is not None, "ieee")
                return (problem, plain[FORWARD]) if layout == CHANNELS_LAST else None
        return None

    def problem(self, layer: Any, x: Tensor) -> ConvProblem | None:
        return both[0] if (both := self._problems(layer, x)) else None

    def serve(self, layer: Any, x: Tensor) -> Tensor | None:
        held = own_parameters(layer)
        w, bias = held.get("weight"), held.get("bias", ABSENT)
        if type(w) is not nn.Parameter or not w.is_cpu or (w.requires_grad and is_grad_enabled()):
            return None
        window = layer.stride, layer.padding, layer.dilation, layer.groups
        form = (FrozenConv, window, w.shape, w.stride(), w.dtype)
        anchor = anchor_on(w.device)  # since asking for the weight's address would break its seal
        launch: Any = serving.current.shortcuts.take(form, x, anchor, bias)
        if not launch:
            if guards.obstacle(x, x, bias) or not all(type(each) is tuple for each in window[:3]):
                return None
            launch = find(form, (x, anchor, bias), RULES, partial(self._plan, layer, x))
        out: Tensor | None = launch(self, x, w, bias)
        return out

    def _plan(self, layer: Any, x: Tensor, planner: Planner) -> Planned:
        """Its launch serves any such layer, so it is given the keeper."""
        unserved: Any = lambda *_: None  # noqa: E731
        both, device = self._problems(layer, x), planner.device(x)
        if not both or isinstance(device, Refusal):
            return unserved, []
        problem, plain = both
        guesses = staleness.ours_won(planner.table, planner.table.lookup(plain, device.hardware.id))
        plan = planner.choose(device, problem, problem.geometry, None, guesses)
        if not plan.is_ours:
            return unserved, [plan]
        launch, layout, wanted = plan.launch, layout_of(plan.launch), problem.tensors[0]
        name = key_of(layout)
        is_ready = lies_as(x, wanted) and not x.data_ptr() % x.element_size()

        def serve(keeper: FrozenConv, x: Tensor, w: Tensor, bias: Tensor | None) -> Any:
            if (values := keeper.laid_out(w, name, layout)) is None:
                return None
            x = x if is_ready else x.new_empty_strided(wanted.shape, wanted.strides).copy_(x)
            return launch(x, values, bias if bias is None else bias.contiguous(), None)

        return serve, [plan]

    def laid_out(self, w: Tensor, name: str, layout: Layout | None) -> Tensor | None:
        """None where it cannot be kept."""
        known, seal, copies = self._copies
        if w is not known or not seal.is_whole():
            copies = {}
        if (values := copies.get(name)) is not None:
            return values
        self.release()
        if not (layout and self.may_pack()):
            return None
        self.packs += 1
        with hollow.exclusively(w):
            values = layout.pack(Weight(w.detach())).values
            if seal := hollow.Seal.on(w):
                self._copies = w, seal, copies | {name: values}
        self.is_resting = not seal
        return values

    def release(self) -> None:
        self._copies = (None, None, {})


def keeper_for(layer: Any, freezes: bool) -> Keeper | None:
    ranks = (rank for rank, kind in _KINDS.items() if freezes and isinstance(layer, kind))
    return next(map(FrozenConv, ranks), None)


class _AtDoors(Meeting):
    def arrange(self, has_doors: bool) -> None:
        """Only `optimize` freezes a layer, so every such layer has a door."""


MEETING = _AtDoors(keeper_for, lambda problem: False)
