"""Running a call's launches on torch's tensors.

A loaded kernel skips the Python that Triton wraps around its C launcher, which asks for the device,
calls empty hook chains and encodes each TMA descriptor anew.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import SimpleNamespace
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
from cubek.kernels.gpu.launches import Box, Launches, Repack, Step, Variant
from cubek.kernels.launch import BY_ADDRESS, Launch, out_strides_of

Runner = Callable[..., Any]
Describer = Callable[[Any], Any]  # from a tensor to its TMA descriptor
Loader = Callable[[Variant, Triple], Runner]
_Allocator = Callable[[tuple[int, ...], tuple[int, ...], Any], Tensor]  # sizes, strides, dtype

_REMEMBERED_MAPS = 8192  # about half a kilobyte each


class LoadedKernel:
    """Make it while Triton's current device is the one that it will run on."""

    def __init__(self, kernel: Any, grid: Triple, by_triton: Runner) -> None:
        self._kernel, self._grid, self._by_triton = kernel, grid, by_triton
        self._device = driver.active.get_current_device()
        self._stream = partial(driver.active.get_current_stream, self._device)
        self._entry = triton_private.entry_of(kernel, grid)

    def __call__(self, *arguments: Any) -> None:
        self._by_triton(*arguments)

    def bind(self, tail: tuple[Any, ...], describers: Sequence[Describer | None] = ()) -> Runner:
        """A runner of the leading tensors, which `tail` follows.

        `describers` go with the first of those tensors, in order: None passes one as it is.
        """
        function, middle, packs, expand = self._entry
        launch, stream, runtime = partial(function, *self._grid), self._stream, knobs.runtime
        describers = [describe and self._in_context(describe) for describe in describers]
        expand = expand and self._in_context(expand)
        watched = with_descriptors(self, tail, describers)
        spread = _spreader(self._kernel, describers, expand) if any(describers) else None

        def run(*tensors: Any) -> None:
            # A hook is a chain, unless the program has put a function of its own there.
            enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
            if getattr(enter, "calls", True) or getattr(leave, "calls", True):
                watched(*tensors)
                return
            arguments = (spread(tensors) if spread else tensors) + tail
            if packs:
                launch(stream(), *middle, arguments)
            else:
                launch(stream(), *middle, *arguments)

        return run

    def _in_context(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Encoding a descriptor needs a context, and Triton sees to one only later, to launch."""
        kernel, device = self._kernel, self._device
        if kernel.metadata.target.backend != "cuda" or kernel.module is None:  # not in libcuda
            return step

        def in_context(*arguments: Any) -> Any:
            ensure_context(device)
            return step(*arguments)

        return in_context


def with_descriptors(
    run: Runner, tail: tuple[Any, ...], describers: Sequence[Describer | None] = ()
) -> Runner:
    """As `LoadedKernel.bind`, for any runner."""

    def described(*tensors: Any) -> None:
        pairs = zip(describers, tensors, strict=False)
        first = (describe(tensor) if describe else tensor for describe, tensor in pairs)
        run(*first, *tensors[len(describers) :], *tail)

    return described


def _spreader(
    kernel: Any,
    describers: Sequence[Describer | None],
    expand: Callable[[Any, Any], list[Any]] | None,
) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """From a launch's tensors to its leading arguments."""
    maps = iter(kernel.metadata.tensordesc_meta if expand else ())

    def spreader(describe: Describer | None) -> Callable[[Any], tuple[Any, ...]]:
        if describe is None:
            return lambda tensor: (tensor,)
        if expand is None:
            return lambda tensor: (describe(tensor),)
        return _Mapper(describe, expand, next(maps)).arguments

    spreaders, count = [spreader(describe) for describe in describers], len(describers)

    def spread(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        arguments: tuple[Any, ...] = ()
        for of_one, tensor in zip(spreaders, tensors, strict=False):
            arguments += of_one(tensor)
        return arguments + tensors[count:]

    return spread


class _Mapper:
    """One operand's tensor maps. Each depends only on an address, and a launch copies it."""

    def __init__(
        self, describe: Describer, expand: Callable[[Any, Any], list[Any]], metadata: Any
    ) -> None:
        self._describe, self._expand, self._metadata = describe, expand, metadata
        self._fields: dict[str, Any] | None = None

    def arguments(self, tensor: Any) -> tuple[Any, ...]:
        if self._fields is None:  # Triton checks the sizes once, and the driver each address
            fields = vars(self._describe(tensor))
            self._fields = {name: value for name, value in fields.items() if name != "base"}
        return _remembered_map(self, tensor.data_ptr())

    def encode(self, address: int) -> tuple[Any, ...]:
        assert self._fields is not None
        descriptor = SimpleNamespace(base=SimpleNamespace(data_ptr=address.__int__), **self._fields)
        return tuple(self._expand(descriptor, self._metadata))


_remembered_map = lru_cache(_REMEMBERED_MAPS)(_Mapper.encode)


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
    zeroed, scratch = launches.zeroed, (launches.partials,)
    out_dtype, sum_dtype = TORCH_DTYPES[problem.out_dtype], TORCH_DTYPES[problem.sum_dtype]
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
