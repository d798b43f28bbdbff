"""Deciding what serves a convolution and its gradients, and running them under autograd."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cubek.core.conv import CHANNELS_LAST, CONV_DTYPES, DATA_GRAD, FORWARD, WEIGHT_GRAD, ConvProblem
from cubek.core.errors import Cause, InputError, Refusal
from cubek.core.fields import FULL_ALIGN_BYTES
from cubek.core.window import Operand
from cubek.kernels.device import Device
from cubek.kernels.dtypes import DTYPE_NAMES, TORCH_DTYPES
from cubek.kernels.launch import UNFUSED, Fused, Geometry, Launch
from cubek.kernels.vendor.activations import ACTIVATIONS
from cubek.kernels.vendor.conv import lies_as, torch_gradients
from cubek.kernels.vendor.fusion import Fusion
from cubek.runtime.conv_calls import ConvCall, check_arguments, laid_out, outline, torch_layout
from cubek.runtime.guards import identify
from cubek.runtime.planner import (
    Planner,
    Strategy,
    check_strategy,
    conv_gpu_settings,
    is_disabled,
    names_vendor,
)
from cubek.runtime.tally import Outcome

Convolve = Callable[[Tensor, Tensor, Tensor | None], Tensor]


_BY_TORCH = Outcome("vendor")


def plan_conv(
    planner: Planner, x: Tensor, w: Tensor, bias: Tensor | None, call: ConvCall, strategy: Strategy
) -> tuple[Convolve, list[Outcome]]:
    """What serves every call with this one's key, and each of its passes' outcomes.

    Raises a Refusal only for a named `strategy`.
    """
    check_strategy(strategy)
    check_arguments(x, w, bias, call)
    if x.dim() == call.rank + 1:
        batched, outcomes = plan_conv(planner, x.unsqueeze(0), w, bias, call, strategy)
        return lambda x, w, bias: batched(x.unsqueeze(0), w, bias).squeeze(0), outcomes
    wanted = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in (x, w, bias)]
    if any(wanted) and call.activation in ("gelu", "silu"):  # their gradients need the sums
        sums, outcomes = plan_conv(planner, x, w, bias, call._replace(activation="none"), strategy)
        return lambda x, w, bias: ACTIVATIONS[call.activation](sums(x, w, bias)), outcomes
    try:
        passes = _passes(planner, x, w, bias is not None, call, strategy)
    except InputError as error:
        if strategy is None or names_vendor(strategy):
            return partial(_if_torch_can, call, str(error)), [_BY_TORCH]
        raise
    if passes is None:
        return call.by_torch, [_BY_TORCH]
    in_place = passes.reads_in_place(x, w) and (bias is None or bias.is_contiguous())
    if not in_place and strategy is None:
        return call.by_torch, [_BY_TORCH]
    kernel = passes.kernel(FORWARD, x)
    forward = call.by_torch if kernel is None else kernel.run if in_place else kernel.run_on_views
    # Planning the gradients now leaves nothing to compile in the backward pass.
    gradients = zip((DATA_GRAD, WEIGHT_GRAD), wanted, strict=False)
    ours = [kernel, *(passes.kernel(pass_, x) for pass_, needed in gradients if needed)]
    if any(wanted) and any(ours):
        forward = partial(_Convolution.apply, forward, passes)
    return forward, list(passes.outcomes)


def plan_gradient(
    planner: Planner, x: Tensor, w: Tensor, call: ConvCall, pass_: str, strategy: Strategy
) -> tuple[Callable[[Tensor, Tensor, Tensor], Tensor], Outcome]:
    """What takes dy, `x` and `w` to one gradient, for every call with this one's key."""
    passes = None
    with suppress(InputError, Refusal):
        passes = _passes(planner, x, w, False, call, strategy)
    if passes is None:
        return partial(call.gradient_by_torch, pass_), _BY_TORCH
    if (kernel := passes.kernel(pass_, x)) is None:
        return partial(call.gradient_by_torch, pass_), passes.outcomes[0]
    of_weight = pass_ == WEIGHT_GRAD
    return lambda dy, x, w: kernel.run_on_views(dy, x if of_weight else w), passes.outcomes[0]


def _passes(
    planner: Planner, x: Tensor, w: Tensor, has_bias: bool, call: ConvCall, strategy: Strategy
) -> "_Passes | None":
    """None where only torch can serve. Raises an InputError where no problem describes the call."""
    sizes = outline(x, w, call)
    if not len(x) or is_disabled() or names_vendor(strategy):
        return None
    device = planner.device(x)
    if DTYPE_NAMES.get(x.dtype) not in CONV_DTYPES:
        device = Refusal(Cause.DTYPE, f"our convolutions do not take {x.dtype}")
    if isinstance(device, Refusal):
        if strategy is None:
            return None
        raise device
    epilogue = Fusion(has_bias, call.activation).epilogue
    problem = replace(sizes, dtype=DTYPE_NAMES[x.dtype], epilogue=epilogue)
    return _Passes(planner, device, strategy, problem, x, w, call)


def _if_torch_can(call: ConvCall, fault: str, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """For a call that no problem describes: it is impossible, or only beyond our size limits."""
    try:
        return call.by_torch(x, w, bias)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError):
        raise InputError(fault) from None


