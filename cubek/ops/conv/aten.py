"""Reading the arguments of torch's own operators as convolutions."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cubek.core.problem import Problem
from cubek.kernels.launch import Launch
from cubek.ops.conv import reading, vendor
from cubek.ops.conv.fields import FORWARD, GRADIENTS, WEIGHT_GRAD
from cubek.ops.conv.plans import plan_conv, plan_gradients
from cubek.ops.conv.problem import ConvProblem
from cubek.ops.conv.reading import ConvCall
from cubek.runtime.dispatch.planner import Plan, Planner


class TorchConvolution(NamedTuple):
    x: Tensor
    w: Tensor
    call: ConvCall
    bias: Tensor | None = None
    dy: Tensor | None = None  # of a backward pass
    wanted: Sequence[bool] = ()  # of it
    whole: bool = True

    def problems(self, on_gpu: bool) -> list[Problem]:
        if not (self.x.numel() and self.w.numel()):
            return []
        precision = vendor.precision() if on_gpu else "ieee"
        problems, _ = reading.describe(self.x, self.w, self.call, self.bias is not None, precision)
        return [
            problems[each]
            for each in ([FORWARD] if self.dy is None else compress(GRADIENTS, self.wanted))
        ]

    def plan(self, planner: Planner, out: None) -> tuple[Launch | None, Sequence[Plan]]:
        x, w, call, bias, dy, wanted, whole = self
        if not (whole and x.dim() == w.dim() and call.rank in vendor.CONVOLUTIONS):
            return None, []
        if dy is None:
            launch, plans = plan_conv(x, w, bias, call, None, None, planner)
        else:
            launch, plans = plan_gradients(call, None, dy, x, w, wanted, planner)
        is_ours = any(plan.is_ours for plan in plans)
        return (lambda *given: launch(*given[:3])) if is_ours else None, plans


def _call(w: Tensor, window: Sequence[Any]) -> ConvCall:
    *axes, transposed, output_padding, groups = window
    return reading.numbered_call(w, *axes, groups, *[output_padding] * transposed)


def _convolution(x: Tensor, w: Tensor, bias: Tensor | None, *arguments: Any) -> TorchConvolution:
    *window, _, deterministic, _, allow_tf32 = arguments
    # A TorchScript file carries the settings that it was traced under. Serving heeds torch's.
    stricter = x.is_cuda and (
        (deterministic and not vendor.is_deterministic())
        or (x.dtype is torch.float32 and not allow_tf32 and vendor.precision() == "tf32")
    )
    return TorchConvolution(x, w, _call(w, window), bias, whole=not stricter)


def _convolution_backward(
    dy: Tensor, x: Tensor, w: Tensor, _: Any, *arguments: Any
) -> TorchConvolution:
    *window, wanted = arguments
    return TorchConvolution(x, w, _call(w, window), None, dy, wanted)


# Every convolution comes down to the first, TorchScript's included.
READERS = {"_convolution": _convolution, "convolution_backward": _convolution_backward}


def operators_for(problem: ConvProblem) -> list[str]:
    if problem.is_laid_out:  # no call that torch dispatches has such a weight
        return []
    return ["convolution_backward"] if problem.pass_ == WEIGHT_GRAD else list(READERS)
