"""Forms as Gluon's layouts. A buffer holds its tile the way that global memory does."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cubek.kernels.gpu.forms import OperandForm, OutputForm, WalkForm
from cubek.kernels.gpu.planning.division import ThreadLayout


@gluon.constexpr_function
def blocked(threads: ThreadLayout) -> Any:
    return gl.BlockedLayout(list(threads.each), list(threads.lanes), list(threads.planes), [1, 0])


@gluon.constexpr_function
def store_layout(form: OutputForm) -> Any:
    threads = form.threads
    assert threads is not None
    parts = (threads.each, threads.lanes, threads.planes, (1, 0))
    return gl.BlockedLayout(*(list(part[::-1] if form.transposed else part) for part in parts))


@gluon.constexpr_function
def buffer_shape(form: OperandForm) -> list[int]:
    return [form.buffers, *form.block]


@gluon.constexpr_function
def buffer_layout(form: OperandForm) -> Any:
    return gl.NVMMASharedLayout(form.swizzle_bytes, element_bitwidth=16, rank=len(form.block))


@gluon.constexpr_function
def sums_layout(form: WalkForm) -> Any:
    planes = [form.planes_m, form.planes_n]
    if form.product == "wgmma":
        return gl.NVMMADistributedLayout([3, 0], planes, [16, form.instruction_n, 16])
    return gl.NVMMADistributedLayout([2, 0], planes, [16, 8])
