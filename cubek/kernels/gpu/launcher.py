"""Running a call's launches on torch's tensors."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from cubek.core.mapping import Triple
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.kernels.gpu.forms import OperandForm
from cubek.kernels.gpu.steps import Box, Input, Launches, Repack, Step, Variant
from cubek.kernels.launch import UNFUSED, Fused, Launch

Runner = Callable[..., Any]
Loader = Callable[[Variant, Triple], Runner]
_Preparer = Callable[[Tensor], Any]


def _bind_step(load: Loader, step: Step) -> tuple[Runner, tuple[object, ...]]:
    # Triton's launchers take every parameter by position, the constants too.
    return load(step.variant, step.grid), (*step.integers, *step.variant.forms)


def _describer(box: Box, form: OperandForm) -> _Preparer:
    shape, strides, block = box.shape, box.strides, form.block
    if not form.buffers:
        return lambda tensor: TensorDescriptor(tensor, shape, strides, block)
    from triton.experimental.gluon.nvidia import hopper

    from cubek.kernels.gpu.gluon.layouts import buffer_layout

    layout = buffer_layout(form)
    return lambda tensor: hopper.TensorDescriptor(tensor, shape, strides, block, layout)


def _repacker(load: Loader, repack: Repack) -> _Preparer:
    (run, tail), size = _bind_step(load, repack.step), (repack.elements,)

    def repacked(tensor: Tensor) -> Tensor:
        packed = tensor.new_empty(size=size)
        run(tensor, packed, *tail)
        return packed

    return repacked


def _preparer(load: Loader, operand: Input) -> _Preparer | None:
    """From the caller's tensor to the kernel's argument; None where they are the same."""
    repack = _repacker(load, operand.repack) if operand.repack else None
    describe = _describer(operand.box, operand.form) if operand.box else None
    if repack and describe:
        return lambda tensor: describe(repack(tensor))
    return repack or describe


def bind(load: Loader, launches: Launches, out_shape: tuple[int, ...]) -> Launch:
    """Nothing is kept between calls, so a launch may be used from any thread, stream or graph."""
    multiply, multiply_tail = _bind_step(load, launches.multiply)
    reduce, reduce_tail = _bind_step(load, launches.reduce) if launches.reduce else (None, ())
    prepare_a, prepare_b = (_preparer(load, operand) for operand in launches.inputs)
    task, zeroed, scratch = launches.kernel.task, launches.zeroed, (launches.partials,)
    out_dtype, sum_dtype = (
        TORCH_DTYPES[task.problem.out_dtype],
        TORCH_DTYPES[task.problem.sum_dtype],
    )
    out_strides = task.lowering and task.lowering.conv.operands[2].strides

    def launch(a: Tensor, b: Tensor, out: Tensor | None = None, fused: Fused = UNFUSED) -> Tensor:
        if out is None and out_strides:
            out = a.new_empty_strided(out_shape, out_strides)
        elif out is None:
            out = a.new_empty(size=out_shape, dtype=out_dtype)
        partials = a.new_empty(size=scratch, dtype=sum_dtype) if reduce else None
        if zeroed:
            partials = (out if partials is None else partials).zero_()
        if prepare_a:
            a = prepare_a(a)
        if prepare_b:
            b = prepare_b(b)
        multiply(a, b, out, partials, *fused, *multiply_tail)
        if reduce:
            reduce(out, partials, *fused, *reduce_tail)
        return out

    return launch
