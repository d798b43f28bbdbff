"""Reading a convolution's arguments as a problem, with the memory format that torch would give."""

import reprlib
from collections.abc import Callable
from dataclasses import replace
from math import prod
from operator import index
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cubek.core.errors import Cause, InputError, Refusal
from cubek.core.fields import epilogue_name
from cubek.kernels import torch_private
from cubek.kernels.dtypes import DTYPE_NAMES
from cubek.kernels.vendor import IN_PLACE
from cubek.ops.conv.fields import (
    CHANNELS_LAST,
    CONTIGUOUS,
    CONV_DTYPES,
    DATA_GRAD,
    FORWARD,
    GRADIENTS,
    MAX_SIZE,
    per_axis,
)
from cubek.ops.conv.problem import ConvProblem
from cubek.ops.conv.vendor import CONVOLUTIONS, TRANSPOSED, lies_as, padded_shape
from cubek.ops.conv.window import ConvTensor
from cubek.ops.matmul.problem import PACKED

_PerAxis = int | tuple[int, ...]


class ConvCall(NamedTuple):
    """The arguments that are not tensors, as values that can be part of a key."""

    rank: int
    stride: _PerAxis
    padding: _PerAxis | str
    dilation: _PerAxis
    groups: int
    activation: str = "none"
    extra_padding: tuple[int, ...] = (0,)  # in place of a padding of "same", for the gradients
    output_padding: _PerAxis | None = None  # given if, and only if, it is transposed

    @property
    def is_transposed(self) -> bool:
        return self.output_padding is not None

    @property
    def by_torch(self) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
        """With as little as can be left to each call: torch reads a number faster than a tuple."""
        if self.is_transposed:
            window = (self.stride, self.padding, self.output_padding, self.groups, self.dilation)
            return lambda x, w, bias: TRANSPOSED[self.rank](x, w, bias, *window)
        convolve, activate = CONVOLUTIONS[self.rank], IN_PLACE[self.activation]
        given = [*map(self._briefly, (self.stride, self.padding, self.dilation)), self.groups]
        options = given[:2] if given[2:] == [1, 1] else given  # and a default faster than either

        def sums(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
            return convolve(x, w, bias, *options)

        return sums if self.activation == "none" else lambda x, w, bias: activate(sums(x, w, bias))

    @property
    def dilations(self) -> tuple[int, ...]:
        """The caller's own: a problem forgets it for a single tap, but torch does not."""
        gaps = self.dilation if isinstance(self.dilation, tuple) else (self.dilation,)
        return gaps * (self.rank // len(gaps))

    def _briefly(self, value: _PerAxis | str) -> _PerAxis | str:
        if isinstance(value, tuple) and len(value) == self.rank and len(set(value)) == 1:
            return value[0]
        return value


def numbered_call(w: Tensor, *window: Any) -> ConvCall:
    """From an operator's lists for the stride, padding and dilation, then the groups.

    A transposed one's has a list for its output padding after those.
    """
    stride, padding, dilation = map(tuple, window[:3])
    added = tuple(window[4]) if window[4:] else None
    return ConvCall(w.dim() - 2, stride, padding, dilation, window[3], output_padding=added)


def whole_numbers(name: str, value: Any) -> Any:
    """An int, or a tuple of them, from whatever torch takes for one."""
    if type(value) is int or (name == "padding" and type(value) is str):
        return value
    try:
        return tuple(map(index, value)) if isinstance(value, tuple | list) else index(value)
    except TypeError:
        wanted = "a whole number" + ", or one for each spatial axis" * (name != "groups")
        raise InputError(f"{name} is {reprlib.repr(value)}; give {wanted}") from None


def check_arguments(x: Tensor, w: Tensor, bias: Tensor | None, call: ConvCall) -> None:
    """Raises for the mistakes that a problem has no field to show."""
    for name, tensor, axes in (("input", x, (1, 2)), ("weight", w, (2,))):
        if tensor.dim() - call.rank not in axes:
            counts = " or ".join(str(call.rank + more) for more in axes)
            raise InputError(
                f"{name} has shape {tuple(tensor.shape)}; conv{call.rank}d takes {counts} axes"
            )
    for name, other in (("weight", w), ("bias", bias)):
        if other is not None and other.dtype != x.dtype:
            raise InputError(f"{name} is {other.dtype}, but input is {x.dtype}")
        if other is not None and other.device != x.device:
            raise InputError(f"{name} is on {other.device}, but input is on {x.device}")
    channels = w.shape[1] * call.groups if call.is_transposed else len(w)
    if bias is not None and bias.shape != (channels,):
        raise InputError(
            f"bias has shape {tuple(bias.shape)}; give one element for each of the weight's "
            f"{channels} output channels"
        )
    if isinstance(call.padding, str) and call.padding not in ("same", "valid"):
        raise InputError(f"unknown padding {call.padding!r}; use 'same', 'valid' or whole numbers")


def outline(x: Tensor, w: Tensor, call: ConvCall) -> ConvProblem:
    """The call's sizes alone. An empty batch is read as one image, so that the rest is checked.

    A transposed call has those of the convolution that it reverses.
    """
    shape = (max(1, len(x)), *x.shape[1:])
    problem = ConvProblem(
        _transposed_output(shape, w, call) if call.is_transposed else shape, w.shape,
        stride=call.stride, padding=call.padding, dilation=call.dilation, groups=call.groups,
        extra_padding=call.extra_padding,
    )  # fmt: skip
    if call.is_transposed and shape[1] != len(w):
        raise InputError(f"weight takes {len(w)} input channels, but input has {shape[1]}")
    if call.is_transposed and problem.output != shape:
        raise InputError("our kernels need an output_padding that is smaller than the stride")
    return problem


def _transposed_output(shape: tuple[int, ...], w: Tensor, call: ConvCall) -> tuple[int, ...]:
    names = ("stride", "dilation", "padding", "output_padding")
    window = (
        per_axis(name, getattr(call, name), call.rank, int(name in names[:2]), MAX_SIZE)
        for name in names
    )
    sizes = (
        (size - 1) * stride + (taps - 1) * gap + 1 - 2 * padding + added
        for size, taps, stride, gap, padding, added in zip(
            shape[2:], w.shape[2:], *window, strict=True
        )
    )
    return shape[0], w.shape[1] * call.groups, *sizes


def _gives_channels_last(x: Tensor, w: Tensor, backend: object) -> bool:
    chosen = torch_private.conv_memory_format(x, w, backend)
    return bool(chosen != torch.contiguous_format)


def _torch_layout(problem: ConvProblem, x: Tensor, w: Tensor, call: ConvCall) -> str:
    """The format of torch's result and gradients, which depends on the back end that it picks.

    Torch is shown the operands as it would have copied them. Nothing is launched, since a graph
    may be being captured.
    """
    stride, padding, dilation = problem.stride, problem.padding, call.dilations
    padded = tuple(x.shape) if call.is_transposed else padded_shape(problem)
    added = per_axis("output_padding", call.output_padding or 0, call.rank, 0, MAX_SIZE)
    if call.rank == 1:  # it runs in two dimensions, on a contiguous input
        kept = x.is_contiguous() and not any(problem.extra_padding)
        x, w = (x if kept else x.new_empty(padded)).unsqueeze(2), w.unsqueeze(2)
        stride, padding, dilation, added = (1, *stride), (0, *padding), (1, *dilation), (0, *added)
    elif any(problem.extra_padding):
        # Padding keeps the format that the input suggests, which this back end always follows.
        suggested = _gives_channels_last(x, x, torch_private.MKLDNN_BACKEND)
        x = x.new_empty_strided(padded, ConvTensor(padded, suggested).strides)
    backend = torch_private.conv_backend(
        x, w, None, stride, padding, dilation, call.is_transposed, added, problem.groups
    )
    if backend.name.startswith("Slow") and prod(x.shape[2:]) * prod(w.shape[1:]) == 1:
        return CONTIGUOUS  # these run each group apart, and one of one element shows no format
    return CHANNELS_LAST if _gives_channels_last(x, w, backend) else CONTIGUOUS


def _layout(tensor: Tensor, usual: str) -> str:
    """The format that it is dense in. If that is both or neither, `usual`."""
    dense = [
        layout
        for layout in (CONTIGUOUS, CHANNELS_LAST)
        if lies_as(tensor, ConvTensor(tuple(tensor.shape), layout == CHANNELS_LAST))
    ]
    return dense[0] if len(dense) == 1 else usual


def packed_problem(
    x: Tensor, w: Tensor, bias: Tensor | None, call: ConvCall, has_residual: bool = False
) -> ConvProblem:
    """That of `call` with a constant weight. Only shapes and dtypes are read.

    Its launch takes x and any residual dense with channels last, and the weight `arranged`.
    Raises an InputError where no problem describes the call.
    """
    check_arguments(x, w, bias, call)
    if call.is_transposed or x.dim() != w.dim():
        raise InputError("a packed weight takes a batch of images, and is not transposed")
    return replace(
        outline(x, w, call), dtype=str(x.dtype), layout=CHANNELS_LAST, weight_format=PACKED,
        epilogue=epilogue_name(bias is not None, call.activation), residual=has_residual,
    )  # fmt: skip


def describe(
    x: Tensor, w: Tensor, call: ConvCall, has_bias: bool, precision: str
) -> tuple[dict[str, ConvProblem], str]:
    """The problem of each pass, with these tensors as they lie; and torch's results' format.

    A transposed call's forward pass is a data gradient, and its data gradient a forward pass.
    """
    sizes = outline(x, w, call)
    if DTYPE_NAMES.get(x.dtype) not in CONV_DTYPES:
        raise Refusal(Cause.DTYPE, f"our convolutions do not take {x.dtype}")
    layout = _torch_layout(sizes, x, w, call)
    fields: dict[str, Any] = {
        "dtype": DTYPE_NAMES[x.dtype],
        "precision": precision,
        "epilogue": epilogue_name(has_bias and not call.is_transposed, call.activation),
        "layout": layout if call.is_transposed else _layout(x, layout),
        "weight_layout": _layout(w, layout),
        # Where the formats differ only in strides, the plainest problem is the likeliest tuned.
        "out_layout": "auto" if sizes.pass_tensors[2].has_one_layout else layout,
    }
    forward = replace(sizes, **fields)
    gradients = {each: replace(forward, pass_=each, out_layout=layout) for each in GRADIENTS}
    if call.is_transposed:
        forward, gradients[DATA_GRAD] = gradients[DATA_GRAD], forward
    return {FORWARD: forward} | gradients, layout
