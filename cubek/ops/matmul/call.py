"""The products' serving calls. Each is made at once, or put in the graph that is being compiled."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from cubek.core.errors import InputError
from cubek.core.fields import epilogue_name
from cubek.kernels import torch_private
from cubek.ops.matmul import aten, eager, frozen, layers, packed, plans, quantizer, traced
from cubek.ops.matmul.arguments import check_quantizing, read_scaled
from cubek.ops.matmul.quantized_vendor import Extras
from cubek.ops.matmul.weights import PackedWeight
from cubek.runtime.compile.operators import are_plain
from cubek.runtime.dispatch.calls import activation_name
from cubek.runtime.dispatch.coverage import Sketch
from cubek.runtime.dispatch.guards import gradients_wanted
from cubek.runtime.dispatch.planner import Strategy

READERS, ROUTES, RULES, operators_for = aten.READERS, traced.ROUTES, plans.RULES, aten.operators_for


def matmul(a: Tensor, b: Tensor, strategy: Strategy = None, *, out: Tensor | None = None) -> Tensor:
    """`torch.matmul(a, b)`, by the kernel that won this call's problem.

    `strategy` names one, or forces a Blueprint. If that cannot run, its Refusal is raised.
    """
    if out is None:
        return (traced.matmul if is_dynamo_compiling() else eager.matmul)(a, b, strategy)
    if not is_dynamo_compiling() and eager.write_product(out, a, b, None, "none", strategy):
        return out
    return _copied(matmul(a, b, strategy), out)


def linear(
    x: Tensor,
    w: Tensor | PackedWeight,
    bias: Tensor | None = None,
    activation: str | None = None,
    strategy: Strategy = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(F.linear(x, w, bias))`, in one kernel where one of ours won.

    `w` may be a QuantizedWeight. `activation` is None, "relu", "gelu" (the exact one) or "silu".
    `strategy` is as for `matmul`.
    """
    named = "none" if activation is None else activation_name(activation)
    if isinstance(w, PackedWeight):
        result = packed.linear(x, w, bias, named, strategy)
        return result if out is None else _copied(result, out)
    if out is None:
        return (traced.linear if is_dynamo_compiling() else eager.linear)(
            x, w, bias, named, strategy
        )
    is_matrix = not is_dynamo_compiling() and isinstance(w, Tensor) and w.dim() == 2
    if is_matrix and eager.write_product(out, x, w.t(), bias, named, strategy):
        return out
    return _copied(linear(x, w, bias, activation, strategy), out)


def _copied(result: Tensor, out: Tensor) -> Tensor:
    """By torch's rules, but that only an empty `out` is resized."""
    if not isinstance(out, Tensor):
        raise InputError(f"out must be a tensor, not {type(out).__name__}")
    if gradients_wanted(result, out):
        raise InputError("a call with `out` has no gradient; leave `out` out, or use torch.no_grad")
    is_alike = out.dtype == result.dtype and out.device == result.device
    if not is_alike or (out.shape != result.shape and out.numel()):
        raise InputError(
            f"out is {out.dtype} of shape {tuple(out.shape)} on {out.device}; "
            f"give {result.dtype} of shape {tuple(result.shape)} on {result.device}"
        )
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def scaled_matmul(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | str | None = None,
    use_fast_accum: bool = False,
    quantize_input: bool = False,
    strategy: Strategy = None,
) -> Tensor:
    """`activation(a @ b * a_scale * b_scale + bias)`, for fp8 or int8 operands.

    Shapes follow `torch.matmul`. The scales are fp32: each has one element, or one for each row
    of A or column of B. Give both or neither. `bias` has N elements of `out_dtype`, which is
    bfloat16 unless given, or int32 for int8 sums with no scale, bias or activation.

    fp8 is e4m3fn or e4m3fnuz. `use_fast_accum` lets its sums stay in the tensor cores' short
    accumulator, as in `torch._scaled_mm`, and makes the call another problem.

    Over one fp8 matrix B, the scales may be of blocks: [M, K/128] and [K/128, N/128], rounded up.
    With `quantize_input`, `a` is of 16 or 32 bits and `a_scale` None. Each 128 of a row is then
    rounded to B's type, under the scale that takes its largest magnitude to that type's.
    """
    if quantize_input is not False:
        check_quantizing(a, b, a_scale, b_scale, quantize_input)
        a, a_scale = quantizer.quantized(a, b, strategy)
    given = Extras(bias, a_scale, b_scale)
    rows, extras, fusion = read_scaled(a, b, given, activation, out_dtype, use_fast_accum)
    serve = traced.scaled_matmul if is_dynamo_compiling() else eager.scaled_matmul
    out = serve(rows, b, extras, fusion, strategy)
    return out if rows is a else out.view(*a.shape[:-1], *b.shape[1:])


def sketches(
    dtype: str | None,
    m: int,
    n: int,
    k: int,
    epilogue: str | None,
    trains: bool,
    precision: str | None = None,
) -> list[Sketch]:
    forward = Sketch.of("matmul", m, n, k, 0, dtype=dtype, epilogue=epilogue, precision=precision)
    gradients = ((m, k, n), (n, k, m), (k, n, m)) if trains else ()
    return [
        forward,
        *(Sketch.of("matmul", *each, 0, dtype=dtype, epilogue="none") for each in gradients),
    ]


def layer_sketches(layer: Any) -> list[Sketch]:
    if frozen.is_conv1d(layer):
        n, k = layer.nf, layer.nx
        return [
            Sketch.of("matmul", 0, n, k, 0, b_layout="row", epilogue="bias"),
            Sketch.of("matmul", 0, k, n, 0, b_layout="col", epilogue="none"),
            Sketch.of("matmul", k, n, 0, 0, b_layout="row", epilogue="none"),
        ]
    if not isinstance(layer, nn.Linear):
        return []
    n, k, epilogue = layer.out_features, layer.in_features, epilogue_name(layer.bias is not None)
    return [
        Sketch.of("matmul", 0, n, k, 0, b_layout="col", epilogue=epilogue),
        # Torch adds the bias apart where the input's leading axes do not fold.
        Sketch.of("matmul", 0, n, k, 0, b_layout="col", epilogue="none"),
        Sketch.of("matmul", 0, k, n, 0, b_layout="row", epilogue="none"),
        Sketch.of("matmul", n, k, 0, 0, b_layout="row", epilogue="none"),
    ]


def _call_linear(layer: Any, x: Tensor) -> Tensor | None:
    if nn.functional.linear is not torch_private.linear:
        return None
    if not is_dynamo_compiling():
        return eager.serve_layer(layer, x)
    return traced.linear(x, layer.weight, layer.bias) if are_plain(layer.weight) else None


LAYERS, KEEPERS = {nn.Linear: _call_linear}, (layers.MEETING,)
