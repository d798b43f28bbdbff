"""Running a call's launches on torch's tensors."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from cubek.core.mapping import Triple
from cubek.core.operand import Geometry
from cubek.core.problem import GemmProblem
from cubek.kernels import torch_private
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.kernels.gpu.forms import OperandForm
from cubek.kernels.gpu.relaunch import Describer, LoadedKernel, Runner, with_descriptors
from cubek.kernels.gpu.steps import Box, Launches, Repack, Step, Variant
from cubek.kernels.launch import BY_ADDRESS, Launch, out_strides_of

Loader = Callable[[Variant, Triple], Runner]
_Allocator = Callable[[tuple[int, ...], tuple[int, ...], Any], Tensor]  # sizes, strides, dtype


def _bind_step(load: Loader, step: Step, describers: Sequence[Describer | None] = ()) -> Runner:
    # Triton's launchers take every parameter by position, the constants too.
    run, tail = load(step.variant, step.grid), (*step.integers, *step.variant.forms)
    if isinstance(run, LoadedKernel):
        return run.bind(tail, describers)
    return with_descriptors(run, tail, describers)


def _describer(box: Box, form: OperandForm) -> Describer:
    shape, strides, block = box.shape, box.strides, form.block
    if not form.buffers:
        return lambda tensor: TensorDescriptor(tensor, shape, strides, block)
    from triton.experimental.gluon.nvidia import hopper

    from cubek.kernels.gpu.gluon.layouts import buffer_layout

    layout = buffer_layout(form)
    return lambda tensor: hopper.TensorDescriptor(tensor, shape, strides, block, layout)


def _repacker(load: Loader, repack: Repack, allocate: _Allocator) -> Callable[[Tensor], Tensor]:
    run, size = _bind_step(load, repack.step), (repack.elements,)

    def repacked(tensor: Tensor) -> Tensor:
        packed = allocate(size, (1,), tensor.dtype)
        run(tensor, packed)
        return packed

    return repacked


def bind(
    load: Loader, launches: Launches, problem: GemmProblem, geometry: Geometry, torch_device: str
) -> Launch:
    """No tensor is kept between calls, so a launch may be used from any thread, stream or graph.

    On a card, it must be called while that card is the current device.
    """
    allocate = torch_private.allocator(torch_device.partition(":")[0])
    describers = [_describer(each.box, each.form) if each.box else None for each in launches.inputs]
    if launches.out_box and (written := launches.multiply.variant.parameters[2].box):
        describers.append(_describer(launches.out_box, written))
    multiply = _bind_step(load, launches.multiply, describers)
    reduce = _bind_step(load, launches.reduce) if launches.reduce else None
    repack_a, repack_b = (
        _repacker(load, each.repack, allocate) if each.repack else None for each in launches.inputs
    )
    task, zeroed, scratch = launches.kernel.task, launches.zeroed, (launches.partials,)
    out_dtype, sum_dtype = (
        TORCH_DTYPES[task.problem.out_dtype],
        TORCH_DTYPES[task.problem.sum_dtype],
    )
    out_shape = geometry.out_shape
    out_strides = out_strides_of(problem, geometry)

    def launch(
        a: Tensor,
        b: Tensor,
        bias: Any = None,
        a_scale: Any = None,
        b_scale: Any = None,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        if out is None:
            out = allocate(out_shape, out_strides, out_dtype)
        partials = allocate(scratch, (1,), sum_dtype) if scratch[0] else None
        if zeroed:
            partials = (out if partials is None else partials).zero_()
        if repack_a:
            a = repack_a(a)
        if repack_b:
            b = repack_b(b)
        multiply(a, b, out, partials, bias, a_scale, b_scale)
        if reduce:
            reduce(out, partials, bias, a_scale, b_scale)
        return out

    BY_ADDRESS.add(launch)
    return launch
