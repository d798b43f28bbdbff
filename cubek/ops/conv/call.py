"""The convolutions' serving calls. Each is made at once, or put in the graph being compiled."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from cubek.core.fields import epilogue_name
from cubek.ops.conv import aten, eager, frozen, plans, traced
from cubek.ops.conv.fields import DATA_GRAD, FORWARD, GRADIENTS, PASSES, PerAxis
from cubek.ops.conv.vendor import CONVOLUTIONS
from cubek.runtime.dispatch.calls import activation_name
from cubek.runtime.dispatch.coverage import Sketch
from cubek.runtime.dispatch.planner import Strategy

READERS, ROUTES, RULES, operators_for = aten.READERS, traced.ROUTES, plans.RULES, aten.operators_for


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    strategy: Strategy = None,
    *,
    activation: str | None = None,
) -> Tensor:
    """`activation(F.conv1d(...))`, as `conv2d` is for two dimensions."""
    serve = traced.convolve if is_dynamo_compiling() else eager.convolve
    named = "none" if activation is None else activation_name(activation)
    return serve(input, weight, bias, 1, (stride, padding, dilation, groups), named, strategy)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    strategy: Strategy = None,
    *,
    activation: str | None = None,
) -> Tensor:
    """`activation(F.conv2d(...))` and its gradients, each by the kernel that won its problem.

    `activation` is as for `linear`, and `strategy` as for `matmul`.
    """
    serve = traced.convolve if is_dynamo_compiling() else eager.convolve
    named = "none" if activation is None else activation_name(activation)
    return serve(input, weight, bias, 2, (stride, padding, dilation, groups), named, strategy)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    strategy: Strategy = None,
    *,
    activation: str | None = None,
) -> Tensor:
    """`activation(F.conv3d(...))`, as `conv2d` is for two dimensions."""
    serve = traced.convolve if is_dynamo_compiling() else eager.convolve
    named = "none" if activation is None else activation_name(activation)
    return serve(input, weight, bias, 3, (stride, padding, dilation, groups), named, strategy)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    strategy: Strategy = None,
) -> Tensor:
    """`F.conv_transpose1d`. It is the data gradient of the convolution that it reverses."""
    serve = traced.convolve if is_dynamo_compiling() else eager.convolve
    window = (stride, padding, dilation, groups, output_padding)
    return serve(input, weight, bias, 1, window, "none", strategy)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    strategy: Strategy = None,
) -> Tensor:
    """`F.conv_transpose2d`. It is the data gradient of the convolution that it reverses."""
    serve = traced.convolve if is_dynamo_compiling() else eager.convolve
    window = (stride, padding, dilation, groups, output_padding)
    return serve(input, weight, bias, 2, window, "none", strategy)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    strategy: Strategy = None,
) -> Tensor:
    """`F.conv_transpose3d`. It is the data gradient of the convolution that it reverses."""
    serve = traced.convolve if is_dynamo_compiling() else eager.convolve
    window = (stride, padding, dilation, groups, output_padding)
    return serve(input, weight, bias, 3, window, "none", strategy)


def sketches(
    dtype: str | None,
    input: Sequence[int],
    weight: Sequence[int],
    stride: Sequence[int],
    groups: int,
    epilogue: str,
    trains: bool,
    is_transposed: bool = False,
) -> list[Sketch]:
    filter_size = tuple(weight[2:]) if all(weight[2:]) else None
    traits = {
        "dtype": dtype,
        "filter_size": filter_size,
        "stride": tuple(stride),
        "is_grouped": groups > 1,
    }
    passes = {FORWARD: epilogue} | dict.fromkeys(GRADIENTS if trains else (), "none")
    extents = (*input, weight[0])
    if is_transposed:
        passes = dict.fromkeys(PASSES if trains else [DATA_GRAD], "none")
        extents = (input[0], weight[1] * groups, *(0 for _ in input[2:]), weight[0])
    return [
        Sketch.of("conv", *extents, pass_=each, epilogue=fused, **traits)
        for each, fused in passes.items()
    ]


def layer_sketches(layer: Any) -> list[Sketch]:
    is_transposed = isinstance(layer, nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d)
    if not (is_transposed or isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d)):
        return []
    taken, made = layer.in_channels, layer.out_channels
    input, epilogue = (
        (0, taken, *(0 for _ in layer.kernel_size)),
        epilogue_name(layer.bias is not None),
    )
    weight = (*((taken, made // layer.groups) if is_transposed else (made, 0)), *layer.kernel_size)
    return sketches(None, input, weight, layer.stride, layer.groups, epilogue, True, is_transposed)


def _call_layer(rank: int, name: str, layer: Any, x: Tensor) -> Tensor | None:
    if layer.padding_mode != "zeros" or getattr(nn.functional, name) is not CONVOLUTIONS[rank]:
        return None
    if not is_dynamo_compiling():
        return eager.serve_layer(rank, layer, x)
    window = (layer.stride, layer.padding, layer.dilation, layer.groups)
    return traced.convolve(x, layer.weight, layer.bias, rank, window, "none", None)


KEEPERS = (frozen.MEETING,)
LAYERS = {
    kind: partial(_call_layer, rank, f"conv{rank}d")
    for rank, kind in enumerate((nn.Conv1d, nn.Conv2d, nn.Conv3d), start=1)
}
