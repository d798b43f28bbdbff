"""Serving the quantized layers of other packages, and choosing a layer's keeper."""

from contextlib import suppress
from operator import is_
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn

import cubek
from cubek.core.errors import InputError
from cubek.kernels.torch_private import own_parameters, runs_its_class
from cubek.ops.matmul import sources
from cubek.ops.matmul.arguments import scale_blocks
from cubek.ops.matmul.frozen import (
    ABSENT,
    FrozenLayer,
    is_conv1d,
    is_named,
    is_unpatched,
    layer_problem,
    runs_linear,
)
from cubek.ops.matmul.packed import offer
from cubek.ops.matmul.problem import SCALE_BLOCK, MatmulProblem
from cubek.ops.matmul.weights import QuantizedWeight
from cubek.runtime.dispatch import guards, serving
from cubek.runtime.dispatch.coverage import Sketch, may_win
from cubek.runtime.intercept import hollow
from cubek.runtime.intercept.keepers import ClassMeeting, Keeper

_FP8 = torch.float8_e4m3fn


def keeper_for(layer: Any, freezes: bool) -> Keeper | None:
    if is_named(type(layer), "transformers", "FP8Linear"):
        return BlockScaledLayer(freezes=False)
    if isinstance(layer, nn.Linear) and sources.is_quantized(layer):
        return WeightOnlyLayer(freezes)
    is_dense = freezes and (isinstance(layer, nn.Linear) or is_conv1d(layer))
    return FrozenLayer(layer) if is_dense else None


def _is_of_a_quantized_layer(problem: object) -> bool:
    return isinstance(problem, MatmulProblem) and (
        problem.has_quantized_weight or problem.scaling == "block"
    )


MEETING = ClassMeeting(nn.Linear, keeper_for, _is_of_a_quantized_layer)


def _could_win(problem: MatmulProblem, x: Tensor) -> bool:
    """At any number of rows."""
    names = ("dtype", "epilogue", "scaling", "weight_format", "zero_points")
    traits = {name: getattr(problem, name) for name in names}
    sketch = Sketch.of("matmul", 0, problem.n, problem.k, 0, **traits)
    return may_win(serving.current.planner, sketch, x.device.type)


class WeightOnlyLayer(Keeper):
    """It keeps a QuantizedWeight for as long as the layer's own tensors are sealed or hollow."""

    def __init__(self, freezes: bool) -> None:
        super().__init__(freezes)
        # What it was read from, the seals on that, its inputs' dtype, and itself unless frozen.
        self._copy: tuple[tuple[Any, ...], list[Any], Any, Any] = ((), [], None, None)

    def is_stock(self, layer: Any) -> bool:
        return (
            runs_linear(layer)
            and runs_its_class(layer, but_for_forward=True)
            and ("forward" not in layer.__dict__ or sources.has_only_their_forward(layer))
        )

    def problem(self, layer: Any, x: Tensor) -> MatmulProblem | None:
        w = (held := own_parameters(layer)).get("weight")
        if w is None or guards.obstacle(x, x) or guards.gradients_wanted(x, w):
            return None
        if x.dtype != w.dtype or not (source := sources.source_of(layer)):
            return None
        return layer_problem(
            x, w, w.shape, held.get("bias", ABSENT), weight_format=source.format,
            group_size=source.block[1], zero_points=source.zero_points is not None,
        )  # fmt: skip

    def serve(self, layer: Any, x: Tensor) -> Tensor | None:
        held = own_parameters(layer)
        state, bias = sources.state_of(layer, held), held.get("bias", ABSENT)
        known, seals, dtype, weight = self._copy
        weight = weight or self.husk.contents
        is_same = weight and len(state) == len(known) and all(map(is_, state, known))
        if not (is_same and all(map(hollow.Seal.is_whole, seals))):
            with hollow.one_at_a_time():
                return self._read(layer, x, state, bias)
        if x.dtype is not dtype or (is_grad_enabled() and state[0].requires_grad):
            return None
        out = offer(x, weight, bias)
        if out is None and self.freezes and self.problem(layer, x):
            self.freezes = False  # the layer's own call is the better one for some inputs
        return out

    def _read(self, layer: Any, x: Tensor, state: tuple[Any, ...], bias: Any) -> Tensor | None:
        self.release()
        if not (self.may_pack() and (problem := self.problem(layer, x))):
            return None
        self.packs += 1
        weight, source = None, sources.source_of(layer)
        assert source
        with suppress(InputError), hollow.exclusively(source.bulk):
            weight = source.read()
        out = offer(x, weight, bias) if weight else None
        if weight is None or (out is None and not _could_win(problem, x)):
            self.is_resting = True
            return None
        self.freezes &= out is not None
        self._keep(layer, weight, source, state)
        return out

    def _keep(
        self, layer: Any, weight: QuantizedWeight, source: sources.Source, state: Any
    ) -> None:
        empties = self.may_empty() and hollow.can_empty(source.bulk)
        tensors = (each for each in state[1:] if isinstance(each, Tensor))
        seals = [hollow.Seal.on(each) for each in tensors if each is not source.bulk or not empties]
        if not all(seals):
            self.is_resting = True
            return
        if empties:
            holders = own_parameters(layer), vars(state[0])
            self.husk = hollow.empty(source.bulk, weight, source.refill, *holders)
            self.emptied = source.bulk
        self._copy = state, seals, state[0].dtype, None if empties else weight

    def release(self) -> None:
        self._copy = ((), [], None, None)
        super().release()


class BlockScaledLayer(Keeper):
    """It rounds its input to fp8 as `quantize_input` does. Our kernels read its own tensors."""

    def is_stock(self, layer: Any) -> bool:
        return is_unpatched(type(layer), type(layer).__module__) and runs_its_class(layer)

    def _operands(self, layer: Any) -> tuple[Any, Any, Any]:
        held = own_parameters(layer)
        return held.get("weight"), held.get("weight_scale_inv"), held.get("bias", ABSENT)

    def problem(self, layer: Any, x: Tensor) -> MatmulProblem | None:
        w, scales, bias = self._operands(layer)
        # A fixed scale for the input, or scales that are powers of two, round it another way.
        if layer.activation_scale is not None or guards.obstacle(w, scales):
            return None
        is_ours = (w.dtype, scales.dtype, scales.shape) == (_FP8, torch.float32, scale_blocks(w))
        if not is_ours or tuple(layer.block_size or ()) != (SCALE_BLOCK, SCALE_BLOCK):
            return None
        fields = {"dtype": "fp8", "precision": "ieee", "b_layout": "col", "scaling": "block"}
        return layer_problem(x, w, w.shape, bias, **fields)

    def serve(self, layer: Any, x: Tensor) -> Tensor | None:
        w, scales, bias = self._operands(layer)
        if guards.obstacle(x, w, scales, bias) or guards.gradients_wanted(x, bias):
            return None
        form = guards.signature((x, w, scales, bias, layer.activation_scale, layer.block_size))
        launches = serving.current.launches
        if (gains := launches.get((BlockScaledLayer, form))) is None:
            problem = self.problem(layer, x)
            gains = bool(problem and _could_win(problem, x))
            serving.current.remember((BlockScaledLayer, form), gains)
        if not gains:
            return None
        b, b_scale = w.detach().t(), scales.detach().t()
        return cubek.scaled_matmul(
            x, b, None, b_scale, bias=bias, out_dtype=x.dtype, quantize_input=True
        )