def _is_ready(tensor: Tensor, operand: Operand, device: Device) -> bool:
    unit = FULL_ALIGN_BYTES if device.hardware.kind == "gpu" else tensor.element_size()
    return not tensor.data_ptr() % unit and lies_as(tensor, operand)


class _Kernel:
    """One of ours, bound to one pass. Its result has the strides that torch's would."""

    def __init__(self, device: Device, problem: ConvProblem, launch: Launch, layout: str) -> None:
        self._device, self._launch, self._dtype = device, launch, TORCH_DTYPES[problem.dtype]
        *self._operands, result = problem.operands
        strides = Operand(result.shape, layout == CHANNELS_LAST).strides
        self._restride = None if strides == result.strides else (result.shape, strides)

    def run(self, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        out = self._launch(a, b, None, UNFUSED if bias is None else Fused(bias))
        return out if self._restride is None else out.as_strided_(*self._restride)

    def run_on_views(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        """As `run`, after copying whatever does not lie as the kernel reads it."""
        a, b = (
            tensor
            if _is_ready(tensor, operand, self._device)
            else tensor.new_empty_strided(operand.shape, operand.strides).copy_(tensor)
            for tensor, operand in zip((a, b), self._operands, strict=True)
        )
        return self.run(a, b, None if bias is None else bias.contiguous())

    def takes(self, a: Tensor, b: Tensor) -> bool:
        """A saved tensor may have been swapped for any other by the time that it is needed."""
        pairs = zip((a, b), self._operands, strict=True)
        fit = all(t.shape == operand.shape and t.dtype is self._dtype for t, operand in pairs)
        return fit and a.device == b.device


class _Passes:
    """The three problems of one call, and what serves each under torch's settings of the moment."""

    def __init__(
        self,
        planner: Planner,
        device: Device,
        strategy: Strategy,
        problem: ConvProblem,
        x: Tensor,
        w: Tensor,
        call: ConvCall,
    ) -> None:
        self._planner, self._device, self._strategy = planner, device, strategy
        self._layout = torch_layout(problem, x, w, call)
        self.forward = laid_out(problem, x, w, self._layout)
        self._kernels: dict[object, _Kernel | None] = {}
        self.outcomes: list[Outcome] = []  # in the order planned

    def reads_in_place(self, x: Tensor, w: Tensor) -> bool:
        pairs = zip((x, w), self.forward.operands, strict=False)
        return all(_is_ready(tensor, operand, self._device) for tensor, operand in pairs)

    def kernel(self, pass_: str, like: Tensor) -> _Kernel | None:
        """None where torch is to serve."""
        on_gpu = self._device.hardware.kind == "gpu"
        key = (pass_, *(conv_gpu_settings(like) if on_gpu else (False, False, "ieee")))
        if key not in self._kernels:
            self._kernels[key] = self._plan(*key)
        return self._kernels[key]

    def _plan(
        self, pass_: str, captured: bool, deterministic: bool, precision: str
    ) -> _Kernel | None:
        out_layout = self.forward.out_layout if pass_ == FORWARD else self._layout
        problem = replace(self.forward, pass_=pass_, precision=precision, out_layout=out_layout)
        try:
            plan = self._planner.choose(
                self._device, problem, Geometry.dense(problem), self._strategy,
                captured=captured, deterministic=deterministic,
            )  # fmt: skip
        except Refusal:
            if pass_ == FORWARD:
                raise
            self.outcomes.append(_BY_TORCH)
            return None
        self.outcomes.append(plan.outcome)
        if plan.blueprint.is_vendor:
            return None
        return _Kernel(self._device, problem, plan.launch, self._layout)

    def gradient(self, pass_: str, dy: Tensor, other: Tensor) -> Tensor | None:
        """By one of our kernels, or None where torch is to compute it."""
        # With gradients enabled, this is a backward pass that will itself be differentiated.
        if torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling():
            return None
        if isinstance(identify(dy, other, None, None), str):
            return None
        kernel = self.kernel(pass_, dy)
        return kernel.run_on_views(dy, other) if kernel and kernel.takes(dy, other) else None


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, convolve: Convolve, passes: _Passes, x: Tensor, w: Tensor, bias: Tensor | None
    ) -> Tensor:
        y = convolve(x, w, bias)
        ctx.passes = passes
        ctx.save_for_backward(x, w, y if passes.forward.activation == "relu" else None)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        passes: _Passes = ctx.passes
        x, w, rectified = ctx.saved_tensors
        if rectified is not None:
            dy = torch.ops.aten.threshold_backward.default(dy, rectified, 0)
        needs_dx, needs_dw, needs_db = ctx.needs_input_grad[2:]
        dx = passes.gradient(DATA_GRAD, dy, w) if needs_dx else None
        dw = passes.gradient(WEIGHT_GRAD, dy, x) if needs_dw else None
        owed = (needs_dx and dx is None, needs_dw and dw is None)
        # Some back ends sum the bias gradient along with the weight's, at no further cost.
        theirs: list[Tensor | None] = [None, None, None]
        if any(owed):
            theirs = torch_gradients(passes.forward, dy, x, w, (*owed, needs_db and owed[1]))
        db = dy.sum((0, *range(2, dy.dim()))) if needs_db and not owed[1] else theirs[2]
        return None, None, theirs[0] if owed[0] else dx, theirs[1] if owed[1] else dw, db
