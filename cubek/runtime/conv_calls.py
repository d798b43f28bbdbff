"""Reading a convolution's arguments as a problem, with the memory format that torch would give."""

import reprlib
from collections.abc import Callable
from dataclasses import replace
from math import prod
from operator import index
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cubek.core.conv import CHANNELS_LAST, CONTIGUOUS, WEIGHT_GRAD, ConvProblem
from cubek.core.errors import InputError
from cubek.core.window import Operand
from cubek.kernels.vendor.activations import IN_PLACE
from cubek.kernels.vendor.conv import CONVOLUTIONS, lies_as, padded_shape

_PerAxis = int | tuple[int, ...]

_torch_c: Any = torch._C  # its convolution queries are not all in torch's annotations


class ConvCall(NamedTuple):
    """The arguments that are not tensors, as values that can be part of a key."""

    rank: int
    stride: _PerAxis
    padding: _PerAxis | str
    dilation: _PerAxis
    groups: int
    activation: str

    @property
    def by_torch(self) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
        """With as little as can be left to each call: torch reads a number faster than a tuple."""
        convolve, activate = CONVOLUTIONS[self.rank], IN_PLACE[self.activation]
        stride, padding, dilation = map(self._briefly, (self.stride, self.padding, self.dilation))
        groups = self.groups

        def sums(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
            return convolve(x, w, bias, stride, padding, dilation, groups)

        return sums if self.activation == "none" else lambda x, w, bias: activate(sums(x, w, bias))

    def _briefly(self, value: _PerAxis | str) -> _PerAxis | str:
        if isinstance(value, tuple) and len(value) == self.rank and len(set(value)) == 1:
            return value[0]
        return value

    def gradient_by_torch(self, pass_: str, dy: Tensor, x: Tensor, w: Tensor) -> Tensor:
        """For a call that gives a number for each axis."""
        of_weight = pass_ == WEIGHT_GRAD
        gradients: list[Tensor] = torch.ops.aten.convolution_backward.default(
            dy, x, w, None, self.stride, self.padding, self.dilation,
            False, (0,) * self.rank, self.groups, (not of_weight, of_weight, False),
        )  # fmt: skip
        return gradients[of_weight]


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
    if bias is not None and bias.shape != w.shape[:1]:
        raise InputError(
            f"bias has shape {tuple(bias.shape)}; give one element for each of the weight's "
            f"{len(w)} output channels"
        )
    if isinstance(call.padding, str) and call.padding not in ("same", "valid"):
        raise InputError(f"unknown padding {call.padding!r}; use 'same', 'valid' or whole numbers")


def outline(x: Tensor, w: Tensor, call: ConvCall) -> ConvProblem:
    """The call's sizes alone. An empty batch is read as one image, so that the rest is checked."""
    return ConvProblem(
        (max(1, len(x)), *x.shape[1:]), w.shape,
        stride=call.stride, padding=call.padding, dilation=call.dilation, groups=call.groups,
    )  # fmt: skip


def _gives_channels_last(x: Tensor, w: Tensor, backend: object) -> bool:
    chosen = _torch_c._conv_determine_backend_memory_format(x, w, backend)
    return bool(chosen != torch.contiguous_format)


def torch_layout(problem: ConvProblem, x: Tensor, w: Tensor, call: ConvCall) -> str:
    """The format of torch's result and gradients, which depends on the back end that it picks.

    Torch is shown the operands as it would have copied them. Nothing is launched, since a graph
    may be being captured.
    """
    # The caller's own dilation: a problem forgets it for a single tap, but torch does not.
    gaps = call.dilation if isinstance(call.dilation, tuple) else (call.dilation,)
    stride, padding, dilation = problem.stride, problem.padding, gaps * (call.rank // len(gaps))
    padded = padded_shape(problem)
    if call.rank == 1:  # it runs in two dimensions, on a contiguous input
        kept = x.is_contiguous() and padded == problem.input
        x, w = (x if kept else x.new_empty(padded)).unsqueeze(2), w.unsqueeze(2)
        stride, padding, dilation = (1, *stride), (0, *padding), (1, *dilation)
    elif padded != problem.input:
        # Padding keeps the format that the input suggests, which this back end always follows.
        suggested = _gives_channels_last(x, x, _torch_c._ConvBackend.Mkldnn)
        x = x.new_empty_strided(padded, Operand(padded, suggested).strides)
    backend = _torch_c._select_conv_backend(
        x, w, None, stride, padding, dilation, False, (0,) * len(stride), problem.groups
    )
    if backend.name.startswith("Slow") and prod(x.shape[2:]) * prod(w.shape[1:]) == 1:
        return CONTIGUOUS  # these run each group apart, and one of one element shows no format
    return CHANNELS_LAST if _gives_channels_last(x, w, backend) else CONTIGUOUS


def _layout(tensor: Tensor, usual: str) -> str:
    """The format that it is dense in. If that is both or neither, `usual`."""
    dense = [
        layout
        for layout in (CONTIGUOUS, CHANNELS_LAST)
        if lies_as(tensor, Operand(tuple(tensor.shape), layout == CHANNELS_LAST))
    ]
    return dense[0] if len(dense) == 1 else usual


def laid_out(problem: ConvProblem, x: Tensor, w: Tensor, out_layout: str) -> ConvProblem:
    """`problem`, reading these tensors as they lie."""
    layouts: dict[str, Any] = {
        "layout": _layout(x, out_layout),
        "weight_layout": _layout(w, out_layout),
        # Where the formats differ only in strides, the plainest problem is the likeliest tuned.
        "out_layout": "auto" if problem.operands[2].has_one_layout else out_layout,
    }
    return replace(problem, **layouts)
