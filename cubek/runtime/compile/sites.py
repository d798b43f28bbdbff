"""What a compiled graph calls in a node's place. It passes no dispatcher, and plans once a size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import Library, register_fake

from cubek.core import forks
from cubek.core.codec import text_digest
from cubek.core.errors import InputError, Refusal
from cubek.core.fields import FULL_ALIGN_BYTES
from cubek.core.operand import Geometry
from cubek.core.operation import part
from cubek.core.problem import GemmProblem
from cubek.kernels import inductor_private
from cubek.kernels.device import Device
from cubek.kernels.launch import Launch
from cubek.kernels.layouts import key_of, layout_of
from cubek.kernels.vendor import vendor_of
from cubek.runtime.compile.nodes import Call
from cubek.runtime.dispatch import calls, serving
from cubek.runtime.dispatch.planner import Plan, Planner
from cubek.runtime.dispatch.tally import OTHER_FORMAT, Tally

_calls: dict[str, Call] = {}  # by name


def describe(
    call: Call, device: Device, operands: Sequence[Any], out: Tensor
) -> tuple[GemmProblem, Geometry]:
    on_gpu = device.hardware.kind == "gpu"
    return call.describe(operands, out, vendor_of(call.op).precision() if on_gpu else "ieee")


def _launch(call: Call, plan: Plan) -> Launch:
    launch, layout = plan.launch, layout_of(plan.launch)
    if layout is None:
        return launch if plan.is_ours else call.by_torch
    name, is_ours = key_of(layout), plan.is_ours
    allocates = getattr(launch, "always_allocates", False)

    def with_weight(x: Tensor, held: Any, *others: Any, out: Tensor) -> Tensor:
        weight = held.weight.served.get(name) or held.weight.laid_out(layout, is_ours)
        return launch(x, weight[0], *others, out=None if allocates else out)

    return with_weight


@forks.uninterrupted()
def _bind(call: Call, planner: Planner, operands: Any, out: Tensor) -> tuple[Launch, Tally, int]:
    """The launch, its count, and the bits that must be clear in its operands' addresses."""
    device = planner.device(out)
    assert isinstance(device, Device)
    try:
        problem, geometry = describe(call, device, operands, out)
    except (InputError, Refusal):  # as for an empty batch
        return call.by_torch, planner.ledger.left_to_torch(), 0
    plan = planner.choose(device, problem, geometry, None, guesses=False)
    unit = FULL_ALIGN_BYTES if device.hardware.kind == "gpu" else problem.element_bytes
    launch = calls.watch(_launch(call, plan), [plan])
    return launch, planner.ledger.tally(plan.outcome), (unit - 1) * plan.is_ours


def _site(name: str, call: Call, on_gpu: bool) -> Launch:
    read_settings = part(call.op, "call").RULES.on_gpu if on_gpu else None
    threads = torch.get_num_threads

    def site(form: tuple[int, ...], a: Tensor, b: Tensor, *others: Any, out: Tensor) -> Tensor:
        state = serving.current
        key = name, form, read_settings(a) if read_settings else threads()
        launch, tally, low_bits = state.launches.get(key) or state.remember(
            key, _bind(call, state.planner, (a, b, *others), out)
        )
        if (a.data_ptr() | b.data_ptr()) & low_bits:
            launch, tally = call.by_torch, state.planner.ledger.left_to_torch(OTHER_FORMAT)
        tally.calls += 1
        result: Tensor = launch(a, b, *others, out=out)
        return result

    return site


def name_of(call: Call, operands: Sequence[Tensor | None], on_gpu: bool) -> str:
    """By which generated code can now make the call."""
    kinds = [None if each is None else (each.dtype, each.device, each.dim()) for each in operands]
    name = f"cubek_{call.op}_{text_digest(repr((call, kinds, on_gpu)))}"
    _calls[name] = call
    inductor_private.expose(name, _site(name, call, on_gpu))
    return name


def _fake(operands: Sequence[Any], like: Tensor | None, name: str) -> Tensor:
    shape = _calls[name].shape(*operands[:2]) if like is None else like.shape
    result: Tensor = operands[0].new_empty_strided(shape, _calls[name].strides(-1, shape))
    return result


_library = Library("cubek", "FRAGMENT")
_library.define("site(Tensor?[] operands, Tensor? like, str name) -> Tensor")
register_fake("cubek::site", _fake, lib=_library)
SITE = torch.ops.cubek.site.default
inductor_private.lower_to_calls(
    SITE,
    lambda name, *operand: _calls[name].strides(*operand),
    lambda name: getattr(_calls[name], "may_overwrite", False),
)
