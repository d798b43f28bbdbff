"""Deciding what serves a convolution and its gradients."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from cubek.core.errors import Cause, InputError, Refusal
from cubek.core.fields import FULL_ALIGN_BYTES
from cubek.kernels import torch_private
from cubek.kernels.vendor import ACTIVATIONS
from cubek.ops.conv import reading, vendor
from cubek.ops.conv.fields import CHANNELS_LAST, FORWARD, GRADIENTS, MAX_SIZE, WEIGHT_GRAD, per_axis
from cubek.ops.conv.reading import ConvCall
from cubek.ops.conv.window import ConvTensor
from cubek.runtime.dispatch import guards
from cubek.runtime.dispatch.calls import Backward, Planned, needs_its_sums
from cubek.runtime.dispatch.guards import Rules, gradients_wanted
from cubek.runtime.dispatch.planner import (
    Plan,
    Planner,
    Strategy,
    check_strategy,
    is_disabled,
    names_vendor,
    refused,
)

Gradients = Sequence[Tensor | None]


def _cpu_settings(x: Tensor) -> object:
    """Torch's back ends decide the format of its result."""
    return torch_private.mkldnn_enabled()


def _gpu_settings(x: Tensor) -> tuple[object, ...]:
    precision = vendor.precision() if x.dtype is torch.float32 else "ieee"
    back_ends = (
        torch_private.cudnn_enabled(),
        torch_private.cudnn_benchmark(),
        torch_private.mkldnn_enabled(),
    )
    return guards.is_capturing(x.is_cuda), vendor.is_deterministic(), precision, back_ends


RULES = Rules(_cpu_settings, _gpu_settings)


class _Passes:
    """The three problems of a call that one of our kernels could serve."""

    def __init__(
        self, planner: Planner, x: Tensor, w: Tensor, has_bias: bool, call: ConvCall
    ) -> None:
        """Raises an InputError where no problem describes the call, and else perhaps a Refusal."""
        reading.outline(x, w, call)
        if isinstance(device := planner.device(x), Refusal):
            raise device
        self._planner, self._device, self._on_gpu = planner, device, device.hardware.kind == "gpu"
        self._is_transposed = call.is_transposed
        precision = vendor.precision() if self._on_gpu else "ieee"
        self.problems, self._layout = reading.describe(x, w, call, has_bias, precision)

    def _is_ready(self, tensor: Tensor, wanted: ConvTensor) -> bool:
        unit = FULL_ALIGN_BYTES if self._on_gpu else 1  # a mapped weight may start at any byte
        return not tensor.data_ptr() % unit and vendor.lies_as(tensor, wanted)

    def reads_in_place(self, x: Tensor, w: Tensor) -> bool:
        return all(map(self._is_ready, (x, w), self.problems[FORWARD].pass_tensors))

    def plan(self, pass_: str, strategy: Strategy, copies: bool = True) -> Plan:
        """One of ours gives torch's strides. With `copies`, it takes operands that lie any way."""
        problem = self.problems[pass_]
        plan = self._planner.choose(self._device, problem, problem.geometry, strategy)
        launch, (*read, written) = plan.launch, problem.pass_tensors
        strides = ConvTensor(written.shape, self._layout == CHANNELS_LAST).strides
        # A transposed call has the roles of the input and the output swapped.
        swaps = self._is_transposed and pass_ == WEIGHT_GRAD
        if not (copies or self._is_transposed) and strides == written.strides:
            return plan

        ones = (1,) * problem.rank

        def run(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
            a, b = (
                given
                if self._is_ready(given, wanted)
                else given.new_empty_strided(wanted.shape, wanted.strides).copy_(given)
                for given, wanted in zip((b, a) if swaps else (a, b), read, strict=True)
            )
            fused = bias.contiguous() if bias is not None and problem.has_bias else None
            out = launch(a, b, fused).as_strided_(written.shape, strides)
            return out if bias is None or problem.has_bias else out.add_(bias.view(-1, *ones))

        return replace(plan, launch=run)

    def plan_gradient(self, pass_: str, strategy: Strategy) -> Plan:
        """The table serves one that a named strategy cannot run."""
        try:
            return self.plan(pass_, strategy)
        except Refusal:
            return self.plan(pass_, None)


def plan_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    call: ConvCall,
    strategy: Strategy,
    differentiate: Callable[..., Gradients] | None,
    planner: Planner,
) -> Planned:
    """Raises a Refusal only for a named `strategy`. `differentiate` is to serve the gradients."""
    check_strategy(strategy)
    reading.check_arguments(x, w, bias, call)
    if x.dim() == call.rank + 1:
        batched, plans = plan_conv(x.unsqueeze(0), w, bias, call, strategy, differentiate, planner)
        return lambda x, w, bias: batched(x.unsqueeze(0), w, bias).squeeze(0), plans
    wanted = gradients_wanted(x, w, bias) if differentiate else ()
    if wanted and needs_its_sums(call.activation):
        plain = call._replace(activation="none")
        sums, plans = plan_conv(x, w, bias, plain, strategy, differentiate, planner)
        return lambda x, w, bias: ACTIVATIONS[call.activation](sums(x, w, bias)), plans
    by_torch = call.by_torch, [Plan(call.by_torch)]
    try:
        if not len(x) or is_disabled() or names_vendor(strategy):
            reading.outline(x, w, call)
            return by_torch
        passes = _Passes(planner, x, w, bias is not None, call)
    except (InputError, Refusal) as error:
        if not (strategy is None or names_vendor(strategy)):
            raise
        if isinstance(error, Refusal):
            return call.by_torch, [refused(call.by_torch, error.cause)]
        return partial(_if_torch_can, call, str(error)), by_torch[1]
    in_place = passes.reads_in_place(x, w) and (bias is None or bias.is_contiguous())
    if not (in_place or call.is_transposed) and strategy is None:
        return call.by_torch, [refused(call.by_torch, Cause.LAYOUT)]
    forward = passes.plan(FORWARD, strategy, copies=not in_place)
    launch = forward.launch if forward.is_ours else call.by_torch
    # Planning the gradients now leaves nothing to compile in the backward pass.
    later = (passes.plan_gradient(each, strategy) for each in compress(GRADIENTS, wanted))
    plans = [forward, *(replace(plan, is_deferred=True) for plan in later)]
    if not (differentiate and wanted and any(plan.is_ours for plan in plans)):
        return launch, plans
    problem = passes.problems[FORWARD]
    added = call.output_padding
    numbers = call._replace(
        stride=problem.stride,
        padding=problem.padding,
        dilation=call.dilations,
        activation="none",
        extra_padding=problem.extra_padding,
        output_padding=added if added is None else per_axis("", added, call.rank, 0, MAX_SIZE),
    )
    backward = Backward(partial(differentiate, numbers, strategy), call.activation == "relu")
    return backward.after(launch), [forward]


