"""What the two calls share: reading a stack of weights, and choosing what serves."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cubek.core.errors import Cause, Refusal
from cubek.kernels import torch_private
from cubek.kernels.dtypes import DTYPE_NAMES
from cubek.kernels.launch import Launch
from cubek.kernels.layouts import Weight, key_of, layout_of
from cubek.ops.grouped import vendor
from cubek.ops.grouped.problem import DTYPES, Ragged
from cubek.ops.matmul import plans as of_matmul
from cubek.ops.matmul.packed import is_ready
from cubek.ops.matmul.weights import PackedWeight
from cubek.runtime.dispatch import calls, guards
from cubek.runtime.dispatch.planner import (
    Plan,
    Planner,
    Strategy,
    check_strategy,
    is_disabled,
    names_vendor,
    refused,
)

Stack = Tensor | PackedWeight
RULES = of_matmul.RULES


def anchor_of(stack: Stack) -> Tensor:
    return stack.anchor if isinstance(stack, PackedWeight) else stack


def kind_of(stack: Stack) -> str | None:
    """With its anchor, all that a plan depends on."""
    return stack.kind if isinstance(stack, PackedWeight) else None


def fields_of(x: Tensor, on_gpu: bool, *stacks: Stack) -> dict[str, Any]:
    """A problem's types and layout, from its input and its Bs. Raises a Refusal if none fits."""
    if (dtype := DTYPE_NAMES.get(x.dtype)) not in DTYPES:
        raise Refusal(Cause.DTYPE, f"our grouped kernels do not take {x.dtype}")
    fields = {"dtype": dtype, "precision": vendor.precision() if on_gpu else "ieee"}
    if packed := [each for each in stacks if isinstance(each, PackedWeight)]:
        group = max(each.group_size for each in packed)
        if not all(each.group_size == group * (group < each.shape[-1]) for each in packed):
            raise Refusal(Cause.CALL, "the two weights are quantized in groups of different sizes")
        formats = {(each.format, each.has_zero_points) for each in packed}
        if len(formats) > 1 or len(packed) < len(stacks):
            raise Refusal(Cause.CALL, "the two weights have different formats")
        format, zero_points = formats.pop()
        return fields | {"weight_format": format, "group_size": group, "zero_points": zero_points}
    tensors = [each for each in stacks if isinstance(each, Tensor)]
    for layout, views in (("col", [each.mT for each in tensors]), ("row", tensors)):
        if all(is_ready(each, on_gpu) for each in views):
            return fields | {"b_layout": layout}
    # Copying a stack would cost more than most products with it.
    raise Refusal(Cause.LAYOUT, "the weights have gaps, are not aligned, or lie in two orders")


def choose(
    planner: Planner,
    x: Tensor,
    read: Callable[[bool], Ragged | None],
    strategy: Strategy,
    must_serve: bool,
) -> tuple[Plan, bool]:
    """The plan, and whether it is a GPU's. `read` is told that; it has None for an empty call."""
    check_strategy(strategy)
    by_torch = Plan(torch.empty)  # which is never called
    if names_vendor(strategy) or is_disabled():
        return by_torch, False
    try:
        if isinstance(device := planner.device(x), Refusal):
            raise device
        if not (problem := read(on_gpu := device.hardware.kind == "gpu")):
            return by_torch, False
    except Refusal as refusal:
        if strategy is None:
            return refused(torch.empty, refusal.cause), False
        raise
    waits = must_serve and vendor.waits_for_host(problem, x.device)
    return planner.choose(device, problem, problem.geometry, strategy, must_serve, waits), on_gpu


def reader(launch: Launch) -> Callable[[Any], Weight]:
    """From a stack to the tensors that `launch` takes for it."""
    if (layout := layout_of(launch)) is None:
        return Weight
    name = key_of(layout)
    return lambda stack: stack.served.get(name) or stack.laid_out(layout)


def product_by_torch(b: Stack) -> vendor.Product:
    """`b` is a B, or a quantized stack of weights."""
    if isinstance(b, Tensor):
        return lambda a, offs: vendor.grouped_product(a, b, offs)
    return vendor.quantized_product(b.blocks, b.shape[1], b.format, b.group_size)


def detour(why: str, strategy: Strategy, again: Launch, by_torch: Launch, *given: Any) -> Tensor:
    """Autocast leaves F.grouped_mm alone, and so these calls too."""
    if why is guards.AUTOCAST:
        with torch_private.no_autocast():
            return again(*given, strategy)
    return calls.detour(why, strategy, again, by_torch, *given)
