"""Torch's convolution and its gradients as a launch, and the settings that cuDNN races under."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cubek.core.cached import cached_property
from cubek.kernels import torch_private
from cubek.kernels.launch import Launch
from cubek.kernels.layouts import FilterLayout, Weight, reading
from cubek.kernels.vendor import IN_PLACE
from cubek.lookup.table import Hit, Table
from cubek.ops.conv.fields import DATA_GRAD, FORWARD
from cubek.ops.conv.problem import ConvProblem
from cubek.ops.conv.window import ConvTensor

CONVOLUTIONS: dict[int, Callable[..., Tensor]] = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}
TRANSPOSED: dict[int, Callable[..., Tensor]] = {
    1: torch.conv_transpose1d,
    2: torch.conv_transpose2d,
    3: torch.conv_transpose3d,
}

_cudnn: Any = torch.backends.cudnn  # its settings are not in torch's annotations
_racing = False
_backward = torch.ops.aten.convolution_backward.default


def padded_shape(problem: ConvProblem) -> tuple[int, ...]:
    """The input that torch convolves. Its back ends pad evenly, so it adds the rest by a copy."""
    return *problem.input[:2], *(axis.size + axis.extra_padding for axis in problem.axes)


def lies_as(tensor: Tensor, operand: ConvTensor) -> bool:
    """Whether it is dense in that format. The stride of an axis of one element means nothing."""
    axes = zip(operand.shape, operand.strides, tensor.stride(), strict=True)
    return all(size == 1 or wanted == stride for size, wanted, stride in axes)


def _pad(problem: Any, tensor: Tensor, sign: int = 1) -> Tensor:
    if not any(problem.extra_padding):
        return tensor
    ends = [end for extra in reversed(problem.extra_padding) for end in (0, sign * extra)]
    return functional.pad(tensor, ends)


def _padded_gradients(
    problem: Any, dy: Tensor, padded_x: Tensor, w: Tensor, wanted: Sequence[bool]
) -> list[Any]:
    window = (problem.stride, problem.padding, problem.dilation)
    added = getattr(problem, "output_padding", None)  # only a transposed call has any
    dx, dw, db = _backward(
        dy, padded_x, w, dy.shape[1:2], *window, added is not None, added or (0,) * problem.rank,
        problem.groups, wanted,
    )  # fmt: skip
    # Some back ends return a gradient that was not asked for.
    return [
        _pad(problem, dx, -1) if wanted[0] else None,
        dw if wanted[1] else None,
        db if wanted[2] else None,
    ]


def torch_gradients(
    problem: Any, dy: Tensor, x: Tensor, w: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Those of the input, weight and bias that are `wanted`. Autograd can follow them.

    `problem` may also be a call that gives a number for each axis.
    """
    return _padded_gradients(problem, dy, _pad(problem, x), w, wanted)