def _if_torch_can(call: ConvCall, fault: str, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """For a call that no problem describes: it is impossible, or only beyond our size limits."""
    try:
        return call.by_torch(x, w, bias)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError):
        raise InputError(fault) from None


def plan_gradients(
    call: ConvCall,
    strategy: Strategy,
    dy: Tensor,
    x: Tensor,
    w: Tensor,
    wanted: Sequence[bool],
    planner: Planner,
) -> tuple[Callable[..., Any], list[Plan]]:
    """What takes dy, `x` and `w` to the `wanted` gradients of the input, weight and bias."""
    by_torch: Callable[..., Any] = partial(vendor.torch_gradients, call)
    plans = dict.fromkeys(compress(GRADIENTS, wanted), Plan(by_torch))
    with suppress(InputError, Refusal):
        reading.check_arguments(x, w, None, call)
        sizes = reading.outline(x, w, call)
        output = (sizes.input if call.is_transposed else sizes.output, x.dtype, x.device)
        is_ours = len(x) and not (is_disabled() or names_vendor(strategy))
        if is_ours and (dy.shape, dy.dtype, dy.device) == output:
            passes = _Passes(planner, x, w, False, call)
            plans = {each: passes.plan_gradient(each, strategy) for each in plans}
    ours = {each: plan.launch for each, plan in plans.items() if plan.is_ours}
    of_x, of_w = map(ours.get, GRADIENTS)
    owed = (wanted[0] and not of_x, wanted[1] and not of_w)

    def gradients(dy: Tensor, x: Tensor, w: Tensor) -> Gradients:
        dx = dw = db = None
        if any(owed):  # some back ends sum the bias's along with the weight's, at no further cost
            dx, dw, db = by_torch(dy, x, w, (*owed, wanted[2] and owed[1]))
        if wanted[2] and not owed[1]:
            db = dy.sum((0, *range(2, dy.dim())))
        return of_x(dy, w) if of_x else dx, of_w(dy, x) if of_w else dw, db

    return gradients, list(plans.values())
