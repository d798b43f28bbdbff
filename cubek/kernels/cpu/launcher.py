"""Calling a built library on torch's tensors. Small products feel every microsecond here."""

import ctypes
import os
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch  # before any library: they then share the OpenMP runtime that torch loaded
from torch import Tensor

from cubek.core.operand import Geometry
from cubek.core.problem import GemmProblem
from cubek.kernels import torch_private
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.kernels.launch import BY_ADDRESS, Launch, out_strides_of

# The struct of team.h. ctypes passes bytes as a pointer faster than it converts integers.
_CALL = struct.Struct("PPPqP")

_NO_SCRATCH = "a CPU kernel could not allocate its packing buffers"

_FORKED_WITHOUT_EXEC = 0x40  # among the flags of /proc/PID/stat
_keeps_threads: int | None = None  # a process id, so that it says nothing of a later fork


def keep_threads() -> None:
    """Vouch that this process was forked from one that had never run a parallel region."""
    global _keeps_threads
    _keeps_threads = os.getpid()


def _may_have_lost_threads() -> bool:
    """Whether this process is a fork of one that had loaded OpenMP. Asking OpenMP would hang."""
    own, parent = Path("/proc/self"), Path(f"/proc/{os.getppid()}")
    try:
        if (
            not int((own / "stat").read_bytes().rpartition(b")")[2].split()[6])
            & _FORKED_WITHOUT_EXEC
        ):
            return False
        was_adopted = (own / "auxv").read_bytes() != (parent / "auxv").read_bytes()
        return was_adopted or b"libgomp" in (parent / "maps").read_bytes()
    except OSError:
        return True


@cache
def _entry_point(library: Path) -> Callable[[bytes, bytes], int]:
    loaded = ctypes.CDLL(str(library))
    if os.getpid() != _keeps_threads and _may_have_lost_threads():
        loaded.note_fork()
    return loaded.launch


def bind(library: Path, plan: bytes, problem: GemmProblem, geometry: Geometry) -> Launch:
    run, call, threads = _entry_point(library), _CALL.pack, torch.get_num_threads
    out_shape, has_bias = geometry.out_shape, problem.has_bias
    out_strides = out_strides_of(problem, geometry)
    allocate = torch_private.allocator("cpu")
    dtype = TORCH_DTYPES[problem.out_dtype]

    def launch(
        a: Tensor, b: Tensor, bias: Any = None, *absent: None, out: Tensor | None = None
    ) -> Tensor:
        if out is None:
            out = allocate(out_shape, out_strides, dtype)
        added = bias.data_ptr() if has_bias else 0
        if run(plan, call(a.data_ptr(), b.data_ptr(), out.data_ptr(), threads(), added)):
            raise MemoryError(_NO_SCRATCH)
        return out

    BY_ADDRESS.add(launch)
    return launch


def bind_listing(library: Path, plan: bytes, problem: GemmProblem, geometry: Geometry) -> Launch:
    """For a library that takes any number of operands."""
    count = len(problem.operands)  # `arranged` may add absent ones
    run, call = _entry_point(library), struct.Struct(f"qP{count}P").pack
    form = problem.result.shape, problem.result.strides, TORCH_DTYPES[problem.out_dtype]
    allocate = torch_private.allocator("cpu")

    def launch(*operands: Tensor | None, out: Tensor | None = None) -> Tensor:
        result: Tensor = allocate(*form) if out is None else out
        addresses = [0 if each is None else each.data_ptr() for each in operands[:count]]
        if run(plan, call(torch.get_num_threads(), result.data_ptr(), *addresses)):
            raise MemoryError(_NO_SCRATCH)
        return result

    BY_ADDRESS.add(launch)
    return launch
