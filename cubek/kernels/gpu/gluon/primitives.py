"""Gluon's hardware operations under names that hold on every supported Triton.

The kernels reach them only through this module and `gl`, so that a stand-in can take their place.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper

barrier = getattr(gl, "barrier", None) or gl.thread_barrier
fence = hopper.fence_async_shared

# Later versions keep the old names, but only to raise an error.
copy = (
    getattr(ampere.async_copy, "async_load", None) or ampere.async_copy.async_copy_global_to_shared
)
commit_copies = ampere.async_copy.commit_group
wait_for_copies = ampere.async_copy.wait_group
arrive_after_copies = ampere.async_copy.mbarrier_arrive
copy_box = getattr(hopper.tma, "async_load", None) or hopper.tma.async_copy_global_to_shared

SignalLayout = hopper.mbarrier.MBarrierLayout
init_signal = hopper.mbarrier.init
retire_signal = hopper.mbarrier.invalidate
expect = hopper.mbarrier.expect
arrive = hopper.mbarrier.arrive
wait = hopper.mbarrier.wait

mma = ampere.mma_v2
start_group_mma = hopper.warpgroup_mma
wait_for_group_mma = hopper.warpgroup_mma_wait


@gluon.jit
def opaque_zero() -> tl.tensor:
    """Triton cannot compute this again, so another partition must read it from shared memory."""
    return gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


@gluon.jit
def opaque_sum(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """LLVM cannot regroup this with the sums around it."""
    return gl.inline_asm_elementwise(
        "add.s32 $0, $1, $2;", "=r,r,r", [first, second], gl.int32, True, 1
    )
