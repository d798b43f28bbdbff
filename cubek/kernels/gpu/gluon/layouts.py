"""Forms as Gluon's layouts. A buffer holds its tile the way that global memory does.

In a cluster, a tile is both cubes' together, and its layout says which cube holds what.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell, hopper

from cubek.kernels.gpu.constexprs import KernelForm, OperandForm
from cubek.kernels.gpu.planning.division import ThreadLayout


@gluon.constexpr_function
def _along_rows(kernel: KernelForm) -> list[list[int]]:
    return [[1, 0]] * (kernel.cubes - 1)


@gluon.constexpr_function
def blocked(threads: ThreadLayout) -> Any:
    return gl.BlockedLayout(list(threads.each), list(threads.lanes), list(threads.planes), [1, 0])


@gluon.constexpr_function
def store_layout(kernel: KernelForm) -> Any:
    threads = kernel.out.threads
    assert threads is not None
    parts = (threads.each, threads.lanes, threads.planes, (1, 0))
    turned = (list(part[::-1] if kernel.out.transposed else part) for part in parts)
    return gl.BlockedLayout(*turned, _along_rows(kernel))


@gluon.constexpr_function
def buffer_shape(form: OperandForm) -> list[int]:
    return [form.buffers * form.parts, *form.block]


@gluon.constexpr_function
def buffer_layout(form: OperandForm) -> Any:
    block, cubes = form.block, []
    if form.cluster:
        cubes = [[0] * len(block)]
        if form.cluster != "both":
            outermost = next(axis for axis, side in enumerate(block) if side > 1)
            halves_lines = (form.cluster == "rows") == (form.layout == "row")
            cubes[0][outermost if halves_lines else -1] = 1
    bits = 8 * form.element_bytes
    return gl.NVMMASharedLayout(form.swizzle_bytes, bits, len(block), cga_layout=cubes)


@gluon.constexpr_function
def signal_layout(cubes: int, joint: bool) -> Any:
    """A joint signal is one for the cluster: both cubes arrive on it, and only the first waits."""
    return hopper.mbarrier.MBarrierLayout([[int(not joint)]] * (cubes - 1))


@gluon.constexpr_function
def sums_shape(kernel: KernelForm) -> list[int]:
    sides = [kernel.lhs.rows, kernel.rhs.cols]
    return sides[::-1] if kernel.swapped else sides


@gluon.constexpr_function
def sums_layout(kernel: KernelForm) -> Any:
    planes = [kernel.planes_m, kernel.planes_n]
    if kernel.product == "mma":
        return gl.NVMMADistributedLayout([2, 0], planes, [16, 8])
    instruction = [16, kernel.instruction_n, kernel.instruction_k]
    return gl.NVMMADistributedLayout([3, 0], planes, instruction, _along_rows(kernel))


@gluon.constexpr_function
def a_sums_layout(kernel: KernelForm) -> Any:
    """For a tile of A as (K, M), whose rows are summed each inside one plane."""
    planes = kernel.planes_m * kernel.planes_n
    return gl.BlockedLayout([8, 1], [4, 8], [1, planes], [0, 1])


@gluon.constexpr_function
def scales_layout(kernel: KernelForm) -> Any:
    return gl.SwizzledSharedLayout(1, 1, 1, [0], [[1]] * (kernel.cubes - 1))


@gluon.constexpr_function
def scales_loading_layout(kernel: KernelForm) -> Any:
    return gl.BlockedLayout([1], [32], [kernel.loader_planes], [0], [[1]] * (kernel.cubes - 1))


@gluon.constexpr_function
def tensor_memory_layout(kernel: KernelForm) -> Any:
    cluster = {"cga_layout": _along_rows(kernel), "two_ctas": True} if kernel.cubes > 1 else {}
    return blackwell.TensorMemoryLayout((128, kernel.instruction_n), 1, **cluster)


@gluon.constexpr_function
def lanes_layout(kernel: KernelForm, cols: int) -> Any:
    """Tensor memory is read with a row to each thread."""
    return gl.BlockedLayout([1, cols], [32, 1], [4, 1], [0, 1], _along_rows(kernel))
