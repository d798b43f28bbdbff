"""Running a call's launches on torch's tensors.

A loaded kernel skips the Python that Triton wraps around its C launcher, which asks for the device,
calls empty hook chains and encodes each TMA descriptor anew.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import call
from typing import Any

from torch import Tensor
from triton import knobs
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from cubek.core.mapping import Triple
from cubek.core.operand import Geometry
from cubek.core.problem import GemmProblem
from cubek.kernels import torch_private
from cubek.kernels.cuda import ensure_context
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.kernels.gpu import triton_private
from cubek.kernels.gpu.constexprs import OperandForm
from cubek.kernels.gpu.launches import Box, Input, Launches, Repack, Step, Variant
from cubek.kernels.gpu.words import Words
from cubek.kernels.launch import BY_ADDRESS, Launch, out_strides_of
from cubek.kernels.layouts import reading

Runner = Callable[..., Any]
Describer = Callable[[Any], Any]  # from a tensor to its TMA descriptor
Describers = Sequence[Describer | None]  # for the first tensors; None passes one as it is
Loader = Callable[[Variant, Triple], Runner]
_Allocator = Callable[[tuple[int, ...], tuple[int, ...], Any], Tensor]  # sizes, strides, dtype


class LoadedKernel:
    """Make it while Triton's current device is the one that it will run on."""

    def __init__(self, kernel: Any, grid: Triple, by_triton: Runner) -> None:
        self._kernel, self._grid, self._by_triton = kernel, grid, by_triton
        self._device = driver.active.get_current_device()
        self._stream = partial(driver.active.get_current_stream, self._device)
        self._entry = triton_private.entry_of(kernel, grid)

    def __call__(self, *arguments: Any) -> None:
        self._by_triton(*arguments)

    def bind(self, tail: tuple[Any, ...], describers: Describers) -> Runner:
        """A runner of the leading tensors, which `tail` follows."""
        function, middle, packs, expanders = self._entry
        launch, stream, runtime = partial(function, *self._grid), self._stream, knobs.runtime
        watched = with_descriptors(self, tail, describers)
        spread = _spreader(describers, expanders) if any(describers) else None

        def run(*tensors: Any) -> None:
            # A hook is a chain, unless the program has put a function of its own there.
            enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
            try:
                if getattr(enter, "calls", True) or getattr(leave, "calls", True):
                    watched(*tensors)
                elif packs:
                    launch(stream(), *middle, (spread(tensors) if spread else tensors) + tail)
                else:
                    launch(stream(), *middle, *(spread(tensors) if spread else tensors), *tail)
            except RuntimeError:
                # Encoding a descriptor needs a context, and Triton sees to one only to launch.
                if not (
                    triton_private.is_in_libcuda(self._kernel) and ensure_context(self._device)
                ):
                    raise
                watched(*tensors)

        return run


def with_descriptors(run: Runner, tail: tuple[Any, ...], describers: Describers) -> Runner:
    """As `LoadedKernel.bind`, for any runner."""
    spread = _spreader(describers, ())
    return lambda *tensors: run(*spread(tensors), *tail)


def _spreader(
    describers: Describers, expanders: Sequence[Runner]
) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """From a launch's tensors to its leading arguments."""
    expanding = iter(expanders)

    def spreader(describe: Describer | None) -> Callable[[Any], tuple[Any, ...]]:
        if describe is None:
            return lambda tensor: (tensor,)
        if expanders:
            return triton_private.TensorMaps(describe, next(expanding)).arguments
        return lambda tensor: (describe(tensor),)

    each = [spreader(describe) for describe in describers]
    if len(each) == 2:  # as in most launches, which a loop would slow
        of_a, of_b = each
        return lambda tensors: of_a(tensors[0]) + of_b(tensors[1]) + tensors[2:]
    return lambda tensors: sum(map(call, each, tensors), ()) + tensors[len(each) :]


def bind_step(load: Loader, step: Step, describers: Describers = ()) -> Runner:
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


def describers_of(inputs: Sequence[Input]) -> list[Describer | None]:
    return [_describer(each.box, each.form) if each.box else None for each in inputs]


def _repacker(load: Loader, repack: Repack, allocate: _Allocator) -> Callable[[Tensor], Tensor]:
    run, size = bind_step(load, repack.step), (repack.elements,)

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
    describers = describers_of(launches.inputs)
    if launches.out_box and (written := launches.multiply.variant.parameters[2].box):
        describers.append(_describer(launches.out_box, written))
    multiply = bind_step(load, launches.multiply, describers)
    reduce = bind_step(load, launches.reduce) if launches.reduce else None
    repack_a, repack_b = (
        _repacker(load, each.repack, allocate) if each.repack else None for each in launches.inputs
    )
    zeroed, scratch = launches.zeroed, (launches.partials,)
    out_dtype, sum_dtype = TORCH_DTYPES[problem.out_dtype], TORCH_DTYPES[problem.sum_dtype]
    out_shape, out_strides = geometry.out_shape, out_strides_of(problem, geometry)

    def launch(
        a: Tensor,
        b: Tensor,
        bias: Any = None,
        a_scale: Any = None,
        b_scale: Any = None,
        zero_points: Any = None,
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
        if zero_points is not None:  # a quantized weight leaves this argument free
            a_scale = zero_points
        multiply(a, b, out, partials, bias, a_scale, b_scale)
        if reduce:
            reduce(out, partials, bias, a_scale, b_scale)
        return out

    return finished(launch, launches.inputs[1])


def finished(launch: Launch, b: Input) -> Launch:
    """Marked with what its callers must know of it."""
    BY_ADDRESS.add(launch)
    codes = b.form.codes
    return reading(Words(codes.format), launch) if codes else launch
