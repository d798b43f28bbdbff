"""Refusing a problem that cannot be tuned here, before anything is allocated for it."""

from math import prod
from pathlib import Path

import psutil

from cubek.core.conv import ConvProblem
from cubek.core.errors import InputError
from cubek.core.hardware import GIB, Origin
from cubek.core.kernel import KernelProblem
from cubek.core.problem import GemmProblem, Problem
from cubek.core.routine import operation_refusal
from cubek.kernels.device import Device
from cubek.kernels.launch import Geometry
from cubek.kernels.user.recording import Recording

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def image_elements(problem: ConvProblem) -> int:
    """The most that one image has: as input, as output, or as what one tap reads of it."""
    (_, channels, *pixels), (_, filters, *out_pixels) = problem.input, problem.output
    return max(channels * prod(pixels), max(channels, filters) * prod(out_pixels))


def needed_bytes(problem: GemmProblem) -> int:
    """Two sets of inputs and references to check with, a set to run on and a set to time on."""
    outputs = prod(Geometry.dense(problem).out_shape)
    needed = 4 * problem.operand_bytes + 4 * outputs
    if problem.activation in ("gelu", "silu"):  # both references are then kept in fp32
        needed += 4 * outputs
    if isinstance(problem, ConvProblem):
        # Torch's own result and the copies that kernels repack; then the reference, which holds
        # at least a whole image and the weight in float64, each with its temporaries.
        wide = 4 * image_elements(problem) + 2 * prod(problem.weight)
        needed += 2 * problem.operand_bytes + 8 * wide
    elif problem.element_bytes == 1:  # where torch has no 8-bit product, it widens all three
        inputs = problem.batch * (problem.m + problem.n) * problem.k
        needed += (8 if problem.dtype == "int8" else 4) * (inputs + 2 * outputs)
    return needed


def available_bytes(device: Device) -> int:
    if device.torch_device != "cpu":
        return device.hardware.memory_bytes
    free = psutil.virtual_memory().available
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else "max"
    return free if limit == "max" else min(free, int(limit))


def out_of_memory(device: Device, problem: Problem) -> str:
    """For a problem that fits the device, but not beside what others hold on it."""
    if isinstance(problem, KernelProblem):
        return f"{problem}: copies of its tensors do not fit the free memory of {device.name}"
    return (
        f"{problem} is too large for the memory that is free on {device.name}: it takes about "
        f"{needed_bytes(problem) / GIB:,.1f} GiB; free some, or use a smaller shape or batch"
    )


def require_runnable(device: Device, problems: list[Problem]) -> None:
    if device.hardware.origin == Origin.CATALOGUE:
        raise InputError(
            f"{device.name} is a catalogue entry, so nothing can be run on it; use it with "
            "`cubek-tune candidates`, or name a device that `cubek-tune devices` lists as present"
        )
    available = available_bytes(device)
    for problem in problems:
        if isinstance(problem, KernelProblem):
            if device.hardware.kind != "gpu":
                raise InputError(
                    f"{problem} is a Triton kernel; sweep it on a GPU, or with --device interpreter"
                )
            Recording.find(device.recordings, problem)
            continue
        if refusal := operation_refusal(problem):
            raise InputError(
                f"{problem}: {refusal}; change the dtype, or leave that field at its default"
            )
        if problem.precision == "tf32" and device.hardware.kind == "cpu":
            raise InputError(f"{problem}: a CPU has no TF32; leave the precision at ieee")
        if (needed := needed_bytes(problem)) > available:
            raise InputError(
                f"{problem} is too large for memory: checking and timing it takes "
                f"{needed / GIB:,.1f} GiB, and {device.name} has {available / GIB:,.1f} GiB; "
                "use a smaller shape or batch"
            )