class VendorConv:
    """One pass. Torch allocates its own result, so giving an `out` costs a copy."""

    always_allocates = True

    def __init__(self, problem: ConvProblem) -> None:
        self._problem = problem
        self._convolve, self._activate = CONVOLUTIONS[problem.rank], IN_PLACE[problem.activation]
        self._window = (problem.stride, problem.padding, problem.dilation, problem.groups)
        self._result = problem.pass_tensors[2]
        self._strides = self._result.strides
        self._unread: Tensor | None = None

    def __call__(
        self, a: Tensor, b: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None
    ) -> Tensor:
        problem = self._problem
        if problem.pass_ == FORWARD:
            result = self._activate(self._convolve(_pad(problem, a), b, bias, *self._window))
        elif problem.pass_ == DATA_GRAD:
            x = self._placeholder(a, padded_shape(problem))
            result = _padded_gradients(problem, a, x, b, (True, False, False))[0]
        else:
            w = self._placeholder(a, problem.weight)
            result = _padded_gradients(problem, a, _pad(problem, b), w, (False, True, False))[1]
        return self._delivered(result, out)

    def _delivered(self, result: Tensor, out: Tensor | None) -> Tensor:
        if out is not None:
            return out.copy_(result)
        if result.stride() == self._strides:
            return result
        if lies_as(result, self._result):
            return result.as_strided_(result.shape, self._strides)
        return result.new_empty_strided(result.shape, self._strides).copy_(result)

    def _placeholder(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The tensor whose gradient is taken. Torch needs only its shape and format.

        It is dense, or some back ends would copy it, and made once, as a program already has it.
        """
        if self._unread is None:
            strides = ConvTensor(shape, self._result.channels_last).strides
            self._unread = like.new_empty_strided(shape, strides)
        return self._unread


def _planar(tensor: Any) -> Any:
    """oneDNN's packed call has no form for one spatial axis."""
    return tensor.unsqueeze(2) if tensor is not None and tensor.dim() == 3 else tensor


@dataclass(frozen=True)
class TorchFilters(FilterLayout):
    """The order that oneDNN picks for one call, or the call's own where it is not used."""

    window: tuple[Any, ...]  # as `torch_private.pack_conv` takes it
    input: tuple[int, ...]

    def pack(self, weight: Weight) -> Weight:
        if not torch_private.has_packed_conv(weight.values):
            return weight
        return Weight(torch_private.pack_conv(_planar(weight.values), self.window, self.input))


class PackedVendorConv(VendorConv):
    """What Inductor runs once it has frozen the weight.

    It writes over a residual that nothing else reads, which is faster. So does a race's timed call.
    """

    def __init__(self, problem: ConvProblem) -> None:
        super().__init__(problem)
        added, (images, channels, *pixels) = (1,) * (problem.rank == 1), padded_shape(problem)
        window: tuple[Any, ...] = ((0,) * len(added) + problem.padding, added + problem.stride)
        window += (added + problem.dilation, problem.groups)
        reading(TorchFilters(window, (images, channels, *added, *pixels)), self)
        # After a residual, torch fuses no activation but ReLU.
        is_late = problem.residual and problem.activation != "relu"
        self._fused, self._is_raced = (window, "none" if is_late else problem.activation), _racing
        self._late = IN_PLACE[problem.activation if is_late else "none"]

    @cached_property
    def _packed(self) -> list[Callable[..., Tensor]]:
        return [torch_private.packed_conv(*self._fused, in_place) for in_place in (False, True)]

    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        *absent: None,
        out: Tensor | None = None,
    ) -> Tensor:
        x = _pad(self._problem, a)
        if not b.is_mkldnn:
            sums = self._convolve(x, b, bias, *self._window)
            result = self._activate(sums if residual is None else sums.add_(residual))
        else:
            convolve = self._packed[self._is_raced and out is None]
            result = self._late(convolve(_planar(x), b, bias, _planar(residual)))
            result = result.squeeze(2) if x.dim() == 3 else result
        return self._delivered(result, out)


def launch_for(problem: ConvProblem) -> Launch:
    return PackedVendorConv(problem) if problem.is_laid_out else VendorConv(problem)


def is_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled() or _cudnn.deterministic


def advice(problem: ConvProblem, hit: Hit, table: Table, device: str) -> tuple[str, str] | None:
    if hit.entry is None and problem.dtype == "fp32":
        other = "tf32" if problem.precision == "ieee" else "ieee"
        if table.lookup(replace(problem, precision=other), device).entry:
            return "precision", (
                f"{problem} is asked for at precision {problem.precision} but was tuned only "
                f"at {other}, so torch serves; sweep with --precision {problem.precision}, or "
                f"set torch.backends.cudnn.conv.fp32_precision = {other!r}"
            )
    elif hit.entry and hit.blueprint.is_vendor and not _cudnn.benchmark:
        return "benchmark", (
            f"torch serves {problem}, having won with cuDNN's benchmark mode on; it is off "
            "here, so torch may be slower; set torch.backends.cudnn.benchmark = True"
        )
    return None


def precision() -> str:
    """The precision that torch's own setting allows an fp32 convolution on a GPU."""
    # This follows the older `allow_tf32` too, which raises if read once this has been set.
    return "tf32" if _cudnn.conv.fp32_precision == "tf32" else "ieee"


@contextmanager
def racing(wanted: str) -> Iterator[None]:
    """Let cuDNN time its own algorithms, and hold it to the precision `wanted`.

    It keeps the algorithm of a shape's first call, so no such call may come before this.
    """
    global _racing
    raced, _racing = _racing, True
    searched, allowed = _cudnn.benchmark, _cudnn.conv.fp32_precision
    # Torch's initial value follows the wider settings, and cannot be set again once replaced.
    differs = precision() != wanted
    _cudnn.benchmark = True
    if differs:
        _cudnn.conv.fp32_precision = wanted
    try:
        yield
    finally:
        _racing, _cudnn.benchmark = raced, searched
        if differs:
            _cudnn.conv.fp32_precision = allowed
