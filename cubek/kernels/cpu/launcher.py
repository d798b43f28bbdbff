"""Calling a built library on torch's tensors. Small products feel every microsecond here."""

import ctypes
import os
import struct
from collections.abc import Callable
from functools import cache
from math import prod
from pathlib import Path

import torch  # before any library: they then share the OpenMP runtime that torch loaded
from torch import Tensor
from torch._C._dynamo import guards

from cubek.core.matmul import MatmulProblem
from cubek.core.tiling import Size, ceil_div
from cubek.kernels.cpu.microkernel import BlockedGemm
from cubek.kernels.launch import UNFUSED, Fused, Geometry, Launch

# The structs of gemm.c. ctypes passes bytes as a pointer faster than it converts integers.
_PLAN = struct.Struct("19q")
_CALL = struct.Struct("PPPqP")
_ACTIVATIONS = ("none", "relu", "gelu", "silu")  # in the order of epilogue.h

_IMPORTING_PROCESS = os.getpid()


def describe(
    problem: MatmulProblem, kernel: BlockedGemm, shares: Size, geometry: Geometry
) -> bytes:
    """The C side's `struct plan`."""
    a_strides = (geometry.a_lead, 1) if problem.a_layout == "row" else (1, geometry.a_lead)
    b_strides = (1, geometry.b_lead) if problem.b_layout == "row" else (geometry.b_lead, 1)
    return _PLAN.pack(
        *(problem.m, problem.n, problem.k, problem.batch),
        *(geometry.a_batch, *a_strides, geometry.b_batch, *b_strides),
        *(kernel.block.m, kernel.block.n, kernel.block.k, shares.m, shares.n),
        min(shares.k, ceil_div(problem.k, kernel.tile.isa.lanes)),  # so that none is empty
        *(kernel.pack_a, kernel.pack_b, _ACTIVATIONS.index(problem.activation)),
    )


@cache
def _entry_point(library: Path) -> Callable[[bytes, bytes], int]:
    loaded = ctypes.CDLL(str(library))
    if os.getpid() != _IMPORTING_PROCESS:
        loaded.note_fork()
    return loaded.gemm


def bind(library: Path, plan: bytes, out_shape: tuple[int, ...], has_bias: bool) -> Launch:
    gemm, call, threads = _entry_point(library), _CALL.pack, torch.get_num_threads
    out_strides = tuple(prod(out_shape[axis + 1 :]) for axis in range(len(out_shape)))
    # Inductor's allocator, which skips the dispatcher.
    allocate: Callable[..., Tensor] = guards._empty_strided_cpu  # type: ignore[attr-defined]
    dtype = torch.float32

    def launch(a: Tensor, b: Tensor, out: Tensor | None = None, fused: Fused = UNFUSED) -> Tensor:
        if out is None:
            out = allocate(out_shape, out_strides, dtype)
        bias = fused.bias.data_ptr() if has_bias else 0  # type: ignore[union-attr]
        if gemm(plan, call(a.data_ptr(), b.data_ptr(), out.data_ptr(), threads(), bias)):
            raise MemoryError("cpu_gemm could not allocate its packing buffers")
        return out

    return launch
