"""Calling a built library on torch's tensors."""

import ctypes
import os
from functools import cache, partial
from pathlib import Path

import torch  # before any library: they then share the OpenMP runtime that torch loaded

from cubek.core.operand import Geometry
from cubek.core.problem import GemmProblem
from cubek.kernels import torch_private
from cubek.kernels.cpu import native
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.kernels.launch import BY_ADDRESS, Launch, out_strides_of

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
def _entry_point(library: Path) -> int | None:
    loaded = ctypes.CDLL(str(library))
    if os.getpid() != _keeps_threads and _may_have_lost_threads():
        loaded.note_fork()
    return ctypes.cast(loaded.launch, ctypes.c_void_p).value


def bind(library: Path, plan: bytes, problem: GemmProblem, geometry: Geometry) -> Launch:
    """`native.c` must have been loaded."""
    form = geometry.out_shape, out_strides_of(problem, geometry), TORCH_DTYPES[problem.out_dtype]
    operands = len(problem.operands)  # `arranged` may add absent ones
    held = operands, torch_private.allocator("cpu"), form, torch.get_num_threads
    # Unlike the function, this can be marked with a layout.
    launch = partial(native.function("launch", _entry_point(library), plan, *held))
    BY_ADDRESS.add(launch)
    return launch
