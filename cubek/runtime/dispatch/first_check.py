"""Checking machine code that no sweep has checked here, once, before it first serves."""

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from cubek.autotune.measure.checker import Checker
from cubek.core.blueprint import Blueprint
from cubek.core.fields import FULL_ALIGN_BYTES
from cubek.core.operand import Geometry
from cubek.core.problem import GemmProblem
from cubek.kernels import cuda, selection, torch_private
from cubek.kernels.device import Device
from cubek.kernels.launch import Launch
from cubek.runtime.dispatch.miniature import STAGES_EACH, Call, miniature
from cubek.runtime.dispatch.tally import thread


class Obstacle(NamedTuple):
    """Why a binary may not serve."""

    reason: str
    is_fault: bool = False  # it ran and was wrong; otherwise it could not be checked just now
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.reason} ({self.detail})" if self.detail else self.reason


_IN_A_CAPTURE = Obstacle(
    "has not been checked yet, and cannot be while a CUDA graph is captured; make the call once "
    "before capturing"
)

# By binary, for the life of the process. None is a pass.
_verdicts: dict[Hashable, Obstacle | None] = {}
_turned_away: set[Hashable] = set()  # with no verdict

# Called when one of those passes: the plans that went without it must not outlive the reason.
on_late_pass: Callable[[], None] | None = None


@contextmanager
def _unobserved() -> Iterator[None]:
    """Nothing that watches or rewrites the program's operations sees or changes a check's."""
    counted, thread.counted = thread.counted, True
    try:
        with torch_private.unobserved(), torch.no_grad():
            yield
    finally:
        thread.counted = counted


def _from_dense(launch: Launch, call: Call) -> Launch:
    """`launch`, given copies of dense operands that lie as the call's geometry says."""
    problem, at = call.problem.gemm, call.geometry
    forms = (problem.a_layout, at.a_batch, at.a_lead), (problem.b_layout, at.b_batch, at.b_lead)

    def spread(dense: Tensor, span: int, layout: str, batch_stride: int, lead: int) -> Tensor:
        strides = (batch_stride, *((lead, 1) if layout == "row" else (1, lead)))
        offset = dense.data_ptr() % FULL_ALIGN_BYTES // dense.element_size()
        room = dense.new_empty(offset + span)
        return room.as_strided(dense.shape, strides[-dense.dim() :], offset).copy_(dense)

    def spreading(a: Tensor, b: Tensor, *others: Tensor, out: Tensor) -> Tensor:
        operands = zip((a, b), call.spans(), forms, strict=True)
        a, b = (spread(each, span, *form) for each, span, form in operands)
        return launch(a, b, *others, out=out)

    return spreading


def _check(
    device: Device, problem: GemmProblem, blueprint: Blueprint, geometry: Geometry
) -> Obstacle | None:
    """A sweep's own check, on private operands of a call that is small and runs the same code."""

    def fault_on(call: Call) -> str | None:
        with _unobserved():
            crowded = replace(call.geometry, least_stages=STAGES_EACH)
            launch = selection.prepare(device, call.problem, blueprint, crowded)
            checker = Checker(call.problem, device.torch_device)
            return checker.check(launch if call.is_dense else _from_dense(launch, call)).fault

    try:
        if (call := miniature(device, problem, blueprint, geometry)) is None:
            return Obstacle("cannot be checked, since no small call runs the same code")
        if device.torch_device != "cpu":
            fault = fault_on(call)
        else:
            # After a fork, this thread's OpenMP team is gone and torch would wait for it for ever.
            with ThreadPoolExecutor(1) as with_a_new_team:
                fault = with_a_new_team.submit(fault_on, call).result()
    except Exception as error:  # memory may be short, and a launch raises anything
        return Obstacle("could not be checked", detail=str(error))
    return Obstacle(f"failed its check on {call.problem}", True, fault) if fault else None


def admit(
    device: Device,
    problem: GemmProblem,
    blueprint: Blueprint,
    geometry: Geometry,
    captured: bool,
    swept: GemmProblem | None,
) -> Obstacle | None:
    """What keeps the call's binary from serving. A sweep has checked `blueprint` on `swept`."""
    code = selection.code_key(device, problem, blueprint, geometry)
    binary = device.name, device.hardware.id, device.binaries, code
    if binary in _verdicts:
        return _verdicts[binary]
    if swept and code == selection.code_key(device, swept, blueprint, swept.geometry):
        obstacle = None
    elif captured or (device.torch_device != "cpu" and cuda.is_capturing()):
        obstacle = _IN_A_CAPTURE
    else:
        obstacle = _check(device, problem, blueprint, geometry)
    if obstacle and not obstacle.is_fault:
        _turned_away.add(binary)
        return obstacle
    _verdicts[binary] = obstacle
    if binary in _turned_away and not obstacle and on_late_pass:
        on_late_pass()
    return obstacle
