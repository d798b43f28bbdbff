"""A product in a compiled graph: its operators, and what Dynamo traces in a call's place."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cubek.core.fields import epilogue_name
from cubek.kernels import torch_private
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.kernels.vendor import ACTIVATIONS
from cubek.ops.matmul import eager
from cubek.ops.matmul.plans import product_gradients
from cubek.ops.matmul.quantized_vendor import Extras
from cubek.ops.matmul.vendor import Fusion
from cubek.runtime.compile.operators import (
    are_plain,
    differentiable,
    is_ours,
    known,
    ops,
    register,
    strategy_text,
    through_activation,
)
from cubek.runtime.dispatch.calls import needs_its_sums
from cubek.runtime.dispatch.guards import gradients_wanted
from cubek.runtime.dispatch.planner import Strategy

_stock_linear = torch_private.linear  # a patch of `F.linear` may be what has called it
_Gradients = Sequence[Tensor | None]


def _matmul_backward(
    dy: Tensor, y: None, wanted: Sequence[bool], a: Tensor, b: Tensor, text: str | None
) -> _Gradients:
    return product_gradients(lambda *pair: ops.gradient_product(*pair, text), dy, a, b, wanted)


def _linear_backward(
    dy: Tensor, y: Tensor | None, wanted: Sequence[bool], *arguments: Any
) -> _Gradients:
    x, w, bias, activation, text = arguments
    dy = through_activation(activation, dy, y, lambda: ops.linear(x, w, bias, "none", text))
    dx, dw, db = _matmul_backward(dy, None, wanted, x, w.t(), text)
    return dx, None if dw is None else dw.t(), db


def _scaled_matmul(a: Tensor, b: Tensor, *arguments: Any, use_fast_accum: bool = False) -> Tensor:
    extras, (activation, scaling, out_dtype, strategy) = Extras(*arguments[:3]), arguments[3:]
    fusion = Fusion(extras.bias is not None, activation, scaling, out_dtype, use_fast_accum)
    return eager.scaled_matmul(a, b, extras, fusion, strategy).contiguous()


def _fake_scaled_matmul(a: Tensor, b: Tensor, *arguments: Any) -> Tensor:
    shape = torch.matmul(a.float(), b.float()).shape
    return a.new_empty(shape, dtype=TORCH_DTYPES[arguments[-1]])


def _fake_matmul(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(torch.matmul(a, b).shape)


register(
    "matmul", "Tensor a, Tensor b", lambda *given: eager.matmul(*given).contiguous(), _fake_matmul
)
register(
    "gradient_product",
    "Tensor a, Tensor b",
    lambda a, b, strategy: eager.gradient_product(strategy, a, b).contiguous(),
    _fake_matmul,
)
register(
    "linear",
    "Tensor x, Tensor w, Tensor? bias, str activation",
    lambda *given: eager.linear(*given).contiguous(),
    lambda x, w, bias, activation: x.new_empty(functional.linear(x, w, bias).shape),
)
register(
    "scaled_matmul",
    "Tensor a, Tensor b, Tensor? bias, Tensor? a_scale, Tensor? b_scale, "
    "str activation, str scaling, str out_dtype",
    _scaled_matmul,
    _fake_scaled_matmul,
    "bool use_fast_accum=False",
)
differentiable("matmul", 2, _matmul_backward)
differentiable("gradient_product", 2, _matmul_backward)
differentiable("linear", 3, _linear_backward)


def _takes(a: Tensor, b: Tensor, bias: Tensor | None, activation: str, text: str | None) -> bool:
    if not are_plain(a, b, bias) or a.dim() == 0 or b.dim() == 0:
        return False
    # Leading axes may or may not fold into M, which only the strides at run time settle.
    m = known(a.shape[-2]) if a.dim() == 2 or min(a.dim(), b.dim()) > 2 else 0
    n = known(b.shape[-1]) if b.dim() > 1 else 1
    k = known(a.shape[-1]) or known(b.shape[-2 if b.dim() > 1 else 0])
    epilogue, trains = (
        epilogue_name(bias is not None, activation),
        bool(gradients_wanted(a, b, bias)),
    )
    return is_ours("matmul", text, a, m, n, k, epilogue, trains)


def matmul(a: Tensor, b: Tensor, strategy: Strategy = None) -> Tensor:
    text = strategy_text(strategy)
    out: Tensor = ops.matmul(a, b, text) if _takes(a, b, None, "none", text) else torch.matmul(a, b)
    return out


def linear(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    activation: str = "none",
    strategy: Strategy = None,
) -> Tensor:
    if needs_its_sums(activation) and gradients_wanted(x, w, bias):
        return ACTIVATIONS[activation](linear(x, w, bias, "none", strategy))
    text = strategy_text(strategy)
    fusable = w.dim() == 2 and (bias is None or (bias.dim() == 1 and bias.shape[0] == w.shape[0]))
    if fusable and _takes(x, w.t(), bias, activation, text):
        out: Tensor = ops.linear(x, w, bias, activation, text)
        return out
    return ACTIVATIONS[activation](_stock_linear(x, w, bias))


def scaled_matmul(
    a: Tensor, b: Tensor, extras: Extras, fusion: Fusion, strategy: Strategy
) -> Tensor:
    text, precision = strategy_text(strategy), "fast" if fusion.fast_accum else "ieee"
    sizes = (0, known(b.shape[-1]) if b.dim() > 1 else 1, known(a.shape[-1]))
    ours = is_ours("matmul", text, a, *sizes, fusion.epilogue, False, precision)
    if ours and are_plain(a, b, *extras) and not gradients_wanted(a, b, *extras):
        settings = (fusion.activation, fusion.scaling, fusion.out_dtype, text)
        out: Tensor = ops.scaled_matmul(a, b, *extras, *settings, use_fast_accum=fusion.fast_accum)
        return out
    return eager.torch_scaled(a, b, extras, fusion)


def _stacks(axes: int, a: Tensor, b: Tensor) -> Tensor | None:
    """`mm` and `bmm`, which unlike `matmul` broadcast nothing."""
    return matmul(a, b) if a.dim() == b.dim() == axes and a.shape[:-2] == b.shape[:-2] else None


def _addmm(bias: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    fits = a.dim() == b.dim() == 2 and bias.shape == b.shape[1:]
    return linear(a, b.t(), bias) if fits else None


ROUTES: dict[Any, tuple[Any, int]] = {
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), (matmul, 2)),
    **dict.fromkeys((torch.mm, Tensor.mm), (partial(_stacks, 2), 2)),
    **dict.fromkeys((torch.bmm, Tensor.bmm), (partial(_stacks, 3), 2)),
    **dict.fromkeys((torch.addmm, Tensor.addmm), (_addmm, 3)),
    _stock_linear: (linear, 3),
}
