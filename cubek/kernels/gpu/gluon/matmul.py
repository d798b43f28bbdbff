"""The Gluon kernel, for matmuls and convolutions: it hands its buffers to a walk."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cubek.kernels.gpu.gluon import primitives as hw
from cubek.kernels.gpu.gluon.ring import walk_ring
from cubek.kernels.gpu.gluon.specialized import consume, produce
from cubek.kernels.gpu.gluon.stages import (
    allocate_buffers,
    allocate_signals,
    publish,
    retire_signals,
)


@gluon.jit
def gluon_matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    bias: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    batches: tl.tensor,
    shares: tl.tensor,
    a_batch: tl.tensor,
    a_lead: tl.tensor,
    b_batch: tl.tensor,
    b_lead: tl.tensor,
    conv: tl.tuple,
    WORK: tl.constexpr,
    LHS: tl.constexpr,
    RHS: tl.constexpr,
    WALK: tl.constexpr,
    OUT: tl.constexpr,
) -> None:
    sizes = (m, n, k, batches, shares, conv)
    operands = ((a, m, k, a_batch, a_lead, conv), (b, k, n, b_batch, b_lead, conv))
    outputs = (out, partials, bias, a_scale, b_scale)
    LOADER_PLANES: tl.constexpr = WALK.loader_planes
    LOADER_REGISTERS: tl.constexpr = WALK.loader_registers
    if LHS.transport == "tma":
        full = allocate_signals(WALK.depth, 1)
    elif LOADER_PLANES > 0:
        full = allocate_signals(WALK.depth, 32 * LOADER_PLANES)  # every loader arrives
    else:
        full = 0
    ring = (allocate_buffers(a, LHS), allocate_buffers(b, RHS), full)
    if LOADER_PLANES > 0:
        empty = allocate_signals(WALK.depth, 1)
        publish(WALK)
        gl.warp_specialize(
            [
                (consume, (outputs, ring, empty, sizes, WORK, LHS, RHS, WALK, OUT)),
                (produce, (operands, ring, empty, sizes, hw.opaque_zero(), WORK, LHS, RHS, WALK)),
            ],
            [LOADER_PLANES],
            [LOADER_REGISTERS],
        )
        retire_signals(empty)
    else:
        walk_ring(operands, ring, outputs, sizes, WORK, LHS, RHS, WALK, OUT)
    if LHS.transport == "tma" or LOADER_PLANES > 0:
        retire_signals(full)
