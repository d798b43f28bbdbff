"""Refusing a problem that cannot be tuned here, before anything is allocated for it."""

from pathlib import Path

import psutil

from cubek.core.errors import InputError
from cubek.core.hardware import GIB, Origin
from cubek.core.operation import part
from cubek.core.problem import GemmProblem, Problem
from cubek.kernels import selection
from cubek.kernels.device import Device

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
_ROTATED_BYTES = 2**27


def needed_bytes(problem: GemmProblem) -> int:
    """Two sets of inputs and references to check with, a set to run on and a set to time on."""
    outputs = problem.result.elements
    needed = 4 * problem.operand_bytes + 4 * outputs
    if problem.activation in ("gelu", "silu"):  # both references are then kept in fp32
        needed += 4 * outputs
    if problem.has_cold_weight:  # the timer's copies, in torch's order and two of ours
        needed += 3 * max(problem.operand_bytes, _ROTATED_BYTES)
    return needed + int(part(problem.op, "check").scratch_bytes(problem))


def available_bytes(device: Device) -> int:
    if device.torch_device != "cpu":
        return device.hardware.memory_bytes
    free = psutil.virtual_memory().available
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else "max"
    return free if limit == "max" else min(free, int(limit))


def out_of_memory(device: Device, problem: Problem) -> str:
    """For a problem that fits the device, but not beside what others hold on it."""
    if not problem.product:
        return f"{problem}: copies of its tensors do not fit the free memory of {device.name}"
    return (
        f"{problem} is too large for the memory that is free on {device.name}: it takes about "
        f"{needed_bytes(problem.product) / GIB:,.1f} GiB; free some, or use a smaller shape"
        " or batch"
    )


def require_runnable(device: Device, problems: list[Problem]) -> None:
    if device.hardware.origin == Origin.CATALOGUE:
        raise InputError(
            f"{device.name} is a catalogue entry, so nothing can be run on it; use it with "
            "`cubek-tune candidates`, or name a device that `cubek-tune devices` lists as present"
        )
    available = available_bytes(device)
    for each in problems:
        if not (problem := each.product):
            selection.own_code(device, each)
            continue
        problem.require_possible()
        if problem.precision == "tf32" and device.hardware.kind == "cpu":
            raise InputError(f"{problem}: a CPU has no TF32; leave the precision at ieee")
        if (needed := needed_bytes(problem)) > available:
            raise InputError(
                f"{problem} is too large for memory: checking and timing it takes "
                f"{needed / GIB:,.1f} GiB, and {device.name} has {available / GIB:,.1f} GiB; "
                "use a smaller shape or batch"
            )
